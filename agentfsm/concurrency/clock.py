"""Time, and timers that fire on a thread of their own, whatever any event loop is doing."""

import heapq
import logging
import os
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from math import inf
from typing import Protocol

_BATCH = 1024


class Timer:
    __slots__ = ("callback", "when")

    def __init__(self, when: float, callback: Callable[[], object]) -> None:
        self.when = when
        self.callback: Callable[[], object] | None = callback

    def cancel(self) -> None:
        self.callback = None

    def __lt__(self, other: Timer) -> bool:
        return self.when < other.when


class Clock(Protocol):
    def now(self) -> float:
        """Seconds that never go back."""

    def call_at(self, when: float, callback: Callable[[], object]) -> Timer:
        """Calls back later, on any thread, and never before returning."""


class SystemClock:
    """One thread serves all timers. Setting one takes no lock, so a signal handler may."""

    now = staticmethod(time.monotonic)

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._new: deque[Timer] = deque()
        self._alarm: queue.SimpleQueue[None] | None = None
        self._asleep_until = inf
        self._started = threading.Lock()

    def call_at(self, when: float, callback: Callable[[], object]) -> Timer:
        timer = Timer(when, callback)
        if when != inf:
            self._new.append(timer)
            if when < self._asleep_until or len(self._new) == _BATCH:
                self._asleep_until = min(when, self._asleep_until)
                self._wake()
        return timer

    def _wake(self) -> None:
        if self._alarm is not None:
            self._alarm.put(None)
        elif self._started.acquire(blocking=False):
            threading.Thread(target=self._serve, name="agentfsm-clock", daemon=True).start()

    def _serve(self) -> None:
        # The queue is made on first use, since gevent may replace its class after this module has been imported.
        alarm = self._alarm = queue.SimpleQueue()
        heap: list[Timer] = []
        sweep_at = _BATCH
        while True:
            while self._new:
                heapq.heappush(heap, self._new.popleft())
            if len(heap) >= sweep_at:
                heap = [timer for timer in heap if timer.callback]
                heapq.heapify(heap)
                sweep_at = 2 * len(heap) + _BATCH
            while heap and heap[0].when <= self.now():
                _fire(heapq.heappop(heap))
            # Sleeping until even a cancelled timer is due saves a wake-up for each later timer of the same length.
            until = self._asleep_until = min(heap[0].when if heap else inf, self.now() + 3600)
            if not self._new:
                with suppress(queue.Empty):
                    alarm.get(timeout=max(0.0, until - self.now()))


def _fire(timer: Timer) -> None:
    callback, timer.callback = timer.callback, None
    try:
        if callback is not None:
            callback()
    except Exception as error:
        logging.getLogger("agentfsm").error("A timer failed with %s.", type(error).__name__)


SYSTEM_CLOCK: Clock = SystemClock()
