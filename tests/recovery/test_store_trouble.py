"""A store that is locked, slow or full stops no loop, breaks no bound, and lets nothing be sent unrecorded."""

import sqlite3
import threading
import time
from contextlib import closing, contextmanager

import anyio
import httpx
import pytest

import agentfsm as fsm
from agentfsm.store.sqlite import SqliteStore
from tests.recovery.shop import ANSWER
from tests.runtime.kit import Flag, echo, eventually, hang, running


class Turnstile(SqliteStore):
    """While it is shut, transactions that write wait before they begin."""

    def __init__(self, path):
        self.open, self.waited, self.commits = threading.Event(), threading.Event(), 0
        self.most_commits, self.committed = float("inf"), lambda tx: None
        self.open.set()
        super().__init__(path)

    @contextmanager
    def transaction(self, *, write=True, durable=False):
        if write:
            if not self.open.is_set():
                self.waited.set()
                self.open.wait()
            self.commits += 1
            if self.commits > self.most_commits:
                raise fsm.StoreError("The process is as good as dead.")
        with super().transaction(write=write, durable=durable) as tx:
            yield tx
            self.committed(tx)


@pytest.fixture
def slow(shop):
    with Turnstile(shop.path) as store:
        yield store
        store.open.set()


@pytest.fixture
def rival(shop):
    with closing(sqlite3.connect(shop.path, isolation_level=None, timeout=30, check_same_thread=False)) as connection:
        yield connection


@pytest.fixture
def refund(shop):
    @fsm.write
    async def refund():
        async with httpx.AsyncClient(base_url=shop.payments.url, verify=False, trust_env=False) as client:
            return (await client.post("/refunds", json={"order_id": "42", "cents": 1})).json()

    return refund


async def test_the_loop_goes_on_while_a_write_waits_for_the_lock(shop, rival, refund):
    async def agent():
        await anyio.to_thread.run_sync(rival.execute, "BEGIN IMMEDIATE")
        async with anyio.create_task_group() as group:
            group.start_soon(refund)
            await anyio.sleep(0.3)
            assert not shop.payments.keys
            rival.rollback()  # Only a loop that is free gets here.

    await fsm.Run(store=shop.store).execute(agent)
    assert len(shop.payments.refunds) == 1


@pytest.mark.parametrize("locked", ["from the start", "before the write"])
async def test_a_stop_keeps_to_its_grace_though_the_store_stays_locked(shop, rival, refund, locked):
    async def agent():
        await anyio.to_thread.run_sync(rival.execute, "BEGIN IMMEDIATE")
        threading.Timer(0.1, run.cancel).start()
        await refund()

    run = fsm.Run(store=shop.store, grace=0.2, deadline=0.1 if locked == "from the start" else None)
    if locked == "from the start":
        rival.execute("BEGIN IMMEDIATE")
    with anyio.fail_after(5), pytest.raises(fsm.RunStopped) as stopped:  # The store is tried for 10 s.
        await run.execute(agent)

    assert (stopped.value.outcome.stored, stopped.value.outcome.resumable) == (False, False)
    rival.rollback()
    with anyio.fail_after(30):
        while not run.outcome.stored:
            await anyio.sleep(0.01)
    assert shop.stored("run", run.id).state == stopped.value.outcome.state
    assert not shop.payments.keys
    assert not fsm.uncertain(shop.store)


def test_commits_do_not_pile_up_behind_a_slow_one(slow):
    think = fsm.model(time.sleep)

    def agent():
        slow.open.clear()
        slow.commits = 0
        for _ in range(20):
            think(0.025)
        slow.open.set()

    run = fsm.Run(store=slow)
    run.execute_sync(agent)
    assert run.outcome.stored
    assert slow.commits < 10


def test_a_cancel_by_id_does_not_wait_for_a_slow_renewal(shop, slow):
    def agent():
        slow.open.clear()
        assert slow.waited.wait(30)  # With no step there is nothing to commit but the lease.
        fsm.cancel("job", store=shop.store)
        slow.open.wait()

    with pytest.raises(fsm.RunCancelled):
        fsm.Run(id="job", store=slow, grace=0.1, deadline=10).execute_sync(agent)


def test_no_commit_ends_a_run_without_the_verdicts_on_its_writes(shop, slow):
    """A resume would wait for ever for a write that its own run seems to have in flight."""

    class LastGasp(fsm.Observer):
        def recorded(self, record, step):
            if record.trigger == "settle":
                slow.most_commits = slow.commits + 1
                slow.open.set()

    @fsm.write
    def pay():
        slow.open.clear()
        assert slow.waited.wait(30)
        run.cancel(resumable=True)

    run = fsm.Run(id="job", store=slow)
    run.observe(LastGasp())
    with pytest.raises(fsm.RunCancelled):
        run.execute_sync(pay)

    [effect] = shop.stored("effects_of")
    assert shop.stored("run").owner is not None or effect.status == "confirmed"


def test_a_full_disk_sends_nothing_before_the_intent_and_repeats_nothing_after_it(shop):
    ending = shop.start(fill_at="before the intent").ending()
    assert (ending.state, ending.error, ending.stored) == ("failed", "StoreError", False)
    assert str(shop.path) in ending.message
    assert not shop.payments.keys
    assert shop.stored("effects_of") == []

    full = shop.start(id="other", fill_at="before the result is stored")
    assert full.ending().stored is False
    resumed = [shop.start(resume=True, id="other"), shop.start(resume=True)]
    assert [worker.ending().answer for worker in resumed] == [ANSWER, ANSWER.replace("re_1", "re_2")]
    assert len(shop.payments.keys) == 2


class Deaf(SqliteStore):
    """It has no news of cancels, and notes who asks for them."""

    def __init__(self, path):
        self.listeners = set()
        super().__init__(path)

    def await_cancels(self, timeout):
        self.listeners.add(threading.current_thread())
        time.sleep(1)
        return False


async def test_no_write_goes_out_after_a_cancel_by_id_has_returned(shop, refund):
    async def agent():
        fsm.cancel("job", store=shop.store)
        await refund()

    with Deaf(shop.path) as store, pytest.raises(fsm.RunCancelled):
        await fsm.Run(id="job", store=store).execute(agent)
    assert not shop.payments.keys
    assert not fsm.uncertain(shop.store)


async def test_the_runs_of_a_process_share_one_watcher(shop):
    async def agent():
        started.append(None)
        await anyio.sleep_forever()

    async def cancelled(run):
        with pytest.raises(fsm.RunCancelled):
            await run.execute(agent)

    started = []
    with Deaf(shop.path) as store:
        runs = [fsm.Run(store=store) for _ in range(20)]
        async with anyio.create_task_group() as group:
            for run in runs:
                group.start_soon(cancelled, run)
            while len(started) < len(runs):
                await anyio.sleep(0.01)
            for run in runs:
                fsm.cancel(run.id, store=shop.store)
    assert len(store.listeners) == 1


async def test_checkpoints_are_stored_in_order_on_a_store_with_many_lanes(shop, slow):
    async def save(number):
        asked.append(number)
        await run.checkpoint(number)

    async def agent():
        slow.open.clear()
        async with anyio.create_task_group() as group:
            for number in range(40):
                group.start_soon(save, number)
            await anyio.wait_all_tasks_blocked()
            slow.open.set()

    slow.lanes, asked, stored = 8, [], []
    slow.committed = lambda tx: stored.append(tx.checkpoint("job"))
    run = fsm.Run(id="job", store=slow)
    await run.execute(agent)
    assert [int(text) for text in dict.fromkeys(stored) if text] == asked


def test_a_run_that_only_waits_makes_no_commits(slow):
    fsm.Run(store=slow).execute_sync(fsm.read(time.sleep), 0.5)
    assert slow.commits < 10


async def test_an_answer_reaches_its_step_as_it_was_given_though_the_watcher_reads_it_first(slow):
    run, transaction = fsm.Run(store=slow), slow.transaction

    @fsm.read
    async def pick():
        return await fsm.current_step().wait_for_answer("Which seat?")

    @contextmanager
    def slow_to_return(**options):
        with transaction(**options) as tx:
            yield tx
        if threading.current_thread() is threading.main_thread():
            time.sleep(1.2)  # The watcher reads the store at least once a second.

    async with running(run, pick) as ending:
        await eventually(lambda: fsm.questions(slow))
        slow.transaction = slow_to_return
        assert run.answer(run.waiting[0].step_id, (12, "A"))
    assert ending.value == (12, "A")


async def test_a_record_that_is_made_during_a_commit_is_stored_without_waiting_for_the_next_step(shop, slow):
    def record_more(tx):
        if tx.journal("job") and not took_step.done:
            took_step.set()
            hanging.block()

    async def agent():
        await echo()
        await took_step.wait()
        await hang(hanging)

    run, took_step, hanging, slow.committed = fsm.Run(id="job", store=slow), Flag(), Flag(), record_more
    async with running(run, agent):
        await eventually(lambda: "hang" in [record.tool_name for record in shop.stored("journal")])
        run.cancel()
