"""What the workflow is told about a run: by the attempt that saw it end, or else by the store."""

import json
import traceback
from dataclasses import replace
from typing import Any

from attrs import evolve

from agentfsm import EffectStatus, Outcome, RunState, StepRecord, StepStatus
from agentfsm.extension import NO_USAGE, StoredRun, Transaction, dumps, operations, to_data
from agentfsm.integrations.temporal.workflow import Report

# Temporal refuses a result of more than 2 MB.
_MOST_STEPS = 1000
_LONGEST_ANSWER = 750_000
_LONGEST_TRACEBACK = 8000


def of(outcome: Outcome) -> Report:
    error = None if outcome.error is None else "".join(traceback.format_exception(outcome.error))[-_LONGEST_TRACEBACK:]
    return Report(to_data(evolve(outcome, steps=outcome.steps[-_MOST_STEPS:])), error=error)


def answer_fields(answer: Any) -> dict[str, Any]:
    """An answer that can't travel must not hide the outcome, so it becomes the report's error."""
    try:
        text = dumps(answer)
    except (TypeError, ValueError) as error:
        return {"error": f"The agent's answer can't be sent: {error}."}
    if len(text) > _LONGEST_ANSWER:
        return {"error": f"The agent's answer takes {len(text):,} characters, and the limit is {_LONGEST_ANSWER:,}."}
    return {"answer": text}


def never_started(run_id: str) -> Report:
    return of(Outcome(run_id=run_id, state=RunState.CANCELLED, stop_reason="cancel", usage=NO_USAGE))


def from_store(tx: Transaction, run: StoredRun) -> Report:
    """Of a run that has ended. If it has completed, its last checkpoint is its `answer_fields`."""
    assert run.stop_reason is not None
    keys = {effect.step_id: effect.idempotency_key for effect in tx.effects_of(run.id)}
    steps = {
        record.step_id: StepRecord(
            id=record.step_id,
            name=record.tool_name or "",
            kind=record.kind,
            status=StepStatus(record.dest),
            effect_status=record.effect_status or EffectStatus.NONE,
            idempotency_key=keys.get(record.step_id),
            replayed=record.trigger == "replay",
        )
        for record in tx.journal(run.id)
        if record.step_id and record.kind
    }
    outcome = Outcome(
        run_id=run.id,
        state=RunState(run.state),
        stop_reason=run.stop_reason,
        phase=run.phase,
        steps=tuple(steps.values()),
        uncertain=tuple(operations.uncertain_of(tx, run.id)),
        questions=tuple(tx.questions_of(run.id) if run.state == "paused" else ()),
        turns=run.spending.turns,
        usage=run.spending.usage,
        seconds=run.spending.seconds,
        resumable=operations.is_resumable(run),
    )
    answer = json.loads(tx.checkpoint(run.id) or "{}") if run.state == "completed" else {}
    return replace(of(outcome), attempt=run.attempt, **answer)
