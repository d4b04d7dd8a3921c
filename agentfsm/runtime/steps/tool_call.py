"""One try at one call that a model has made, as an integration describes it to the steps that serve it.

Methods are called under the run's lock.
"""

from collections.abc import Callable
from contextvars import ContextVar

from attrs import define, field

from agentfsm.machine.effects import Effect
from agentfsm.runtime.base.task import DetachedTask, Receipt


@define(eq=False)
class ServedCall:
    caller: DetachedTask
    """Only the steps that this task calls serve the tool call. Those nested deeper are the tool's own affair."""
    id: str | None
    reply: object
    turned_down: Callable[[BaseException], bool] | None
    mark: Callable[[], str | None] | None
    answered: Callable[[Effect], bool] | None
    steps: list[DetachedTask] = field(factory=list)
    left: bool = False
    """Its framework has given up on it, so it starts no step and is given no result."""
    _receipts: list[Receipt] = field(factory=list)

    def add_step(self, step: DetachedTask) -> None:
        self.steps.append(step)

    def received(self, receipts: list[Receipt]) -> None:
        self._receipts += receipts

    def leave(self) -> None:
        self.left = True
        for step in self.steps:
            step.orphan()
        while self._receipts:
            self._receipts.pop(0).lose(by_a_framework=True)


TOOL_CALL: ContextVar[ServedCall | None] = ContextVar("agentfsm.tool_call", default=None)
