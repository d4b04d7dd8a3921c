"""What one run's commits may do to a write that another has in hand."""

from attrs import evolve

import agentfsm as fsm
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
        operations.settle(tx, evolve(SENT, status=fsm.EffectStatus.NOT_APPLIED))

    assert shop.stored("effect", "key") == theirs
