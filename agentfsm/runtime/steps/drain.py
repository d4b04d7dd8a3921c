"""A graceful stop, which holds each refused caller back until its unwinding can't cancel a step that is in flight."""

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any, NamedTuple

from agentfsm.concurrency.backends import Backend
from agentfsm.runtime.base.core import AttemptCore
from agentfsm.runtime.base.task import DetachedTask
from agentfsm.runtime.steps.step import Step

_POLL = 0.002

_RECEIVED: ContextVar[tuple[DetachedTask, ...]] = ContextVar("agentfsm.received", default=())
"""The steps whose results this task, or the task that started it, has got since the stop."""


class Waiter(NamedTuple):
    """A caller that was waiting for a step or a child run when the stop came."""

    awaited: DetachedTask
    backend: Backend
    task: Any


class Drain:
    def __init__(self, attempt: AttemptCore, open_steps: Callable[[], Iterable[Step]], waiters: list[Waiter]) -> None:
        self._attempt, self._open_steps, self._waiters = attempt, open_steps, waiters
        self._refused: set[Any] = set()

    def received(self, task: DetachedTask) -> None:
        """Called in the context of the caller that has got the result."""
        _RECEIVED.set((*_RECEIVED.get(), task))

    async def hold(self, backend: Backend) -> None:
        """Until the steps in flight have finished, and their callers have had time to save the results."""
        attempt, lock = self._attempt, self._attempt.lock
        with lock:
            self._refused.add(backend.current_task())
            lock.changed()
        while True:
            with lock:
                if attempt.unwinding or not any(map(self._in_flight, self._open_steps())):
                    break
                change = lock.next_change()
            await backend.wait(change)
        until = attempt.clock.now() + attempt.grace / 2
        while not attempt.unwinding and attempt.clock.now() < until and any(map(self._is_saving, self._waiters)):
            await attempt.pause(backend, _POLL)

    def _in_flight(self, step: Step) -> bool:
        # A stream whose consumer has been refused will not be read again.
        return not step.refused and not (step.source is not None and step.caller_task in self._refused)

    def _is_saving(self, waiter: Waiter) -> bool:
        awaited, backend, task = waiter
        return not (awaited.refused or awaited in _RECEIVED.get() or task in self._refused or backend.has_ended(task))
