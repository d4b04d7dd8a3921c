"""`stop`, `max_turns` and budgets."""

import anyio
import pytest

import agentfsm as fsm
from tests.runtime.kit import Flag, Stopwatch, echo, hang, hold, running, statuses, stopped, think, together, until


async def forever():
    while True:
        await think()
        await echo()


async def test_max_turns_lets_the_last_turns_tools_run():
    outcome = await stopped(fsm.Run(max_turns=2), forever, by=fsm.MaxTurnsExceeded)
    assert statuses(outcome) == [("think", "succeeded"), ("echo", "succeeded")] * 2 + [("think", "skipped")]
    assert (outcome.state, outcome.turns) == ("max_turns", 2)


async def test_an_agent_that_needs_exactly_its_turns_completes():
    assert await fsm.Run(max_turns=1).execute(think) == "thought"


async def test_parallel_model_calls_within_the_limit_all_run():
    outcome = await stopped(fsm.Run(max_turns=2), together, think, think, think, by=fsm.MaxTurnsExceeded)
    assert sorted(step.status for step in outcome.steps) == ["skipped", "succeeded", "succeeded"]


async def test_an_error_that_the_refusal_provokes_is_no_failure():
    async def agent():
        try:
            await think()
        except BaseException:
            raise AttributeError from None

    outcome = await stopped(fsm.Run(max_turns=0), agent, by=fsm.MaxTurnsExceeded)
    assert isinstance(outcome.error, AttributeError)


async def test_an_error_of_the_agents_own_replaces_a_graceful_stop():
    run = fsm.Run()

    async def agent():
        run.stop()
        raise KeyError

    with pytest.raises(KeyError):
        await run.execute(agent)
    assert run.state == "failed"


@pytest.mark.parametrize(("given", "returned"), [((), "the tool's"), (("chosen",), "chosen"), ((None,), None)])
async def test_a_tool_stops_its_own_run(given, returned):
    @fsm.read
    async def final_answer():
        fsm.current_run().stop(*given)
        return "the tool's"

    async def agent():
        await final_answer()
        await forever()

    run = fsm.Run()
    assert await run.execute(agent) == returned
    assert (run.state, run.outcome.stop_reason) == ("completed", "stop")


async def test_a_refused_caller_waits_until_its_sibling_has_saved_its_result():
    run, started, release, saved = fsm.Run(max_turns=0, grace=60), Flag(), Flag(), []

    async def sibling():
        result = await hold(started, release, "result")
        await anyio.sleep(0.05)
        saved.append(result)

    async def refused():
        await started.wait()
        await think()

    watch = Stopwatch()
    async with running(run, together, sibling, refused) as ending:
        await until(run, lambda record: record.dest == "draining")
        await anyio.sleep(0.05)
        release.set()
    assert isinstance(ending.error, fsm.MaxTurnsExceeded)
    assert saved == ["result"]
    assert watch.within(2)


async def test_tasks_that_begin_after_the_stop_are_refused_at_once():
    run = fsm.Run(grace=60)

    @fsm.model
    async def last_words():
        run.stop("stopped")

    async def agent():
        await last_words()
        await together(echo, echo)

    watch = Stopwatch()
    assert await run.execute(agent) == "stopped"
    assert watch.within(2)


async def test_refusals_inside_parallel_tools_do_not_wait_for_each_other():
    @fsm.read
    async def sub_agent():
        await forever()

    watch = Stopwatch()
    await stopped(fsm.Run(max_turns=5, grace=60), together, sub_agent, sub_agent, by=fsm.MaxTurnsExceeded)
    assert watch.within(2)


@pytest.mark.parametrize(("limits", "reason"), [({}, "cancel"), ({"deadline": 0.5}, "deadline")])
async def test_a_hard_stop_replaces_a_graceful_one(limits, reason):
    run, started = fsm.Run(**limits), Flag()
    async with running(run, hang, started):
        await started.wait()
        run.stop()
        assert run.state == "draining"
        if reason == "cancel":
            run.cancel()
    assert run.outcome.stop_reason == reason


async def test_an_agent_that_lingers_after_the_stop_gets_its_grace_and_no_more():
    run = fsm.Run(grace=0.2)

    async def agent():
        run.stop("value")
        await anyio.sleep_forever()

    assert await run.execute(agent) == "value"
    assert run.outcome.seconds >= 0.2


async def test_a_stop_before_the_start_returns_its_value():
    run = fsm.Run()
    run.stop("early")
    assert await run.execute(forever) == "early"
    assert run.outcome.steps == ()


async def spender():
    while True:
        await think({"usage": {"prompt_tokens": 30, "completion_tokens": 10}, "text": "so far"})
        await echo()


@pytest.mark.parametrize(
    ("budget", "limit", "turns"),
    [
        (fsm.Budget(tokens=100), "tokens", 3),
        (fsm.Budget(tool_calls=1), "tool_calls", 2),
        (fsm.Budget(cost=1.0, price=lambda usage: usage.total_tokens / 100), "cost", 3),
        (fsm.Budget(time=0), "time", 0),
    ],
)
async def test_a_budget_names_the_limit_that_ended_the_run(budget, limit, turns):
    outcome = await stopped(fsm.Run(budget=budget), spender, by=fsm.BudgetExceeded)
    assert (outcome.state, outcome.limit, outcome.turns) == ("over_budget", limit, turns)
    assert outcome.usage.total_tokens == 40 * turns
    assert limit in str(outcome)


async def test_on_limit_stop_returns_the_last_model_output():
    run = fsm.Run(budget=fsm.Budget(tokens=1, on_limit="stop"))
    assert (await run.execute(spender))["text"] == "so far"
    assert (run.state, run.outcome.limit) == ("over_budget", "tokens")


@pytest.mark.parametrize(
    ("budget", "agent", "mend"), [({"tokens": 9}, forever, "usage="), ({"cost": 9}, spender, "price=")]
)
async def test_a_limit_that_cannot_be_counted_is_an_error(budget, agent, mend):
    run = fsm.Run(budget=fsm.Budget(**budget))
    with pytest.raises(fsm.UncountedUsage, match=mend):
        await run.execute(agent)
    assert run.outcome.turns == 1


async def test_usage_is_read_through_the_option_and_is_unknown_if_a_part_is():
    counted = fsm.model(think.__wrapped__, usage=lambda reply: fsm.Usage(len(reply), 1, 0.5))

    async def agent(*calls):
        for call in calls:
            await call("four")

    run, partly = fsm.Run(), fsm.Run()
    await run.execute(agent, counted, counted)
    await partly.execute(agent, counted, think)
    assert (run.outcome.usage, partly.outcome.usage) == (fsm.Usage(8, 2, 1.0), fsm.Usage(None, None, None))


@pytest.mark.parametrize("option", [{"price": 0.01}, {"on_limit": "return"}], ids=str)
def test_a_budget_names_a_bad_option(option):
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(option))} must be"):
        fsm.Budget(**option)
