"""One call of a write's lookup, and what its answer means, whether a run makes that call or `reconcile` does.

Who wins a race: a lookup's "not applied" is not believed while the first call still runs in this process.
"""

from math import inf
from typing import Any, NamedTuple

from agentfsm.machine.effects import Applied, EffectTrigger, NotApplied
from agentfsm.machine.step import StepKind
from agentfsm.runtime.base.task import STRAGGLERS, Errand

_LONGEST_DEFAULT = 60.0


class Inquiry(Errand):
    """A lookup or a compensation."""

    absorbs = tuple(StepKind)


class Answer(NamedTuple):
    trigger: EffectTrigger
    words: str
    """As it is stored with the effect, so it holds no payload."""
    result: Any = None
    fault: Exception | None = None
    """What is wrong with the lookup itself."""


def time_for_inquiry(grace: float, timeout: float) -> float:
    """`timeout` is the write's own."""
    return max(1.0, min(grace, _LONGEST_DEFAULT), 0.0 if timeout == inf else timeout)


def is_still_sending(key: str) -> bool:
    return any(task.key == key for task in STRAGGLERS.copy())


def answer_of(lookup: Errand, *, was_still_sending: bool) -> Answer:
    """`was_still_sending` must be from before the lookup began."""
    answer = lookup.error if isinstance(lookup.error, NotApplied) else lookup.result
    if isinstance(answer, Applied):
        return Answer(EffectTrigger.CONFIRM, "said applied", answer.result)
    if answer is NotApplied or isinstance(answer, NotApplied):
        if was_still_sending:
            return Answer(EffectTrigger.DOUBT, "said not applied, but the write was still running")
        return Answer(EffectTrigger.RULE_OUT, "said not applied")
    if answer is not None:
        words = f"returned a {type(answer).__name__}. Return fsm.Applied(result) or fsm.NotApplied()"
        return Answer(EffectTrigger.DOUBT, words, fault=TypeError(f"the lookup {lookup.name} {words}."))
    if isinstance(lookup.error, Exception):
        return Answer(EffectTrigger.DOUBT, f"failed with {type(lookup.error).__name__}", fault=lookup.error)
    return Answer(EffectTrigger.DOUBT, "could not tell" if lookup.succeeded else "gave no answer in time")
