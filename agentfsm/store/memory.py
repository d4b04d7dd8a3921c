"""A store in this process's memory. It is on the path of every write that names no other store.

One lock serialises its transactions. A fork takes that lock first, so that a child never inherits it held.
"""

import heapq
import json
import os
import threading
import time
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any

from attrs import evolve

from agentfsm.machine.effects import UNRESOLVED, Effect
from agentfsm.machine.ledger import LAPSE, Reader, Timeline, is_needed
from agentfsm.machine.position import Position, waits_for
from agentfsm.machine.questions import Question, QuestionStatus
from agentfsm.machine.records import Record
from agentfsm.machine.step import EffectStatus
from agentfsm.store.operations import has_lapsed, in_doubt
from agentfsm.store.protocol import ANY_RUN, RunFilter, Store, StoredRun, Ticket

_Index = dict[str, dict[str, Effect]]


def _timeline_of(effect: Effect) -> str:
    return Timeline.id_of(effect.conversation, effect.run_id)


class _Effects:
    """Effects by key, and their indexes. Within a scope they are in the order in which they were sent."""

    def __init__(self) -> None:
        self.by_key: dict[str, Effect] = {}
        self.by_scope: _Index = {}
        self.by_run: _Index = {}
        self.by_timeline: _Index = {}

    def _places(self, effect: Effect) -> list[tuple[_Index, str]]:
        places = [(self.by_scope, effect.scope), (self.by_run, effect.run_id), (self.by_timeline, _timeline_of(effect))]
        return places if effect.holder in (None, effect.run_id) else [*places, (self.by_run, str(effect.holder))]

    def put(self, effect: Effect) -> Effect | None:
        key = effect.idempotency_key
        old = self.by_key.get(key)
        if old is not None and (old.sequence, old.run_id) != (effect.sequence, effect.run_id):
            self.pop(key)
        elif old is not None and old.holder not in (None, old.run_id):
            _discard(self.by_run, str(old.holder), key)
        self.by_key[key] = effect
        for index, group in self._places(effect):
            index.setdefault(group, {})[key] = effect
        return old

    def pop(self, key: str) -> Effect | None:
        old = self.by_key.pop(key, None)
        for index, group in () if old is None else self._places(old):
            _discard(index, group, key)
        return old


def _discard(index: dict[str, dict[str, Any]], group: str, key: str) -> None:
    members = index.get(group, {})
    if members.pop(key, None) is not None and not members:
        del index[group]


class MemoryStore(Store):
    """With `keeps_runs` it is like any other store. Without, it keeps only the effects that a call can still meet."""

    lanes = 0

    def __init__(self, *, keeps_runs: bool = False) -> None:
        self._keeps_runs = keeps_runs
        self._lock = threading.RLock()
        self._epoch = time.time() - time.monotonic()  # No step of the wall clock makes a write or a lease lapse.
        self._effects = _Effects()
        self._timelines: dict[str, Timeline] = {}
        self._positions: dict[str, dict[str, Position]] = {}
        self._runs: dict[str, StoredRun] = {}
        self._checkpoints: dict[str, str] = {}
        # Each journal is a chain of (earlier batches, batch), which an undo can put back without a copy.
        self._journals: dict[str, tuple[Any, tuple[Record, ...]]] = {}
        self._questions: dict[str, Question] = {}
        self._tickets: dict[str, Ticket] = {}
        self._cancels: dict[str, tuple[bool, float]] = {}
        self._cancelled = threading.Event()
        self._readers: dict[str, dict[str, Reader]] = {}
        """The live attempts on each timeline, by token."""
        self._tidied: OrderedDict[str, float] = OrderedDict()
        """When each timeline that still has effects was last tidied, the oldest first."""
        with _forking:
            _stores.add(self)

    @property
    def keeps_runs(self) -> bool:
        return self._keeps_runs

    def now(self) -> float:
        return self._epoch + time.monotonic()

    def transaction(self, *, write: bool = True, durable: bool = False) -> _Transaction:
        return _Transaction(self)

    def enter(self, token: str, timeline_id: str, reader: Reader) -> None:
        with self._lock:
            self._readers.setdefault(timeline_id, {})[token] = reader

    def leave(self, token: str, timeline_id: str) -> None:
        with self._lock:
            _discard(self._readers, timeline_id, token)
            now = self.now()
            self._tidy(timeline_id, now)
            while self._tidied and now - next(iter(self._tidied.values())) >= LAPSE:
                self._tidy(next(iter(self._tidied)), now)

    def _tidy(self, timeline_id: str, now: float) -> None:
        readers = list(self._readers.get(timeline_id, {}).values())
        positions = self._positions.get(timeline_id, {}).values()
        for effect in list(self._effects.by_timeline.get(timeline_id, {}).values()):
            if not is_needed(effect, readers, now) and not waits_for(positions, effect.idempotency_key):
                self._effects.pop(effect.idempotency_key)
        if not readers and all(position.finished for position in positions):
            self._positions.pop(timeline_id, None)
        self._tidied.pop(timeline_id, None)
        if timeline_id in self._effects.by_timeline:
            self._tidied[timeline_id] = now
        elif not readers:
            self._timelines.pop(timeline_id, None)

    def await_cancels(self, timeout: float) -> bool:
        if cancelled := self._cancelled.wait(timeout):
            self._cancelled.clear()
        return cancelled

    def close(self) -> None:
        """There is nothing to release."""

    def _forked(self) -> None:
        """The parent's runs don't go on in the child, so nothing there will ever answer for their writes."""
        self._cancelled = threading.Event()
        self._readers.clear()
        for effect in list(self._effects.by_key.values()):
            if effect.status is EffectStatus.IN_FLIGHT:
                self._effects.put(in_doubt(effect, self.now()))


class _Transaction:
    """Holds the store's one lock, changes rows in place, and puts the old ones back after an error."""

    __slots__ = ("_effects", "_old_effects", "_old_rows", "_store", "now")

    def __init__(self, store: MemoryStore) -> None:
        self._store = store
        self._effects = store._effects
        self._old_rows: list[tuple[dict[str, Any], str, Any]] = []
        self._old_effects: dict[str, Effect | None] = {}

    def __enter__(self) -> _Transaction:
        self._store._lock.acquire()
        self.now = self._store.now()
        return self

    def __exit__(self, kind: type[BaseException] | None, *error: object) -> None:
        try:
            if kind is not None:
                self._undo()
        finally:
            self._store._lock.release()

    def _undo(self) -> None:
        for table, key, row in self._old_rows[::-1]:
            self._set(table, key, row)
        for key, effect in self._old_effects.items():
            if effect is None:
                self._effects.pop(key)
            else:
                self._effects.put(effect)
                by_sequence = sorted(self._effects.by_scope[effect.scope].items(), key=lambda item: item[1].sequence)
                self._effects.by_scope[effect.scope] = dict(by_sequence)

    def _set(self, table: dict[str, Any], key: str, row: object) -> None:
        self._old_rows.append((table, key, table.pop(key, None)))
        if row is not None:
            table[key] = row

    def run(self, run_id: str) -> StoredRun | None:
        return self._store._runs.get(run_id)

    def runs(
        self, *, prefix: str = "", state: str | None = None, only: RunFilter = ANY_RUN, limit: int
    ) -> list[StoredRun]:
        runs = reversed(self._store._runs.values())
        found = (run for run in runs if run.id.startswith(prefix) and state in (None, run.state))
        found = (run for run in found if self._passes(run, only))
        return heapq.nlargest(limit, found, key=lambda run: (run.created_at, run.id))

    def _passes(self, run: StoredRun, only: RunFilter) -> bool:
        subjects = (_as_text(effect.subject) for effect in self.effects_of(run.id) if effect.run_id == run.id)
        return (
            only.conversation in (None, run.conversation)
            and (only.began_after is None or run.created_at > only.began_after)
            and (only.began_before is None or run.created_at < only.began_before)
            and (only.lapsed_by is None or has_lapsed(run, only.lapsed_by))
            and (only.subject is None or only.subject.lower() in map(str.lower, subjects))
        )

    def unfinished_runs(self, conversation: str) -> list[StoredRun]:
        return [
            run for run in self._store._runs.values() if run.conversation == conversation and run.state != "completed"
        ]

    def old_runs(self, before: float, *, after_id: str, limit: int) -> list[StoredRun]:
        old = (run for run in self._store._runs.values() if run.id > after_id and run.updated_at < before)
        return heapq.nsmallest(limit, old, key=attrgetter("id"))

    def drop_runs(self, run_ids: Sequence[str]) -> None:
        store = self._store
        for run_id in run_ids:
            for table in (store._runs, store._checkpoints, store._journals):
                self._set(table, run_id, None)
        for question in self._questions(lambda question: question.run_id in run_ids):
            self._set(store._questions, question.id, None)

    def put_run(self, run: StoredRun) -> None:
        self._set(self._store._runs, run.id, run)

    def renew(self, owners: Mapping[str, str], until: float) -> set[str]:
        owned = [run for run_id, owner in owners.items() if (run := self.run(run_id)) and run.owner == owner]
        for run in owned:
            self.put_run(evolve(run, lease_until=until))
        return {run.id for run in owned}

    def checkpoint(self, run_id: str) -> str | None:
        return self._store._checkpoints.get(run_id)

    def put_checkpoint(self, run_id: str, text: str) -> None:
        self._set(self._store._checkpoints, run_id, text)

    def journal(self, run_id: str) -> list[Record]:
        batches, chain = [], self._store._journals.get(run_id)
        while chain is not None:
            chain, batch = chain
            batches.append(batch)
        return [record for batch in reversed(batches) for record in batch]

    def append(self, run_id: str, records: Sequence[Record]) -> None:
        if records:
            self._set(self._store._journals, run_id, (self._store._journals.get(run_id), tuple(records)))

    def effect(self, key: str) -> Effect | None:
        return self._effects.by_key.get(key)

    def effects_in(self, scope: str, *, sent_after: int, cleared_after: int) -> list[Effect]:
        found = []
        for effect in reversed(self._effects.by_scope.get(scope, {}).values()):
            if effect.sequence <= sent_after:
                break
            if effect.cleared is None or effect.cleared > cleared_after:
                found.append(effect)
        return found[::-1]

    def effects_of(self, run_id: str) -> list[Effect]:
        return _oldest_first(self._effects.by_run.get(run_id, {}).values())

    def unresolved(self, *, prefix: str = "") -> list[Effect]:
        effects = self._effects.by_key.items()
        return _oldest_first(
            effect for key, effect in effects if effect.status in UNRESOLVED and key.startswith(prefix)
        )

    def put_effect(self, effect: Effect) -> None:
        self._old_effects.setdefault(effect.idempotency_key, self._effects.put(effect))

    def _confirmed(self, keys: Sequence[str]) -> list[Effect]:
        return [effect for effect in map(self.effect, keys) if effect and effect.status is EffectStatus.CONFIRMED]

    def clear(self, keys: Sequence[str], sequence: int) -> None:
        for effect in self._confirmed(keys):
            if effect.cleared is None:
                self.put_effect(evolve(effect, cleared=sequence))

    def keep(self, keys: Sequence[str], run_id: str) -> None:
        for effect in self._confirmed(keys):
            self.put_effect(evolve(effect, kept_by=(*effect.kept_by, run_id)))

    def old_effects(self, before: float, *, after_key: str, limit: int) -> list[Effect]:
        old = (effect for key, effect in self._effects.by_key.items() if key > after_key and effect.updated_at < before)
        return heapq.nsmallest(limit, old, key=attrgetter("idempotency_key"))

    def drop_effects(self, keys: Sequence[str]) -> None:
        for key in keys:
            self._old_effects.setdefault(key, self._effects.pop(key))

    def timeline(self, timeline_id: str) -> Timeline:
        return self._store._timelines.get(timeline_id) or Timeline(timeline_id)

    def put_timeline(self, timeline: Timeline) -> None:
        self._set(self._store._timelines, timeline.id, timeline)

    def positions(self, timeline_id: str) -> dict[str, Position]:
        return self._store._positions.get(timeline_id, {})

    def put_position(self, timeline_id: str, machine: str, position: Position) -> None:
        self._set(self._store._positions, timeline_id, self.positions(timeline_id) | {machine: position})

    def _questions(self, test: Callable[[Question], bool]) -> list[Question]:
        return sorted(filter(test, self._store._questions.values()), key=attrgetter("asked_at", "id"))

    def question(self, question_id: str) -> Question | None:
        return self._store._questions.get(question_id)

    def questions_of(self, run_id: str) -> list[Question]:
        unspent = (QuestionStatus.OPEN, QuestionStatus.ANSWERED)
        return self._questions(lambda each: each.run_id == run_id and each.status in unspent)

    def open_questions(self, conversation: str | None = None) -> list[Question]:
        return self._questions(
            lambda each: each.status is QuestionStatus.OPEN and conversation in (None, each.conversation)
        )

    def decided_questions(self, question_ids: Sequence[str]) -> list[Question]:
        return [each for each in map(self.question, question_ids) if each and each.status is not QuestionStatus.OPEN]

    def put_question(self, question: Question) -> None:
        self._set(self._store._questions, question.id, question)

    def announce(self) -> None:
        self._store._cancelled.set()

    def pauses(self, run_ids: Sequence[str]) -> list[str]:
        return [run.id for run in map(self.run, run_ids) if run and run.pause_asked]

    def tickets(self, conversation: str) -> list[Ticket]:
        return [ticket for ticket in self._store._tickets.values() if ticket.conversation == conversation]

    def put_ticket(self, ticket: Ticket) -> None:
        self._set(self._store._tickets, ticket.run_id, ticket)

    def drop_ticket(self, run_id: str) -> None:
        self._set(self._store._tickets, run_id, None)

    def cancels(self, run_ids: Iterable[str]) -> dict[str, bool]:
        requests = self._store._cancels
        return {run_id: requests[run_id][0] for run_id in run_ids if run_id in requests}

    def put_cancel(self, run_id: str, *, resumable: bool) -> None:
        self._set(self._store._cancels, run_id, (resumable and self.cancels([run_id]).get(run_id, True), self.now))
        self.announce()

    def drop_cancel(self, run_id: str) -> None:
        self._set(self._store._cancels, run_id, None)

    def drop_leftovers(self, before: float) -> None:
        store = self._store
        in_use = {Timeline.id_of(run.conversation, run.id) for run in store._runs.values()}
        for timeline_id in store._timelines.keys() - in_use - self._effects.by_timeline.keys() - store._readers.keys():
            self._set(store._timelines, timeline_id, None)
        in_use |= {Timeline.id_of(None, run_id) for run_id in store._runs}
        for timeline_id in store._positions.keys() - in_use - store._readers.keys():
            if timeline_id.startswith("run:") or all(each.finished for each in self.positions(timeline_id).values()):
                self._set(store._positions, timeline_id, None)
        for ticket in [ticket for ticket in store._tickets.values() if ticket.lease_until < before]:
            self.drop_ticket(ticket.run_id)
        for run_id, (_, asked_at) in list(store._cancels.items()):
            if asked_at < before and run_id not in store._runs:
                self.drop_cancel(run_id)


def _as_text(subject: Any) -> str:
    return subject if isinstance(subject, str) else json.dumps(subject, separators=(",", ":"))


def _oldest_first(effects: Iterable[Effect]) -> list[Effect]:
    return sorted(effects, key=lambda effect: (effect.sent_at, effect.idempotency_key))


_stores: weakref.WeakSet[MemoryStore] = weakref.WeakSet()
_forking = threading.RLock()
_locked_for_fork: list[MemoryStore] = []


def _before_fork() -> None:
    _forking.acquire()
    _locked_for_fork.extend(_stores)
    for store in _locked_for_fork:
        store._lock.acquire()


def _after_fork() -> None:
    while _locked_for_fork:
        _locked_for_fork.pop()._lock.release()
    _forking.release()


def _in_child() -> None:
    for store in _locked_for_fork:
        store._forked()
    _after_fork()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)

_DEFAULT = MemoryStore()


def default_store() -> MemoryStore:
    """The store of every run that names none."""
    return _DEFAULT
