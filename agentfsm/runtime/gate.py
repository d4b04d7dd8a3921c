"""The lock of a run and its children, and the one-shot signal that their callers wait on."""

from __future__ import annotations

from collections.abc import Callable
from threading import RLock

Callback = Callable[[], object]


class Signal:
    """Set once, from any thread."""

    __slots__ = ("_callbacks", "done")

    def __init__(self) -> None:
        self.done = False
        self._callbacks: list[Callback] = []

    def then(self, callback: Callback) -> None:
        self._callbacks.append(callback)
        if self.done:
            self.set()

    def set(self) -> None:
        self.done = True
        callbacks = self._callbacks
        while callbacks:
            try:
                callback = callbacks.pop(0)
            except IndexError:  # Another thread has taken the last one.
                return
            callback()


class Gate:
    """Every trigger is fired inside `with gate`. Nothing waits there, for the user's code or for a store.

    A signal handler or a finaliser may interrupt the thread that is inside, so they `post` instead. What was posted is
    done before anything else that enters, so no step starts after a `cancel` has returned.
    """

    __slots__ = ("_change", "_depth", "_inbox", "_lock")

    def __init__(self) -> None:
        self._lock = RLock()
        self._depth = 0
        self._inbox: list[Callback] = []
        self._change: Signal | None = None

    def __enter__(self) -> None:
        self._lock.acquire()
        if self._inbox:
            self._offer(0)
        self._depth += 1

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._depth -= 1
        self._lock.release()
        if self._inbox:
            self._offer(0)

    def post(self, action: Callback) -> None:
        """Does `action` inside: now if it can, or else as soon as the one who is inside leaves."""
        self._inbox.append(action)
        self._offer(0.05)

    def _offer(self, patience: float) -> None:
        while self._inbox and self._lock.acquire(True, patience):
            self._depth += 1
            try:
                if self._depth > 1:
                    return
                while self._inbox:
                    self._inbox.pop(0)()
            finally:
                self._depth -= 1
                self._lock.release()

    def next_change(self) -> Signal:
        """Set at the next transition. Ask inside, together with the test of what you wait for."""
        if self._change is None:
            self._change = Signal()
        return self._change

    def changed(self) -> None:
        if self._change is not None:
            change, self._change = self._change, None
            change.set()
