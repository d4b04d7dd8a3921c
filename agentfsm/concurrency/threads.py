"""Pools of daemon threads without a limit: a hung call starves nothing, and doesn't keep the process alive."""

import os
import queue
import threading
from collections.abc import Callable

_IDLE_SECONDS = 2.0

Job = Callable[[], object]


class ThreadPool:
    """Safe from any thread. A thread is reused within its pool only, so thread-local values stay in the pool."""

    __slots__ = ("_closed", "_idle")

    def __init__(self) -> None:
        self._idle: list[queue.SimpleQueue[Job | None]] = []
        self._closed = False

    def submit(self, job: Job) -> None:
        try:
            inbox = self._idle.pop()
        except IndexError:
            inbox = queue.SimpleQueue()
            threading.Thread(target=self._serve, args=(inbox,), name="agentfsm-worker", daemon=True).start()
        inbox.put(job)

    def close(self) -> None:
        """Idle threads end now, and the others when their jobs do. A later job still gets a thread."""
        self._closed = True
        while self._idle:
            try:
                self._idle.pop().put(None)
            except IndexError:  # Another thread has taken the last one.
                return

    def forget_threads(self) -> None:
        """After a fork, the child has none of them."""
        self._idle.clear()

    def _serve(self, inbox: queue.SimpleQueue[Job | None]) -> None:
        while True:
            try:
                job = inbox.get(timeout=_IDLE_SECONDS)
            except queue.Empty:
                try:
                    return self._idle.remove(inbox)
                except ValueError:  # `submit` has just taken this thread.
                    continue
            if job is None:
                return None
            job()
            del job
            if self._closed:
                return None
            self._idle.append(inbox)


SHARED_POOL = ThreadPool()
"""For our own jobs. The user's code runs in its run's pool."""
os.register_at_fork(after_in_child=SHARED_POOL.forget_threads)

in_thread = SHARED_POOL.submit
