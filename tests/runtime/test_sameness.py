"""Which calls are one write: none is repeated because it looks new, or dropped because it looks old."""

import io
import threading
import time
from contextlib import nullcontext
from dataclasses import dataclass
from datetime import date
from functools import partial, reduce, wraps
from types import MethodType, ModuleType
from xml.etree import ElementTree

import anyio
import attrs
import httpx
import pydantic
import pytest

import agentfsm as fsm
from agentfsm.extension import context_object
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


def decorated(function, *first):
    @wraps(function)
    async def wrapper(*args):
        return await function(*first, *args)

    return fsm.write(wrapper, name="credit")


TOOLS = {
    "method": lambda name, send: Account(name, send).credit,
    "bound method": lambda name, send: fsm.write(Account(name, send).plain),
    "partial": lambda name, send: fsm.write(partial(send, name)),
    "closure": closure,
    "decorated method": lambda name, send: decorated(Account(name, send).plain),
    "decorated partial": lambda name, send: decorated(partial(send, name)),
    "decorator's own argument": lambda name, send: decorated(lambda *args: send(*args), name),
}


async def again_after_a_stop(store, first, second):
    """What the conversation's next run gets for `second`, after `first` has happened in a run that was stopped."""

    async def interrupted():
        await first()
        fsm.current_run().cancel()

    await stopped(fsm.Run(conversation="chat", store=store), interrupted)
    try:
        return await fsm.Run(conversation="chat", store=store).execute(second)
    except fsm.AlreadyApplied as told:
        return "told", told.result, "receipt of" in str(told)


async def receipt(name, cents):
    return f"receipt of {name}"


@pytest.mark.parametrize("tool", TOOLS.values(), ids=TOOLS)
async def test_one_call_on_different_objects_is_different_writes_and_on_equal_ones_a_twin(store, tool):
    sent, all_called = [], Flag()

    async def send(name, cents):
        sent.append(name)
        await all_called.wait()
        return name

    async def call(credit):
        try:
            return await credit(5)
        except fsm.AlreadyApplied as told:
            return f"told of {told.result}"

    async def let_go():
        await eventually(lambda: len(run._attempt.steps.open) == 4)
        all_called.set()

    run, calls = fsm.Run(store=store), [partial(call, tool(name, send)) for name in "abca"]
    assert sorted((await run.execute(together, *calls, let_go))[:4]) == ["a", "b", "c", "told of a"]
    assert sorted(sent) == list("abc")


@pytest.mark.parametrize("tool", TOOLS.values(), ids=TOOLS)
@pytest.mark.parametrize(("name", "got"), [("a", "receipt of a"), ("b", ("told", None, False))])
async def test_a_lost_result_goes_only_to_a_call_on_an_equal_object(store, tool, name, got):
    assert await again_after_a_stop(store, partial(tool("a", receipt), 5), partial(tool(name, receipt), 5)) == got


class Login(pydantic.BaseModel):
    password: pydantic.SecretStr


@dataclass
class Credit:
    amount: object


class Debit(Credit):
    pass


class Private:
    def __init__(self, value):
        self._value, self._lock = value, threading.Lock()


class Injected:
    def __init__(self, deps):
        self.deps, self.call_id = deps, time.monotonic_ns()


context_object(Injected, lambda context: context.deps)


def cyclic():
    (value := []).append(value)
    return value


def deep():
    return reduce(lambda inner, _: [inner], range(5000), [])


def used_client():
    client = httpx.Client(base_url="http://a.invalid", verify=False)
    client._transport._pool._requests.append("a request")
    return client


def client(url="http://a.invalid"):
    return httpx.Client(base_url=url, verify=False)


SAME = {
    "a float and an int": (lambda: 5.0, lambda: 5),
    "secrets": (lambda: Login(password="a"),) * 2,
    "bytes and a view of them": (lambda: b"a", lambda: memoryview(b"a")),
    "objects with no state": (type("Empty", (), {}),) * 2,
    "plain objects": (lambda: Private(1),) * 2,
    "context objects": (lambda: Injected("alice"),) * 2,
}
NOT_THE_SAME = {
    "other secrets": (lambda: Login(password="a"), lambda: Login(password="b")),
    "other private data": (lambda: Private(1), lambda: Private(2)),
    "other nested data": (lambda: Private(Private("a")), lambda: Private(Private("b"))),
    "other context objects": (lambda: Injected("alice"), lambda: Injected("bob")),
    "other classes": (lambda: Credit(5), lambda: Debit(5)),
    "other nested classes": (lambda: [Credit(Credit(5))], lambda: [Credit(Debit(5))]),
    "other attrs classes": (lambda: attrs.make_class("Lock", [])(), lambda: attrs.make_class("Unlock", [])()),
    "bare objects": (object,) * 2,
    "files": (lambda: io.BytesIO(b"a"),) * 2,
    "generators": (lambda: (each for each in "a"),) * 2,
    "hidden state": (lambda: ElementTree.fromstring("<a/>"),) * 2,
    "cyclic": (cyclic,) * 2,
    "deep": (deep,) * 2,
}


@pytest.mark.parametrize("case", [*SAME, *NOT_THE_SAME])
async def test_only_equal_readable_arguments_are_the_same(store, case):
    @fsm.write
    async def upload(ctx):
        return "done"

    first, second = (make() for make in (SAME | NOT_THE_SAME)[case])
    got = await again_after_a_stop(store, partial(upload, first), partial(upload, ctx=second))
    assert got == ("done" if case in SAME else ("told", None, False))


@pytest.mark.parametrize(("other", "same"), [(client, True), (partial(client, "http://b.invalid"), False)])
async def test_a_clients_address_tells_objects_apart_and_its_pool_does_not(store, other, same):
    async def post(holder):
        return await fsm.write(MethodType(receipt, holder), name="post")(5) and "done"

    got = await again_after_a_stop(store, partial(post, Private(used_client())), partial(post, Private(other())))
    assert (got == "done") == same


async def test_a_closures_own_records_do_not_make_it_another_function(store):
    def tool(sent):
        async def pay():
            sent.append(1)
            return len(sent)

        return fsm.write(pay)

    sent = []
    assert await again_after_a_stop(store, lambda: tool(sent)(), lambda: tool(sent)()) == 1


async def test_one_functions_lookup_does_not_settle_anothers_write(store):
    def tool(provider, lookup):
        async def refund():
            sent.append(provider)
            raise ConnectionError

        return fsm.write(refund, reconcile=lookup)

    sent, chat = [], partial(fsm.Run, conversation="chat", store=store)
    await stopped(chat(), tool("first", None))
    outcome = await stopped(chat(), tool("second", lambda effect: fsm.NotApplied()), by=fsm.EffectUncertain)
    assert "Another function named refund" in str(outcome)
    assert await chat().execute(tool("first", lambda effect: fsm.Applied("receipt"))) == "receipt"
    assert sent == ["first"]


async def test_a_caller_that_gave_up_and_rewords_its_call_sends_nothing_beside_the_first(store):
    sent, entered, reply = [], Flag(), Flag()

    @fsm.write
    async def refund(note):
        sent.append(note)
        entered.set()
        await reply.wait()

    async def answer_once_asked_again():
        await eventually(lambda: len(run._attempt.steps.all) == 2)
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
        (set[int], frozenset([1])),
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


@dataclass
class Person:
    name: str

    def follow(self, other):
        return f"{self.name} follows {other.name}"


@pytest.mark.parametrize("bound", [False, True])
@pytest.mark.parametrize(("who", "whom", "other_arguments"), [("cy", "bob", False), ("ann", "cy", True)])
async def test_self_is_no_argument_and_another_instance_is_one(store, bound, who, whom, other_arguments):
    async def follow(who, whom):
        step = fsm.write(Person(who).follow) if bound else partial(fsm.write(Person.follow), Person(who))
        try:
            return step(Person(whom))
        except fsm.AlreadyApplied as told:
            return "with other arguments" in str(told)

    first, second = partial(follow, "ann", "bob"), partial(follow, who, whom)
    assert await again_after_a_stop(store, first, second) is other_arguments


async def test_two_lambdas_that_call_different_functions_are_not_the_same(store):
    first, second = (fsm.write(each, name="ask") for each in (lambda: min("ab"), lambda: max("ab")))

    async def call(step):
        return step()

    assert await again_after_a_stop(store, partial(call, first), partial(call, second)) == ("told", None, False)


async def test_a_module_in_a_closure_may_be_installed_elsewhere_the_next_time(store):
    def tool(folder):
        (sdk := ModuleType("sdk")).__file__ = folder

        async def pay():
            return sdk.__name__

        return fsm.write(pay)

    assert await again_after_a_stop(store, tool("release-1"), tool("release-2")) == "sdk"
