"""What the runtime raises."""

from collections.abc import Callable
from typing import Any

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


class RunPaused(RunStopped):
    """`Run.resume` continues it. The questions that it was waiting on are in `outcome.questions`."""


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
    "paused": RunPaused,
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


class LimitMet(ToolNotAllowed):
    """The run is at a limit, and goes on only for its closing answer."""


class NotApproved(NotApplied):
    """A write was refused its approval, so it was not sent."""


class MayHaveHappened(StepError):
    """A write that is declared `on_uncertain="tell"` gave no answer. `output` is what its commands had printed."""

    def __init__(self, message: str = "", output: str = "") -> None:
        super().__init__(message)
        self.output = output


class AlreadyApplied(StepError):
    """This call was not sent, because an earlier write in its scope has happened and the agent may not know.

    `effect` is the nearest of those writes, and `effects` are the latest few. `result` is set only if this is the same
    call as the one that made `effect`.
    """

    def __init__(
        self,
        effect: Effect,
        result: Any = None,
        message: str = "",
        effects: tuple[Effect, ...] = (),
        on_acknowledge: Callable[[], None] | None = None,
    ) -> None:
        super().__init__(message or f"This call was not sent. An earlier call of {effect.title} has been applied.")
        self.effect = effect
        self.effects = effects or (effect,)
        self.result = result
        self._on_acknowledge = on_acknowledge

    def acknowledge(self) -> None:
        """Says that the agent has taken this in, as a model's next reply does. A further call is then sent."""
        if self._on_acknowledge is not None:
            self._on_acknowledge()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.effect, self.result, str(self), self.effects)
