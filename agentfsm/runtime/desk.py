"""What all the runs of a process share for one store: its lanes, and one watcher for leases and cancels."""

from __future__ import annotations

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from agentfsm.runtime.journal import log
from agentfsm.runtime.threads import in_thread
from agentfsm.store.operations import LEASE
from agentfsm.store.protocol import Store, StoreError

if TYPE_CHECKING:
    from agentfsm.runtime.keeper import Keeper

PATIENCE = 10.0
"""Seconds for which a store that is unavailable is tried again."""
_RENEW_EVERY = LEASE / 5
_AFTER_FAILURE = 0.1
_LONGEST_WAIT = 0.06

_desks: WeakValueDictionary[int, Desk] = WeakValueDictionary()
os.register_at_fork(after_in_child=_desks.clear)


class Desk:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._lock = threading.RLock()
        self._queue: deque[Callable[[], None]] = deque()
        self._busy = 0
        self._keepers: dict[str, Keeper] = {}
        self._watching = False
        self._renewing = False
        self._look = False
        """Whether the cancels must be read, though the store may have no news."""

    @staticmethod
    def of(store: Store) -> Desk:
        return _desks.get(id(store)) or _desks.setdefault(id(store), Desk(store))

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

    def watch(self, keeper: Keeper) -> None:
        with self._lock:
            self._keepers[keeper.token] = keeper
            self._look = True  # The news of its cancel may have come just before it.
            if not self._watching:
                self._watching = True
                in_thread(self._watch)

    def forget(self, keeper: Keeper) -> None:
        with self._lock:
            self._keepers.pop(keeper.token, None)

    def _watch(self) -> None:
        renew_at = time.monotonic() + _RENEW_EVERY
        while True:
            with self._lock:
                if not self._keepers:
                    self._watching = False
                    return
            with _contained():
                if time.monotonic() >= renew_at:
                    renew_at, self._look = time.monotonic() + _RENEW_EVERY, True
                    self._start_renewal()
                try:
                    if self._store.await_cancels(_LONGEST_WAIT) or self._look:
                        self._look = False
                        self._pass_on_cancels()
                except StoreError:
                    self._look = True
                    time.sleep(_AFTER_FAILURE)

    def _start_renewal(self) -> None:
        """On a thread of its own: a renewal may wait for a lock, and a cancel must not wait with it."""
        if not self._renewing:
            self._renewing = True
            return in_thread(self._renew_until_done)
        for keeper in self._current():
            if keeper.root.clock.now() > keeper.root.machine.lease_until + PATIENCE:
                keeper.root.gate.post(keeper.lost)
        return None

    def _renew_until_done(self) -> None:
        try:
            while self._current():
                with suppress(StoreError):
                    return self._renew()
                time.sleep(_AFTER_FAILURE)
        finally:
            self._renewing = False

    def _current(self) -> list[Keeper]:
        with self._lock:
            return list(self._keepers.values())

    def _renew(self) -> None:
        asked = [(keeper, keeper.root.clock.now()) for keeper in self._current()]
        # Two attempts at one run may be here, and the later one counts.
        owners = {keeper.root.id: keeper.token for keeper, _ in asked}
        with self._store.transaction() as tx:
            kept = tx.renew(owners, tx.now + LEASE)
        for keeper, asked_at in asked:
            owned = keeper.root.id in kept and owners[keeper.root.id] == keeper.token
            keeper.root.gate.post(partial(keeper.renewed, asked_at) if owned else keeper.lost)

    def _pass_on_cancels(self) -> None:
        keepers = {keeper.root.id: keeper for keeper in self._current()}
        with self._store.transaction(write=False) as tx:
            cancels = tx.cancels(keepers)
        for run_id, resumable in cancels.items():
            keepers[run_id].root.gate.post(partial(keepers[run_id].cancelled, resumable))


@contextmanager
def _contained() -> Iterator[None]:
    """Every run of the process depends on these threads, so one run's failure must not end them."""
    try:
        yield
    except Exception as error:
        log.error("Work for a store failed with %s.", type(error).__name__)
        time.sleep(_AFTER_FAILURE)
