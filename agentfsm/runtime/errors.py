"""What the runtime raises."""

from __future__ import annotations

from typing import Any

from agentfsm.machine.codec import dumps
from agentfsm.machine.effects import Effect, NotApplied
from agentfsm.machine.records import Outcome


class Refused(BaseException):
    """The run has stopped, and this unwinds the agent. Frameworks swallow `Exception` and `CancelledError`."""


class NoActiveRun(RuntimeError):
    """Something that belongs in a run was called outside one."""


class RunStopped(Exception):
    """The run ended without an answer. `outcome` says why, what happened, and what may have happened."""

    def __init__(self, outcome: Outcome) -> None:
        super().__init__(outcome)
        self.outcome = outcome


class RunCancelled(RunStopped):
    pass


class RunTimedOut(RunStopped):
    pass


class MaxTurnsExceeded(RunStopped):
    pass


class BudgetExceeded(RunStopped):
    pass


class EffectUncertain(RunStopped):
    """A write may or may not have happened. They are in `outcome.uncertain`."""


STOPPED_IN: dict[str, type[RunStopped]] = {
    "cancelled": RunCancelled,
    "timed_out": RunTimedOut,
    "max_turns": MaxTurnsExceeded,
    "over_budget": BudgetExceeded,
    "effect_uncertain": EffectUncertain,
}


class UncountedUsage(Exception):
    """A budget limits tokens or cost, and a model's reply did not say what it used."""


class StepError(Exception):
    """A step gave no result, and the run goes on. The message is written for a model to read."""


class StepTimedOut(StepError, TimeoutError):
    """`limit` names the one that fired: `timeout`, `needs`, `first_chunk` or `idle`."""

    def __init__(self, message: str = "", limit: str = "timeout") -> None:
        super().__init__(message)
        self.limit = limit


class ToolNotAllowed(StepError):
    """The run's phase doesn't allow this tool, so it was not called."""


class NotApproved(NotApplied):
    """A write was refused its approval, so it was not sent."""


class AlreadyApplied(StepError):
    """This call was not sent, because an earlier write in its scope has happened and the agent has not seen it."""

    def __init__(self, effect: Effect, result: Any = None) -> None:
        super().__init__(effect, result)
        self.effect = effect
        self.result = result

    def __str__(self) -> str:
        subject = "" if self.effect.subject is None else f" for {self.effect.subject}"
        stored = self.effect.result
        did = "Its result is not available" if stored in (None, dumps(None)) else f"It returned {stored:.2000}"
        return (
            f"This call was not sent. An earlier call of {self.effect.tool_name}{subject} has already been applied. "
            f"{did}. Call again only if a further one is wanted."
        )
