import gc
import signal
import subprocess
import sys
import weakref

import anyio
import pytest

import agentfsm as fsm
from agentfsm.store.memory import MemoryStore
from tests.runtime.kit import Flag, Stopwatch, echo, hang, hold, statuses, stubborn, until

POLICIES = ["supersede", "queue", "reject"]


@pytest.fixture
async def runs():
    async with fsm.Supervisor() as supervisor:
        yield supervisor


def chat(**options):
    return fsm.Run(conversation="chat", **{"store": MemoryStore(), **options})


async def under_way(runs, run, agent=hang, *args):
    started = Flag()
    runs.start(run, agent, started, *args)
    await started.wait()
    return run


async def test_start_returns_at_once_and_the_run_can_be_found_and_cancelled(runs):
    first, other = await under_way(runs, chat()), await under_way(runs, fsm.Run(conversation="other"))
    assert (runs.get(first.id), runs.get("none")) == (first, None)
    assert (runs.active("chat"), runs.active()) == ([first], [first, other])
    assert runs.cancel(conversation="chat", cause="Stop") == [first]
    assert ((await first.wait()).cause, other.state) == ("Stop", "running_tools")
    assert (runs.cancel(first.id), runs.cancel(other.id)) == ([], [other])
    with pytest.raises(fsm.RunCancelled):
        await runs.result(other)
    assert (runs.get(other.id), runs.active()) == (other, [])


async def test_giving_up_on_a_result_leaves_the_run_alone(runs):
    release = Flag()
    run = await under_way(runs, chat(), hold, release, "answer")
    with anyio.move_on_after(0):
        await runs.result(run)
    release.set()
    assert await runs.result(run) == "answer"


async def test_a_successor_starts_only_after_the_write_and_cleanup_of_the_run_that_it_replaces(runs):
    release, happened = Flag(), []

    @fsm.write
    async def send(started):
        started.set()
        await release.wait()
        happened.append("write")

    old = await under_way(runs, chat(grace=60), send)
    old.on_dispose(lambda: happened.append("cleanup"))
    skipped = runs.start(chat(), happened.append, "skipped")
    new = runs.start(chat(), happened.append, "new")
    assert (await skipped.wait()).cause == "superseded"
    await anyio.wait_all_tasks_blocked()
    release.set()
    await new.wait()
    assert happened == ["write", "cleanup", "new"]
    assert (old.state, old.outcome.cause, old.outcome.resumable) == ("cancelled", "superseded", False)


async def test_queued_runs_go_in_order_and_a_cancelled_one_leaves_at_once(runs):
    release, order = Flag(), []
    await under_way(runs, chat(), hold, release)
    queued = [runs.start(chat(), order.append, number, on_conflict="queue") for number in range(4)]
    queued[0].cancel()
    await anyio.wait_all_tasks_blocked()
    queued[2].stop()
    assert [(await queued[n].wait()).state for n in (0, 2)] == ["cancelled", "completed"]
    await anyio.wait_all_tasks_blocked()
    assert order == []
    release.set()
    await queued[3].wait()
    assert order == [1, 3]


async def test_reject_refuses_a_second_run_unless_the_first_is_stopping(runs):
    first, second = await under_way(runs, chat()), chat()
    with pytest.raises(fsm.ConversationBusy):
        runs.start(second, echo, 2, on_conflict="reject")
    assert (runs.active(), first.state) == ([first], "running_tools")
    first.cancel()
    assert await runs.result(runs.start(second, echo, 2, on_conflict="reject")) == 2


async def test_two_never_take_steps_at_once_whichever_thread_starts_them(runs):
    inside, most, started = [], [], []

    @fsm.write
    async def work(number):
        inside.append(number)
        most.append(len(inside))
        await anyio.sleep(0.002)
        inside.remove(number)

    def send_messages(thread):
        for number in range(15):
            started.append(runs.start(chat(), work, (thread, number), on_conflict=POLICIES[number % 5 > 0]))

    async with anyio.create_task_group() as group:
        for thread in range(4):
            group.start_soon(anyio.to_thread.run_sync, send_messages, thread)
    states = {(await run.wait()).state for run in started}
    assert (max(most), states) == (1, {"completed", "cancelled"})


async def test_what_a_replaced_run_does_late_does_not_reach_its_successor(runs, release):
    late, finish = Flag(), Flag()

    async def deaf(started):
        started.set()
        await stubborn(release)
        try:
            await echo("late step")
        finally:
            fsm.current_run().cancel()
            late.set()
            raise RuntimeError("late error")

    old = await under_way(runs, chat(grace=0.2), deaf)
    new = await under_way(runs, chat(), hold, finish, "answer")
    release.set()
    await late.wait()
    await anyio.wait_all_tasks_blocked()
    assert (runs.active("chat"), old.state) == ([new], "cancelled")
    finish.set()
    assert await runs.result(new) == "answer"
    assert {record.run_id async for record in new.events()} == {new.id}
    assert statuses(new.outcome) == [("hold", "succeeded")]


@pytest.mark.parametrize("policy", POLICIES)
async def test_a_new_message_closes_an_unanswered_step_and_a_late_answer_runs_nothing(runs, release, policy):
    landed = []
    old = chat(grace=60)
    old.on_dispose(release.wait)
    runs.start(old, fsm.write(lambda: landed.append(1), name="refund", approve=True))
    await until(old, lambda record: record.dest == "awaiting_input")
    (question,) = old.waiting
    new = runs.start(chat(), echo, "new", on_conflict=policy)
    await until(old, lambda record: record.dest == "closing")
    assert not old.answer(question.step_id, True)
    await anyio.wait_all_tasks_blocked()
    assert (old.state, new.state) == ("closing", "ready")
    release.set()
    assert await runs.result(new) == "new"
    assert (statuses(old.outcome), landed) == ([("refund", "cancelled")], [])


async def test_closing_stores_every_run_as_resumable_within_grace(runs, release, tmp_path):
    async def deaf(started):
        started.set()
        await stubborn(release)

    with fsm.open_store(tmp_path / "runs.db") as store:
        first = await under_way(runs, chat(store=store, grace=2), deaf)
        queued = runs.start(chat(store=store), echo, on_conflict="queue")
        other = await under_way(runs, fsm.Run(store=store))
        watch = Stopwatch()
        outcomes = await runs.aclose()
        assert watch.within(2)
        assert [o.run_id for o in outcomes] == [first.id, queued.id, other.id]
        assert {(o.state, o.cause, o.stored, o.resumable) for o in outcomes} == {("cancelled", "shutdown", True, True)}
        assert outcomes[0].still_running == ("deaf",)
        release.set()
        assert await fsm.Run.resume(queued.id, store=store).execute(echo, "resumed") == "resumed"
    with pytest.raises(fsm.SupervisorClosed):
        runs.start(chat(), echo)


async def test_a_cancelled_block_still_waits_for_its_runs():
    with anyio.CancelScope() as scope:
        async with fsm.Supervisor() as runs:
            run = await under_way(runs, chat())
            scope.cancel()
            await anyio.sleep_forever()
    assert run.outcome.cause == "shutdown"


async def test_ended_runs_are_let_go():
    async with fsm.Supervisor(keep=3) as runs:
        seen = []
        for number in range(10):
            seen.append(weakref.ref(runs.start(fsm.Run(conversation=str(number)), echo)))
            await seen[-1]().wait()
        await anyio.wait_all_tasks_blocked()
        gc.collect()
        assert [run() is not None for run in seen] == [False] * 7 + [True] * 3


async def test_a_failure_is_logged_without_its_text(runs, caplog):
    async def agent():
        raise KeyError("a secret")

    with pytest.raises(KeyError):
        await runs.result(runs.start(chat(), agent))
    await anyio.wait_all_tasks_blocked()
    assert f"failed with KeyError at {__file__}" in caplog.text
    assert "secret" not in caplog.text


async def test_a_mistake_is_refused_before_it_replaces_anything(runs):
    run = await under_way(runs, chat())
    with pytest.raises(fsm.RunExists):
        runs.start(chat(id=run.id), echo)
    with pytest.raises(TypeError, match="the agent and its arguments"):
        runs.start(chat(), "agent")
    with pytest.raises(ValueError, match="on_conflict"):
        runs.start(chat(), echo, on_conflict="replace")
    with pytest.raises(ValueError, match="child"):
        await chat().execute(lambda: runs.start(fsm.Run(), echo))
    with pytest.raises(TypeError, match="id or conversation"):
        runs.cancel()
    for mistake, words in [
        (lambda: runs.start(chat(), lambda: None, "a secret"), r"called as <lambda>\(str\): too many"),
        (lambda: runs.start(chat(), lambda: (yield)), "yields"),
        (lambda: runs.cancel(run), "id must be a string"),
        (lambda: runs.cancel(conversation=7), "conversation must be a string"),
    ]:
        with pytest.raises(TypeError, match=words):
            mistake()
    with pytest.raises(TypeError, match="Give result the run"):
        await runs.result(run.id)
    with pytest.raises(RuntimeError, match="async with"):
        fsm.Supervisor().start(chat(), echo)
    assert run.state == "running_tools"


async def test_signal_handlers_are_put_back():
    before = signal.getsignal(signal.SIGTERM)
    async with fsm.Supervisor():
        assert signal.getsignal(signal.SIGTERM) != before
    assert signal.getsignal(signal.SIGTERM) == before


WORKER = """
import sys, anyio, agentfsm as fsm

@fsm.read
async def hang():
    print(flush=True)
    await anyio.sleep_forever()

async def main():
    async with fsm.Supervisor() as runs:
        runs.start(fsm.Run(id="job", store=fsm.open_store(sys.argv[1])), hang)
        await anyio.sleep_forever()

anyio.run(main, backend=sys.argv[2])
"""


SIGNALLED_ON_ANOTHER_THREAD = """
import signal, sys, threading, time, anyio, agentfsm as fsm

def once_the_loop_is_asleep():
    while sys._current_frames()[threading.main_thread().ident].f_code.co_name not in ("select", "get_events"):
        time.sleep(0.01)
    signal.pthread_kill(threading.get_ident(), signal.SIGTERM)

async def main():
    async with fsm.Supervisor():
        threading.Thread(target=once_the_loop_is_asleep).start()
        await anyio.sleep_forever()

anyio.run(main, backend=sys.argv[1])
"""


def test_a_signal_that_does_not_wake_the_loop_still_ends_the_process(anyio_backend):
    ended = subprocess.run([sys.executable, "-c", SIGNALLED_ON_ANOTHER_THREAD, anyio_backend], timeout=20)
    assert ended.returncode == -signal.SIGTERM


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_stores_the_runs_and_then_ends_the_process(tmp_path, anyio_backend, number):
    command = [sys.executable, "-c", WORKER, tmp_path / "runs.db", anyio_backend]
    # A shell starts background jobs with SIGINT ignored, and children inherit that.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen(command, stdout=subprocess.PIPE) as worker:
        signal.signal(signal.SIGINT, before)
        worker.stdout.readline()
        worker.send_signal(number)
        assert worker.wait() == -number
    with fsm.open_store(tmp_path / "runs.db") as store:
        with store.transaction(write=False) as tx:
            assert tx.run("job").state == "cancelled"
        assert fsm.Run.resume("job", store=store).execute_sync(lambda: "resumed") == "resumed"


async def test_a_supervisor_that_has_closed_can_be_opened_again():
    supervisor = fsm.Supervisor()
    for value in (1, 2):
        async with supervisor:
            assert await supervisor.result(supervisor.start(fsm.Run(), echo, value)) == value


async def test_a_supervisor_works_off_the_main_thread(anyio_backend):
    async def serve():
        async with fsm.Supervisor() as supervisor:
            return await supervisor.result(supervisor.start(fsm.Run(), echo, "served"))

    assert await anyio.to_thread.run_sync(lambda: anyio.run(serve, backend=anyio_backend)) == "served"


async def test_closing_waits_for_a_run_that_began_after_the_supervisor_had_been_idle(runs):
    await runs.result(runs.start(fsm.Run(), echo))
    await anyio.wait_all_tasks_blocked()
    await under_way(runs, fsm.Run())
    assert [outcome.state for outcome in await runs.aclose()] == ["cancelled"]
