"""A root run's dealings with its store. Each commit also carries what has piled up: verdicts, records and the lease.

Methods are called inside the gate, and call back inside it. Those that take a transaction run on one of the store's
lanes, and enter the gate only to read.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from attrs import evolve

from agentfsm.machine.effects import Effect
from agentfsm.machine.run import ENDS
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
    began_at = 0.0
    """When the attempt began, on the store's clock."""
    resuming = False
    restored: str | None = None
    _row: StoredRun | None = None
    _desk: Desk | None = None
    _flush_due = False
    _flushing = False
    _turned_away = False
    _first_lease: float | None = None

    def __init__(self, root: Execution) -> None:
        self.root = root
        self.token = os.urandom(8).hex()
        self.ledger = Ledger(root)
        self._store = store = root.store
        self._verdicts: dict[str, Effect] = {}
        self._epoch = time.time() - root.clock.now()
        if store.keeps_runs:
            self._desk = Desk.of(store)
            self._one_at_a_time = threading.Lock()
            root.journal.keep_from = 0
        else:
            assert isinstance(store, MemoryStore)
            self.began_at = store.enter(self.token, root.conversation, root.id)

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
        self._verdicts[effect.idempotency_key] = effect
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
            self.flush(self._flushed)

    def _flushed(self) -> None:
        again, self._flush_due, self._flushing = self._flush_due, False, False
        if again:
            self.flush_soon()

    def flush(self, then: Callable[[], object] = lambda: None) -> None:
        """What fails to be stored stays for the next commit."""
        self.submit(None, lambda value, error: then())

    def checkpoint(self, text: str, then: Then) -> None:
        received = self.ledger.take_received()

        def save(tx: Transaction) -> bool:
            if self._desk is not None:
                tx.put_checkpoint(self.root.id, text)
            operations.mark_seen(tx, received, at=tx.now)
            return True

        self.submit(save, then, durable=True)

    def close(self, then: Callable[[], None]) -> None:
        """The last commit, of a run that has settled."""
        received = self.ledger.take_received() if self.root.machine.state == "completed" else []

        def finish(tx: Transaction) -> bool:
            operations.mark_seen(tx, received, at=tx.now)
            return True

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
            self.submit(finish, closed)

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
        if self._desk is None or not self._store.lanes:
            self._commit(action, then, durable, 0.0)
        else:
            self._desk.enqueue(partial(self._commit_in_turn, action, then, durable, time.monotonic() + PATIENCE))

    def _commit_in_turn(self, action: Action | None, then: Then, durable: bool, give_up_at: float) -> None:
        with self._one_at_a_time:
            self._commit(action, then, durable, give_up_at)

    def _commit(self, action: Action | None, then: Then, durable: bool, give_up_at: float) -> None:
        failure: Exception | None = None
        value, pause = None, 0.01
        while True:
            try:
                opening = self._desk is not None and self._row is None
                if opening:
                    self._take_run()
                if action is not None or not opening:
                    value = self._transact(action, durable)
            except StoreUnavailable as error:
                if time.monotonic() + pause < give_up_at:
                    time.sleep(pause)
                    pause = min(2 * pause, 0.5)
                    continue
                failure = error
            except Exception as error:
                failure = error
            break
        with self.root.gate:
            then(value, failure)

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
            self._row, self.began_at, self._epoch = row, row.began_at, now - asked_at
            if self.resuming:
                self.restored = restored
                self.restore(row)
                for effect in uncertain:
                    root.set_uncertain(effect, True)
            self.renewed(asked_at)
            if root.machine.state not in ENDS and self._desk is not None:
                root.journal.on_entry = self.flush_soon
                self._desk.watch(self)
            if cancel is not None:
                self.cancelled(cancel)

    def restore(self, row: StoredRun) -> None:
        root, spent = self.root, row.spending
        meter = root.meter
        root.machine.turns, root.step_prefix = spent.turns, f"{root.id}:{row.attempt}."
        meter.tool_calls, meter.tokens, meter.cost, meter.usage = (
            spent.tool_calls,
            spent.tokens,
            spent.cost,
            spent.usage,
        )
        meter.earlier_seconds = spent.seconds
        if root.phases is not None and row.phase is not None:
            if row.phase not in root.phases.definition.states:
                raise NotResumable(f"Run {root.id} is in the phase {row.phase!r}, which these phases don't have.")
            root.phases.state = row.phase

    def _transact(self, action: Action | None, durable: bool) -> Any:
        root, value = self.root, None
        asked_at = root.clock.now()
        with self._store.transaction(durable=durable) as tx:
            row = None if self._desk is None else tx.run(root.id)
            # All from one moment: a run that is stored as ended must not leave a write in flight.
            with root.gate:
                verdicts, past = list(self._verdicts.values()), self.ledger.take_past()
                owned = self._desk is None or (row is not None and self._owns(row))
                if row is not None and owned:
                    records, row = root.journal.since(row.journalled, root), self._up_to_date(row, tx.now)
            # What became of a write is true whoever owns the run.
            for effect in verdicts:
                operations.settle(tx, effect)
            if owned:
                operations.mark_seen(tx, past, by=self.token)
                value = action and action(tx)
            if row is not None and owned:
                tx.append(root.id, records)
                if row.state in ENDS:
                    row = operations.release(tx, row)
                else:
                    tx.put_run(row)
        with root.gate:
            for effect in verdicts:
                if self._verdicts.get(effect.idempotency_key) is effect:
                    del self._verdicts[effect.idempotency_key]
            if not owned:
                self.lost()
            elif row is not None:
                self._row, root.journal.keep_from = row, row.journalled
                self.renewed(asked_at)
        return value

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
            lease_until=now + LEASE,
            updated_at=now,
        )

    def effects_in(self, tx: Transaction, scope: str) -> list[Effect]:
        effects = tx.effects_in(scope, owner=self.token, since=self.began_at)
        if self._desk is None:
            return effects
        return [
            effect if effect.holder in (None, self.root.id) else operations.current(tx, effect) for effect in effects
        ]
