"""What a step has produced besides its result: the text that it streamed, and the usage that a model reported."""

from collections.abc import Callable
from typing import Any

from attrs import evolve

from agentfsm.machine.records import Usage
from agentfsm.providers import as_usage, updated
from agentfsm.runtime.base.core import AttemptCore
from agentfsm.runtime.base.errors import UncountedUsage
from agentfsm.runtime.base.limits import UNKNOWN_USAGE
from agentfsm.runtime.steps.spec import Spec


class Output:
    __slots__ = ("_attempt", "_spec", "pieces", "usage")

    def __init__(self, spec: Spec, attempt: AttemptCore) -> None:
        self._spec, self._attempt = spec, attempt
        self.pieces: list[str] = []
        self.usage: Usage | None = None

    def add_text(self, text: str) -> None:
        self.pieces.append(text)

    def read_usage(self, value: Any, default: Callable[[Any], Usage | None]) -> None:
        """From a reply or a chunk, by the step's own `usage=` if it has one."""
        try:
            self.add_usage(default(value) if self._spec.usage is None else as_usage(self._spec.usage(value)))
        except Exception as error:
            self._attempt.warn(f"reading a model's usage failed with {type(error).__name__}.")

    def add_usage(self, usage: Usage | None) -> None:
        if usage is not None:
            self.usage = updated(self.usage, usage)

    def charge(self) -> list[tuple[AttemptCore, UncountedUsage]]:
        """Adds an ended model call's usage to the meters. Returns each run whose budget needs a count that it lacks."""
        usage, uncounted = self.usage or UNKNOWN_USAGE, []
        for attempt in self._attempt.budgeted:
            assert attempt.budget is not None
            try:
                if attempt.budget.price and usage.cost is None and usage.total_tokens is not None:
                    usage = self.usage = evolve(usage, cost=attempt.budget.price(usage))
            except Exception as error:
                attempt.fail(error)
            if mend := attempt.budget.cannot_count(usage):
                message = f"The budget can't count what {self._spec.name} used in {mend}."
                uncounted.append((attempt, UncountedUsage(message)))
        for attempt in self._attempt.self_and_ancestors:
            attempt.meter.add(usage)
        return uncounted
