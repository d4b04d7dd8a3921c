"""What the model is told about a tool call. After a stop too, it is true."""

import json
from typing import Any

from attrs import frozen

from agentfsm import EffectStatus, NotApplied, StepError, StepStatus
from agentfsm.extension import StepView, to_data

ORDINARY_ERRORS = (StepError, NotApplied)
"""The run goes on after these, and their text is written for the model."""

_UNKNOWN = (EffectStatus.IN_FLIGHT, EffectStatus.UNCERTAIN)


@frozen
class Result:
    value: Any
    """What the tool returned, or else the text that says why it didn't."""
    is_error: bool = False

    @classmethod
    def of_error(cls, error: BaseException) -> Result:
        return cls(str(error) if isinstance(error, ORDINARY_ERRORS) else f"{type(error).__name__}: {error}", True)

    @property
    def text(self) -> str:
        return as_text(self.value)

    @property
    def flagged(self) -> Any:
        """For a format that has no field to mark an error: the value, with an opening that `is_notice` knows."""
        return f"Error: {self.text}" if self.is_error and not is_notice(self.value) else self.value


NEVER_STARTED = Result("This call was never started, because the run stopped first. It had no effect.", True)
MAY_HAVE_HAPPENED = Result(
    "This call may have happened: it was sent, and no answer came. Do not assume that it failed or that it succeeded.",
    True,
)
UNCHECKED = Result("This call finished. Its result is withheld, because the run stopped before it was checked.", True)
"""For a result that a guardrail or a callback might have redacted."""
NOT_WHOLE = Result("This call was not made, because the reply that held it was cut off or withdrawn.", True)
CUT_OFF = " [This reply was cut off.]"
"""Follows the text of a reply that never reached its end."""
_INTERRUPTED = "This call was interrupted before it finished."


def is_notice(content: Any) -> bool:
    """Whether this stands in a history in place of a call's result. A real one that reads so costs only caution."""
    return isinstance(content, str) and (
        content.startswith(("This call ", "Error: ")) or MAY_HAVE_HAPPENED.text in content
    )


def as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    try:
        return json.dumps(to_data(value), ensure_ascii=False, default=str)
    except TypeError, ValueError, RecursionError:  # The tool has done its work, so it must have a result.
        return str(value)


def result_of(step: StepView) -> Result:
    """Called under the run's lock. A step that is still open is told as if the run ended now."""
    record = step.record()
    if record.status is StepStatus.SUCCEEDED:
        return Result(record.result)
    if record.effect_status in _UNKNOWN:
        return MAY_HAVE_HAPPENED
    if isinstance(step.raises, Exception):
        return Result.of_error(step.raises)
    if not step.started:
        return NEVER_STARTED
    return Result(" ".join([_INTERRUPTED, *(_writes_inside(step) or ["It had no effect."])]), True)


def _writes_inside(step: StepView) -> list[str]:
    """As when a tool is itself an agent. Their results were for that agent's eyes, and may be unchecked."""
    told = []
    for inner in (each.record() for each in step.writes_inside()):
        if inner.effect_status is EffectStatus.CONFIRMED:
            told.append(f"Its call of {inner.name} was applied.")
        elif inner.effect_status in _UNKNOWN:
            told.append(f"Its call of {inner.name} may have happened.")
    return told
