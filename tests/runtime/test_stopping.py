"""Hard stops, and the bound on ending."""

import asyncio
import contextlib
import os
import signal
import sys
import threading
import time
from contextvars import copy_context

import anyio
import openai
import pytest

import agentfsm as fsm
from agentfsm.extension import RunControl
from agentfsm.testing import VirtualClock
from examples.loopback import Reply, ScriptedModel
from tests.runtime.kit import (
    Flag,
    Stopwatch,
    echo,
    eventually,
    hang,
    running,
    statuses,
    stopped,
    stubborn,
    think,
    together,
)


def from_task(run, cause):
    run.cancel(cause)


def from_thread(run, cause):
    threading.Thread(target=run.cancel, args=(cause,)).start()


def from_signal(run, cause):
    def handler(*_):
        signal.signal(signal.SIGUSR1, previous)
        run.cancel(cause)

    previous = signal.signal(signal.SIGUSR1, handler)
    # From a thread, so that it arrives while the loop sleeps.
    threading.Timer(0.02, signal.pthread_kill, (threading.main_thread().ident, signal.SIGUSR1)).start()


@pytest.mark.parametrize("cancel", [from_task, from_thread, from_signal])
async def test_a_cancel_interrupts_a_slow_read(cancel):
    run, started, cause, unwound = fsm.Run(grace=60), Flag(), object(), []

    async def agent():
        await think()
        try:
            await hang(started)
        finally:
            unwound.append("agent")
        await echo()

    async with running(run, agent) as ending:
        await started.wait()
        watch = Stopwatch()
        cancel(run, cause)
    assert watch.within(1)
    assert isinstance(ending.error, fsm.RunCancelled)
    outcome = ending.error.outcome
    assert (outcome.state, outcome.stop_reason, outcome.still_running) == ("cancelled", "cancel", ())
    assert outcome.cause is cause
    assert statuses(outcome) == [("think", "succeeded"), ("hang", "cancelled")]
    assert unwound == ["agent"]


@pytest.mark.parametrize("cancel", [from_task, from_thread, from_signal])
async def test_a_cancel_closes_the_connection_of_a_model_request(cancel):
    with ScriptedModel([Reply("never", stall="before")]) as server:
        client = openai.AsyncOpenAI(base_url=server.openai_url, api_key="none", max_retries=0)
        ask, run = fsm.model(client.chat.completions.create), fsm.Run()
        run.on_dispose(client.close)

        async def agent():
            await ask(model="scripted", messages=[{"role": "user", "content": "hello"}])

        async with running(run, agent):
            await server.held.reached()
            cancel(run, None)
        await server.hung_up.reached()
    assert statuses(run.outcome) == [("create", "cancelled")]
    assert run.outcome.usage.total_tokens is None


async def test_a_cancel_before_the_start_never_calls_the_agent():
    run, called = fsm.Run(), []
    run.on_dispose(lambda: called.append("cleanup"))
    run.cancel("early")
    run.cancel("later")
    outcome = await stopped(run, lambda: called.append("agent"), by=fsm.RunCancelled)
    assert (outcome.cause, called) == ("early", ["cleanup"])


async def test_a_cancel_after_the_agent_has_returned_changes_nothing():
    run = fsm.Run()
    run.on_dispose(run.cancel)
    assert await run.execute(think) == "thought"
    run.cancel()
    assert (run.state, run.outcome.stop_reason) == ("completed", "finish")


async def test_a_cancel_as_a_step_returns_keeps_its_result_and_refuses_the_next():
    run, called = fsm.Run(), []

    @fsm.read
    async def last():
        fsm.current_run().cancel()
        return "kept"

    async def agent():
        try:
            await last()
        finally:
            await fsm.read(called.append, name="next")("next")

    outcome = await stopped(run, agent, by=fsm.RunCancelled)
    assert statuses(outcome) == [("last", "succeeded"), ("next", "skipped")]
    assert (outcome.steps[0].result, called) == ("kept", [])


async def test_an_agent_that_swallows_the_cancel_is_still_cancelled():
    run, started = fsm.Run(), Flag()

    async def agent():
        try:
            await hang(started)
        except BaseException:
            return "all is well"

    async with running(run, agent) as ending:
        await started.wait()
        run.cancel()
    assert isinstance(ending.error, fsm.RunCancelled)


async def test_a_refusal_passes_through_except_exception():
    run, caught = fsm.Run(), []

    def agent():
        run.cancel()
        try:
            fsm.read(lambda: None)()
        except Exception:
            caught.append("exception")
        except BaseException as error:
            caught.append(type(error))

    await stopped(run, agent, by=fsm.RunCancelled)
    assert caught == [fsm.Refused]


async def test_the_first_reason_wins():
    run = fsm.Run(deadline=0.05)

    async def agent():
        try:
            await hang()
        finally:
            run.cancel()
            run.stop()
            raise ValueError

    outcome = await stopped(run, agent, by=fsm.RunTimedOut)
    assert (outcome.state, outcome.stop_reason) == ("timed_out", "deadline")


async def test_the_guard_reads_the_clock_however_late_the_timer_is():
    run = fsm.Run(deadline=0.3)

    async def agent():
        run._attempt._deadline_timer.cancel()
        await anyio.sleep(run.remaining + 0.01)
        await echo()

    assert statuses(await stopped(run, agent, by=fsm.RunTimedOut)) == [("echo", "skipped")]


async def test_a_tool_that_swallows_cancels_is_named_and_its_late_result_recorded():
    run, started, release, cleaned = fsm.Run(grace=0.3), Flag(), Flag(), []
    run.on_dispose(lambda: cleaned.append(True))

    @fsm.read
    async def deaf():
        started.set()
        await stubborn(release)
        return "late"

    async with running(run, deaf) as ending:
        await started.wait()
        watch = Stopwatch()
        run.cancel()
    try:
        assert watch.within(0.3)
        assert ending.error.outcome.still_running == ("deaf",)
        cpu = time.process_time()
        await anyio.sleep(0.2)
        assert time.process_time() - cpu < 0.1
    finally:
        release.set()
    await eventually(lambda: not run.outcome.still_running)
    (step,) = run.outcome.steps
    assert (step.status, step.late, step.result, cleaned) == ("cancelled", True, "late", [True])


async def test_an_agent_that_will_not_stop_is_named():
    run, release = fsm.Run(deadline=0.2, grace=0.2), Flag()

    async def deaf_agent():
        await stubborn(release)

    try:
        assert (await stopped(run, deaf_agent)).still_running == ("deaf_agent",)
    finally:
        release.set()


@pytest.mark.parametrize("sync_agent", [False, True])
async def test_the_deadline_wakes_the_caller_of_a_blocked_thread(release, sync_agent):
    blocked, watch = fsm.read(release.block, name="blocked"), Stopwatch()

    async def on_the_loop():
        blocked()

    outcome = await stopped(fsm.Run(deadline=0.3, grace=0.3), blocked if sync_agent else on_the_loop)
    assert watch.within(0.6)
    # The test's own thread is the one that called `execute`, so code that blocks it is interrupted.
    assert (outcome.state, outcome.still_running) == ("timed_out", ("blocked",) if sync_agent else ())


async def test_fifty_hung_threads_do_not_starve_the_next_run(release):
    blocked = fsm.read(release.block, timeout=0.01)

    def agent():
        for _ in range(50):
            with pytest.raises(fsm.StepTimedOut):
                blocked()

    first = fsm.Run()
    await first.execute(agent)
    assert len(first.outcome.still_running) == 50
    assert await fsm.Run(deadline=20).execute(fsm.read(lambda: "served")) == "served"
    assert await anyio.to_thread.run_sync(str, "too") == "too"


async def test_a_sync_tool_learns_of_the_stop():
    run, started = fsm.Run(grace=60), Flag()

    @fsm.read
    def polling():
        started.set()
        while not fsm.current_step().stopping:
            time.sleep(0.001)

    async with running(run, polling):
        await started.wait()
        run.cancel()
    assert (run.state, run.outcome.still_running) == ("cancelled", ())


def test_cancel_against_finish_has_one_winner():
    interval, winners = sys.getswitchinterval(), set()
    sys.setswitchinterval(1e-5)
    try:
        for number in range(3000):
            run, barrier = fsm.Run(), threading.Barrier(2)

            def agent(barrier=barrier, spins=number % 400):
                barrier.wait()
                sum(range(spins * 10))
                return "answer"

            canceller = threading.Thread(target=lambda run=run, barrier=barrier: (barrier.wait(), run.cancel()))
            canceller.start()
            try:
                seen = run.execute_sync(agent)
            except fsm.RunCancelled:
                seen = "raised"
            canceller.join()
            winners.add((seen, run.state, run.outcome.stop_reason))
    finally:
        sys.setswitchinterval(interval)
    assert winners == {("answer", "completed", "finish"), ("raised", "cancelled", "cancel")}


def test_a_signal_handler_may_cancel_at_any_instruction():
    async def busy():
        while True:
            await think()

    for number in range(100):
        run = fsm.Run(max_turns=None, deadline=30)
        previous = signal.signal(signal.SIGVTALRM, lambda *_, run=run: run.cancel())
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.001 + number / 50_000)
        try:
            with pytest.raises(fsm.RunCancelled):
                asyncio.run(run.execute(busy))
        finally:
            signal.signal(signal.SIGVTALRM, previous)
        assert run.outcome.still_running == ()


async def test_a_cancel_scope_of_the_host_gets_its_own_exception():
    run, cleaned = fsm.Run(), []

    async def cleanup():
        await anyio.sleep(0.01)
        cleaned.append(True)

    run.on_dispose(cleanup)
    with pytest.raises(TimeoutError) as caught, anyio.fail_after(0.05):
        await run.execute(hang)
    assert type(caught.value) is TimeoutError
    assert (run.outcome.state, cleaned) == ("cancelled", [True])


def test_a_native_timeout_of_the_host_gets_its_own_exception_and_finally_may_await():
    run, unwound = fsm.Run(), []

    @fsm.read
    async def careful():
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.01)
            unwound.append("tool")

    async def main():
        run.on_dispose(lambda: unwound.append("cleanup"))
        async with asyncio.timeout(0.2):
            await run.execute(careful)

    with pytest.raises(TimeoutError):
        asyncio.run(main())
    assert (run.state, unwound) == ("cancelled", ["tool", "cleanup"])


def test_a_loop_that_shuts_down_settles_its_runs():
    run, started = fsm.Run(), Flag()

    @fsm.write
    async def send():
        started.set()
        await asyncio.Event().wait()

    async def main():
        task = asyncio.create_task(run.execute(send))
        await started.wait()
        return task

    asyncio.run(main())
    assert (run.state, len(run.outcome.uncertain)) == ("effect_uncertain", 1)


def test_ctrl_c_cancels_a_sync_run(release):
    run = fsm.Run(grace=0.2)

    def agent():
        os.kill(os.getpid(), signal.SIGINT)
        release.block()

    with pytest.raises(KeyboardInterrupt):
        run.execute_sync(agent)
    assert (run.outcome.state, run.outcome.still_running) == ("cancelled", ())


async def test_steps_that_the_agent_leaves_behind_are_stopped():
    run, started = fsm.Run(), Flag()

    def agent():
        def left_behind():
            with pytest.raises(fsm.Refused):
                polling()

        threading.Thread(target=copy_context().run, args=(left_behind,)).start()
        started.block()
        return "done"

    @fsm.read
    def polling():
        started.set()
        while not fsm.current_step().stopping:
            time.sleep(0.001)
        raise InterruptedError

    assert await run.execute(agent) == "done"
    assert (run.state, statuses(run.outcome)) == ("completed", [("polling", "cancelled")])


async def test_an_agents_error_is_raised_as_it_is_and_stops_its_steps():
    run, started, error = fsm.Run(), Flag(), ValueError("mine")

    async def failing():
        await started.wait()
        raise error

    async def agent():
        with contextlib.suppress(ValueError):
            await together(lambda: hang(started), failing)
        raise error

    with pytest.raises(ValueError) as caught:
        await run.execute(agent)
    assert caught.value is error
    assert (run.state, run.outcome.stop_reason, statuses(run.outcome)) == ("failed", "fail", [("hang", "cancelled")])


async def test_cleanups_run_once_last_first_whatever_the_others_do(release):
    run, order = fsm.Run(grace=1.5), []

    async def first():
        order.append("first")

    def raises():
        order.append("raises")
        raise ValueError

    def blocks():
        order.append("blocks")
        release.block()

    async def waits():
        order.append("waits")
        await anyio.sleep_forever()

    for cleanup in (lambda: first(), raises, blocks, waits):
        run.on_dispose(cleanup)
    watch = Stopwatch()
    assert await run.execute(think) == "thought"
    assert watch.within(1.5)
    assert order == ["waits", "blocks", "raises", "first"]
    assert run.outcome.still_running == ("blocks",)
    late = Flag()
    run.on_dispose(late.set)
    await late.wait()


async def test_a_step_that_is_abandoned_while_its_loop_stalls_still_gets_its_cancel():
    unwound = []

    @fsm.read(timeout=0.001)
    async def parse():
        try:
            while not fsm.current_step()._task.abandoned:
                time.sleep(0.001)
            await anyio.lowlevel.checkpoint()
            await anyio.sleep_forever()
        finally:
            unwound.append(True)

    for _ in range(8):  # Trio takes its tasks in a random order.
        with pytest.raises(fsm.StepTimedOut):
            await fsm.Run(grace=0.05).execute(parse)
    await eventually(lambda: len(unwound) == 8)


async def test_the_loop_that_is_made_for_a_late_cleanup_closes():
    run, loops = fsm.Run(), []
    await anyio.to_thread.run_sync(run.execute_sync, lambda: None)

    @run.on_dispose
    async def cleanup():
        loops.append(asyncio.get_running_loop())

    await eventually(lambda: loops and loops[0].is_closed())


async def test_a_stubborn_read_in_a_task_of_its_own_does_not_delay_the_agents_unwinding(release):
    started = Flag()

    @fsm.read(thread="own")
    async def search():
        started.set()
        await stubborn(release)

    async def agent():
        try:
            await search()
        finally:
            release.set()

    run, watch = fsm.Run(grace=30), Stopwatch()
    async with running(run, agent):
        await started.wait()
        run.cancel()
    assert watch.within(5) and run.outcome.still_running == ()


async def test_a_read_that_turns_its_cancel_into_an_error_is_cancelled_and_not_failed():
    @fsm.read
    async def search():
        try:
            fsm.current_run().cancel()
            await anyio.sleep_forever()
        except BaseException:
            raise ConnectionError from None

    assert statuses(await stopped(fsm.Run(), search)) == [("search", "cancelled")]


async def test_a_run_left_in_doubt_is_caused_by_its_writes_error_and_not_by_the_cancel():
    @fsm.write
    async def refund():
        fsm.current_run().cancel(LookupError())
        raise ConnectionError

    with pytest.raises(fsm.EffectUncertain) as caught:
        await fsm.Run().execute(refund)
    assert type(caught.value.__cause__) is ConnectionError


async def test_a_stop_that_ends_a_lookup_begins_no_compensation():
    undone, looking = [], Flag()

    async def look_up(effect):
        looking.set()
        await anyio.sleep_forever()

    @fsm.write(reconcile=look_up, compensate=undone.append)
    async def refund():
        raise ConnectionError

    with VirtualClock() as clock:
        run = fsm.Run(grace=50)
        async with running(run, refund):
            await looking.wait()
            run.cancel()
            clock.advance(25)
            clock.advance(9)
    (doubt,) = run.outcome.uncertain
    assert (undone, run.outcome.still_running) == ([], ())
    assert [lookup.answer for lookup in doubt.lookups] == ["gave no answer in time"]


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_compensation_that_has_just_returned_counts_though_its_time_is_up(anyio_backend):
    async def undo(effect):
        run.cancel()
        clock.advance(51)
        asyncio.get_running_loop().call_soon(clock.advance, 18)

    @fsm.write(compensate=undo)
    async def refund():
        raise ConnectionError

    with VirtualClock() as clock:
        outcome = await stopped(run := fsm.Run(grace=100), refund, by=fsm.RunCancelled)
    assert [step.effect_status for step in outcome.steps] == ["compensated"]


async def test_a_run_that_gives_up_at_once_names_the_lookup_that_still_runs():
    async def look_up(effect):
        RunControl(run).crash()
        still_running.extend(run.outcome.still_running)

    @fsm.write(reconcile=look_up)
    async def refund():
        raise ConnectionError

    still_running = []
    await stopped(run := fsm.Run(), refund, by=fsm.EffectUncertain)
    assert "look_up" in still_running
