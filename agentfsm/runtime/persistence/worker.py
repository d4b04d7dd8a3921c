"""What all the runs of a process share for one store: the threads that commit, and one that watches.

The watcher renews every lease in one transaction and passes on cancels, pauses and answers. These threads never hold a
run's lock while they wait for the store: they post what they learn to the run's session.
"""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Protocol
from weakref import WeakValueDictionary

from agentfsm.concurrency.threads import in_thread
from agentfsm.machine.questions import Question
from agentfsm.runtime.base.journal import log
from agentfsm.store.operations import LEASE
from agentfsm.store.protocol import Store, StoredRun, StoreError

PATIENCE = 10.0
"""Seconds for which a store that is unavailable is tried again."""
_RENEW_EVERY = LEASE / 5
_AFTER_FAILURE = 0.1
_LONGEST_WAIT = 0.06

Hear = Callable[[Question], object]


class Leaseholder(Protocol):
    """A run's session, as the watcher knows it. Each method is safe from any thread."""

    run_id: str
    token: str

    def now(self) -> float: ...

    def hear_renewed(self, asked_at: float) -> None: ...

    def hear_lost(self) -> None: ...

    def hear_silence(self) -> None: ...

    def hear_cancel(self, row: StoredRun | None, resumable: bool) -> None: ...

    def hear_pause(self) -> None: ...


_workers: WeakValueDictionary[int, StoreWorker] = WeakValueDictionary()
os.register_at_fork(after_in_child=_workers.clear)


class StoreWorker:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._lock = threading.RLock()
        self._queue: deque[Callable[[], None]] = deque()
        self._busy = 0
        self._sessions: dict[str, Leaseholder] = {}
        self._askers: dict[str, Hear] = {}
        self._watching = False
        self._renewing = False
        self._look = False
        """Whether the cancels must be read even if the store announces none."""

    @staticmethod
    def of(store: Store) -> StoreWorker:
        return _workers.get(id(store)) or _workers.setdefault(id(store), StoreWorker(store))

    def enqueue(self, commit: Callable[[], None]) -> None:
        with self._lock:
            self._queue.append(commit)
            if self._busy < self._store.lanes:
                self._busy += 1
                in_thread(self._lane)

    def _lane(self) -> None:
        while True:
            with self._lock:
                if not self._queue:
                    self._busy -= 1
                    return
                commit = self._queue.popleft()
            with _contained():
                commit()

    def watch(self, session: Leaseholder) -> None:
        with self._lock:
            self._sessions[session.token] = session
            self._look = True  # The store may have announced this run's cancel before the run was watched.
            if not self._watching:
                self._watching = True
                in_thread(self._watch)

    def forget(self, session: Leaseholder) -> None:
        with self._lock:
            self._sessions.pop(session.token, None)

    def watch_question(self, question_id: str, hear: Hear | None) -> None:
        """Once the question is no longer open, `hear` is given it at each look, until `None` replaces it."""
        with self._lock:
            if hear is None:
                self._askers.pop(question_id, None)
            else:
                self._askers[question_id], self._look = hear, True

    def _watch(self) -> None:
        renew_at = time.monotonic() + _RENEW_EVERY
        while True:
            with self._lock:
                if not self._sessions:
                    self._watching = False
                    return
            with _contained():
                if time.monotonic() >= renew_at:
                    renew_at, self._look = time.monotonic() + _RENEW_EVERY, True
                    self._start_renewal()
                try:
                    if self._store.await_cancels(_LONGEST_WAIT) or self._look:
                        self._look = False
                        self._pass_on_news()
                except StoreError:
                    self._look = True
                    time.sleep(_AFTER_FAILURE)

    def _start_renewal(self) -> None:
        """On a thread of its own: a renewal may wait for a lock, and a cancel must not wait with it."""
        if not self._renewing:
            self._renewing = True
            return in_thread(self._renew_until_done)
        for session in self._current():
            session.hear_silence()
        return None

    def _renew_until_done(self) -> None:
        try:
            while self._current():
                with suppress(StoreError):
                    return self._renew()
                time.sleep(_AFTER_FAILURE)
        finally:
            self._renewing = False

    def _current(self) -> list[Leaseholder]:
        with self._lock:
            return list(self._sessions.values())

    def _renew(self) -> None:
        asked = [(session, session.now()) for session in self._current()]
        # Two attempts at one run may be here, and the later one counts.
        owners = {session.run_id: session.token for session, _ in asked}
        with self._store.transaction() as tx:
            kept = tx.renew(owners, tx.now + LEASE)
        for session, asked_at in asked:
            owned = session.run_id in kept and owners[session.run_id] == session.token
            session.hear_renewed(asked_at) if owned else session.hear_lost()

    def _pass_on_news(self) -> None:
        sessions = {session.run_id: session for session in self._current()}
        with self._lock:
            askers = self._askers.copy()
        with self._store.transaction(write=False) as tx:
            cancels, pauses = tx.cancels(sessions), tx.pauses(list(sessions))
            cancelled = {run_id: tx.run(run_id) for run_id in cancels}
            decided = tx.decided_questions(list(askers)) if askers else []
        # Stops go first, so that a question which a cancel has closed never wakes its step.
        for run_id, resumable in cancels.items():
            sessions[run_id].hear_cancel(cancelled[run_id], resumable)
        for run_id in pauses:
            sessions[run_id].hear_pause()
        for question in decided:
            askers[question.id](question)


@contextmanager
def _contained() -> Iterator[None]:
    """Every run of the process depends on these threads, so one run's failure must not end them."""
    try:
        yield
    except Exception as error:
        log.error("Work for a store failed with %s.", type(error).__name__)
        time.sleep(_AFTER_FAILURE)
