"""What a live run stores between its writes, and how often."""

import time

import pytest

import agentfsm as fsm
from agentfsm.extension import RunControl
from agentfsm.store.memory import MemoryStore, _Transaction
from tests.runtime.kit import Flag, echo, eventually, hold, running, stopped, think


async def test_a_row_that_is_taken_during_a_slow_commit_is_stored_by_the_next(monkeypatch):
    class Remote(MemoryStore):
        lanes = 1

    committing, moved_on, release, append = Flag(), Flag(), Flag(), _Transaction.append

    def slow_append(tx, run_id, records):
        committing.set()
        moved_on.block()
        append(tx, run_id, records)

    async def agent():
        await think()
        await committing.wait()
        await hold(moved_on, release)

    def stored_steps():
        with store.transaction(write=False) as tx:
            return {record.tool_name for record in tx.journal("job")}

    monkeypatch.setattr(_Transaction, "append", slow_append)
    async with running(fsm.Run(id="job", store=(store := Remote(keeps_runs=True))), agent):
        await moved_on.wait()
        await eventually(lambda: "hold" in stored_steps())
        release.set()


async def test_leases_are_renewed_about_once_a_second_and_no_oftener(monkeypatch):
    times, renew, release = [], _Transaction.renew, Flag()

    def timed_renew(tx, owners, until):
        if "job" in owners:
            times.append(time.monotonic())
        return renew(tx, owners, until)

    monkeypatch.setattr(_Transaction, "renew", timed_renew)
    began = time.monotonic()
    async with running(fsm.Run(id="job", store=MemoryStore(keeps_runs=True)), hold, Flag(), release):
        await eventually(lambda: times)
        release.set()
    assert times[0] - began >= 1


async def test_the_digest_of_a_runs_arguments_is_stored_with_it():
    run = fsm.Run(id="job", store=(store := MemoryStore(keeps_runs=True)))
    RunControl(run).keep_arguments("digest")
    await run.execute(echo)
    with store.transaction(write=False) as tx:
        assert tx.run("job").arguments == "digest"


async def test_whichever_commit_stores_a_run_as_completed_also_clears_its_writes():
    class DiesAfterOneSlowCommit(MemoryStore):
        lanes = 1
        is_slow = False

        def transaction(self, *, write=True, durable=False):
            if self.is_slow and write:
                if committing.done:
                    raise fsm.StoreError("The process is dead.")
                committing.set()
                settled.block()
            return super().transaction()

    class Settling(fsm.Observer):
        def recorded(self, record, step):
            if record.dest == "completed":
                settled.set()

    @fsm.write
    async def book():
        landed.append(True)

    async def agent():
        await book()
        store.is_slow = True
        await think()
        await committing.wait()

    landed, committing, settled, store = [], Flag(), Flag(), DiesAfterOneSlowCommit(keeps_runs=True)
    (first := fsm.Run(id="first", store=store, conversation="chat")).observe(Settling())
    await first.execute(agent)
    store.is_slow = False
    with store.transaction(write=False) as tx:
        assert tx.run("first").state == "completed"
    await fsm.Run(store=store, conversation="chat").execute(book)
    assert len(landed) == 2


async def test_a_run_has_learned_of_a_write_only_if_the_checkpoint_that_says_so_was_stored(monkeypatch):
    def full_disk(tx, run_id, text):
        raise fsm.StoreError("The disk is full.")

    @fsm.write
    async def book():
        if fsm.current_run().id == "first":
            fsm.current_run().cancel()

    async def agent():
        await book()
        await fsm.current_run().checkpoint("booked")

    store = MemoryStore(keeps_runs=True)
    await stopped(fsm.Run(id="first", store=store, conversation="chat"), book)
    monkeypatch.setattr(_Transaction, "put_checkpoint", full_disk)
    with pytest.raises(fsm.StoreError):
        await fsm.Run(id="second", store=store, conversation="chat").execute(agent)
    with store.transaction(write=False) as tx:
        assert tx.run("second").learned == ()
