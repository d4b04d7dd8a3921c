"""A clock that a test can move forward."""

import heapq
import threading
from collections.abc import Callable
from contextvars import Token
from datetime import timedelta
from math import inf
from typing import Self

import attrs

from agentfsm.extension import ENVIRONMENT, SYSTEM_CLOCK, Environment, Signal, Timer

_LONGEST_POLL = 0.025


class VirtualClock:
    """Runs made inside `with VirtualClock() as clock` take their deadlines, timeouts and grace from it.

    Between jumps it ticks at the real rate, so real I/O and threads get the time that they need. The pauses between
    retries take no real time.
    """

    _token: Token[Environment]

    def __init__(self) -> None:
        self.skipped = 0.0
        """Seconds by which it is ahead of real time."""
        self._timers: list[Timer] = []
        self._alarm = Timer(inf, self._ring)
        self._lock = threading.RLock()

    def __enter__(self) -> Self:
        self._token = ENVIRONMENT.set(attrs.evolve(ENVIRONMENT.get(), clock=self))
        return self

    def __exit__(self, *error: object) -> None:
        ENVIRONMENT.reset(self._token)

    def now(self) -> float:
        return SYSTEM_CLOCK.now() + self.skipped

    def advance(self, seconds: float | timedelta) -> None:
        """Jumps, and then fires the timers that are due, in order. What they start gets its full time."""
        seconds = seconds.total_seconds() if isinstance(seconds, timedelta) else seconds
        if not 0 <= seconds < inf:
            raise ValueError(f"A clock moves forward by a finite number of seconds, not by {seconds!r}.")
        with self._lock:
            self.skipped += seconds
        self._ring()

    def advance_to_next_timer(self) -> bool:
        """`False` if there is none."""
        with self._lock:
            when = self._next()
            if when == inf:
                return False
            self._skip_to(when)
        self._ring()
        return True

    def call_at(self, when: float, callback: Callable[[], object]) -> Timer:
        timer = Timer(when, callback)
        with self._lock:
            heapq.heappush(self._timers, timer)
            # A timer that only wakes a waiter is a pause. A short one polls for something real, and must not hurry.
            if isinstance(getattr(callback, "__self__", None), Signal) and when - self.now() > _LONGEST_POLL:
                self._skip_to(when)
            self._set_alarm()
        return timer

    def _skip_to(self, when: float) -> None:
        self.skipped = max(self.skipped, when - SYSTEM_CLOCK.now())

    def _next(self) -> float:
        while self._timers and self._timers[0].callback is None:
            heapq.heappop(self._timers)
        return self._timers[0].when if self._timers else inf

    def _set_alarm(self) -> None:
        when = self._next() - self.skipped
        if when != self._alarm.when or self._alarm.callback is None:
            self._alarm.cancel()
            self._alarm = SYSTEM_CLOCK.call_at(when, self._ring)

    def _ring(self) -> None:
        due = []
        with self._lock:
            while self._next() <= self.now():
                due.append(heapq.heappop(self._timers))
            self._set_alarm()
        for timer in due:
            if callback := timer.callback:
                callback()
