"""The shortest forms of the histories in which the random search, or a reader, has found a wrong write."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import anyio
import pytest

import agentfsm as fsm
from tests.runtime.kit import Flag, together


@pytest.fixture(params=[":memory:", "runs.db"])
def store(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with fsm.open_store(request.param) as store:
        yield store


@pytest.fixture
def chat(store):
    return partial(fsm.Run, conversation="chat", store=store)


def stop_after(run, *calls):
    def agent():
        for call in calls:
            with suppress(fsm.AlreadyApplied):
                call()
        run.cancel(resumable=True)

    with pytest.raises(fsm.RunStopped):
        run.execute_sync(agent)


@pytest.mark.parametrize("learned", ["sent it", "was given it", "was told of it"])
def test_a_resume_that_completes_frees_the_writes_from_before_its_checkpoint(chat, store, learned):
    sent, run = [], chat()
    book = fsm.write(lambda room: sent.append(room), name="book")
    if learned != "sent it":
        stop_after(chat(), partial(book, 1))
    stop_after(run, partial(book, 2 if learned == "was told of it" else 1), partial(run.checkpoint_sync, "booked"))
    fsm.Run.resume(run.id, store=store).execute_sync(str)
    chat().execute_sync(book, 1)
    assert sent == [1, 1]


def test_a_resend_may_undo_a_write_which_is_then_not_replayed(chat):
    landed, network = [], iter(["down", "up"])
    book = fsm.write(lambda: landed.append("book"), name="book")

    @fsm.write(idempotent=True)
    def cancel():
        if next(network) == "down":
            fsm.current_run().cancel()
            raise ConnectionError
        landed.append("cancel")

    stop_after(chat(), cancel)
    stop_after(chat(), book)
    stop_after(chat(), cancel)
    with pytest.raises(fsm.AlreadyApplied):
        chat().execute_sync(book)
    assert landed == ["book", "cancel"]


def test_a_call_on_another_object_does_not_use_up_a_lost_writes_answer(chat):
    charged, told = [], []

    @dataclass
    class Card:
        owner: str

        @fsm.write
        def charge(self, cents):
            charged.append(self.owner)
            return f"receipt of {self.owner}"

    def agent():
        for owner in ("bob", "bob", "ann", "ann"):
            try:
                Card(owner).charge(5)
            except fsm.AlreadyApplied as error:
                told.append((owner, error.result))
                error.acknowledge()

    stop_after(chat(), partial(Card("ann").charge, 5))
    chat().execute_sync(agent)
    assert (told, charged) == ([("bob", None), ("ann", "receipt of ann")], ["ann", "bob", "ann"])


async def test_a_call_goes_on_when_the_write_that_it_waits_for_is_declined_and_forgotten():
    """The default store forgets a declined write as soon as its run ends."""
    sending = Flag()

    @fsm.write
    async def charge(card):
        if card == "expired":
            sending.set()
            await anyio.sleep(0.05)
            raise fsm.NotApplied
        return "charged"

    async def first():
        with suppress(fsm.NotApplied):
            await fsm.Run(conversation="two at once").execute(charge, "expired")

    async def second():
        await sending.wait()
        return await fsm.Run(conversation="two at once", deadline=5).execute(charge, "valid")

    assert await together(first, second) == [None, "charged"]
