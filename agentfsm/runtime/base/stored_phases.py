"""Where a run's phases begin, what a resume replays of them, and the commits that store their moves.

A position is stored if another run could read it: a resume, or the conversation's next run. Others stay in memory.

Methods are called under the run's lock, unless they are async.
"""

import json
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Protocol
lazy import hashlib

from attrs import evolve

from agentfsm.concurrency.backends import Backend
from agentfsm.concurrency.clock import Clock, Timer
from agentfsm.concurrency.lock import RunLock, Signal
from agentfsm.machine.definition import Definition
from agentfsm.machine.ledger import Timeline
from agentfsm.machine.position import Position, Replay
from agentfsm.runtime.base.journal import Journal, JournalledRun
from agentfsm.runtime.base.position import OpenEffects, Place, Session, TrackedPosition
from agentfsm.store.operations import NotResumable
from agentfsm.store.protocol import Store


class PhasedRun(JournalledRun, Protocol):
    """The attempt whose phases these are."""

    lock: RunLock
    clock: Clock
    journal: Journal
    ended: Signal
    unwinding: Signal | None

    @property
    def root(self) -> PhasedRun: ...

    def notice_deadline(self) -> None: ...

    def call_at(self, when: float, action: Callable[[], object]) -> Timer: ...

    def fail(self, error: BaseException) -> None: ...

    def keep_error(self, error: BaseException) -> None: ...

    def report(self, message: str) -> None: ...

    def revise_outcome(self) -> None: ...


class StoredPhases(ABC):
    _resuming = False
    _store_error: Exception | None = None

    def __init__(
        self, attempt: PhasedRun, definition: Definition, start: str | None, store: Store, conversation: str | None
    ) -> None:
        self.definition = definition
        self._attempt, self._start = attempt, start
        self._is_shared = definition.lasts == "conversation" and conversation is not None
        place = Place(Timeline.id_of(conversation if self._is_shared else None, attempt.id), definition.name)
        is_stored = self._is_shared or (store.keeps_runs and attempt.root is attempt)
        first = Position(phase=str(definition.initial), entered_at=time.time())
        self.position = TrackedPosition(first, place if is_stored else None, store, attempt.lock, self._committed)
        self.position.change(self._begin)
        self._trail_name = _trail_name(attempt.id, None)
        self._replay = Replay()

    @abstractmethod
    def _committed(self, effects: OpenEffects) -> None:
        """A commit has brought the position up to date."""

    @abstractmethod
    def _on_the_clock(self) -> None:
        """Applies a limit in seconds that has passed, and waits for the next."""

    @property
    def phase(self) -> str:
        if self._is_shared and self.position.session is None:
            self.position.look()
            self._check_phase()
        phase = self.position.current.phase
        return self.definition.state_named(phase) if phase in self.definition.states else phase

    def _now(self) -> float:
        session = self.position.session
        return time.time() if session is None else session.store_time()

    # Beginning

    def _begin(self, stored: Position) -> Position:
        if self._resuming:
            return stored
        if stored.finished or not self._is_shared:
            return Position(phase=self._start or str(self.definition.initial), entered_at=self._now())
        return stored if self._start is None else stored.started_in(self._start, self._now())

    def resume(self, last_known: str | None) -> None:
        """`last_known` is the phase in the run's own row, which is all that a run stored in format 1 has."""
        self._resuming = True
        self.position.look(Position(phase=last_known or str(self.definition.initial), entered_at=time.time()))
        self._check_phase()

    def _check_phase(self) -> None:
        if (phase := self.position.current.phase) not in self.definition.states:
            raise NotResumable(
                f"The store has the phase {phase!r}, which {self.definition.name!r} doesn't have. "
                "Put it back in the table, or start a new run with phase=."
            )

    @property
    def _has_a_past(self) -> bool:
        """Whether the store may know more of its position than the run does."""
        return self._is_shared or self._resuming

    def attach(self, session: Session) -> None:
        """The run is starting."""
        self.position.attach(session)
        if not self._has_a_past:
            self.position.change(partial(evolve, entered_at=self._now()))

    def open(self, checkpoint: str | None, then: Callable[[], None]) -> None:
        """Calls `then` once the stored position is known, and has caught up with the writes settled meanwhile."""

        def opened() -> None:
            if self._resuming and self.position.current.trail_of == self._trail_name:
                self._replay = Replay(self.position.current.trail)
            self._on_the_clock()
            then()

        self._trail_name = _trail_name(self._attempt.id, checkpoint)
        if self._has_a_past or self.position.has_unsaved_move:
            self._commit().then(opened)
        else:
            opened()

    def checkpointed(self, text: str) -> None:
        old, new, ahead = self._trail_name, _trail_name(self._attempt.id, text), self._replay.ahead
        if new != old:
            self._trail_name, self._replay = new, Replay(ahead)
            self.position.change(lambda position: position.after_checkpoint(old, new, ahead))

    # Commits

    def _commit(self) -> Signal:
        """The signal is set under the lock. A new run's moves before its start wait for its first commit instead."""
        attempt, done = self._attempt, Signal()

        def committed(error: Exception | None) -> None:
            if error is not None:
                self._store_error = error
                attempt.root.fail(error)
            done.set()
            attempt.lock.changed()

        if (self._has_a_past or self.position.session is not None) and not attempt.root.ended.done:
            self.position.commit(committed)
        else:
            done.set()
        return done

    async def _wait_for(self, commit: Signal, backend: Backend) -> None:
        await self._wait_while(lambda: not commit.done, backend)
        if self._store_error is not None:
            raise self._store_error

    async def wait_until_stored(self, backend: Backend) -> None:
        await self._wait_while(lambda: self.position.has_unsaved_move, backend)

    async def _wait_while(self, holds: Callable[[], bool], backend: Backend) -> None:
        """A hard stop ends the wait. The run's last commit then stores what is left."""
        while True:
            with self._attempt.lock:
                if not holds() or self._attempt.unwinding or self._attempt.lock.is_nested:
                    return
                change = self._attempt.lock.next_change()
            await backend.wait(change)


def _trail_name(run_id: str, checkpoint: str | None) -> str:
    return hashlib.sha256(json.dumps([run_id, checkpoint]).encode()).hexdigest()[:16]
