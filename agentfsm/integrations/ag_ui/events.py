"""How steps and endings are spelled in AG-UI. A client is told no error's text and no cause of the application's."""

from __future__ import annotations

import json
from typing import Any

from ag_ui import core as ui

from agentfsm import Effect, Outcome, Usage
from agentfsm.extension import SHUTTING_DOWN, SUPERSEDED, StepView, digest
from agentfsm.integrations.core.results import ORDINARY_ERRORS, as_text, result_of
from agentfsm.machine.codec import dumps

STOP, DISCONNECT = "stop", "disconnect"
_CAUSES = (STOP, DISCONNECT, SHUTTING_DOWN, SUPERSEDED)
_APPROVAL = {
    "type": "object",
    "properties": {"approved": {"type": "boolean"}},
    "required": ["approved"],
    "additionalProperties": False,
}

Ending = ui.RunFinishedEvent | ui.RunErrorEvent


def encode(event: ui.BaseEvent) -> str:
    """The protocol's own encoder raises on half of a surrogate pair, which a model's chunk can be."""
    return f"data: {json.dumps(event.model_dump(by_alias=True), separators=(',', ':'))}\n\n"


def wire_id(prefix: str, of: str) -> str:
    """Clients send these back to the model, whose providers allow only short and plain ids."""
    return f"{prefix}_{digest(of)[:24]}"


def arguments_text(step: StepView) -> str:
    """An object with no JSON form is the application's own, and its `repr` may hold a password."""
    try:
        chosen = step.named_arguments
    except TypeError:  # The step is about to fail for this.
        chosen = {}
    return json.dumps({name: _shown(value) for name, value in chosen.items()}, ensure_ascii=False)


def _shown(value: Any) -> Any:
    try:
        return json.loads(dumps(value), parse_constant=str)  # A browser can't parse NaN or Infinity.
    except (TypeError, ValueError, RecursionError):
        return f"<{type(value).__name__}>"


def result_text(step: StepView) -> str:
    result = result_of(step)
    if step.raises is None or isinstance(step.raises, ORDINARY_ERRORS) or result != result.of_error(step.raises):
        return result.text
    return f"This call failed with {type(step.raises).__name__}."


def tool_result(call_id: str, text: str) -> ui.ToolCallResultEvent:
    return ui.ToolCallResultEvent(message_id=wire_id("result", call_id), tool_call_id=call_id, content=text)


def is_client_tool(step: StepView) -> bool:
    return step.started and step.question is None


Questions = dict[str, tuple[StepView, str]]
"""By the id that the client knows it by, each question's step and the id of its tool call."""


def interrupts(questions: Questions) -> list[ui.Interrupt]:
    return [_interrupt(id, step, call) for id, (step, call) in questions.items() if not is_client_tool(step)]


def waiting_for(questions: Questions) -> Ending:
    if asked := interrupts(questions):
        return finished(ui.RunFinishedInterruptOutcome(interrupts=asked))
    return finished(ui.RunFinishedSuccessOutcome(pending_tool_call_ids=[call for _, call in questions.values()]))


def _interrupt(id: str, step: StepView, call_id: str) -> ui.Interrupt:
    if step.started:
        return ui.Interrupt(id=id, reason="input_required", message=as_text(step.question), tool_call_id=call_id)
    message = f"Allow {step.name} with {arguments_text(step)}?"
    return ui.Interrupt(id=id, reason="tool_call", message=message, tool_call_id=call_id, response_schema=_APPROVAL)


def ending_of(outcome: Outcome) -> Ending:
    metadata = {"agentfsm": summary(outcome)}
    if outcome.state == "failed" or outcome.stop_reason == "fail":
        return ui.RunErrorEvent(message="The run failed.", code=str(outcome.state), metadata=metadata)
    ending = ui.RunFinishedSuccessOutcome() if outcome.state == "completed" else ui.RunFinishedCancelledOutcome()
    return finished(ending, metadata)


def repeated() -> Ending:
    return ui.RunErrorEvent(message="This runId has been used. Give a new run a new one.", code="repeated")


def finished(outcome: ui.RunFinishedOutcome, metadata: dict[str, Any] | None = None) -> Ending:
    """The ids are filled in for each request that reads it."""
    return ui.RunFinishedEvent(thread_id="", run_id="", outcome=outcome, metadata=metadata)


def summary(outcome: Outcome) -> dict[str, Any]:
    cause = outcome.cause
    return {
        "id": outcome.run_id,
        "state": str(outcome.state),
        "stopReason": outcome.stop_reason,
        "cause": cause if isinstance(cause, str) and cause in _CAUSES else None,
        "limit": outcome.limit,
        "resumable": outcome.resumable,
        "uncertain": [doubt(effect) for effect in outcome.uncertain],
    }


def doubt(effect: Effect) -> dict[str, Any]:
    return {"key": effect.idempotency_key, "tool": effect.tool_name, "subject": effect.subject}


def token_usage(usage: Usage) -> list[ui.TokenUsage] | None:
    inputs, outputs = usage.input_tokens, usage.output_tokens
    if not inputs and not outputs:
        return None
    return [ui.TokenUsage(input_tokens=inputs, output_tokens=outputs, total_tokens=usage.total_tokens)]
