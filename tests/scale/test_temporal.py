"""Runs on workers that stay alive."""

import asyncio
from decimal import Decimal

import pytest
from temporalio import activity
from temporalio.client import WorkflowExecutionStatus as Status
from temporalio.worker import Replayer

import agentfsm as fsm
from agentfsm.integrations.temporal import TemporalAgent
from agentfsm.integrations.temporal.workflow import RunWorkflow
from tests.scale.agents import REFUND, Job, find_order
from tests.scale.fleet import Fleet, pending, until

pytestmark = pytest.mark.scale


@pytest.fixture(scope="module")
def pair(temporal, postgres_server):
    postgres_server.start()
    with Fleet(temporal, postgres_server) as fleet:
        fleet.worker(GRACE="3")
        fleet.worker(GRACE="3")
        yield fleet


async def stopped(run, by):
    with pytest.raises(by) as caught:
        await run.result()
    assert caught.value.outcome == await run.wait()
    await Replayer(workflows=[RunWorkflow]).replay_workflow(await run.handle.fetch_history())
    return caught.value


async def status(run):
    return (await run.handle.describe()).status


async def test_the_answer_and_the_outcome_come_back_typed(pair, client, payments):
    run = await pair.agent().start(client, Job(payments.url), id="order 42/é", conversation="chat")

    assert await pair.agent().attach(client, "order 42/é").result() == REFUND
    outcome = await run.wait()
    assert outcome.state is fsm.RunState.COMPLETED
    assert [step.name for step in outcome.steps] == ["think", "find_order", "refund"]
    assert outcome.steps[-1].effect_status is fsm.EffectStatus.CONFIRMED
    assert payments.keys == [outcome.steps[-1].idempotency_key]
    assert (pair.stored("run", run).state, pair.stored("run", run).conversation) == ("completed", "chat")


async def test_an_agent_that_fails_is_not_retried_and_its_traceback_comes_back(pair, client, payments):
    error = await stopped(await pair.agent().start(client, Job(payments.url, then="raise")), fsm.RunStopped)
    assert (error.outcome.state, error.outcome.stop_reason) == ("failed", "fail")
    assert "KeyError: 'no such customer'" in str(error.__cause__)
    assert payments.calls == {"order": 1, "refund": 1}


async def test_a_limit_raises_what_it_would_raise_at_home(pair, client, payments):
    error = await stopped(await pair.agent().start(client, Job(payments.url, then="loop")), fsm.MaxTurnsExceeded)
    assert error.outcome.turns == 5


async def test_the_value_of_a_graceful_stop_is_the_answer(pair, client, payments):
    run = await pair.agent().start(client, Job(payments.url, then="stop"))
    assert await run.result() == {"note": "enough"}


@pytest.mark.parametrize(("then", "why"), [("return no data", "no JSON form"), ("return too much", "the limit is")])
async def test_an_answer_that_cannot_travel_does_not_hide_the_outcome(pair, client, payments, then, why):
    error = await stopped(await pair.agent().start(client, Job(payments.url, then=then)), fsm.RunStopped)
    assert error.outcome.state == "completed"
    assert why in str(error.__cause__)
    assert payments.calls == {"order": 1, "refund": 1}


async def test_an_id_is_used_once_whether_temporal_or_the_store_has_it(pair, client, payments):
    await (await pair.agent().start(client, Job(payments.url), id="once")).wait()
    with pytest.raises(fsm.RunExists, match="Temporal already has"):
        await pair.agent().start(client, Job(payments.url), id="once")

    await fsm.Run(id="local", store=pair.store).execute(int)
    with pytest.raises(fsm.RunExists, match="The store already has"):
        await (await pair.agent().start(client, Job(payments.url), id="local")).result()
    assert payments.calls == {"order": 1, "refund": 1}


async def test_arguments_that_fit_only_the_clients_agent_are_not_retried(pair, client):
    def refunder(a, b): ...

    run = await TemporalAgent(refunder, task_queue=pair.queue).start(client, 1, 2)
    with pytest.raises(TypeError, match="don't fit refunder"):
        await run.wait()


async def test_a_worker_does_not_run_its_agent_for_another_that_shares_its_queue(pair, client, payments):
    def only_look(job: Job): ...

    run = await TemporalAgent(only_look, task_queue=pair.queue).start(client, Job(payments.url))
    with pytest.raises(TypeError, match="a task queue of its own"):
        await run.wait()
    assert not payments.calls


@pytest.mark.parametrize("by", ["Temporal", "id"])
async def test_a_cancel_reaches_the_running_step(pair, client, payments, by):
    payments.fail_next("hang", on="order")
    run = await pair.agent().start(client, Job(payments.url))
    await payments.held.reached()

    await client.get_workflow_handle(run.id).cancel() if by == "Temporal" else fsm.cancel(run.id, store=pair.store)
    await payments.hung_up.reached()

    outcome = (await stopped(run, fsm.RunCancelled)).outcome
    assert [step.status for step in outcome.steps] == ["succeeded", "cancelled"]
    assert (outcome.resumable, pair.stored("run", run).final) == (False, True)
    assert await status(run) == (Status.CANCELED if by == "Temporal" else Status.FAILED)
    assert payments.calls == {"order": 1}


async def test_a_cancelled_workflow_does_not_end_before_its_write_has(pair, client, payments):
    payments.fail_next("hang_before_landing")
    run = await pair.agent().start(client, Job(payments.url, then="write again"))
    await payments.held.reached()

    await run.cancel()
    await until(lambda: pair.stored("run", run).stop_reason)
    # In this order: a run that is still open now was open when the workflow was looked at.
    assert await status(run) == Status.RUNNING or pair.stored("run", run).owner is None
    payments.release()

    outcome = await run.wait()
    assert (pair.stored("run", run).state, outcome.stop_reason) == (outcome.state, "cancel")
    assert outcome.steps[2].effect_status in ("confirmed", "uncertain")
    await payments.landed.reached()
    assert payments.calls["refund"] == 1


async def test_a_cancel_that_cuts_a_write_off_ends_the_workflow_and_says_so(pair, client, payments):
    payments.fail_next("hang_after_landing")
    run = await pair.agent().start(client, Job(payments.url, lookup=False))
    await payments.held.reached()

    await run.cancel()

    outcome = (await stopped(run, fsm.EffectUncertain)).outcome
    assert (outcome.stop_reason, outcome.resumable) == ("cancel", False)
    assert [effect.idempotency_key for effect in outcome.uncertain] == payments.keys
    assert (pair.stored("run", run).state, pair.stored("run", run).owner) == ("effect_uncertain", None)


async def awaiting_verdict(pair, client, payments, fault, **limits):
    payments.fail_next(fault)
    run = await pair.agent(**limits).start(client, Job(payments.url, lookup=False))

    async def has_asked_twice():
        return (waiting := await pending(run, "await_verdicts")) and waiting.attempt > 2 and waiting

    waiting = await until(has_asked_twice)
    assert f"agentfsm resolve {payments.keys[0]}" in waiting.last_failure.message
    assert (pair.stored("run", run).state, pair.stored("run", run).attempt) == ("effect_uncertain", 1)
    assert payments.calls == {"order": 1, "refund": 1}
    return run


@pytest.mark.parametrize(
    ("fault", "verdict", "requests"), [("lose_reply", fsm.Applied(REFUND), 1), ("lose_request", fsm.NotApplied(), 2)]
)
async def test_an_uncertain_run_waits_for_the_verdict_and_then_goes_on(
    pair, client, payments, fault, verdict, requests
):
    run = await awaiting_verdict(pair, client, payments, fault)

    fsm.resolve(payments.keys[0], verdict, pair.store)

    assert await run.result() == REFUND
    assert len(set(payments.keys)) == len(payments.keys) == requests
    assert len(payments.refunds) == 1
    await Replayer(workflows=[RunWorkflow]).replay_workflow(await run.handle.fetch_history())


async def test_the_wait_for_a_verdict_does_not_use_up_the_deadline(pair, client, payments):
    run = await awaiting_verdict(pair, client, payments, "lose_reply", deadline=5)
    await asyncio.sleep(5)
    fsm.resolve(payments.keys[0], fsm.Applied(REFUND), pair.store)
    assert await run.result() == REFUND


@pytest.mark.parametrize("by", ["Temporal", "id"])
async def test_a_cancel_ends_the_wait_for_a_verdict(pair, client, payments, by):
    run = await awaiting_verdict(pair, client, payments, "lose_reply")

    await run.cancel() if by == "Temporal" else fsm.cancel(run.id, store=pair.store)

    outcome = (await stopped(run, fsm.EffectUncertain)).outcome
    assert ([effect.idempotency_key for effect in outcome.uncertain], outcome.resumable) == (payments.keys, False)
    assert payments.calls == {"order": 1, "refund": 1}


async def test_a_run_that_is_cancelled_before_any_worker_has_it_starts_no_step(fleet, client, payments):
    run = await fleet.agent().start(client, Job(payments.url))
    await run.cancel()
    fleet.worker()
    assert (await stopped(run, fsm.RunCancelled)).outcome.steps == ()
    assert not payments.calls


async def test_a_cancel_waits_for_no_heartbeat_and_no_free_slot(fleet, client, payments, monkeypatch):
    causes = []

    class Witness(fsm.Observer):
        def run_ended(self, run):
            causes.append(run.outcome.cause)

    @fsm.read
    async def look(job: Job):
        fsm.current_run().observe(Witness())
        await find_order(job)

    monkeypatch.setattr(activity, "heartbeat", lambda: None)
    payments.fail_next("hang", on="order")
    agent = TemporalAgent(look, task_queue=fleet.queue)
    async with agent.worker(client, fleet.store, max_concurrent_activities=1):
        run = await agent.start(client, Job(payments.url))
        await payments.held.reached()
        await run.cancel()
        await stopped(run, fsm.RunCancelled)
    assert causes == ["cancelled by id"]


async def test_a_sync_agent_runs_on_a_sqlite_store(fleet, client, tmp_path):
    def total(*prices: Decimal) -> Decimal:
        return fsm.model(sum)(prices)

    agent = TemporalAgent(total, task_queue=fleet.queue, deadline=None)
    with fsm.open_store(tmp_path / "runs.db") as store:
        async with agent.worker(client, store):
            assert await (await agent.start(client, Decimal("0.1"), Decimal("0.2"))).result() == Decimal("0.3")


async def paused_at_its_question(pair, client, payments, **options):
    run = await pair.agent().start(client, Job(payments.url, approve=True), **options)
    await until(lambda: pending(run, "await_answers"))
    (question,) = (each for each in fsm.questions(pair.store) if each.run_id == run.id)
    assert (pair.stored("run", run).state, payments.keys) == ("paused", [])
    return run, question


async def test_a_paused_run_goes_on_by_itself_when_its_answer_comes(pair, client, payments):
    run, question = await paused_at_its_question(pair, client, payments)
    fsm.answer(question.id, True, store=pair.store)
    assert (await run.result(), len(payments.keys)) == (REFUND, 1)
    await Replayer(workflows=[RunWorkflow]).replay_workflow(await run.handle.fetch_history())


@pytest.mark.parametrize("by", ["cancel", "new run"])
async def test_a_paused_run_ends_when_no_answer_can_come(pair, client, payments, by):
    run, question = await paused_at_its_question(pair, client, payments, conversation=by)
    await (run.cancel() if by == "cancel" else fsm.Run(store=pair.store, conversation=by).execute(int))
    await stopped(run, fsm.RunPaused)
    assert (fsm.answer(question.id, True, store=pair.store), payments.keys) == (False, [])


async def test_a_run_that_was_paused_by_id_waits_to_be_resumed(pair, client, payments):
    payments.fail_next("hang_before_landing", on="order")
    run = await pair.agent().start(client, Job(payments.url))
    await asyncio.to_thread(payments.held.wait)
    assert fsm.pause(run.id, store=pair.store)
    await until(lambda: pair.stored("run", run).state == "draining")
    payments.release()
    await until(lambda: pending(run, "await_answers"))
    await run.resume()
    assert (await run.result(), len(payments.keys)) == (REFUND, 1)
    await Replayer(workflows=[RunWorkflow]).replay_workflow(await run.handle.fetch_history())
