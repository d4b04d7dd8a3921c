"""Which run the calling code is part of, and where a step's code runs."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar, copy_context
from functools import partial

import anyio
import pytest

import agentfsm as fsm
from tests.runtime.kit import Flag, echo, eventually, running, statuses, stopped, stubborn, think, together

USER = ContextVar("user", default=None)


@pytest.mark.parametrize(
    ("step", "run", "stays"),
    [
        (fsm.read, {}, True),
        (fsm.write, {}, True),
        (fsm.model, {}, False),
        (partial(fsm.read, timeout=60), {}, False),
        (partial(fsm.write, thread="own"), {}, False),
        (partial(fsm.model, thread="caller"), {}, True),
        (fsm.model, {"thread": "caller"}, True),
        (fsm.read, {"thread": "own"}, False),
        (partial(fsm.read, thread="caller"), {"thread": "own"}, True),
    ],
)
def test_only_a_sync_step_that_must_be_left_behind_leaves_its_callers_thread(step, run, stays):
    agents, steps = fsm.Run(**run).execute_sync(lambda: (threading.get_ident(), step(threading.get_ident)()))
    assert (agents == threading.get_ident(), steps == agents) == (run.get("thread") != "own", stays)


@pytest.mark.parametrize("is_async", [False, True])
def test_execute_sync_runs_the_agent_and_its_cleanups_on_the_callers_thread(is_async):
    threads = []

    def agent():
        fsm.current_run().on_dispose(lambda: threads.append(threading.get_ident()))
        threads.append(fsm.read(threading.get_ident)())

    async def async_agent():
        agent()

    fsm.Run().execute_sync(async_agent if is_async else agent)
    assert threads == [threading.get_ident()] * 2


@pytest.mark.parametrize("step", [fsm.model, fsm.read, fsm.write, partial(fsm.read, timeout=60)])
@pytest.mark.parametrize("sync", [False, True])
async def test_a_context_variable_that_a_step_sets_reaches_its_caller(step, sync):
    async def log_in():
        USER.set("alice")

    async def agent():
        step(lambda: USER.set("alice") and None)() if sync else await step(log_in)()
        return USER.get(), await echo("and steps still work")

    assert await fsm.Run().execute(agent) == ("alice", "and steps still work")


async def test_a_step_in_its_callers_task_unwinds_before_the_agent_is_cancelled(anyio_backend):
    run, order, started = fsm.Run(grace=60), [], Flag()

    @fsm.read
    async def fetch():
        try:
            started.set()
            await anyio.sleep_forever()
        finally:
            with anyio.CancelScope(shield=True):
                await anyio.sleep(0.02)
            order.append("closed")

    async def agent():
        try:
            if anyio_backend == "asyncio":  # Its own task group cancels through a shield.
                async with asyncio.TaskGroup() as tasks:
                    tasks.create_task(fetch())
            else:
                await together(fetch)
        finally:
            order.append("agent")

    async with running(run, agent):
        await started.wait()
        run.cancel()
    assert order == ["closed", "agent"]


async def test_unguarded_steps_are_plain_calls_with_keys_of_their_own():
    @fsm.write(approve=True, timeout=0)
    async def refund():
        step = fsm.current_step()
        assert not step.stopping and (await fsm.run_process(["true"])).returncode == 0
        return step.idempotency_key

    with fsm.unguarded():
        assert await refund() != await refund()
        assert await think("hello") == "hello"
        await stopped(fsm.Run(max_turns=0), think, by=fsm.MaxTurnsExceeded)
    with pytest.raises(fsm.NoActiveRun, match="unguarded"):
        await refund()


def test_a_bound_function_is_part_of_its_run_from_any_thread():
    run, landed = fsm.Run(), []
    refund = run.bind(fsm.write(lambda order: landed.append(order), name="refund"))
    with pytest.raises(fsm.NoActiveRun, match="has not been started"):
        refund(0)

    def agent():
        with ThreadPoolExecutor() as pool:
            pool.submit(refund, 1).result()
            pool.submit(asyncio.run, run.bind(echo)()).result()

    run.execute_sync(agent)
    with pytest.raises(fsm.Refused):
        refund(2)
    assert (landed, statuses(run.outcome)) == (
        [1],
        [("refund", "succeeded"), ("echo", "succeeded"), ("refund", "skipped")],
    )


def test_a_step_that_a_bare_thread_calls_in_vain_is_in_the_outcome_and_the_log(caplog):
    def swallow():
        with suppress(fsm.NoActiveRun):
            fsm.write(print, name="refund")()

    def agent():
        with ThreadPoolExecutor() as pool:
            pool.submit(swallow).result()

    (run := fsm.Run()).execute_sync(agent)
    assert "refund was called outside any run" in run.outcome.hints[0] and "run.bind" in caplog.text
    (later := fsm.Run()).execute_sync(print)
    assert later.outcome.hints == ()


async def test_a_background_write_that_comes_too_late_is_in_the_outcome_and_the_log(caplog):
    run = fsm.Run()
    context = await run.execute(copy_context)
    assert run.outcome.steps == ()
    with pytest.raises(fsm.Refused):
        await anyio.to_thread.run_sync(context.run, fsm.write(print, name="receipt"))
    assert statuses(run.outcome) == [("receipt", "skipped")]
    assert "receipt was not sent" in str(run.outcome) and "receipt was not sent" in caplog.text


async def test_a_worker_that_began_in_a_stopped_run_starts_runs_of_its_own_and_the_stopped_agent_does_not(release):
    run, contexts, tried, states = fsm.Run(grace=0.1), [], Flag(), []

    def escape():
        with suppress(fsm.Refused):
            states.append(fsm.Run().execute_sync(lambda: "escaped"))

    def agent():
        contexts.append(fsm.read(copy_context)())
        run.cancel()
        release.block()
        escape()
        fan_out = threading.Thread(target=copy_context().run, args=(escape,))
        fan_out.start()
        fan_out.join()
        tried.set()

    async with running(run, agent):
        pass
    job = partial(contexts[0].run, lambda: fsm.Run(conversation="bob").execute_sync(lambda: "done"))
    assert await anyio.to_thread.run_sync(job) == "done"
    release.set()
    await tried.wait()
    assert states == []


@pytest.mark.parametrize("around", [lambda function: function, fsm.read])
async def test_an_agents_own_base_exception_comes_out_as_itself(around):
    async def check():
        pytest.fail("mine")

    run = fsm.Run()
    with pytest.raises(pytest.fail.Exception, match="mine"):
        await run.execute(around(check))
    assert run.state == "failed"


def test_ctrl_c_in_a_write_is_raised_and_leaves_the_write_uncertain():
    @fsm.write
    def refund():
        raise KeyboardInterrupt

    run = fsm.Run()
    with pytest.raises(KeyboardInterrupt):
        run.execute_sync(refund)
    assert (run.state, run.outcome.stop_reason) == ("effect_uncertain", "cancel")


async def test_an_abandoned_task_that_shares_the_loop_is_not_interrupted_once_the_caller_is_back(release):
    @fsm.write(timeout=0.01)
    async def slow():
        await stubborn(release)
        time.sleep(0.3)
        return "receipt"

    run = fsm.Run(grace=0.1)
    await stopped(run, slow, by=fsm.EffectUncertain)
    release.set()
    await eventually(lambda: not run.outcome.still_running)
    assert run.outcome.steps[0].result == "receipt"


@pytest.mark.parametrize("anyio_backend", ["asyncio"])  # On trio, a cleanup that awaits needs a shield anyway.
@pytest.mark.parametrize("around", ["agent", "read", "child run"])
async def test_a_read_in_a_task_group_is_cancelled_once_so_its_cleanup_can_await(anyio_backend, around):
    run, cleaned, entered = fsm.Run(grace=60), [], []

    @fsm.read
    async def fetch(seconds):
        try:
            entered.append(seconds)
            await asyncio.sleep(60)
        finally:
            cleaned.append(await asyncio.sleep(seconds, seconds))

    async def fan_out():
        async with asyncio.TaskGroup() as group:
            group.create_task(fetch(0))
            group.create_task(fetch(0.05))

    agent = {"agent": fan_out, "read": fsm.read(fan_out), "child run": lambda: fsm.Run().execute(fan_out)}[around]
    async with running(run, agent):
        await eventually(lambda: len(entered) == 2)
        run.cancel()
    assert cleaned == [0, 0.05]
