"""A run's `on_dispose` callbacks. Each is called once, the last first. Methods are called under the run's lock."""

from collections.abc import Callable
from contextvars import Context
from functools import partial
from typing import Any

from agentfsm.runtime.base.core import AttemptCore
from agentfsm.runtime.base.functions import function_name
from agentfsm.runtime.base.task import Errand


class Cleanups:
    _waiting: tuple[Callable[[], Any], ...] = ()
    _context: Context | None = None
    _turn_is_over = False

    def __init__(self, attempt: AttemptCore) -> None:
        self._attempt = attempt

    def __len__(self) -> int:
        return len(self._waiting)

    def run_in(self, context: Context) -> None:
        self._context = context

    def add(self, cleanup: Callable[[], Any]) -> None:
        self._waiting += (cleanup,)
        if self._turn_is_over:
            self.start_next(self._attempt.clock.now() + self._attempt.grace)

    def forget(self) -> None:
        self._waiting = ()

    def run_later_ones_at_once(self) -> None:
        self._turn_is_over = True

    def start_next(self, deadline: float) -> Errand:
        cleanup, self._waiting, places = self._waiting[-1], self._waiting[:-1], self._attempt.places
        errand = Errand(self._attempt, function_name(cleanup), places.loop, deadline=deadline)
        # Once the run has ended, its caller's thread has gone on to other things.
        threads = places.threads() if self._turn_is_over else places.for_sync_agent()
        errand.start(partial(cleanup), threads, None if self._context is None else self._context.copy())
        return errand
