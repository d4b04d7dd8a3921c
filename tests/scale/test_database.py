"""Workers that share one PostgreSQL, which is not always there."""

import asyncio
from itertools import pairwise

import pytest

import agentfsm as fsm
from tests.scale.agents import REFUND, Job
from tests.scale.fleet import Fleet, until

pytestmark = pytest.mark.scale


def assert_whole(journal, outcome):
    """Each row begins where the one before it ended, so none is missing and none is there twice."""
    for step_id in {record.step_id for record in journal}:
        rows = [record for record in journal if record.step_id == step_id]
        assert rows[0].source == ("pending" if step_id else "ready")
        assert all(one.dest == next_one.source for one, next_one in pairwise(rows))
    last = {record.step_id: record.dest for record in journal}
    assert last.items() >= {None: outcome.state, **{step.id: step.status for step in outcome.steps}}.items()


@pytest.mark.parametrize("crash", [False, True])
async def test_a_restart_in_the_middle_of_runs_loses_no_record_and_repeats_no_write(
    fleet, postgres, client, payments, crash
):
    fleet.worker()
    fleet.worker()
    payments.fail_next("hang_before_landing", on="order", times=4)
    payments.fail_next("hang_before_landing", times=4)
    payments.fail_next("hang_after_landing", times=4)

    async def start(numbers):
        return [await fleet.agent().start(client, Job(payments.url, str(n), then="write again")) for n in numbers]

    runs = await start(range(12))
    await payments.held.reached(12)
    postgres.stop(crash=crash)
    payments.release()
    runs += await start(range(12, 16))
    await payments.landed.reached(8)
    postgres.start()

    outcomes = [await run.wait() for run in runs]
    assert {(outcome.state, outcome.stored) for outcome in outcomes} == {("completed", True)}
    assert sorted(refund["order_id"] for refund in payments.refunds) == sorted(
        f"{n}{b}" for n in range(16) for b in ("", "b")
    )
    assert len(payments.keys) == 32
    with fsm.open_store(fleet.url) as store, store.transaction(write=False) as tx:
        assert {tx.effect(key).status for key in payments.keys} == {"confirmed"}
        for outcome in outcomes:
            assert_whole(tx.journal(outcome.run_id), outcome)


async def test_a_long_outage_fails_no_run_and_keeps_no_cancel_from_its_step(fleet, postgres, client, payments):
    worker = fleet.worker()
    payments.fail_next("hang", on="order")
    cancelled = await fleet.agent().start(client, Job(payments.url, "1"))
    await payments.held.reached()
    payments.fail_next("hang_before_landing", on="order")
    patient = await fleet.agent().start(client, Job(payments.url))
    await payments.held.reached(2)

    postgres.stop()
    await cancelled.cancel()
    await payments.hung_up.reached()
    payments.release()
    await until(lambda: f"run {patient.id}: run closing -> failed" in fleet.output(worker))
    assert not payments.keys
    postgres.start()

    assert await patient.result() == REFUND
    assert not (await cancelled.wait()).resumable
    assert payments.calls == {"order": 3, "refund": 1}


async def test_two_workers_racing_on_one_conversation_send_once(fleet, temporal, postgres, client, payments):
    rival = fleet.enter_context(Fleet(temporal, postgres, fleet.url))  # A queue each, so that each has one side.
    fleet.worker()
    rival.worker()
    payments.fail_next("hang_before_landing", on="order", times=40)
    pairs = [
        [
            await side.agent().start(client, Job(payments.url, str(n)), conversation=f"chat {n}")
            for side in (fleet, rival)
        ]
        for n in range(20)
    ]
    await payments.held.reached(40)

    payments.release()

    for runs in pairs:
        one, other = await asyncio.gather(*(run.result() for run in runs))
        assert one == other
        assert sorted([(await run.wait()).steps[-1].replayed for run in runs]) == [False, True]
    assert len(payments.keys) == len(payments.refunds) == 20
