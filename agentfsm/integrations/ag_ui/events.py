"""How steps and endings are spelled in AG-UI. A client is told no error's text and no cause of the application's."""

import json
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from ag_ui import core as ui

from agentfsm import Effect, NotResumable, Outcome, Question, Usage
from agentfsm.extension import SHUTTING_DOWN, SUPERSEDED, StepView, digest, dumps
from agentfsm.integrations.core.results import ORDINARY_ERRORS, as_text, result_of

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
    except TypeError, ValueError, RecursionError:
        return f"<{type(value).__name__}>"


def result_text(step: StepView) -> str:
    result = result_of(step)
    if step.raises is None or isinstance(step.raises, ORDINARY_ERRORS) or result != result.of_error(step.raises):
        return result.text
    return f"This call failed with {type(step.raises).__name__}."


def tool_result(call_id: str, text: str) -> ui.ToolCallResultEvent:
    return ui.ToolCallResultEvent(message_id=wire_id("result", call_id), tool_call_id=call_id, content=text)


def is_client_tool(question: Question) -> bool:
    return not question.approval and question.content is None


def call_ids(question: Question) -> set[str]:
    """A client knows a question's call by the model's id for it, or else by one that is made from its step's."""
    return {wire_id("call", question.step_id), *filter(None, [question.call_id])}


def interrupt(question: Question, call_id: str | None, arguments: str | None = None) -> ui.Interrupt:
    asked = partial(ui.Interrupt, id=question.id, tool_call_id=call_id)
    if not question.approval:
        return asked(reason="input_required", message=as_text(question.content))
    message = f"Allow {question.title}?" if arguments is None else f"Allow {question.name} with {arguments}?"
    return asked(reason="tool_call", message=message, response_schema=_APPROVAL)


class Asked(NamedTuple):
    """A question as the client is shown it. A tool that the client executes has no interrupt."""

    step: StepView
    question: Question
    call_id: str
    interrupt: ui.Interrupt | None


def waiting_for(asked: Sequence[Asked], metadata: dict[str, Any] | None = None) -> Ending:
    if interrupts := [each.interrupt for each in asked if each.interrupt is not None]:
        return finished(ui.RunFinishedInterruptOutcome(interrupts=interrupts), metadata)
    return finished(ui.RunFinishedSuccessOutcome(pending_tool_call_ids=[each.call_id for each in asked]), metadata)


def ending_of(outcome: Outcome, left_open: Sequence[Asked]) -> Ending:
    metadata = {"agentfsm": summary(outcome)}
    if left_open:
        return waiting_for(left_open, metadata)
    if isinstance(outcome.error, NotResumable) and not outcome.stored:
        return ui.RunErrorEvent(message="The answer is stored, and another worker has the run.", code="elsewhere")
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
