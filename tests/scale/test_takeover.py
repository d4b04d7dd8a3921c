"""Temporal workers that die, freeze or shut down in the middle of runs."""

import asyncio
import os
import signal

import pytest
from temporalio import activity
from temporalio.worker import Worker

import agentfsm as fsm
from agentfsm.integrations.temporal.activities import Activities
from agentfsm.integrations.temporal.typed import TypedAgent
from agentfsm.integrations.temporal.workflow import Assignment
from examples.loopback import Payments
from tests.scale.agents import REFUND, Job, refunder
from tests.scale.fleet import pending, until

pytestmark = pytest.mark.scale


async def held(fleet, client, payments, fault, on="refund", deadline=600, **job):
    """A run whose request the service holds."""
    payments.fail_next(fault, on=on)
    run = await fleet.agent(deadline=deadline).start(client, Job(payments.url, **job))
    await payments.held.reached()
    return run


async def test_a_worker_is_killed_in_writes_and_another_takes_over_with_one_effect_each(fleet, client, payments):
    landed, lost, unknowable = payments, fleet.enter_context(Payments()), fleet.enter_context(Payments())
    first = fleet.worker()
    runs = [
        await held(fleet, client, landed, "hang_after_landing"),
        await held(fleet, client, lost, "hang"),
        await held(fleet, client, unknowable, "hang_after_landing", lookup=False),
    ]

    first.kill()
    fleet.worker()
    await until(lambda: pending(runs[2], "await_verdicts"))
    fsm.resolve(unknowable.keys[0], fsm.Applied(REFUND), fleet.store)

    assert [await run.result() for run in runs] == [REFUND] * 3
    assert [len(service.refunds) for service in (landed, lost, unknowable)] == [1, 1, 1]
    assert (len(landed.keys), len(unknowable.keys), lost.keys) == (1, 1, lost.keys[:1] * 2)
    assert [fleet.stored("run", run).attempt for run in runs] == [2, 2, 3]
    assert (await runs[0].wait()).turns == 2


async def test_a_frozen_worker_that_wakes_after_the_takeover_sends_nothing_more(fleet, client, payments):
    """It wakes with one run about to call its write, and with the replies to another's read and a third's write."""
    services = about_to_write, reading, writing = [payments, *(fleet.enter_context(Payments()) for _ in range(2))]
    frozen = fleet.worker(MAY_FREEZE="1")
    runs = [
        await held(fleet, client, reading, "hang_before_landing", on="order", then="write again"),
        await held(fleet, client, writing, "hang_after_landing", then="write again"),
        await fleet.agent().start(client, Job(about_to_write.url, freeze=True, then="write again")),
    ]
    await asyncio.to_thread(os.waitpid, frozen.pid, os.WUNTRACED)
    reading.release()
    writing.release()
    fleet.worker()
    assert [await run.result() for run in runs] == [REFUND] * 3

    def everything():
        stored = [fleet.stored(what, run) for run in runs for what in ("run", "journal", "effects_of")]
        return [service.calls.copy() for service in services], stored

    before = everything()
    frozen.send_signal(signal.SIGCONT)
    await until(lambda: all(f"run {run.id}: run closing -> " in fleet.output(frozen) for run in runs))
    await fleet.shut_down(frozen)

    assert everything() == before
    assert [[refund["order_id"] for refund in service.refunds] for service in services] == [["42", "42b"]] * 3


@pytest.mark.parametrize(("then", "state"), [("return", "completed"), ("raise", "failed")])
async def test_a_run_that_ended_just_before_its_worker_died_is_not_run_again(fleet, client, payments, then, state):
    first = fleet.worker(DIE_BEFORE_REPORTING="1")
    run = await fleet.agent().start(client, Job(payments.url, then=then))
    assert await asyncio.to_thread(first.wait) == -signal.SIGKILL
    fleet.worker()

    outcome = await run.wait()

    assert (outcome.state, [step.status for step in outcome.steps]) == (state, ["succeeded"] * 3)
    assert payments.calls == {"order": 1, "refund": 1}
    if state == "completed":
        assert await run.result() == REFUND


async def test_a_shutdown_hands_runs_over_without_waiting_for_their_leases(fleet, client, payments):
    reading, writing = payments, fleet.enter_context(Payments())
    first = fleet.worker()
    runs = [
        await held(fleet, client, reading, "hang", on="order"),
        await held(fleet, client, writing, "hang_before_landing"),
    ]
    fleet.worker()

    first.terminate()
    await reading.hung_up.reached()
    writing.release()

    assert await asyncio.to_thread(first.wait) == 0
    assert [await run.result() for run in runs] == [REFUND] * 2
    assert (len(reading.keys), len(writing.keys)) == (1, 1)
    for run in runs:
        stops = [record.trigger for record in fleet.stored("journal", run) if record.dest in ("stopping", "closing")]
        assert (stops[0], stops[-1], "owner_lost" in stops) == ("cancel", "finish", False)
    assert "WARNING" not in fleet.output(first)


async def test_the_deadline_spans_attempts_and_a_cancel_outlives_its_worker(fleet, client, payments):
    other = fleet.enter_context(Payments())
    first = fleet.worker()
    cancelled = await held(fleet, client, other, "hang", on="order")
    late = await held(fleet, client, payments, "hang", on="order", deadline=4)  # Less than the lease.

    first.kill()
    await cancelled.cancel()
    fleet.worker()

    with pytest.raises(fsm.RunTimedOut):
        await late.result()
    assert not (await cancelled.wait()).resumable
    assert payments.calls == other.calls == {"order": 1}
    assert fleet.stored("run", cancelled).owner is None


@pytest.mark.parametrize("trouble", ["cancel", "terminate"])
async def test_a_retry_starts_no_step_for_a_workflow_that_has_been_stopped_meanwhile(fleet, client, payments, trouble):
    """The worker has the retry in hand, and it runs no workflows, so it gets no word of the stop."""
    first = fleet.worker()
    run = await held(fleet, client, payments, "hang", on="order")
    await fleet.shut_down(first)
    ours, tried = Activities(TypedAgent(refunder), fleet.store, {}), asyncio.Event()

    @activity.defn(name="agentfsm.attempt")
    async def attempt(assignment: Assignment):
        await getattr(run.handle, trouble)()
        try:
            return await ours.attempt(assignment)
        finally:
            tried.set()

    async with Worker(client, task_queue=fleet.queue, activities=[attempt]):
        await tried.wait()

    assert fleet.stored("run", run).state == "cancelled"
    assert payments.calls == {"order": 1}


async def test_a_run_outlasts_a_restart_of_temporal(fleet, temporal, client, payments):
    fleet.worker()
    run = await held(fleet, client, payments, "hang_after_landing")

    temporal.stop(crash=True)
    payments.release()
    await until(lambda: fleet.stored("run", run).owner is None)
    temporal.start()

    assert await run.result() == REFUND
    assert len(payments.keys) == 1
