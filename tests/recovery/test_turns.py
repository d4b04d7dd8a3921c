"""Supervisors that share a store: in one process where the order must be exact, and in several where it must hold."""

import subprocess
import sys
from contextlib import contextmanager

import anyio
import pytest
from attrs import evolve

import agentfsm as fsm
from agentfsm.store.protocol import StoredRun
from tests.runtime.kit import Flag, echo, eventually, hang, hold
from tests.store.conftest import POSTGRES, locate
from tests.store.rows import get, put


@pytest.fixture(params=["sqlite", POSTGRES])
def location(request, tmp_path):
    return locate(request, tmp_path)


@pytest.fixture
def release():
    flag = Flag()
    yield flag
    flag.set()


@pytest.fixture
def store(location):
    with fsm.open_store(location) as opened:
        yield opened


@pytest.fixture
async def workers():
    async with fsm.Supervisor() as one, fsm.Supervisor() as two, fsm.Supervisor(supersede_waiting=False) as patient:
        yield one, two, patient


def chat(store, **options):
    return fsm.Run(conversation="chat", store=store, **options)


async def under_way(runs, run, agent=hang, *args):
    runs.start(run, agent, started := Flag(), *args)
    await started.wait()
    return run


async def test_a_redelivered_id_is_refused_before_it_replaces_anything(workers, store):
    one, two, _ = workers
    await one.result(one.start(chat(store, id="old"), echo))
    live = await under_way(one, chat(store, id="live"))
    one.start(chat(store, id="queued"), echo, on_conflict="queue")
    for runs, id in [(one, "old"), (two, "old"), (two, "live"), (two, "queued")]:
        with pytest.raises(fsm.RunExists):
            runs.start(chat(store, id=id), echo)
    with pytest.raises(fsm.RunExists):
        two.start(fsm.Run(id="old", store=store), echo)
    assert (live.state, get(store, "cancels", ["live", "queued"])) == ("running_tools", {})


async def test_the_newest_supersedes_the_running_and_the_queued_after_their_cleanups(workers, store, release):
    one, two, three = workers
    order, closing = [], Flag()
    first = await under_way(one, chat(store, grace=60))

    @first.on_dispose
    async def clean_up():
        closing.set()
        await release.wait()
        order.append("cleanup")

    second = two.start(chat(store), order.append, "second")
    await closing.wait()
    third = three.start(chat(store), order.append, "third")
    assert (await second.wait()).cause == "superseded"
    release.set()
    await third.wait()
    assert (order, first.outcome.cause, first.outcome.resumable) == (["cleanup", "third"], "superseded", False)


async def test_queued_runs_go_in_order_and_a_cancel_by_id_takes_one_out(workers, store, release):
    order = []
    await under_way(workers[0], chat(store), hold, release)
    queued = [workers[n % 3].start(chat(store), order.append, n, on_conflict="queue") for n in range(5)]
    fsm.cancel(queued[1].id, store=store)
    assert ((await queued[1].wait()).state, order) == ("cancelled", [])
    release.set()
    await queued[-1].wait()
    assert (order, get(store, "tickets", "chat")) == ([0, 2, 3, 4], [])


async def test_reject_refuses_a_second_run_unless_the_first_is_stopping(workers, store):
    one, two, _ = workers
    first, second = await under_way(one, chat(store)), chat(store)
    with pytest.raises(fsm.ConversationBusy):
        two.start(second, echo, 2, on_conflict="reject")
    fsm.cancel(first.id, store=store)
    assert await two.result(two.start(second, echo, 2, on_conflict="reject")) == 2


@pytest.mark.parametrize("elsewhere", [False, True])
async def test_a_run_that_awaits_an_answer_is_superseded_unless_that_is_turned_off(workers, store, elsewhere):
    one, two, patient = workers
    refund = fsm.write(lambda: "refunded", name="refund", approve=True)
    home = one if elsewhere else patient
    asking = home.start(chat(store), refund)
    await eventually(lambda: fsm.questions(store))
    with pytest.raises(fsm.ConversationBusy):
        patient.start(chat(store), echo, on_conflict="reject")
    replaced, queued = patient.start(chat(store), echo), patient.start(chat(store), refund)
    assert (await replaced.wait()).cause == "superseded"
    assert fsm.answer(fsm.questions(store)[0].id, True, store=store)
    assert await home.result(asking) == "refunded"
    await eventually(lambda: fsm.questions(store))
    assert await two.result(two.start(chat(store), echo, "new", on_conflict="reject")) == "new"
    assert (await queued.wait()).cause == "superseded"


async def test_a_run_that_gets_an_owner_just_before_ours_is_still_waited_for(workers, store):
    started = []
    run = workers[0].start(chat(store), started.append, 1)
    put(store, rival := StoredRun(id="rival", conversation="chat", owner="x", lease_until=1e12))
    await anyio.sleep(0.2)
    assert started == []
    put(store, evolve(rival, lease_until=0))
    assert ((await run.wait()).state, get(store, "run", "rival").stop_reason) == ("completed", "owner_lost")


WORKER = """
import os, sys, anyio, agentfsm as fsm

@fsm.write
async def work(seconds):
    print("working", flush=True)
    await anyio.sleep(seconds)

async def agent(seconds):
    os.mkdir(sys.argv[2])  # It fails unless every earlier run has made its last cleanup.
    fsm.current_run().on_dispose(lambda: os.rmdir(sys.argv[2]))
    try:
        await work(seconds)
    except fsm.AlreadyApplied:
        pass

async def main():
    store = fsm.open_store(sys.argv[1])
    async with fsm.Supervisor() as runs:
        print("ready", flush=True)
        started = []
        for policy, seconds in map(str.split, input().split(",")):
            try:
                run = fsm.Run(conversation="chat", store=store)
                started.append(runs.start(run, agent, float(seconds), on_conflict=policy))
            except fsm.ConversationBusy:
                pass
            await anyio.sleep(0.03)
        print("started", flush=True)
        print(*[(await run.wait()).state for run in started])

anyio.run(main)
"""


@contextmanager
def processes(count, place, mark):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    children = [subprocess.Popen([sys.executable, "-c", WORKER, place, mark], **pipes) for _ in range(count)]
    try:
        assert [child.stdout.readline() for child in children] == ["ready\n"] * count
        yield children
    finally:
        for child in children:
            child.kill()
            child.communicate()


def test_workers_never_overlap_in_a_conversation(location, tmp_path):
    policies = ["queue", "queue", "supersede", "reject", "queue"] * 3 + ["queue"] * 3
    with processes(3, location, tmp_path / "mark") as children:
        for number, child in enumerate(children):
            print(",".join(f"{p} 0.0{number + 1}{n:02}" for n, p in enumerate(policies)), file=child.stdin, flush=True)
        output = [child.stdout.read().split() for child in children]
    words = [word for each in output for word in each]
    assert set(words) - {"started", "cancelled"} == {"working", "completed"} and words.count("working") >= 3


async def test_a_dead_workers_run_and_queue_hold_the_conversation_only_for_a_lease(workers, store, location, tmp_path):
    with processes(1, location, tmp_path / "mark") as [child]:
        print("queue 600,queue 0", file=child.stdin, flush=True)
        assert {child.stdout.readline(), child.stdout.readline()} == {"working\n", "started\n"}
        run = workers[0].start(chat(store), fsm.uncertain, store, on_conflict="queue")
        [dead] = get(store, "runs", limit=9)
    [doubt] = await workers[0].result(run)
    assert (doubt.run_id, get(store, "run", dead.id).stop_reason) == (dead.id, "owner_lost")
