"""A repeat loop, a closing answer, a signal, and what a stop says of its cause and of a resume."""

import asyncio
import itertools
import threading

import anyio
import pytest
import trio

import agentfsm as fsm
from agentfsm.extension import ToolCall
from agentfsm.store.memory import MemoryStore
from tests.runtime.kit import Flag, Stopwatch, echo, hang, running, statuses, stopped, think, together


async def loop(tool, values):
    for value in values:
        await think()
        await tool(value)
    return "done"


def thrice(**options):
    return fsm.Run(budget=fsm.Budget(repeats=3), **options)


# Repeats


@pytest.mark.parametrize("kind", [fsm.read, fsm.write])
async def test_the_same_result_from_the_same_call_ends_the_run(kind):
    calls = []

    async def check(order):
        calls.append(order)
        return await echo({"status": "pending"})

    outcome = await stopped(thrice(), loop, kind(check), itertools.repeat("42"), by=fsm.BudgetExceeded)
    assert (outcome.limit, outcome.turns, calls) == ("repeats", 3, ["42"] * 3)


async def test_the_same_error_is_a_repeat_and_a_retry_is_not():
    calls = []

    @fsm.read(retries=1)
    async def broken():
        calls.append(1)
        raise OSError("down")

    async def insist(_):
        with pytest.raises(OSError, match="down"):
            await broken()

    assert (await stopped(thrice(), loop, insist, range(9))).limit == "repeats"
    assert len(calls) == 6


async def test_progress_is_no_repeat():
    ticks = itertools.count()
    assert await thrice().execute(loop, echo, "aabaabaab") == "done"

    @fsm.read
    async def poll(_):
        return next(ticks)

    @fsm.read
    async def accept(_):
        return "ok"

    assert await thrice().execute(loop, poll, "a" * 9) == "done"
    assert await thrice().execute(loop, accept, range(9)) == "done"
    assert await thrice().execute(loop, accept, [iter([])] * 9) == "done"


def test_a_sync_child_that_repeats_itself_spends_its_parents_budget():
    def child():
        while True:
            fsm.read(len)("a")

    run = thrice()
    with pytest.raises(fsm.BudgetExceeded):
        run.execute_sync(lambda: fsm.Run().execute_sync(child))
    assert run.outcome.limit == "repeats"


@pytest.mark.parametrize("repeats", [0, 1, 2.5, True])
def test_repeats_that_mean_nothing_are_refused(repeats):
    with pytest.raises((ValueError, TypeError), match="repeats must"):
        fsm.Budget(repeats=repeats)


# The closing answer


async def agent(tool=echo, obeys=True):
    while True:
        offer = fsm.current_run().offer
        await think()
        if obeys and offer.tools == ():
            return offer.instructions
        try:
            await tool()
        except fsm.StepError:
            continue


@pytest.mark.parametrize(
    ("limits", "state", "limit", "turns", "tools"),
    [
        ({"max_turns": 2}, "max_turns", None, 3, ["succeeded"] * 2),
        ({"max_turns": 0}, "max_turns", None, 1, []),
        ({"budget": fsm.Budget(tool_calls=1)}, "over_budget", "tool_calls", 3, ["succeeded", "skipped"]),
        ({"budget": fsm.Budget(repeats=2)}, "over_budget", "repeats", 3, ["succeeded"] * 2),
    ],
)
async def test_a_limit_allows_one_more_model_call_and_still_names_the_end(limits, state, limit, turns, tools):
    run = fsm.Run(closing_answer=True, **limits)
    assert "reached its limit" in await run.execute(agent)
    assert (run.state, run.outcome.limit, run.outcome.turns) == (state, limit, turns)
    assert [status for name, status in statuses(run.outcome) if name == "echo"] == tools


async def test_a_closing_answer_changes_nothing_below_the_limit():
    run = fsm.Run(closing_answer=True, max_turns=2)
    assert (await run.execute(loop, echo, "ab"), run.state) == ("done", "completed")


async def test_no_tool_and_no_second_call_follow_the_closing_call():
    outcome = await stopped(fsm.Run(closing_answer=True, max_turns=1), agent, echo, False, by=fsm.MaxTurnsExceeded)
    assert statuses(outcome)[2:] == [("think", "succeeded"), ("echo", "skipped")]
    run = fsm.Run(closing_answer=True, max_turns=1)
    assert (await stopped(run, together, think, think, think, by=fsm.MaxTurnsExceeded)).turns == 2


@pytest.mark.parametrize("delegate", [think, lambda: fsm.Run(closing_answer=True).execute(think)])
async def test_a_tools_own_model_call_does_not_take_the_closing_call(delegate):
    async def tool():
        return await delegate()

    run = fsm.Run(closing_answer=True, max_turns=1)
    assert "reached its limit" in await run.execute(agent, fsm.read(tool))
    assert (run.state, run.outcome.turns) == ("max_turns", 2)


async def test_a_child_run_is_refused_like_a_tool():
    run = fsm.Run(closing_answer=True, budget=fsm.Budget(tool_calls=0))
    assert "reached its limit" in await run.execute(agent, lambda: fsm.Run().execute(echo))


async def test_an_agent_that_lets_the_refusal_pass_ends_at_the_limit():
    for plain in (echo, lambda: together(echo, echo)):
        await stopped(fsm.Run(closing_answer=True, budget=fsm.Budget(tool_calls=0)), plain, by=fsm.BudgetExceeded)


async def test_the_closing_call_waits_for_the_lease_like_any_other():
    async def late():
        fsm.current_run()._attempt.machine.set_facts(lease_until=0)
        return await think()

    run = fsm.Run(closing_answer=True, max_turns=0, store=MemoryStore(keeps_runs=True))
    assert (await run.execute(late), run.state) == ("thought", "max_turns")


async def test_a_cancel_cuts_the_closing_call_short():
    run, started = fsm.Run(closing_answer=True, max_turns=0), Flag()
    async with running(run, fsm.model(hang.__wrapped__), started) as ending:
        await started.wait()
        run.cancel()
    assert type(ending.error) is fsm.RunCancelled


# A signal


@pytest.mark.parametrize("kind", ["threading", "anyio", "native"])
async def test_a_signal_cancels_a_step_in_flight(kind, anyio_backend):
    library = {"threading": threading, "anyio": anyio, "native": trio if anyio_backend == "trio" else asyncio}[kind]
    signal, started = library.Event(), Flag()
    async with running(fsm.Run(signal=signal), hang, started) as ending:
        await started.wait()
        watch = Stopwatch()
        signal.set()
    assert watch.within(0.1)
    assert (ending.error.outcome.cause, statuses(ending.error.outcome)) == (signal, [("hang", "cancelled")])


def test_no_step_starts_once_the_signal_is_set_in_a_child_either():
    signal, landed = threading.Event(), []

    def child():
        signal.set()
        fsm.write(landed.append)(1)

    with pytest.raises(fsm.RunCancelled):
        fsm.Run(signal=signal).execute_sync(lambda: fsm.Run().execute_sync(child))
    with pytest.raises(fsm.RunCancelled):
        fsm.Run(signal=signal).execute_sync(landed.append, 2)
    assert landed == []


async def test_a_run_whose_signal_was_set_before_its_start_is_stored_as_cancelled():
    signal, store = threading.Event(), MemoryStore(keeps_runs=True)
    signal.set()
    assert (await stopped(fsm.Run(id="job", signal=signal, store=store), echo)).stored
    with store.transaction(write=False) as tx:
        assert (tx.run("job").state, tx.run("job").owner) == ("cancelled", None)


@pytest.mark.parametrize("signal", [2, threading.Event])
def test_a_signal_must_be_an_event(signal):
    with pytest.raises(TypeError, match="must be an Event"):
        fsm.Run(signal=signal)


# What a stop says


@pytest.mark.parametrize("cause", [ConnectionResetError(), "Stop"])
async def test_a_cause_that_is_an_exception_is_chained(cause):
    run = fsm.Run()
    run.cancel(cause)
    with pytest.raises(fsm.RunCancelled) as raised:
        await run.execute(echo)
    assert raised.value.__cause__ is (None if cause == "Stop" else cause)


async def test_the_outcome_says_where_a_resume_would_start():
    store = MemoryStore(keeps_runs=True)

    async def save():
        await fsm.current_run().checkpoint(None)
        await think()

    def resumed():
        return fsm.Run.resume("job", store=store, max_turns=0)

    first = await stopped(fsm.Run(id="job", store=store, max_turns=0), think)
    outcomes = [first, await stopped(resumed(), save), await stopped(resumed(), think)]
    assert [outcome.resumes_from for outcome in outcomes] == ["top", "checkpoint", "checkpoint"]
    assert "from the top" in str(first)
    assert (await stopped(fsm.Run(max_turns=0), save)).resumes_from is None


async def test_a_call_with_no_id_has_its_whole_result_compared():
    results = iter(["is null", "is ", "is null", "is "])

    @fsm.read
    async def status():
        return next(results)

    async def agent():
        for _ in range(4):
            await think()
            with ToolCall().serving():
                await status()
        return "done"

    assert await thrice().execute(agent) == "done"


async def test_an_agent_that_gives_no_closing_answer_ends_in_its_limits_error():
    async def agent():
        await think()
        await echo()
        await echo()

    with pytest.raises(fsm.BudgetExceeded):
        await fsm.Run(budget=fsm.Budget(tool_calls=1), closing_answer=True).execute(agent)


async def test_a_model_call_that_fails_may_go_uncounted_by_a_budget():
    @fsm.model
    async def unreachable():
        raise ConnectionError

    async def agent():
        with pytest.raises(ConnectionError):
            await unreachable()
        await think({"usage": {"input_tokens": 1, "output_tokens": 1}})
        return "done"

    assert await fsm.Run(budget=fsm.Budget(tokens=100)).execute(agent) == "done"
