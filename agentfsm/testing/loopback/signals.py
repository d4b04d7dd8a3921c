"""A count of something that happens in a server, which a test waits on in place of a sleep."""

import asyncio
import contextlib
import functools
import sys
import threading
from collections.abc import Callable


class Signal:
    def __init__(self, name: str) -> None:
        self.name = name
        self.count = 0
        self._lock = threading.Lock()
        self._waiting: list[tuple[int, Callable[[], object]]] = []

    def fire(self) -> None:
        with self._lock:
            self.count += 1
            due = [callback for count, callback in self._waiting if count <= self.count]
            self._waiting = [waiter for waiter in self._waiting if waiter[0] > self.count]
        for callback in due:
            callback()

    def then(self, callback: Callable[[], object], count: int = 1) -> None:
        """Calls back once the count is reached. The request that reaches it goes on only after the callback."""
        with self._lock:
            if self.count < count:
                self._waiting.append((count, callback))
                return
        callback()

    def wait(self, count: int = 1, timeout: float = 30) -> None:
        """Blocks until it has happened `count` times in all."""
        reached = threading.Event()
        self.then(reached.set, count)
        if not reached.wait(timeout):
            raise TimeoutError(f"{self.name!r} happened {self.count} times in {timeout} s, not {count}.")

    async def reached(self, count: int = 1) -> None:
        """`wait` for asyncio and trio, with no time limit of its own."""
        try:
            event, call_soon = asyncio.Event(), asyncio.get_running_loop().call_soon_threadsafe
        except RuntimeError:
            trio = sys.modules["trio"]
            event, call_soon = trio.Event(), trio.lowlevel.current_trio_token().run_sync_soon
        self.then(functools.partial(_unless_loop_ended, call_soon, event.set), count)
        await event.wait()


def _unless_loop_ended(call_soon: Callable[..., object], callback: Callable[[], object]) -> None:
    with contextlib.suppress(RuntimeError):
        call_soon(callback)
