"""What the rules make of a run whose owner has gone."""

from attrs import evolve

import agentfsm as fsm
from agentfsm.machine.effects import Effect
from agentfsm.machine.records import Record, Usage
from agentfsm.machine.step import StepKind
from agentfsm.store import operations
from agentfsm.store.protocol import Spending, StoredRun

SILENT = StoredRun(id="job", state="running_tools", owner="token", spending=Spending(usage=Usage(5, 5, 0.0)))
IN_FLIGHT = Effect(idempotency_key="key", tool_name="refund", run_id="job", holder="job", step_id="job:1")


def test_a_write_in_flight_whose_run_has_ended_awaits_review(store):
    with store.transaction() as tx:
        tx.put_run(evolve(SILENT, state="cancelled", owner=None))
        tx.put_effect(IN_FLIGHT)
    assert [(effect.idempotency_key, effect.status) for effect in fsm.uncertain(store)] == [("key", "uncertain")]


def test_the_journal_of_a_reaped_run_never_says_that_an_unanswered_write_succeeded(store):
    with store.transaction() as tx:
        tx.put_effect(IN_FLIGHT)
        operations.reap(tx, SILENT)
        assert [record.dest for record in tx.journal("job") if record.step_id] == ["running", "effect_uncertain"]


def test_a_run_that_is_reaped_in_a_model_call_has_unknown_usage(store):
    row = {"machine": "step", "trigger": "start", "source": "pending", "dest": "running", "row": "start"}
    with store.transaction() as tx:
        tx.append("job", [Record(run_id="job", at=0.0, step_id="job:1", kind=StepKind.MODEL, **row)])
        assert operations.reap(tx, SILENT).spending.usage == Usage()
