"""What one run's commits may do to a write that another has in hand."""

import pytest
from attrs import evolve

import agentfsm as fsm
from agentfsm.machine.effects import EffectTrigger, Finding
from agentfsm.store import operations
from agentfsm.store.protocol import StoredRun

SENT = fsm.Effect(idempotency_key="key", tool_name="refund", run_id="first", step_id="first:1", version=1)


def test_a_run_that_dies_in_a_lookup_does_not_get_the_senders_step(shop):
    with shop.store.transaction() as tx:
        tx.put_run(dead := StoredRun(id="second", state="reconciling", owner="token"))
        tx.put_effect(evolve(SENT, holder="second"))
        operations.reap(tx, dead)

    assert [effect.idempotency_key for effect in fsm.uncertain(shop.store)] == ["key"]
    assert {(record.run_id, record.machine) for record in shop.stored("journal", "second")} == {("second", "run")}


def test_a_claim_that_never_landed_does_not_free_the_key_that_another_run_has_taken(shop):
    theirs = evolve(SENT, run_id="second", step_id="second:1", holder="second")
    with shop.store.transaction() as tx:
        tx.put_effect(theirs)
        operations.settle(tx, Finding(SENT, EffectTrigger.DECLINE))

    assert shop.stored("effect", "key") == theirs


@pytest.mark.parametrize("verdicts", [("confirm", "compensate"), ("compensate", "confirm")])
def test_an_undoing_outranks_the_late_result_of_what_it_undid(shop, verdicts):
    undoer = evolve(SENT, holder="second", version=2)
    with shop.store.transaction() as tx:
        tx.put_effect(undoer)
        for trigger in map(EffectTrigger, verdicts):
            operations.settle(tx, Finding(SENT if trigger == "confirm" else undoer, trigger))

    assert shop.stored("effect", "key").status == "compensated"


def test_a_resume_does_not_wait_for_an_intent_that_its_ended_attempt_has_left(shop):
    with shop.store.transaction() as tx:
        tx.put_run(StoredRun(id="first", state="timed_out", stop_reason="deadline"))
        tx.put_effect(evolve(SENT, holder="first"))
        operations.resume(tx, "first", "token")

    assert shop.stored("effect", "key").status == "uncertain"


def test_a_resume_that_is_cancelled_at_once_still_reports_what_is_uncertain(shop):
    with shop.store.transaction() as tx:
        tx.put_run(StoredRun(id="first", state="effect_uncertain", stop_reason="escalate"))
        tx.put_effect(evolve(SENT, status=fsm.EffectStatus.UNCERTAIN))
    run = fsm.Run.resume("first", store=shop.store)
    run.cancel(resumable=True)

    with pytest.raises(fsm.EffectUncertain):
        run.execute_sync(print)
    assert shop.stored("run", "first").state == "effect_uncertain"
