"""For sync callers: an asyncio loop of our own, and the caller's own thread as a backend."""

from collections import deque
from collections.abc import Callable
from contextvars import Context
from typing import Any
lazy import asyncio

from agentfsm.concurrency.backends import THREAD, AsyncioBackend, Backend, Body, blocking_job, drive
from agentfsm.concurrency.lock import Signal
from agentfsm.concurrency.threads import ThreadPool


class OwnLoop(AsyncioBackend):
    """A new asyncio loop. It runs on a daemon thread, where a task that never ends can't keep the process alive."""

    __slots__ = ("_released", "_tasks")

    def __init__(self) -> None:
        super().__init__(asyncio.new_event_loop())
        self._tasks: set[Any] = set()
        self._released = Signal()

    def serve_in(self, pool: ThreadPool) -> OwnLoop:
        pool.submit(self._serve)
        return self

    def release(self) -> None:
        """Closes the loop once our own tasks on it have ended. The others are then cancelled."""
        self._released.set()

    def run_until(self, signal: Signal) -> None:
        """Runs the loop on this thread."""
        self.loop.run_until_complete(self.wait(signal))

    def foreign_tasks(self) -> int:
        """How many tasks that we didn't start are unfinished."""
        return len(self.asyncio.all_tasks(self.loop) - self._tasks)

    def _start(self, body: Body, context: Context) -> None:
        task = super()._start(body, context)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _serve(self) -> None:
        with self.asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            runner.run(self._linger())

    async def _linger(self) -> None:
        await self.wait(self._released)
        while self._tasks:
            await self.asyncio.wait(self._tasks)


class LoopForOneTask(OwnLoop):
    __slots__ = ()

    def _start(self, body: Body, context: Context) -> None:
        super()._start(body, context)
        self.release()


class CallerThread(Backend):
    """The thread of a sync caller, which runs what is spawned here, one at a time, while it is inside `serve_until`."""

    __slots__ = ("_jobs", "_wake", "own_loop")

    def __init__(self) -> None:
        self._jobs: deque[Callable[[], None]] = deque()
        self._wake = Signal()
        self.own_loop: OwnLoop | None = None

    def spawn(self, body: Body, context: Context | None = None) -> None:
        self._jobs.append(blocking_job(body, context))
        self._wake.set()

    def loop(self) -> OwnLoop:
        """A loop that this thread runs whenever it has no other job."""
        if self.own_loop is None:
            self.own_loop = OwnLoop()
            self._wake.set()
        return self.own_loop

    def serve_until(self, end: Signal) -> None:
        end.then(lambda: self._wake.set())
        while True:
            self._wake = wake = Signal()
            if self._jobs:
                self._jobs.popleft()()
            elif end.done:
                return
            elif self.own_loop is None:
                drive(THREAD.wait(wake))  # type: ignore[arg-type]
            else:
                self.own_loop.run_until(wake)
