"""The lock that a run shares with its children, and the one-shot signal that tasks and threads wait on.

Who wins a race: an action that was posted to the lock runs before anything that enters the lock later.
"""

import threading
from collections.abc import Callable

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


class RunLock:
    """Every trigger is fired under this lock. Nothing waits while it is held, for the user's code or for a store.

    A signal handler or a finaliser may interrupt the thread that holds it, so those call `post` instead of entering.
    A posted action runs before the next entry, which is why no step starts after a `cancel` has returned.
    """

    __slots__ = ("_change", "_depth", "_inbox", "_lock")

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._depth = 0
        self._inbox: list[Callback] = []
        self._change: Signal | None = None

    def __enter__(self) -> None:
        self._lock.acquire()
        if self._inbox:
            self._run_posted(0)
        self._depth += 1

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._depth -= 1
        self._lock.release()
        if self._inbox:
            self._run_posted(0)

    def post(self, action: Callback) -> None:
        """Runs `action` under the lock: now if the lock is free, or else as soon as its holder leaves."""
        self._inbox.append(action)
        self._run_posted(0.05)

    def _run_posted(self, patience: float) -> None:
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

    @property
    def is_nested(self) -> bool:
        """Ask under the lock: whether its holder had it already, as an observer has, and so must not wait."""
        return self._depth > 1

    def next_change(self) -> Signal:
        """A signal for the next transition. Get it under the lock, where you tested what you are waiting for."""
        if self._change is None:
            self._change = Signal()
        return self._change

    def changed(self) -> None:
        if self._change is not None:
            change, self._change = self._change, None
            change.set()
