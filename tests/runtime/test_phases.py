"""`Run(phases=...)`."""

import anyio
import pytest

import agentfsm as fsm
from agentfsm import Row
from agentfsm.testing import FakeService
from tests.runtime.kit import Flag, echo, hold, running, statuses, stopped, think, until


def small(facts):
    return facts.cents < 5000


SUPPORT = fsm.Definition(
    states=["triage", "review", "refunding", "done"],
    initial="triage",
    final="done",
    guards=[small],
    tools={"triage": ["echo", "hold", "delegate"], "review": [], "refunding": "*", "done": []},
    rows=[
        Row("decide", "triage", "refunding", guards="small"),
        Row("decide", "triage", "review"),
        Row("approve", "review", "refunding", by="caller"),
        Row("close", ["triage", "refunding"], "done"),
    ],
)


@pytest.fixture
def bank():
    return FakeService()


@pytest.fixture
def refund(bank):
    async def refund():
        return bank.apply("refund")

    return refund


async def test_a_tool_that_the_phase_does_not_allow_is_an_ordinary_error(bank, refund):
    run = fsm.Run(phases=SUPPORT)

    async def agent():
        await think()
        with pytest.raises(fsm.StepError, match="refund was not called: the phase 'triage' allows echo, hold"):
            await fsm.write(refund)()
        assert bank.applied == []
        run.fire("decide", cents=100)
        await fsm.write(refund)()

    await run.execute(agent)
    assert bank.applied == ["refund"]
    assert statuses(run.outcome) == [("think", "succeeded"), ("refund", "skipped"), ("refund", "succeeded")]


async def test_a_phase_without_tools_still_has_its_model_and_does_not_retry():
    async def agent():
        fsm.current_run().fire("close")
        await think()
        await fsm.read(anyio.sleep, retries=3)(0)

    run = fsm.Run(phases=SUPPORT)
    with pytest.raises(fsm.ToolNotAllowed, match="allows no tools"):
        await run.execute(agent)
    assert statuses(run.outcome) == [("think", "succeeded"), ("sleep", "skipped")]


async def test_a_write_that_was_approved_in_a_later_phase_is_not_sent(bank, refund):
    run = fsm.Run(phases=SUPPORT)
    run.fire("decide", cents=100)
    async with running(run, fsm.write(refund, approve=True)) as ending:
        asked = await until(run, lambda record: record.trigger == "ask")
        run.fire("close")
        run.answer(asked.step_id, True)
    assert (type(ending.error), bank.applied) == (fsm.ToolNotAllowed, [])


async def test_the_agent_and_its_children_cannot_fire_the_callers_row():
    run, asked, approved = fsm.Run(phases=SUPPORT), Flag(), Flag()

    async def approve():
        with pytest.raises(fsm.TransitionRefused, match="fired by the caller"):
            run.fire("approve")

    async def agent():
        run.fire("decide", cents=9000)
        await approve()
        await fsm.Run().execute(approve)
        asked.set()
        await approved.wait()
        return run.phase

    async with running(run, agent) as ending:
        await asked.wait()
        run.fire("approve")
        approved.set()
    assert ending.value == "refunding"


@pytest.mark.parametrize("own_phases", [None, SUPPORT])
@pytest.mark.parametrize("inside_a_tool", [False, True])
async def test_a_child_cannot_get_round_its_parents_phase(bank, refund, own_phases, inside_a_tool):
    async def grandchild():
        if own_phases:
            fsm.current_run().fire("decide", cents=100)
        await fsm.write(refund)()

    async def child():
        await echo()
        await fsm.Run(phases=own_phases).execute(grandchild)

    async def delegate():
        await fsm.Run().execute(child)

    run = fsm.Run(phases=SUPPORT)
    with pytest.raises(fsm.ToolNotAllowed, match="'triage'"):
        await run.execute(fsm.read(delegate) if inside_a_tool else delegate)
    assert (bank.applied, run.phase) == ([], "triage")


@pytest.mark.parametrize("stop", ["stop", "cancel"])
async def test_it_does_not_move_once_the_run_is_stopped(stop):
    run, started, release = fsm.Run(phases=SUPPORT), Flag(), Flag()
    async with running(run, hold, started, release):
        await started.wait()
        getattr(run, stop)()
        with pytest.raises(fsm.TransitionRefused, match=r"the run is (draining|stopping)"):
            run.fire("close")
        release.set()
    with pytest.raises(fsm.TransitionRefused):
        run.fire("close")
    assert run.outcome.phase == "triage"


async def test_it_is_journalled_and_survives_a_resume(tmp_path):
    async def agent():
        fsm.current_run().fire("decide", cents=9000)
        fsm.current_run().cancel(resumable=True)
        await think()

    with fsm.open_store(tmp_path / "runs.db") as store:
        await stopped(fsm.Run(id="job", store=store, phases=SUPPORT), agent)

    with fsm.open_store(tmp_path / "runs.db") as store:
        with store.transaction(write=False) as tx:
            moves = [(record.source, record.row) for record in tx.journal("job") if record.machine == "phase"]
        assert moves == [("triage", "decide -> review")]
        other = fsm.Definition(states=["a", "b"], initial="a", final="b", rows=[Row("go", "a", "b")])
        for phases in (None, other):
            with pytest.raises(fsm.NotResumable, match="'review'"):
                fsm.Run.resume("job", store=store, phases=phases)
        with pytest.raises(fsm.ToolNotAllowed, match="'review'"):
            await fsm.Run.resume("job", store=store, phases=SUPPORT).execute(fsm.write(print))


async def test_the_caller_may_move_a_resumed_run_before_it_executes(tmp_path):
    with fsm.open_store(tmp_path / "runs.db") as store:
        run = fsm.Run(store=store, phases=SUPPORT, max_turns=0)
        run.fire("decide", cents=9000)
        await stopped(run, think)

        resumed = fsm.Run.resume(run.id, store=store, phases=SUPPORT)
        assert resumed.fire("approve") == "refunding"
        assert await resumed.execute(echo, "allowed") == "allowed"
        assert resumed.phase == "refunding"


def test_facts_are_not_given_in_two_ways():
    phases = fsm.Definition(name="p", states=["a", "b"], initial="a", final="b", rows=[fsm.Row("go", "a", "b")])
    with pytest.raises(TypeError, match="not both"):
        fsm.Run(phases=phases).fire("go", object(), cents=1)


async def test_an_observer_may_fire_a_trigger(store, refund, bank):
    class Decider(fsm.Observer):
        def recorded(self, record, step):
            if record.trigger == "succeed" and step.name == "echo":
                run.fire("decide", cents=1)

    async def agent():
        await echo()
        await refund()

    run = fsm.Run(phases=SUPPORT, store=store, deadline=20)
    run.observe(Decider())
    await run.execute(agent)
    assert (run.phase, bank.applied) == ("refunding", ["refund"])
