"""What an integration uses while it serves a framework's model calls and tool calls."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import cast

from agentfsm.concurrency.backends import async_backend
from agentfsm.machine.effects import Effect
from agentfsm.machine.step import StepKind
from agentfsm.runtime.api.callers import caller_of
from agentfsm.runtime.api.run import Run
from agentfsm.runtime.base.errors import Refused
from agentfsm.runtime.base.task import current_task
from agentfsm.runtime.steps.step import Step
from agentfsm.runtime.steps.tool_call import TOOL_CALL, ServedCall
from agentfsm.runtime.steps.view import StepView


def active_run() -> Run | None:
    """The run that the calling code is part of."""
    task = current_task()
    return None if task is None else cast(Run, task.attempt.run)


def active_step() -> StepView | None:
    """The step that the calling code is part of."""
    task = current_task()
    return cast(StepView, task.view) if isinstance(task, Step) else None


def hearing() -> Callable[[str], None]:
    """For a model step that reads its own stream. Call this in the step, and what it returns with each chunk's text."""
    step = current_task()
    if not isinstance(step, Step):
        raise RuntimeError("hearing() was called outside a step. Call it in the model step that reads the stream.")

    def hear(text: str) -> None:
        with step.attempt.lock:
            if step.interrupted:  # No cancel reaches a thread, and `asyncio.wait_for` can swallow one.
                raise Refused
            step.heard(text)

    return hear


class ToolCall:
    """One try at one call that a model has made. Make it in a run, and call the tool inside `serving`.

    - `reply` is any object that the calls of one model reply share. The same call twice in it is a twin.
    - `turned_down(error)` says whether an error of the tool shows that it applied nothing.
    - `mark()` gives text by which the call is found in a history. It is stored as the write's `effect.call_mark`.
    - `answered(effect)` says whether this call's history holds that write's result. It is called on any thread.
    """

    def __init__(
        self,
        id: str | None = None,
        *,
        reply: object = None,
        turned_down: Callable[[BaseException], bool] | None = None,
        mark: Callable[[], str | None] | None = None,
        answered: Callable[[Effect], bool] | None = None,
    ) -> None:
        caller = caller_of("A tool")
        self.id = id
        self._served = ServedCall(caller, id, reply, turned_down, mark, answered)
        self._lock = caller.attempt.lock

    @contextmanager
    def serving(self) -> Iterator[None]:
        """The steps that are called in this block are this call's."""
        token = TOOL_CALL.set(self._served)
        try:
            yield
        finally:
            TOOL_CALL.reset(token)

    @property
    def steps(self) -> tuple[StepView, ...]:
        return tuple([cast(StepView, step.view) for step in self._steps()])

    def _steps(self) -> list[Step]:
        return cast(list[Step], self._served.steps)

    def leave(self) -> None:
        """The framework has given up on the call, or its invocation has raised. The call starts nothing more, and
        the results of its writes are lost for later calls whose history doesn't hold them.
        """
        with self._lock:
            self._served.leave()

    async def settle(self) -> None:
        """Waits for its writes, which go on when their caller leaves."""
        for step in self._steps():
            while step.began_write or step.spec.kind is StepKind.WRITE:
                with self._lock:
                    if step.closed and not step.nested:
                        break
                    change = self._lock.next_change()
                await async_backend().wait(change)
