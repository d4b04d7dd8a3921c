"""A root run's dealings with its store. Each commit also carries what has piled up: verdicts, records and the lease.

Methods are called inside the gate, and call back inside it. Those that take a transaction run on one of the store's
lanes, and enter the gate only to read.
"""

from __future__ import annotations

import os
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from attrs import evolve

from agentfsm.machine.effects import Effect
from agentfsm.machine.run import ENDS
from agentfsm.machine.step import EffectStatus
from agentfsm.runtime.desk import PATIENCE, Desk
from agentfsm.runtime.ledger import Ledger
from agentfsm.store import operations
from agentfsm.store.memory import MemoryStore
from agentfsm.store.operations import LEASE, NotResumable, OwnerAlive
from agentfsm.store.protocol import Spending, StoredRun, StoreUnavailable, Transaction

if TYPE_CHECKING:
    from agentfsm.runtime.execution import Execution

Action = Callable[[Transaction], Any]
Then = Callable[[Any, Exception | None], object]
"""Gets the action's value, which is `None` if it failed or the run is no longer ours, and the error."""

CANCELLED_BY_ID = "cancelled by id"
_LEASE_MARGIN = 0.5
_FLUSH_DELAY = 0.02
_WAIT_FOR_LEASE = 0.1


class Keeper:
    stored = False
    resumable = False
    knows_until = 0.0
    """The run's start, or the checkpoint that it has resumed from, on the store's clock."""
    resuming = False
    restored: str | None = None
    with_ending: Action | None = None
    """Part of the commit that stores the run's end. A host keeps the answer with it."""
    _row: StoredRun | None = None
    _desk: Desk | None = None
    _flush_due = False
    _flushing = False
    _turned_away = False
    _first_lease: float | None = None
    _restored_phase: str | None = None
    _checkpointed_at: float | None = None
    """Set if the commit that is being made has a checkpoint."""
    _seen_at_the_end: Sequence[str] = ()

    def __init__(self, root: Execution) -> None:
        self.root = root
        self.token = os.urandom(8).hex()
        self.ledger = Ledger(root)
        self._store = store = root.store
        self._verdicts: list[Effect] = []
        self._epoch = time.time() - root.clock.now()
        if store.keeps_runs:
            self._desk = Desk.of(store)
            self._commits: deque[Callable[[], None]] = deque()
            root.journal.keep_from = 0
        elif root.ended.done:  # A stray task has called a write, which will be refused.
            self.stored = True
        else:
            assert isinstance(store, MemoryStore)
            self.knows_until = store.enter(self.token, root.conversation, root.id)

    def store_time(self) -> float:
        return self._epoch + self.root.clock.now()

    # What the run asks for

    def open(self, then: Callable[[], None]) -> None:
        if self._desk is None:
            then()
        else:
            self.submit(None, partial(self._opened, then))

    def _opened(self, then: Callable[[], None], value: None, error: Exception | None) -> None:
        root = self.root
        if isinstance(error, OwnerAlive) and self._first_lease in (None, error.lease_until):
            self._first_lease = error.lease_until  # A dead owner's lease stays as it is.
            root.call_at(root.clock.now() + _WAIT_FOR_LEASE, lambda: None if root.ending else self.open(then))
        elif error is not None:
            self._turned_away = True
            root.fail(error)
        else:
            then()

    def record(self, effect: Effect) -> None:
        self._verdicts.append(effect)
        self.flush_soon()

    def flush_soon(self) -> None:
        """One such commit at a time, or a slow store would gather them in front of the run's writes and its end."""
        if not self._flush_due:
            self._flush_due = True
            if not self._flushing:
                self.root.call_at(self.root.clock.now() + _FLUSH_DELAY, self._flush_if_due)

    def _flush_if_due(self) -> None:
        self._flush_due = False
        if self._verdicts or (self._row is not None and self.root.machine.state not in ENDS):
            self._flushing = True
            self.submit(None, self._flushed)

    def _flushed(self, value: None, error: Exception | None) -> None:
        again, self._flush_due, self._flushing = self._flush_due, False, False
        if again:
            self.flush_soon()

    def flush(self, then: Callable[[], object] = lambda: None) -> None:
        """Stores the verdicts now. What fails to be stored stays for the next commit."""
        confirmed = all(effect.status is EffectStatus.CONFIRMED for effect in self._verdicts)
        # If the process dies before its journal has caught up, `reap` can tell such a write's records from its entry.
        alone = confirmed and self.root.journal.on_entry is not None
        self._in_turn(self._store_verdicts if alone else partial(self._transact, None, False), lambda *_: then())

    def checkpoint(self, text: str, then: Then) -> None:
        received = self.ledger.take_received()

        def save(tx: Transaction) -> bool:
            if self._desk is not None:
                tx.put_checkpoint(self.root.id, text)
                self._checkpointed_at = tx.now
            tx.mark_seen(received, at=tx.now)
            return True

        self.submit(save, then, durable=True)

    def close(self, then: Callable[[], None]) -> None:
        """The last commit, of a run that has settled."""
        if self.root.machine.state == "completed":
            self._seen_at_the_end = self.ledger.take_received()

        def closed(done: bool | None, error: Exception | None) -> None:
            self.stored = bool(done)
            self.resumable = self.stored and self._row is not None and operations.is_resumable(self._row)
            if self._desk is not None:
                self._desk.forget(self)
            elif isinstance(self._store, MemoryStore):
                self._store.leave(self.token)
            then()

        self.root.journal.on_entry = None
        if self._turned_away:
            closed(None, None)
        else:
            self.submit(lambda tx: True, closed)

    # What the desk reports

    def renewed(self, asked_at: float) -> None:
        machine = self.root.machine
        machine.lease_until = asked_at + LEASE - _LEASE_MARGIN
        self.root.gate.changed()

    def lost(self) -> None:
        if self.root.machine.state != "closing":  # Its last commit will find out, and there is no step to stop.
            self.root.stop_hard("owner_lost")

    def cancelled(self, resumable: bool) -> None:
        self.root.cancel(CANCELLED_BY_ID, resumable)

    # Commits

    def submit(self, action: Action | None, then: Then, *, durable: bool = False) -> None:
        self._in_turn(partial(self._transact, action, durable), then)

    def _in_turn(self, transact: Callable[[], Any], then: Then) -> None:
        """One at a time and in order: an older checkpoint must not replace one that has marked writes as seen."""
        if self._desk is None or not self._store.lanes:
            then(*_persist(transact, until=0.0))
            return
        self._commits.append(partial(self._on_a_lane, self._desk, transact, then, time.monotonic() + PATIENCE))
        if len(self._commits) == 1:
            self._desk.enqueue(self._commits[0])

    def _on_a_lane(self, desk: Desk, transact: Callable[[], Any], then: Then, give_up_at: float) -> None:
        result = _persist(transact, until=give_up_at)
        with self.root.gate:
            self._commits.popleft()
            if self._commits:
                desk.enqueue(self._commits[0])
            then(*result)

    def _take_run(self) -> None:
        root = self.root
        asked_at = root.clock.now()
        with self._store.transaction() as tx:
            if self.resuming:
                row = operations.resume(tx, root.id, self.token)
                restored, uncertain = tx.checkpoint(root.id), operations.uncertain_of(tx, root.id)
            else:
                row = operations.create(
                    tx, StoredRun(id=root.id, conversation=root.conversation, phase=root.run.phase, owner=self.token)
                )
            cancel, now = tx.cancels([root.id]).get(root.id), tx.now
        with root.gate:
            self._row, self.knows_until, self._epoch = row, row.knows_until, now - asked_at
            if self.resuming:
                self.restored = restored
                self._restore(row, uncertain)
            self.renewed(asked_at)
            if root.machine.state not in ENDS and self._desk is not None:
                root.journal.on_entry = self.flush_soon
                self._desk.watch(self)
            if cancel is not None:
                self.cancelled(cancel)

    def restore(self, row: StoredRun) -> None:
        """Called outside the gate. A resume that is stopped before its first commit still knows what is uncertain."""
        with self._store.transaction(write=False) as tx:
            uncertain = operations.uncertain_of(tx, row.id)
        self._restore(row, uncertain)

    def _restore(self, row: StoredRun, uncertain: list[Effect]) -> None:
        root, spent = self.root, row.spending
        for effect in root.uncertain:
            root.set_uncertain(effect, False)
        for effect in uncertain:
            root.set_uncertain(evolve(effect, status=EffectStatus.UNCERTAIN), True)
        meter = root.meter
        root.machine.turns, root.step_prefix = spent.turns, f"{root.id}:{row.attempt}."
        meter.tool_calls, meter.tokens, meter.cost, meter.usage = (
            spent.tool_calls,
            spent.tokens,
            spent.cost,
            spent.usage,
        )
        meter.earlier_seconds = spent.seconds
        # If it is the one that was restored before, the caller may have moved on from it.
        if root.phases is not None and row.phase not in (None, self._restored_phase):
            if row.phase not in root.phases.definition.states:
                raise NotResumable(f"Run {root.id} is in the phase {row.phase!r}, which these phases don't have.")
            root.phases.state = self._restored_phase = row.phase

    def _store_verdicts(self) -> None:
        with self.root.gate:
            verdicts = self._verdicts.copy()
        with self._store.transaction() as tx:
            for effect in verdicts:
                operations.settle(tx, effect)
        with self.root.gate:
            del self._verdicts[: len(verdicts)]

    def _transact(self, action: Action | None, durable: bool) -> Any:
        if self._desk is not None and self._row is None:
            self._take_run()
            if action is None:
                return None
        root, value, cancel = self.root, None, None
        asked_at = root.clock.now()
        with self._store.transaction(durable=durable) as tx:
            row = None if self._desk is None else tx.run(root.id)
            # All from one moment: a run that is stored as ended must not leave a write in flight, or one unseen.
            with root.gate:
                verdicts, past, seen = self._verdicts.copy(), self.ledger.take_past(), self._seen_at_the_end
                owned = self._desk is None or (row is not None and self._owns(row))
                if row is not None and owned:
                    records, row = root.journal.since(row.journalled, root), self._up_to_date(row, tx.now)
            # What became of a write is true whoever owns the run.
            for effect in verdicts:
                operations.settle(tx, effect)
            if owned:
                tx.mark_seen(past, by=self.token)
                tx.mark_seen(seen, at=tx.now)
                self._checkpointed_at = None
                value = action and action(tx)
            if row is not None and owned:
                if self._checkpointed_at is not None:
                    row = evolve(row, knows_until=self._checkpointed_at)
                tx.append(root.id, records)
                row = self._put(tx, row)
                if durable:  # However late the desk is, no write goes out whose intent came after a cancel.
                    cancel = tx.cancels([root.id]).get(root.id)
        with root.gate:
            del self._verdicts[: len(verdicts)]
            if seen:
                self._seen_at_the_end = ()
            if not owned:
                self.lost()
            elif row is not None:
                self._row, root.journal.keep_from = row, row.journalled
                self.renewed(asked_at)
            if cancel is not None:
                self.cancelled(cancel)
        return value

    def _put(self, tx: Transaction, row: StoredRun) -> StoredRun:
        if row.state not in ENDS:
            tx.put_run(row)
            return row
        if self.with_ending is not None and row.owner is not None:
            self.with_ending(tx)
        return operations.release(tx, row)

    def _owns(self, row: StoredRun) -> bool:
        if row.owner is not None:
            return row.owner == self.token
        # Our own last commit has given the run up, even if its answer was lost.
        machine = self.root.machine
        ours = self._row is not None and row.attempt == self._row.attempt and row.stop_reason != "owner_lost"
        return ours and (row.state, row.stop_reason) == (machine.state, machine.stop_reason)

    def _up_to_date(self, row: StoredRun, now: float) -> StoredRun:
        root = self.root
        machine, meter = root.machine, root.meter
        return evolve(
            row,
            state=machine.state,
            stop_reason=machine.stop_reason,
            phase=row.phase if root.phases is None else root.phases.state,
            final=row.final or machine.final,
            spending=Spending(
                turns=machine.turns,
                steps=root.steps_called,
                tool_calls=meter.tool_calls,
                seconds=meter.worked(root.clock.now()),
                tokens=meter.tokens,
                cost=meter.cost,
                usage=meter.usage,
            ),
            journalled=len(root.journal),
            lease_until=max(row.lease_until, now + LEASE),
            updated_at=now,
        )

    def effects_in(self, tx: Transaction, scope: str) -> list[Effect]:
        effects = tx.effects_in(scope, owner=self.token, since=self.knows_until)
        if self._desk is None:
            return effects
        return [
            effect if effect.holder in (None, self.root.id) else operations.current(tx, effect) for effect in effects
        ]


def _persist(transact: Callable[[], Any], *, until: float) -> tuple[Any, Exception | None]:
    """Tries again while the store is unavailable."""
    pause = 0.01
    while True:
        try:
            return transact(), None
        except Exception as error:
            if not isinstance(error, StoreUnavailable) or time.monotonic() + pause >= until:
                return None, error
        time.sleep(pause)
        pause = min(2 * pause, 0.5)
