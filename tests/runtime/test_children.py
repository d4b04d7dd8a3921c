from contextlib import suppress

import anyio
import pytest

import agentfsm as fsm
from agentfsm.extension import async_backend
from agentfsm.testing import VirtualClock
from tests.runtime.kit import Flag, Stopwatch, echo, hang, hold, running, stopped, stubborn, think, together, until


async def forever():
    while True:
        await think({"usage": {"input_tokens": 5, "output_tokens": 5}})


class Family:
    def __init__(self, **limits):
        self.children = []
        self._limits = limits

    async def child(self, agent, *args):
        self.children.append(fsm.Run(**self._limits))
        return await self.children[-1].execute(agent, *args)

    async def in_step(self, agent, *args):
        return await fsm.read(self.child, name="delegate")(agent, *args)


@pytest.fixture(params=["child", "in_step"])
def how(request):
    return request.param


async def test_a_child_stops_with_its_parent(how):
    family, run, started, cause = Family(), fsm.Run(conversation="chat"), Flag(), object()
    async with running(run, getattr(family, how), hang, started) as ending:
        await started.wait()
        run.cancel(cause)
    (child,) = family.children
    assert isinstance(ending.error, fsm.RunCancelled)
    assert (child.state, child.outcome.cause, child.conversation) == ("cancelled", cause, "chat")
    assert run.outcome.still_running == ()


@pytest.mark.parametrize(
    ("limits", "state"),
    [
        ({"deadline": 0.2, "max_turns": None}, "timed_out"),
        ({"max_turns": 3}, "max_turns"),
        ({"budget": fsm.Budget(tokens=30)}, "over_budget"),
    ],
)
async def test_the_parents_tighter_limit_ends_both(how, limits, state):
    family = Family(max_turns=None)

    async def agent():
        while True:
            try:
                await getattr(family, how)(forever)
            except Exception:
                continue

    outcome = await stopped(fsm.Run(**limits), agent)
    (child,) = family.children
    assert (outcome.state, child.state) == (state, state)
    assert outcome.turns == child.outcome.turns > 0


async def test_a_childs_own_limit_or_cancel_leaves_its_parent_running(how):
    family = Family(max_turns=2)

    async def agent():
        with pytest.raises(fsm.MaxTurnsExceeded):
            await getattr(family, how)(forever)
        with pytest.raises(fsm.RunCancelled):
            await getattr(family, how)(lambda: fsm.current_run().cancel())
        return await echo("went on")

    run = fsm.Run()
    assert await run.execute(agent) == "went on"
    assert (run.outcome.turns, run.outcome.usage.total_tokens) == (2, 20)


async def test_recursion_stops_at_the_roots_limit(how):
    family = Family()

    async def recurse():
        await think()
        await getattr(family, how)(recurse)

    outcome = await stopped(fsm.Run(max_turns=30), recurse, by=fsm.MaxTurnsExceeded)
    assert (outcome.turns, len(family.children)) == (30, 30)


async def test_a_childs_uncertain_write_is_in_the_parents_outcome(how):
    @fsm.write
    async def send():
        raise ConnectionError

    async def agent():
        try:
            await getattr(Family(), how)(send)
        except Exception:
            await echo("must not run")

    outcome = await stopped(fsm.Run(), agent, by=fsm.EffectUncertain)
    assert [effect.tool_name for effect in outcome.uncertain] == ["send"]
    assert "echo" not in [step.name for step in outcome.steps]


async def test_only_what_would_not_stop_is_named(how):
    family, run, started, release = Family(), fsm.Run(grace=2), Flag(), Flag()

    @fsm.read
    async def deaf():
        started.set()
        await stubborn(release)

    async with running(run, getattr(family, how), getattr(family, how), deaf):
        await started.wait()
        watch = Stopwatch()
        run.cancel()
    in_time, names = watch.within(2), run.outcome.still_running
    release.set()  # Slow on trio, where the task has waited anew for each cancel that it swallowed.
    assert (in_time, names) == (True, ("deaf",))


async def test_a_graceful_stop_lets_a_childs_step_finish_and_return(how):
    run, started, release, saved = fsm.Run(max_turns=0, grace=60), Flag(), Flag(), []

    async def sibling():
        saved.append(await getattr(Family(), how)(hold, started, release, "result"))

    async def refused():
        await started.wait()
        await think()

    async with running(run, together, sibling, refused):
        await until(run, lambda record: record.dest == "draining")
        release.set()
    assert (saved, run.state) == (["result"], "max_turns")


async def test_the_deepest_runs_stop_in_time_and_none_goes_deeper(how, release):
    run, started, family = fsm.Run(grace=0.5), Flag(), Family()

    async def deeper():
        with suppress(RecursionError):
            return await getattr(family, how)(deeper)
        started.set()
        return await stubborn(release)

    async with running(run, deeper) as ending:
        await started.wait()
        run.cancel()
    release.set()
    assert isinstance(ending.error, fsm.RunCancelled)
    assert "deeper" in ending.error.outcome.still_running
    assert [(await child.wait()).state for child in family.children] == ["cancelled"] * 63


async def test_no_child_starts_after_a_stop():
    run, called = fsm.Run(), []

    async def agent():
        run.stop()
        await fsm.Run().execute(called.append, 1)

    await run.execute(agent)
    assert called == []


async def test_a_step_that_times_out_cancels_its_sync_child(release):
    children = []

    @fsm.read(timeout=0.3)
    def delegate():
        children.append(fsm.Run())
        children[0].execute_sync(hang)

    async def agent():
        with pytest.raises(fsm.StepTimedOut):
            await anyio.to_thread.run_sync(delegate)
        return (await children[0].wait()).state

    assert await fsm.Run().execute(agent) == "cancelled"


async def test_a_child_cannot_leave_its_parents_ledger():
    with pytest.raises(ValueError, match="parent's store"):
        await fsm.Run().execute(lambda: fsm.Run(conversation="other"))


async def test_a_child_that_returns_just_past_its_deadline_has_not_shown_its_writes():
    landed = []

    @fsm.write
    async def pay():
        landed.append("paid")
        return "receipt"

    async def child():
        receipt = await pay()
        clock.skipped += 60  # The time has passed, and its timer has yet to fire.
        return receipt

    async def agent():
        with pytest.raises(fsm.RunTimedOut):
            await fsm.Run(deadline=30).execute(child)
        return await fsm.Run().execute(child)

    with VirtualClock() as clock:
        assert await fsm.Run().execute(agent) == "receipt"
    assert landed == ["paid"]


def test_an_abandoned_step_of_a_completed_run_cannot_start_a_run_of_its_own():
    landed, release, over = [], Flag(), Flag()

    @fsm.read(timeout=0.01)
    def delegate():
        release.block()
        try:
            fsm.Run().execute_sync(fsm.write(landed.append), "paid")
        finally:
            over.set()

    def agent():
        with pytest.raises(fsm.StepTimedOut):
            delegate()

    fsm.Run().execute_sync(agent)
    release.set()
    over.block()
    assert landed == []


async def test_a_run_made_by_a_task_that_has_outlived_its_step_is_still_a_child():
    step_ended = Flag()

    async def background():
        await step_ended.wait()
        await fsm.Run().execute(think)

    async def agent():
        async with anyio.create_task_group() as tasks:
            await fsm.read(start)(tasks)
            step_ended.set()

    async def start(tasks):
        tasks.start_soon(background)

    await (run := fsm.Run()).execute(agent)
    assert run.outcome.turns == 1


async def test_a_childs_question_is_answered_through_its_root():
    @fsm.read
    async def pick():
        return await fsm.current_step().wait_for_answer("Which?")

    run = fsm.Run()
    async with running(run, Family().child, pick) as ending:
        asked = await until(run, lambda record: record.dest == "awaiting_input")
        assert run.answer(asked.step_id, "that one")
    assert ending.value == "that one"


async def test_a_child_has_no_checkpoints():
    async def child():
        await fsm.current_run().checkpoint([])

    with pytest.raises(RuntimeError, match="Only a root run"):
        await fsm.Run().execute(Family().child, child)


async def test_a_child_at_its_own_limit_is_unwound_by_a_refusal():
    family = Family(max_turns=1)
    with pytest.raises(fsm.MaxTurnsExceeded) as caught:
        await fsm.Run().execute(family.child, forever)
    assert caught.value.outcome.error is None


async def test_a_child_that_ends_in_doubt_after_its_stopped_parents_agent_leaves_the_parent_in_doubt(release):
    @fsm.write
    async def refund():
        clock.advance(10)
        await async_backend().outlast(release)
        raise ConnectionError

    async def agent():
        with pytest.raises(fsm.StepTimedOut):
            await fsm.read(Family().child, timeout=10)(refund)
        run.stop()
        async_backend().spawn(let_go)

    async def let_go():
        release.set()

    with VirtualClock() as clock:
        outcome = await stopped(run := fsm.Run(grace=30), agent, by=fsm.EffectUncertain)
    assert (outcome.state, outcome.stop_reason) == ("effect_uncertain", "escalate")


async def test_a_childs_doubt_that_its_parent_has_settled_meanwhile_does_not_stop_the_parent(release):
    in_doubt, verdicts = Flag(), iter([None, fsm.Applied("refunded")])

    @fsm.write(reconcile=lambda effect: next(verdicts))
    async def refund():
        raise ConnectionError

    async def child():
        try:
            await refund()
        finally:
            in_doubt.set()
            await async_backend().outlast(release)

    async def delegate():
        with pytest.raises(fsm.EffectUncertain):
            await fsm.Run().execute(child)

    async def settle():
        await in_doubt.wait()
        try:
            return await refund()
        finally:
            release.set()

    assert await fsm.Run(grace=30).execute(together, delegate, settle) == [None, "refunded"]
