"""A run's view of its position in its phases, and the changes to it that are on their way to the store.

Invariant: `current` is the position as the last commit left it, with each change since then made to it in order. Each
commit of the run makes those changes again to the stored position, in case another run has moved that meanwhile.

Methods are called under the run's lock, but for those that take a transaction, which take the lock themselves.
"""

import os
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

from attrs import define, evolve

from agentfsm.concurrency.lock import RunLock
from agentfsm.machine.effects import Effect
from agentfsm.machine.position import Position
from agentfsm.store.protocol import Store, Transaction

Edit = Callable[[Position], Position]
OpenEffects = dict[str, Effect | None]
"""By key, the entries of the open writes as a commit has found them."""


class Place(NamedTuple):
    """Where a store keeps a position."""

    timeline_id: str
    machine: str


class Session(Protocol):
    """The root run's session with its store."""

    def store_time(self) -> float: ...

    def carry(self, position: TrackedPosition) -> None: ...

    def submit(self, action: None, then: Callable[[Any, Exception | None], object]) -> None: ...


@define
class Change:
    edit: Edit
    number: int
    is_a_move: bool
    took_effect: bool = True
    """It is false if the stored position was not the one that the change was decided on."""


class TrackedPosition:
    session: Session | None = None
    """It is set when the run starts."""

    def __init__(
        self,
        first: Position,
        place: Place | None,
        store: Store,
        lock: RunLock,
        on_commit: Callable[[OpenEffects], None],
    ) -> None:
        """`first` holds if the store has no position. One that no other run could read has no `place`."""
        self.current = self._first = first
        self.place = place
        self._store, self._lock, self._on_commit = store, lock, on_commit
        self._token = os.urandom(8).hex()
        self._changes = 0
        self._unsaved: list[Change] = []

    @property
    def has_unsaved_move(self) -> bool:
        return any(change.is_a_move for change in self._unsaved)

    def attach(self, session: Session) -> None:
        self.session = session
        if self.place is not None:
            session.carry(self)

    def change(self, edit: Edit, *, is_a_move: bool = False) -> Change:
        self._changes += 1
        change, self.current = Change(edit, self._changes, is_a_move), edit(self.current)
        if self.place is not None:
            self._unsaved.append(change)
        return change

    def commit(self, then: Callable[[Exception | None], object]) -> None:
        if self.place is None:
            then(None)
        elif self.session is not None:
            self.session.submit(None, lambda _, error: then(error))
        else:  # The run has not started, so nothing else of it can be waiting for its lock or its store.
            with self._store.transaction() as tx:
                tx.timeline(self.place.timeline_id)
                committed = self.write(tx)
            committed()
            then(None)

    def look(self, first: Position | None = None) -> None:
        """Reads the stored position, for a run that has not started."""
        self._first = first or self._first
        with self._store.transaction(write=False) as tx:
            self.current = self.read(tx)

    def read(self, tx: Transaction) -> Position:
        """The position as this transaction will leave it."""
        return self._changed(tx)[0]

    def write(self, tx: Transaction) -> Callable[[], None]:
        """Part of each commit of the run. Call what it returns once the transaction has committed."""
        assert self.place is not None
        position, stored, last = self._changed(tx)
        if position != stored:
            tx.put_position(*self.place, evolve(position, writer=(self._token, last)))
        effects = {write.key: tx.effect(write.key) for write in position.open_writes}
        return partial(self._committed, position, last, effects)

    def _changed(self, tx: Transaction) -> tuple[Position, Position | None, int]:
        if self.place is None:
            return self.current, None, 0
        stored = tx.positions(self.place.timeline_id).get(self.place.machine)
        position = stored or self._first
        landed = position.writer[1] if position.writer[0] == self._token else 0
        with self._lock:
            for change in self._unsaved:
                if change.number > landed:
                    before, position = position, change.edit(position)
                    change.took_effect = position is not before
            return position, stored, self._changes

    def _committed(self, position: Position, last: int, effects: OpenEffects) -> None:
        self._unsaved = [change for change in self._unsaved if change.number > last]
        for change in self._unsaved:
            position = change.edit(position)
        self.current = position
        self._on_commit(effects)
