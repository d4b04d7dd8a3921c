"""Approvals, and tools that the client executes."""

import anyio
import pytest

import agentfsm as fsm
from tests.runtime.kit import running, statuses, think, until


@pytest.fixture
def landed():
    return []


@pytest.fixture
def refund(landed):
    @fsm.write(approve=lambda cents: cents > 100)
    async def refund(order, cents):
        landed.append(cents)
        return "refunded"

    return refund


async def asked(run):
    await until(run, lambda record: record.dest == "awaiting_input")
    (question,) = run.waiting
    return question


@pytest.mark.parametrize("approved", [True, False])
async def test_a_write_waits_for_its_approval(refund, landed, store, approved):
    run = fsm.Run(store=store)
    async with running(run, refund, "42", 500) as ending:
        question = await asked(run)
        assert (question.name, question.approval, question.content) == ("refund", True, {"order": "42", "cents": 500})
        assert not run.answer("another step", True)
        with pytest.raises(TypeError, match="True or False"):
            run.answer(question.step_id, "no")
        assert landed == []
        assert run.answer(question.step_id, approved)
        assert not run.answer(question.step_id, True)
    assert landed == [500] * approved
    assert ending.value == "refunded" if approved else isinstance(ending.error, fsm.NotApproved)


async def test_the_predicate_spares_small_writes(refund):
    assert await fsm.Run().execute(refund, "42", 5) == "refunded"


@pytest.mark.parametrize("stop", ["stop", "cancel"])
async def test_a_stop_closes_the_question_and_a_late_answer_runs_nothing(refund, landed, stop):
    run = fsm.Run()
    async with running(run, refund, "42", 500):
        question = await asked(run)
        getattr(run, stop)()
        assert not run.answer(question.step_id, True)
    (step,) = run.outcome.steps
    assert (step.status, step.effect_status, landed, run.waiting) == ("cancelled", "not_started", [], ())


async def test_an_approval_is_for_the_arguments_that_were_shown(refund, landed):
    run, order = fsm.Run(), {"id": "42"}
    async with running(run, refund, order, 500) as ending:
        question = await asked(run)
        order["id"] = "43"
        run.answer(question.step_id, True)
    assert (type(ending.error), landed) == (fsm.NotApproved, [])


async def test_waiting_is_not_working_time(refund):
    async def agent():
        await refund("42", 500)
        return await think()

    run = fsm.Run(budget=fsm.Budget(time=0.5))
    async with running(run, agent) as ending:
        question = await asked(run)
        await anyio.sleep(0.55)
        run.answer(question.step_id, True)
    assert ending.value == "thought"


async def pick_async():
    return await fsm.current_step().wait_for_answer("Which one?")


def pick_sync():
    return fsm.current_step().wait_for_answer_sync("Which one?")


@pytest.mark.parametrize("pick", [pick_async, pick_sync])
async def test_the_client_executes_a_tool(pick):
    run = fsm.Run()
    async with running(run, fsm.read(pick)) as ending:
        question = await asked(run)
        assert (question.approval, question.content) == (False, "Which one?")
        run.answer(question.step_id, None)
    assert (ending.error, run.outcome.steps[0].status) == (None, "succeeded")


@pytest.mark.parametrize("pick", [pick_async, pick_sync])
@pytest.mark.parametrize("stop", ["stop", "cancel"])
@pytest.mark.parametrize(("kind", "status"), [(fsm.read, "cancelled"), (fsm.write, "effect_uncertain")])
async def test_a_stop_closes_a_client_tool(pick, stop, kind, status):
    run = fsm.Run(grace=30)
    async with running(run, kind(pick, name="pick")):
        await asked(run)
        getattr(run, stop)()
    assert (statuses(run.outcome), run.outcome.still_running) == ([("pick", status)], ())
    assert run.outcome.seconds < 5


@pytest.mark.parametrize("pick", [pick_async, pick_sync])
async def test_a_client_tool_can_time_out(pick):
    with pytest.raises(fsm.StepTimedOut):
        await fsm.Run().execute(fsm.read(pick, timeout=0.05))
