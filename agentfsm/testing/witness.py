"""Sees what the steps' functions really do, and holds the run's own account against that."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from inspect import isawaitable
from typing import Any

from agentfsm import Observer, Run
from agentfsm.extension import RunControl, StepView, is_stream
from agentfsm.machine.records import Outcome, Record
from agentfsm.machine.run import ENDS
from agentfsm.machine.step import OPEN_STATUSES, EffectStatus, StepKind

_BUGS = (AssertionError, AttributeError, ImportError, NameError, TypeError)


class Witness(Observer):
    def __init__(self) -> None:
        self.bugs: list[Exception] = []
        """Raised by writes and lookups. The run takes them for a lack of news, so a scenario would pass regardless."""
        self.breaches: list[str] = []
        self._applied: dict[str | None, bool] = {}
        """By idempotency key, where it is certain."""
        self._told: set[str] = set()
        """The steps whose doubt is the model's to settle, so that their run goes on."""
        self._stopped: Run | None = None
        self._reason: str | None = None

    def wrap(self, step: StepView, function: Callable[..., Any]) -> Callable[..., Any]:
        def returned(value: Any) -> Any:
            if not is_stream(value, StepKind.WRITE):
                self._applied[step.idempotency_key] = True
            return value

        async def awaited(value: Awaitable[Any]) -> Any:
            with self._noting_bugs(step):
                return returned(await value)

        def send(*args: Any, **kwargs: Any) -> Any:
            if self._applied.pop(step.idempotency_key, False):
                self.breaches.append(f"{step.name} was sent again after it had been applied. Is its lookup right?")
            with self._noting_bugs(step):
                value = function(*args, **kwargs)
            return awaited(value) if isawaitable(value) else returned(value)

        return send if step.kind is StepKind.WRITE else function

    @contextmanager
    def _noting_bugs(self, step: StepView) -> Iterator[None]:
        try:
            yield
        except _BUGS as error:
            if not step.interrupted and not isinstance(error, step.option("not_applied")):
                self.bugs.append(error)
            raise

    def lookup_failed(self, step: StepView, error: Exception) -> None:
        error.add_note(f"This is from the lookup of {step.name}. One that can't tell should return None.")
        self.bugs.append(error)

    def never_arrived(self, step: StepView) -> None:
        # An idempotent write is sent again by the runtime itself, unseen from here.
        if step.kind is StepKind.WRITE and not step.option("idempotent"):
            self._applied[step.idempotency_key] = False

    def stopping(self, root: Run, reason: str) -> None:
        self._stopped = root
        self._reason = reason if root.state not in ("stopping", "closing", *ENDS) else None

    def recorded(self, record: Record, step: StepView | None) -> None:
        if step is None:
            return
        if record.trigger == "start" and RunControl(step.run).root is self._stopped:
            self.breaches.append(f"{step.name} started after the stop.")
        if step.option("on_uncertain") == "tell":
            self._told.add(step.id)
        applied = self._applied.get(step.idempotency_key)
        if applied is True and record.effect_status is EffectStatus.NOT_APPLIED:
            self.breaches.append(f"{step.name} was applied, but its lookup or its not_applied= says that it was not.")
        if applied is False and record.effect_status is EffectStatus.CONFIRMED:
            self.breaches.append(f"{step.name} was never sent, but its lookup says that it was applied.")

    def judge(self, outcome: Outcome) -> None:
        self.breaches += self._untruths(outcome)
        self._stopped = self._reason = None

    def _untruths(self, outcome: Outcome) -> Iterator[str]:
        for name in outcome.still_running:
            yield f"{name} did not stop within the grace. Does it block, or swallow a cancel?"
        if self._reason in ("cancel", "deadline") and outcome.stop_reason != self._reason:
            yield f"The run was stopped by a {self._reason}, but its stop reason is {outcome.stop_reason}."
        for step in outcome.steps:
            if step.status in OPEN_STATUSES:
                yield f"{step.name} is still {step.status} though the run has ended."
            if (
                step.effect_status is EffectStatus.UNCERTAIN
                and outcome.state != "effect_uncertain"
                and step.id not in self._told
            ):
                yield f"{step.name} is uncertain, but the run ended as {outcome.state}."
