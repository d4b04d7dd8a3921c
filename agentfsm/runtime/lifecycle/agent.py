"""The agent's own call, and the stop that its end means for its run. Methods are called under the run's lock."""

from collections.abc import Callable
from contextvars import Context
from functools import partial
from types import AsyncGeneratorType
from typing import Any

from agentfsm.concurrency.backends import Backend, Scope
from agentfsm.machine.definition import Actor
from agentfsm.machine.run import GRACEFUL_STOPS
from agentfsm.runtime.base.core import AttemptCore
from agentfsm.runtime.base.errors import LimitMet
from agentfsm.runtime.base.functions import function_name, is_async
from agentfsm.runtime.base.task import DetachedTask, Receipt, TaskState
from agentfsm.runtime.steps.drain import Waiter

TriggerFor = Callable[[BaseException], str | None]


class Agent(DetachedTask):
    finished = False
    """It has returned, and no stop has cut its work short."""
    _trigger_for: TriggerFor | None = None

    def __init__(
        self, attempt: AttemptCore, parent: DetachedTask | None, call: partial[Any], context: Context, caller: Backend
    ) -> None:
        """Called in the task of whoever executes the run."""
        DetachedTask.__init__(self, attempt, parent, function_name(call))
        self._call: partial[Any] | None = call
        self._context = context
        self._caller_task = caller.current_task()

    def start(self) -> None:
        call, self._call, places = self._call, None, self.attempt.places
        if call is not None:
            backend = places.for_async_agent() if is_async(call) else places.for_sync_agent()
            self.launch(backend, call, self._context.copy())

    def waiter(self) -> Waiter:
        return Waiter(self, self.attempt.places.caller, self._caller_task)

    @property
    def active(self) -> bool:
        return self.state is TaskState.RUNNING

    def translate_errors(self, trigger_for: TriggerFor) -> None:
        self._trigger_for = trigger_for

    def begin(self) -> bool:
        self.attempt.notice_deadline()
        self.deadline = min(self.attempt.machine.deadline, (self.parent or self).deadline)
        return self.attempt.machine.stop_reason is None

    def hand_over(self, awaitable: Any) -> None:
        self.launch(self.attempt.places.for_async_agent(), lambda: awaitable)

    def hang_up(self, scope: Scope) -> None:
        """A sync agent is unwound by its next step's refusal, and forced only as a last resort."""

    def orphan(self) -> None:
        self.mark_left()
        self.attempt.cancel(resumable=True)

    def receive(self, receipts: list[Receipt]) -> None:
        if self.parent is not None:
            return super().receive(receipts)
        for receipt in receipts:
            receipt.arrive()
        return None

    def conclude(self) -> None:
        attempt, error = self.attempt, self.error
        if type(self.result) is AsyncGeneratorType:
            error = TypeError(f"{self.name} yields, and so would run after its run. Execute a function that reads it.")
        if error is None and self.state is TaskState.ENDED:
            attempt.notice_deadline()
            self.finished = not self.refused and not attempt.unwinding
            if attempt.machine.limit_met:
                attempt.stop_at_limit(attempt.limit)
            attempt.stop_hard("finish", Actor.AGENT)
        elif isinstance(error, KeyboardInterrupt):
            attempt.stop_for(error)
        elif error is None or attempt.unwinding or (self.refused and attempt.machine.stop_reason is not None):
            if isinstance(error, Exception):
                attempt.keep_error(error)
        elif attempt.machine.limit_met and _is_only(LimitMet, error):
            attempt.stop_at_limit(attempt.limit)
        elif self._trigger_for is not None and (trigger := self._trigger_for(error)):
            _stop_as(attempt, trigger, error)
        elif self.backend is not None and self.backend.is_cancel(error):  # Its event loop is shutting down.
            attempt.cancel(error, resumable=True)
        else:
            attempt.fail(error)
        attempt.advance()


def _is_only(kind: type[Exception], error: BaseException) -> bool:
    """A task group wraps what its tasks raise."""
    return BaseExceptionGroup("", [error]).split(kind)[1] is None


def _stop_as(attempt: AttemptCore, trigger: str, error: BaseException) -> None:
    attempt.keep_error(error)
    if trigger in GRACEFUL_STOPS:
        attempt.stop_gracefully(trigger)
    elif trigger == "cancel":
        attempt.cancel(error)
    else:
        attempt.stop_hard(trigger)
