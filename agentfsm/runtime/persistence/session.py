"""A root run's dealings with its store. Each commit also carries what has piled up: verdicts, records and the lease.

Invariants:
- A run's commits are made one at a time, in the order in which they were asked for.
- An attempt that has lost the run stores nothing but its verdicts, which are true whoever owns the run.

Methods are called under the run's lock, and call back under it. The exceptions are the `hear_` methods, which post to
it, and those that take a transaction or open one: they run on one of the store's threads, and take the lock only to
read or to note the result.
"""

import os
import time
from collections import deque
from collections.abc import Callable, Sequence
from enum import Enum, auto
from functools import partial
from typing import Any, Literal

from attrs import evolve

from agentfsm.machine.effects import Effect, EffectTrigger, Finding
from agentfsm.machine.ledger import Reader, Timeline, is_lost
from agentfsm.machine.questions import Question
from agentfsm.machine.run import ENDS, RunState
from agentfsm.runtime.base.core import AttemptCore
from agentfsm.runtime.base.position import TrackedPosition
from agentfsm.runtime.persistence.worker import PATIENCE, Hear, StoreWorker
from agentfsm.store import operations, questions
from agentfsm.store.operations import LEASE, OwnerAlive
from agentfsm.store.protocol import Store, StoredRun, StoreUnavailable, Transaction
from agentfsm.store.turns import NotItsTurn

Action = Callable[[Transaction], Any]
Then = Callable[[Any, Exception | None], object]
"""Gets the action's value, which is `None` if it failed or the run is no longer ours, and the error."""

CANCELLED_BY_ID, SUPERSEDED = "cancelled by id", "superseded"
_LEASE_MARGIN = 0.5
_FLUSH_DELAY = 0.02
_WAIT_FOR_LEASE = 0.1


class _Flush(Enum):
    """The commit that stores what has piled up. There is one at a time, or a slow store would queue them in front of
    the run's writes and its end.
    """

    NONE = auto()
    DUE = auto()
    UNDER_WAY = auto()
    DUE_AGAIN = auto()


class StoreSession:
    reader: Reader
    """The run as the ledger sees it. It is set before any action is called."""
    stored = False
    resumable = False
    restored: str | None = None
    """The checkpoint that a resume goes back to."""
    lost_since_checkpoint: Sequence[Effect] = ()
    """The run's own writes that a resume is expected to ask for again."""
    earlier_questions: Sequence[Question] = ()
    """Those that earlier attempts have left open, or answered and unspent."""
    resuming = False
    _known: Sequence[str] = ()
    """The keys of the writes that the restored checkpoint takes account of, and in the end all that the agent knew."""
    _has_checkpoint = False
    _arguments: str | None = None
    _with_opening: Action | None = None
    _with_ending: Action | None = None
    _row: StoredRun | None = None
    _worker: StoreWorker | None = None
    _flush = _Flush.NONE
    _turned_away = False
    _first_lease: float | None = None
    _positions: tuple[TrackedPosition, ...] = ()

    def __init__(self, root: AttemptCore, store: Store, conversation: str | None) -> None:
        self._root = root
        self.store = store
        self.run_id = root.id
        self.conversation = conversation
        self.timeline_id = Timeline.id_of(conversation, root.id)
        self.token = os.urandom(8).hex()
        self._findings: list[Finding] = []
        self._epoch = time.time() - root.clock.now()
        if store.keeps_runs:
            self._worker = StoreWorker.of(store)
            self._commits: deque[Callable[[], None]] = deque()
            root.journal.stored_up_to(0)
        elif root.ended.done:  # A stray task has called a write, which will be refused.
            self.stored = True
        else:
            with store.transaction() as tx:
                self.reader = Reader(root.id, tx.timeline(self.timeline_id).sequence, tx.now)
                self._epoch = tx.now - root.clock.now()
                store.enter(self.token, self.timeline_id, self.reader)

    @property
    def is_shared(self) -> bool:
        """Whether runs are stored, with leases, so that an effect's holder can be found to have gone silent."""
        return self._worker is not None

    @property
    def resumes_from(self) -> Literal["checkpoint", "top"] | None:
        return None if not self.resumable else "checkpoint" if self._has_checkpoint else "top"

    def now(self) -> float:
        return self._root.clock.now()

    def store_time(self) -> float:
        return self._epoch + self._root.clock.now()

    # What the run asks for

    def resume(self, row: StoredRun) -> None:
        """Called outside the lock. A resume that is stopped before its first commit still knows what is uncertain."""
        self.resuming = True
        with self.store.transaction(write=False) as tx:
            self.restored, uncertain = tx.checkpoint(row.id), operations.uncertain_of(tx, row.id)
        self._restore(row, uncertain)

    def open(self, then: Callable[[], None]) -> None:
        if self._worker is None:
            then()
        else:
            self.submit(None, partial(self._opened, then))

    def _opened(self, then: Callable[[], None], value: None, error: Exception | None) -> None:
        root = self._root
        if isinstance(error, NotItsTurn) or (isinstance(error, OwnerAlive) and self._may_be_dead(error)):
            root.call_at(root.clock.now() + _WAIT_FOR_LEASE, lambda: None if root.unwinding else self.open(then))
        elif error is not None:
            self._turned_away = True
            self._forget_doubts()  # They belong to whoever does own the run.
            root.fail(error)
        else:
            then()

    def _may_be_dead(self, owner: OwnerAlive) -> bool:
        """A dead owner's lease stays as it is, and a live one's moves."""
        self._first_lease = self._first_lease or owner.lease_until
        return self._first_lease == owner.lease_until

    def record(self, finding: Finding) -> None:
        self._findings.append(finding)

    def carry(self, position: TrackedPosition) -> None:
        """From now on each commit stores the changes to this position, and reads it again."""
        self._positions += (position,)

    def flush_soon(self) -> None:
        if self._flush is _Flush.NONE:
            self._flush = _Flush.DUE
            self._root.call_at(self.now() + _FLUSH_DELAY, self._begin_flush)
        elif self._flush is _Flush.UNDER_WAY:
            self._flush = _Flush.DUE_AGAIN

    def _begin_flush(self) -> None:
        if self._findings or (self._row is not None and self._root.machine.state not in ENDS):
            self._flush = _Flush.UNDER_WAY
            self.submit(None, self._flushed)
        else:
            self._flush = _Flush.NONE

    def _flushed(self, value: None, error: Exception | None) -> None:
        again, self._flush = self._flush is _Flush.DUE_AGAIN, _Flush.NONE
        if again:
            self.flush_soon()

    def flush(self, then: Callable[[], object] = lambda: None) -> None:
        """Stores the verdicts now. What fails to be stored stays for the next commit."""
        # Confirmations may go ahead of the journal: after a crash, `reap` works their records out from the ledger.
        alone = self._row is not None and all(each.trigger is EffectTrigger.CONFIRM for each in self._findings)
        alone = alone and not self._positions
        self._in_turn(self._store_findings if alone else partial(self._transact, None, False), lambda *_: then())

    def checkpoint(
        self, text: str, kept: Sequence[str], learned: Sequence[str], answered: Sequence[str], then: Then
    ) -> None:
        """Since its last checkpoint, the agent has got the results of the writes `kept`, and the answers `answered`.

        `learned` are the writes that it knows of and that the run's own entries don't show.
        """

        def save(tx: Transaction) -> bool:
            if self._worker is not None:
                tx.put_checkpoint(self.run_id, text)
                tx.keep(kept, self.run_id)
                questions.spend(tx, answered)
            return True

        self._in_turn(partial(self._transact, save, True, learned), then)

    def watch_question(self, question_id: str, hear: Hear | None) -> None:
        if self._worker is not None:
            self._worker.watch_question(question_id, hear)

    def keep_arguments(self, digest: str) -> None:
        self._arguments = digest

    def add_to_opening(self, action: Action) -> None:
        """Makes `action` the first part of the commit that takes the run. After `NotItsTurn`, that is tried again."""
        self._with_opening = action

    def add_to_ending(self, action: Action) -> None:
        """Makes `action` part of the commit that stores the run's end."""
        self._with_ending = action

    def close(self, known: Sequence[str], then: Callable[[], None]) -> None:
        """The last commit, of a run that has settled. `known` are the keys of the writes that its agent knows of."""
        self._known = [*self._known, *known]

        def last(tx: Transaction) -> bool:
            # Without a conversation, a store that keeps no runs is about to forget these writes anyway.
            if self._worker is None and self.conversation is not None:
                self._clear_if_completed(tx)
            if self._worker is not None and self._root.machine.state is not RunState.COMPLETED:
                self._has_checkpoint = tx.checkpoint(self.run_id) is not None
            return True

        def closed(done: bool | None, error: Exception | None) -> None:
            self.stored = bool(done)
            self.resumable = self.stored and self._row is not None and operations.is_resumable(self._row)
            if self._worker is None:
                self.store.leave(self.token, self.timeline_id)
            else:
                self._worker.forget(self)
            then()

        self._root.journal.on_entry(None)
        if self._turned_away:
            closed(None, None)
        else:
            self.submit(last, closed)

    # What the store's worker reports

    def hear_renewed(self, asked_at: float) -> None:
        self._root.lock.post(partial(self._renewed, asked_at))

    def hear_lost(self) -> None:
        self._root.lock.post(self._lost)

    def hear_silence(self) -> None:
        if self.now() > self._root.machine.lease_until + PATIENCE:
            self.hear_lost()

    def hear_cancel(self, row: StoredRun | None, resumable: bool) -> None:
        self._root.lock.post(partial(self._root.cancel, _cause_of_cancel(row), resumable))

    def hear_pause(self) -> None:
        self._root.lock.post(partial(self._root.stop_gracefully, "pause"))

    def _renewed(self, asked_at: float) -> None:
        self._root.machine.set_facts(lease_until=asked_at + LEASE - _LEASE_MARGIN)
        self._root.lock.changed()

    def _lost(self) -> None:
        if self._root.machine.state is not RunState.CLOSING:  # No step is left to stop, and the last commit will fail.
            self._root.stop_hard("owner_lost")

    # Commits

    def submit(self, action: Action | None, then: Then, *, durable: bool = False) -> None:
        self._in_turn(partial(self._transact, action, durable), then)

    def _in_turn(self, transact: Callable[[], Any], then: Then) -> None:
        if self._worker is None or not self.store.lanes:
            then(*_persist(transact, until=0.0))
            return
        self._commits.append(partial(self._on_a_lane, self._worker, transact, then, time.monotonic() + PATIENCE))
        if len(self._commits) == 1:
            self._worker.enqueue(self._commits[0])

    def _on_a_lane(self, worker: StoreWorker, transact: Callable[[], Any], then: Then, give_up_at: float) -> None:
        result = _persist(transact, until=give_up_at)
        with self._root.lock:
            self._commits.popleft()
            if self._commits:
                worker.enqueue(self._commits[0])
            then(*result)

    def _take_run(self, worker: StoreWorker) -> None:
        root, asked_at = self._root, self.now()
        with self.store.transaction() as tx:
            if self._with_opening is not None:
                self._with_opening(tx)
            if self.resuming:
                row = operations.resume(tx, root.id, self.token)
                restored, uncertain = tx.checkpoint(root.id), operations.uncertain_of(tx, root.id)
                own = tx.effects_of(root.id)
                self.earlier_questions = tx.questions_of(root.id)
            else:
                phase = None if root.phases is None else root.phases.position.current.phase
                row = StoredRun(id=root.id, conversation=self.conversation, phase=phase, owner=self.token)
                row = operations.create(tx, row, stopped=root.machine.stop_reason is not None)
            if self._arguments is not None:
                tx.put_run(row := evolve(row, arguments=self._arguments))
            cancel, now = tx.cancels([root.id]).get(root.id), tx.now
        with root.lock:
            self._row, self.reader, self._epoch = row, row.reader, now - asked_at
            if self.resuming:
                self.restored = restored
                self.lost_since_checkpoint = [effect for effect in own if is_lost(effect, row.reader)]
                self._known = [*row.learned, *(each.idempotency_key for each in own if root.id in each.kept_by)]
                self._restore(row, uncertain)
            self._renewed(asked_at)
            if root.machine.state not in ENDS:
                root.journal.on_entry(self.flush_soon)
                worker.watch(self)
            if cancel is not None:
                root.cancel(_cause_of_cancel(row), cancel)

    def _forget_doubts(self) -> None:
        for effect in self._root.uncertain:
            self._root.set_uncertain(effect, False)

    def _restore(self, row: StoredRun, uncertain: list[Effect]) -> None:
        root = self._root
        self._forget_doubts()
        for effect in uncertain:
            root.set_uncertain(operations.in_doubt(effect, effect.updated_at), True)
        root.go_on_from(row.spending, row.attempt)

    def _store_findings(self) -> None:
        with self._root.lock:
            findings = self._findings.copy()
        if findings:
            with self.store.transaction() as tx:
                for finding in findings:
                    operations.settle(tx, finding)
            with self._root.lock:
                del self._findings[: len(findings)]

    def _transact(self, action: Action | None, durable: bool, learned: Sequence[str] = ()) -> Any:
        if self._worker is None:
            return self._transact_in_memory(action)
        if self._row is None:
            self._take_run(self._worker)
            if action is None:
                return None
        root, value, cancel, asked_at = self._root, None, None, self.now()
        with self.store.transaction(durable=durable) as tx:
            stored = tx.run(root.id)
            # All of this is from one moment: a run that is stored as ended must not leave a write in flight.
            with root.lock:
                findings = self._findings.copy()
                row = self._up_to_date(stored, tx.now, learned) if stored is not None and self._owns(stored) else None
                records = [] if stored is None or row is None else root.journal.since(stored.journalled, root)
            if self.conversation is not None and (self._positions or findings):
                tx.timeline(self.timeline_id)  # Two runs of a conversation must lock it before any scope, or deadlock.
            for finding in findings:
                operations.settle(tx, finding)
            if row is not None:
                value = action and action(tx)
                committed = [position.write(tx) for position in self._positions]
                tx.append(root.id, records)
                row = self._put(tx, row)
                if durable:  # However late the watcher is, no write goes out whose intent came after a cancel.
                    cancel = tx.cancels([root.id]).get(root.id)
        with root.lock:
            del self._findings[: len(findings)]
            if row is None:
                self._lost()
            else:
                self._row = row
                root.journal.stored_up_to(row.journalled)
                self._renewed(asked_at)
                for then in committed:
                    then()
            if cancel is not None:
                root.cancel(_cause_of_cancel(row), cancel)
        return value

    def _transact_in_memory(self, action: Action | None) -> Any:
        """For a store that keeps no runs. Its transactions never block, so this runs under the run's lock."""
        with self.store.transaction() as tx:
            for finding in self._findings:
                operations.settle(tx, finding)
            value = action and action(tx)
            committed = [position.write(tx) for position in self._positions]
        self._findings.clear()
        for then in committed:
            then()
        return value

    def _put(self, tx: Transaction, row: StoredRun) -> StoredRun:
        if row.state not in ENDS:
            tx.put_run(row)
            return row
        # An earlier commit that was slow to begin may be the one that stores the end, and the last may never come.
        if row.owner is not None:
            self._clear_if_completed(tx)
            if self._with_ending is not None:
                self._with_ending(tx)
        return operations.release(tx, row)

    def _clear_if_completed(self, tx: Transaction) -> None:
        if self._known and self._root.machine.state is RunState.COMPLETED:
            operations.complete(tx, self.timeline_id, self._known)

    def _owns(self, row: StoredRun) -> bool:
        if row.owner is not None:
            return row.owner == self.token
        # Our own last commit has given the run up, even if its answer was lost.
        machine = self._root.machine
        ours = self._row is not None and row.attempt == self._row.attempt and row.stop_reason != "owner_lost"
        return ours and (row.state, row.stop_reason) == (machine.state, machine.stop_reason)

    def _up_to_date(self, row: StoredRun, now: float, learned: Sequence[str]) -> StoredRun:
        root, machine = self._root, self._root.machine
        return evolve(
            row,
            state=str(machine.state),
            stop_reason=machine.stop_reason,
            phase=row.phase if root.phases is None else root.phases.position.current.phase,
            final=row.final or machine.final,
            spending=root.spending(),
            journalled=len(root.journal),
            learned=tuple(dict.fromkeys((*row.learned, *learned))),
            lease_until=max(row.lease_until, now + LEASE),
            updated_at=now,
        )


def _cause_of_cancel(row: StoredRun | None) -> str:
    return SUPERSEDED if row is not None and row.superseded else CANCELLED_BY_ID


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
