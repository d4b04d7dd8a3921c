"""A step as observers and integrations see it."""

from collections.abc import Sequence
from typing import Any, cast

from agentfsm.machine.questions import Question
from agentfsm.machine.records import StepRecord
from agentfsm.machine.step import StepKind, StepStatus
from agentfsm.runtime.steps.arguments import Parameters
from agentfsm.runtime.steps.step import Step


class StepView:
    """Read-only, and always up to date. There is one for each step, so it can be a dict's key."""

    __slots__ = ("_siblings", "_step")

    def __init__(self, step: Step, siblings: Sequence[Step]) -> None:
        self._step, self._siblings = step, siblings

    def __repr__(self) -> str:
        return f"<step {self.id} {self.name} {self.status}>"

    @property
    def id(self) -> str:
        return self._step.id

    @property
    def name(self) -> str:
        return self._step.name

    @property
    def kind(self) -> StepKind:
        return self._step.spec.kind

    @property
    def status(self) -> StepStatus:
        return StepStatus(self._step.machine.state)

    @property
    def started(self) -> bool:
        """Its function has been called."""
        return self._step.machine.started

    @property
    def closed(self) -> bool:
        """It has its result and its usage. A write closes only once it has been reconciled and stored."""
        return self._step.closed

    @property
    def interrupted(self) -> bool:
        return self._step.interrupted is not None

    @property
    def run(self) -> Any:
        """The `Run` that it is a step of, which may be a child."""
        return self._step.attempt.run

    @property
    def outer(self) -> StepView | None:
        """The step that it was called from, even through a child run."""
        outer = next((task for task in self._step.parent.lineage() if isinstance(task, Step)), None)
        return None if outer is None else cast(StepView, outer.view)

    @property
    def tool_call_id(self) -> str | None:
        return None if self._step.tool_call is None else self._step.tool_call.id

    @property
    def idempotency_key(self) -> str | None:
        return self._step.key

    @property
    def named_arguments(self) -> dict[str, Any]:
        """Without `self` and context objects. Empty once the step has closed."""
        call = self._step.call
        return {} if call is None else Parameters(self._step.spec.function, self.name).bind(*self._given(call)).chosen

    def _given(self, call: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        # `partial` merges a function's own bound arguments with the call's, and the signature leaves the first out.
        return call.args[len(getattr(self._step.spec.function, "args", ())) :], call.keywords

    @property
    def question(self) -> Any:
        """What it last asked. For an approval, that is its arguments."""
        return self._step.question and self._step.question.content

    @property
    def last_question(self) -> Question | None:
        """The same in full, with the id that it has in the store."""
        return self._step.question

    @property
    def raises(self) -> BaseException | None:
        """The error that its caller gets."""
        return self._step.raises

    def option(self, name: str) -> Any:
        """The value of one of its decorator's options, with times in seconds."""
        return getattr(self._step.spec, name)

    def writes_inside(self) -> list[StepView]:
        """The writes of its own run that were called from inside it."""
        writes = (step for step in self._siblings if step.spec.kind is StepKind.WRITE)
        return [cast(StepView, write.view) for write in writes if self._step in write.parent.lineage()]

    def record(self) -> StepRecord:
        """All that an outcome would say of it now."""
        return self._step.record()
