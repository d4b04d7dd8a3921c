"""Safeguards that a second one hides on most days. Each test leaves only the first in the way."""

import sys
from contextlib import suppress

import anyio
import pytest
from attrs import evolve

import agentfsm as fsm
from agentfsm.concurrency.lock import RunLock
from agentfsm.extension import ToolCall
from agentfsm.machine.effects import VOID
from agentfsm.store import operations
from agentfsm.store.pruning import prune
from agentfsm.testing import VirtualClock
from tests.runtime.kit import Flag, running, stubborn


@pytest.fixture
def store():
    return fsm.open_store(":memory:")


def take_over(store, run):
    """Another process finds the lease lapsed, and resumes the run."""
    with store.transaction() as tx:
        tx.put_run(evolve(tx.run(run.id), lease_until=0.0))
        operations.resume(tx, run.id, "the new owner's token")


@pytest.mark.parametrize("act", ["write", "checkpoint", "finish"])
def test_an_old_owner_that_still_trusts_its_lease_is_fenced_off(store, act):
    run, sent = fsm.Run(store=store), []

    def agent():
        take_over(store, run)
        {"write": fsm.write(sent.append), "checkpoint": run.checkpoint_sync, "finish": str}[act]("stale")

    with suppress(fsm.RunStopped):
        run.execute_sync(agent)
    assert not sent and not run.outcome.stored
    with store.transaction(write=False) as tx:
        assert (tx.run(run.id).owner, tx.checkpoint(run.id)) == ("the new owner's token", None)


@pytest.mark.parametrize(
    "inside", [lambda call: call(), lambda call: fsm.Run().execute_sync(call)], ids=["it", "child"]
)
def test_a_read_that_began_a_write_is_called_once(inside):
    """A second try would be answered from the ledger, unless its write had other arguments or another subject."""
    sent = []

    @fsm.read(retries=3)
    def careless():
        inside(lambda: fsm.write(sent.append, subject=str)(len(sent)))
        raise ConnectionError

    with pytest.raises(ConnectionError):
        fsm.Run().execute_sync(careless)
    assert sent == [0]


def test_a_posted_cancel_runs_before_whoever_enters_the_lock_next():
    lock, order = RunLock(), []

    def enter_as_soon_as_it_is_free(frame, event, function):
        if event == "c_return" and function.__name__ == "release":
            sys.setprofile(None)
            with lock:
                order.append("step")

    with lock:
        lock.post(lambda: order.append("cancel"))
        sys.setprofile(enter_as_soon_as_it_is_free)
    assert order == ["cancel", "step"]


@pytest.mark.parametrize("reason", ["cancel", "stop", "lease"])
def test_no_write_is_sent_again_after_a_stop_or_past_the_lease(store, reason):
    sent = []

    @fsm.write(idempotent=True)
    def refund():
        sent.append(fsm.current_step().idempotency_key)
        if reason == "lease":
            take_over(store, run)
            clock.skipped += operations.LEASE  # The process has slept, and no timer has rung yet.
        else:
            getattr(run, reason)()
        raise ConnectionError

    with VirtualClock() as clock, pytest.raises(fsm.EffectUncertain):
        (run := fsm.Run(store=store)).execute_sync(refund)
    assert len(sent) == 1


async def test_a_child_that_needs_all_of_its_grace_ends_before_its_parent_gives_up_on_it():
    started, release = Flag(), Flag()

    async def child():
        fsm.current_run().on_dispose(release.block)
        started.set()
        await stubborn(release)

    async def parent():
        await fsm.Run(id="child").execute(child)

    with VirtualClock() as clock:
        async with running(run := fsm.Run(id="parent", grace=1000), parent):
            await started.wait()
            run.cancel()
            while run.outcome is None:
                await anyio.sleep(0.01)
                clock.advance_to_next_timer()
    release.set()
    rows = [(record.run_id, record.trigger) async for record in run.events()]
    assert rows.index(("child", "settle")) < rows.index(("parent", "quiesced"))


async def test_a_run_that_loses_its_lease_while_it_stops_ends_once(store):
    ends, started, release = [], Flag(), Flag()

    class Ends(fsm.Observer):
        def run_ended(self, run):
            ends.append(run.state)

    async def agent():
        started.set()
        await stubborn(release)

    (run := fsm.Run(store=store, grace=0.3)).observe(Ends())
    async with running(run, agent):
        await started.wait()
        take_over(store, run)
        run.cancel()
    release.set()
    await anyio.sleep(0.1)
    assert ends == ["cancelled"]
    assert [record.trigger async for record in run.events()].count("owner_lost") >= 1


def change_write(store, run_id, **changes):
    with store.transaction() as tx:
        (effect,) = tx.effects_of(run_id)
        tx.put_effect(evolve(effect, **changes))


def test_a_resume_that_stops_while_another_run_looks_its_write_up_still_reports_it(store):
    refund = fsm.write(divmod)
    with pytest.raises(fsm.EffectUncertain):
        fsm.Run(id="job", store=store).execute_sync(refund, 1, 0)
    change_write(store, "job", status=fsm.EffectStatus.IN_FLIGHT, holder="another run")
    with pytest.raises(fsm.EffectUncertain):
        fsm.Run.resume("job", store=store, deadline=0.2).execute_sync(refund, 1, 0)


def test_a_lost_write_that_is_undone_after_it_was_read_is_not_replayed(store):
    sent = []
    book = fsm.write(lambda room: sent.append(room), name="book")

    def resumed():
        with pytest.raises(fsm.AlreadyApplied):
            book(2)
        change_write(store, "job", status=fsm.EffectStatus.COMPENSATED, cleared=VOID)
        book(1)

    with pytest.raises(ZeroDivisionError):
        fsm.Run(id="job", store=store).execute_sync(lambda: book(1) or 1 / 0)
    fsm.Run.resume("job", store=store).execute_sync(resumed)
    assert sent == [1, 1]


def test_prune_leaves_a_write_whose_key_was_reused_after_it_was_listed(store, monkeypatch):
    listed = fsm.Effect(idempotency_key="key", tool_name="refund", status=fsm.EffectStatus.NOT_APPLIED, cleared=VOID)
    with store.transaction() as tx:
        tx.put_effect(evolve(listed, status=fsm.EffectStatus.IN_FLIGHT, cleared=None))
    monkeypatch.setattr(type(tx), "old_effects", lambda tx, before, after_key, limit: [] if after_key else [listed])
    assert prune(store, 4e9).effects == 0


def test_a_call_is_sent_if_its_twin_in_the_same_reply_was_declined():
    answers, reply = [fsm.NotApplied(), "charged"], object()

    @fsm.write
    def charge():
        if isinstance(answer := answers.pop(0), Exception):
            raise answer
        return answer

    def agent():
        with ToolCall("call_1", reply=reply).serving(), pytest.raises(fsm.NotApplied):
            charge()
        with ToolCall("call_2", reply=reply).serving():
            return charge()

    assert fsm.Run(deadline=5).execute_sync(agent) == "charged"
