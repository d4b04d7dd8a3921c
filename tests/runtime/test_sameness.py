"""Which calls are one write: none is repeated because it looks new, or dropped because it looks old."""

import io
import time
from contextlib import nullcontext
from dataclasses import dataclass
from datetime import date
from functools import partial

import anyio
import pydantic
import pytest

import agentfsm as fsm
from tests.runtime.kit import Flag, eventually, stopped, think, together

DAY = 24 * 3600


@pytest.fixture
def kept(tmp_path):
    with fsm.open_store(tmp_path / "runs.db") as store:
        yield store


def paying(sent, result=None, declared=None):
    """An agent whose second turn comes after its write."""

    async def pay():
        sent.append(True)
        return result

    pay.__annotations__ = {"return": declared} if declared else {}
    step = fsm.write(pay)

    async def agent():
        await think()
        return await think(await step())

    return agent


async def test_a_resume_after_days_replays_its_write(kept, monkeypatch):
    sent, now = [], time.time
    await stopped(fsm.Run(id="a", conversation="chat", store=kept, max_turns=1), paying(sent))
    monkeypatch.setattr(time, "time", lambda: now() + 3 * DAY)
    await stopped(fsm.Run.resume("a", store=kept, max_turns=2), paying(sent))
    assert len(sent) == 1
    await fsm.Run(conversation="chat", store=kept).execute(paying(sent))
    assert len(sent) == 2


async def test_a_resume_replays_a_write_that_only_a_later_run_has_seen(kept):
    sent = []
    await stopped(fsm.Run(id="a", conversation="chat", store=kept, max_turns=1), paying(sent))
    await fsm.Run(conversation="chat", store=kept).execute(paying(sent))
    await fsm.Run.resume("a", store=kept).execute(paying(sent))
    assert len(sent) == 1


@pytest.mark.parametrize("spellings", [("42", 42, " 42", 42.0), (["A@x", 1], ("a@x ", "1"))])
async def test_a_subject_is_one_however_the_model_spells_it(store, spellings):
    sent = []

    @fsm.write(subject=lambda order: order)
    async def refund(order):
        sent.append(order)
        raise ConnectionError

    for order in spellings:
        with pytest.raises(fsm.EffectUncertain):
            await fsm.Run(conversation="chat", store=store).execute(refund, order)
    assert len(sent) == 1


class Account:
    def __init__(self, name, send):
        self.name, self.send = name, send

    async def plain(self, cents):
        return await self.send(self.name, cents)

    credit = fsm.write(plain)


def closure(name, send):
    async def credit(cents):
        return await send(name, cents)

    return fsm.write(credit)


TOOLS = {
    "method": lambda name, send: Account(name, send).credit,
    "bound method": lambda name, send: fsm.write(Account(name, send).plain),
    "partial": lambda name, send: fsm.write(partial(send, name)),
    "closure": closure,
}


@pytest.mark.parametrize("tool", TOOLS.values(), ids=TOOLS)
async def test_one_call_on_different_objects_is_different_writes_and_on_equal_ones_is_one(store, tool):
    sent = []

    async def send(name, cents):
        sent.append(name)
        await anyio.lowlevel.checkpoint()
        return name

    async def agent():
        return await together(*(partial(tool(name, send), 5) for name in "abca"))

    assert await fsm.Run(store=store).execute(agent) == list("abca")
    assert sorted(sent) == list("abc")


class Channel:
    """Like a client, it has state that can't be compared."""

    def __init__(self, send):
        self.pool, self.send = object(), send

    async def post(self, text):
        return await self.send(fsm.current_step().idempotency_key)


async def test_objects_that_cannot_be_told_apart_share_a_key_but_no_result(store):
    keys = []

    async def send(key):
        keys.append(key)
        await anyio.lowlevel.checkpoint()
        if len(keys) == 1:
            raise fsm.NotApplied

    async def post():
        try:
            return await fsm.write(Channel(send).post)("done")
        except (fsm.NotApplied, fsm.AlreadyApplied) as error:
            return type(error)

    async def agent():
        return [await post(), *await together(post, post)]

    declined, *parallel = await fsm.Run(store=store).execute(agent)
    assert (declined, set(parallel)) == (fsm.NotApplied, {None, fsm.AlreadyApplied})
    assert keys == keys[:1] * 2


async def test_a_subject_names_the_object(store):
    sent = []

    async def send(name, cents):
        sent.append(name)
        await anyio.lowlevel.checkpoint()

    calls = [partial(fsm.write(Account(trace, send).plain, subject=lambda cents: "42"), 5) for trace in "ab"]
    await fsm.Run(store=store).execute(together, *calls)
    assert len(sent) == 1


class Login(pydantic.BaseModel):
    password: pydantic.SecretStr


async def test_a_secret_tells_calls_apart(store):
    sent = []

    @fsm.write
    async def set_password(login):
        sent.append(login.password.get_secret_value())
        await anyio.lowlevel.checkpoint()

    await fsm.Run(store=store).execute(together, *(partial(set_password, Login(password=word)) for word in "aba"))
    assert sorted(sent) == ["a", "b"]


async def test_the_next_run_knows_a_write_whatever_object_it_was_made_on(store):
    sent = []

    async def send(name, cents):
        sent.append(name)
        fsm.current_run().cancel()
        return name

    await stopped(fsm.Run(conversation="chat", store=store), Account("first client", send).credit, 5)
    assert await fsm.Run(conversation="chat", store=store).execute(Account("other", send).credit, 5) == "first client"
    assert sent == ["first client"]


async def test_a_caller_that_gave_up_and_rewords_its_call_sends_nothing_beside_the_first(store):
    sent, entered, reply = [], Flag(), Flag()

    @fsm.write
    async def refund(note):
        sent.append(note)
        entered.set()
        await reply.wait()

    async def answer_once_asked_again():
        await eventually(lambda: len(run._execution.steps) == 2)
        await anyio.sleep(0.05)  # Time for the second to go out, if it would.
        reply.set()

    async def agent():
        async with anyio.create_task_group() as first:
            first.start_soon(refund, "late")
            await entered.wait()
            first.cancel_scope.cancel()
        with pytest.raises(fsm.AlreadyApplied):
            await refund("still late")

    run = fsm.Run(store=store)
    await together(partial(run.execute, agent), answer_once_asked_again)
    assert sent == ["late"]


class Client:
    requests = 0


@pytest.mark.parametrize(
    ("argument", "take", "sends"),
    [
        (lambda: io.BytesIO(b"abc"), io.BytesIO.read, 1),
        (lambda: {"files": [iter("abc")]}, lambda form: list(form["files"][0]), 1),
        (lambda: {"cents": 5}, lambda body: body.pop("cents", None), 1),
        (lambda: {"cents": 5}, dict, 2),
        (lambda: {"cents": 5}, lambda body: body.update(key="k"), 2),
        (Client, lambda client: setattr(client, "requests", client.requests + 1), 2),
    ],
)
async def test_an_idempotent_write_is_sent_again_only_as_it_was(argument, take, sends):
    sent = []

    @fsm.write(idempotent=True)
    async def upload(value):
        sent.append(take(value))
        if len(sent) == 1:
            raise ConnectionError

    with pytest.raises(fsm.EffectUncertain) if sends == 1 else nullcontext():
        await fsm.Run().execute(upload, argument())
    assert sent == sent[:1] * sends


class Paid(pydantic.BaseModel):
    order_id: int = pydantic.Field(serialization_alias="orderId")


class Queued(pydantic.BaseModel):
    position: int = pydantic.Field(alias="at")


class Strict(pydantic.BaseModel, strict=True, extra="forbid"):
    day: date

    @pydantic.computed_field
    def year(self) -> int:
        return self.day.year


@dataclass
class Totals:
    cents: dict[int, float]
    note: str = None


@pytest.mark.parametrize(
    ("declared", "result"),
    [
        *[(str, None), (str, {"id": 1}), (int, 19.99), (bool, "false"), (list[str], "abc"), (Totals, "refused")],
        *[(Totals, Totals({1: 2.5})), (Paid, Paid(order_id=1)), (Paid | Queued, Queued(at=1))],
        (Strict, Strict(day=date(2027, 1, 4))),
    ],
)
async def test_a_replayed_result_is_what_the_write_returned(kept, declared, result):
    sent = []
    await stopped(fsm.Run(id="a", store=kept, max_turns=1), paying(sent, result, declared))
    assert await fsm.Run.resume("a", store=kept).execute(paying(sent, result, declared)) == result
    assert len(sent) == 1


class Unpaid(Paid):
    pass


@pytest.mark.parametrize(
    ("declared", "result"),
    [(Paid | Unpaid, Unpaid(order_id=1)), (Login, Login(password="a")), (list[str], {"error": 1}), (int, "007")],
)
async def test_a_result_that_would_come_back_as_another_is_not_replayed(kept, declared, result):
    sent = []
    await stopped(fsm.Run(id="a", store=kept, max_turns=1), paying(sent, result, declared))
    with pytest.raises(fsm.AlreadyApplied):
        await fsm.Run.resume("a", store=kept).execute(paying(sent, result, declared))
    assert len(sent) == 1


async def test_a_lookup_that_cannot_work_is_named(caplog):
    async def refund():
        raise ConnectionError

    with pytest.raises(TypeError, match="reconcile must take one argument"):
        fsm.write(refund, reconcile=lambda order, cents: None)
    await stopped(fsm.Run(), fsm.write(refund, reconcile=lambda effect: {"card": "4242"}))
    assert "returned a dict" in caplog.text and "4242" not in caplog.text
