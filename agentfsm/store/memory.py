"""A store in this process's memory. It is on the path of every write that names no other store."""

from __future__ import annotations

import heapq
import threading
import time
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from attrs import evolve

from agentfsm.machine.effects import LAPSE, UNRESOLVED, Effect
from agentfsm.machine.records import Record
from agentfsm.machine.step import EffectStatus
from agentfsm.store.protocol import Pruned, Store, StoredRun

_Audience = tuple[str | None, str | None]
"""Whose attempts can meet a write: a conversation, or else a run."""


def _audience(conversation: str | None, run_id: str) -> _Audience:
    return (None, run_id) if conversation is None else (conversation, None)


def _missed(effect: Effect, attempts: Mapping[str, float]) -> bool:
    """Whether the effect is unseen for later attempts, or for one of these (by token, with when it began)."""
    if effect.seen_at is None:
        return True
    return any(token != effect.seen_by and began <= effect.seen_at for token, began in attempts.items())


def _discard(index: dict[Any, Any], group: object, key: str | None) -> None:
    members = index.get(group)
    if members is not None:
        members.pop(key, None)
        if not members:
            del index[group]


class _Ledger:
    """Effects by key, and their indexes."""

    def __init__(self) -> None:
        self.by_key: dict[str, Effect] = {}
        self.by_run: dict[str, dict[str, Effect]] = {}
        # Grouped by `seen_by` within a scope, so that an attempt passes over all of its own in one step.
        self.by_scope: dict[str, dict[str | None, dict[str, Effect]]] = {}

    def put(self, effect: Effect) -> Effect | None:
        key = effect.idempotency_key
        old = self.pop(key)
        self.by_key[key] = effect
        self.by_scope.setdefault(effect.scope, {}).setdefault(effect.seen_by, {})[key] = effect
        self.by_run.setdefault(effect.run_id, {})[key] = effect
        if effect.holder is not None:
            self.by_run.setdefault(effect.holder, {})[key] = effect
        return old

    def pop(self, key: str) -> Effect | None:
        old = self.by_key.pop(key, None)
        if old is not None:
            groups = self.by_scope[old.scope]
            _discard(groups, old.seen_by, key)
            if not groups:
                del self.by_scope[old.scope]
            _discard(self.by_run, old.run_id, key)
            _discard(self.by_run, old.holder, key)
        return old


class _Forgetter:
    """Drops each effect as soon as no call can meet it any more."""

    def __init__(self, ledger: _Ledger) -> None:
        self._ledger = ledger
        self._attempts: dict[str, tuple[str | None, str]] = {}
        self._live: dict[_Audience, dict[str, float]] = {}
        # Both are in the order of their last change, so only their fronts need a look.
        self._settled: OrderedDict[str, Effect] = OrderedDict()
        self._held: dict[_Audience, OrderedDict[str, Effect]] = {}

    def enter(self, token: str, conversation: str | None, run_id: str, now: float) -> None:
        self._attempts[token] = conversation, run_id
        self._live.setdefault(_audience(conversation, run_id), {})[token] = now

    def leave(self, token: str) -> None:
        if token not in self._attempts:
            return
        conversation, run_id = self._attempts.pop(token)
        audience = _audience(conversation, run_id)
        _discard(self._live, audience, token)
        attempts = self._live.get(audience, {})
        while (held := self._held.get(audience)) and not _missed(oldest := next(iter(held.values())), attempts):
            self._drop(oldest)
        if conversation is None and not attempts and run_id in self._ledger.by_run:
            for effect in list(self._ledger.by_run[run_id].values()):
                if effect.conversation is None and effect.status not in UNRESOLVED:
                    self._drop(effect)

    def changed(self, effect: Effect, now: float) -> None:
        self._unlist(effect)
        if effect.status in UNRESOLVED:
            return
        audience = _audience(effect.conversation, effect.run_id)
        if effect.status is EffectStatus.COMPENSATED or not _missed(effect, self._live.get(audience, {})):
            self._drop(effect)
            return
        self._settled[effect.idempotency_key] = effect
        if effect.seen_at is not None:
            self._held.setdefault(audience, OrderedDict())[effect.idempotency_key] = effect
        self.drop_lapsed(now)

    def drop_lapsed(self, now: float) -> None:
        if self._attempts:  # A write lapses only for the attempts that begin a day after it.
            token, whose = next(iter(self._attempts.items()))
            now = self._live[_audience(*whose)][token]
        while self._settled and now - (oldest := next(iter(self._settled.values()))).updated_at >= LAPSE:
            self._drop(oldest)

    def _unlist(self, effect: Effect) -> None:
        old = self._settled.pop(effect.idempotency_key, None)
        if old is not None and old.seen_at is not None:
            _discard(self._held, _audience(old.conversation, old.run_id), old.idempotency_key)

    def _drop(self, effect: Effect) -> None:
        self._unlist(effect)
        self._ledger.pop(effect.idempotency_key)


class MemoryStore(Store):
    """With `keeps_runs` it is like any other store. Without, it keeps only writes in flight, uncertain or unseen."""

    lanes = 0

    def __init__(self, *, keeps_runs: bool = False) -> None:
        self._keeps_runs = keeps_runs
        self._lock = threading.RLock()
        self._ledger = _Ledger()
        self._forgetter = _Forgetter(self._ledger)
        self._runs: dict[str, StoredRun] = {}
        self._checkpoints: dict[str, str] = {}
        # Each journal is a chain of (earlier batches, batch), which an undo can put back without a copy.
        self._journals: dict[str, tuple[Any, tuple[Record, ...]]] = {}
        self._cancels: dict[str, tuple[bool, float]] = {}
        self._cancelled = threading.Event()

    @property
    def keeps_runs(self) -> bool:
        return self._keeps_runs

    def transaction(self, *, write: bool = True, durable: bool = False) -> _Transaction:
        return _Transaction(self)

    def enter(self, token: str, conversation: str | None, run_id: str) -> float:
        """An attempt begins, at the time returned. What it has not seen is kept until it leaves."""
        with self._lock:
            now = time.time()
            if not self._keeps_runs:
                self._forgetter.enter(token, conversation, run_id, now)
            return now

    def leave(self, token: str) -> None:
        with self._lock:
            self._forgetter.leave(token)

    def await_cancels(self, timeout: float) -> bool:
        if cancelled := self._cancelled.wait(timeout):
            self._cancelled.clear()
        return cancelled

    def close(self) -> None:
        """There is nothing to release."""


class _Transaction:
    """Holds the store's one lock, changes rows in place, and puts the old ones back after an error."""

    __slots__ = ("_ledger", "_old_effects", "_old_rows", "_store", "now")

    def __init__(self, store: MemoryStore) -> None:
        self._store = store
        self._ledger = store._ledger
        self._old_rows: list[tuple[dict[str, Any], str, Any]] = []
        self._old_effects: dict[str, Effect | None] = {}

    def __enter__(self) -> _Transaction:
        self._store._lock.acquire()
        self.now = time.time()
        return self

    def __exit__(self, kind: type[BaseException] | None, *error: object) -> None:
        store = self._store
        try:
            if kind is not None:
                self._undo()
            elif not store._keeps_runs:
                for key in self._old_effects:
                    if effect := self._ledger.by_key.get(key):
                        store._forgetter.changed(effect, self.now)
        finally:
            store._lock.release()

    def _undo(self) -> None:
        for table, key, row in self._old_rows[::-1]:
            self._set(table, key, row)
        for key, effect in self._old_effects.items():
            if effect is None:
                self._ledger.pop(key)
            else:
                self._ledger.put(effect)

    def _set(self, table: dict[str, Any], key: str, row: object) -> None:
        self._old_rows.append((table, key, table.pop(key, None)))
        if row is not None:
            table[key] = row

    def run(self, run_id: str) -> StoredRun | None:
        return self._store._runs.get(run_id)

    def runs(self, *, prefix: str = "", state: str | None = None, limit: int) -> list[StoredRun]:
        runs = reversed(self._store._runs.values())
        found = (run for run in runs if run.id.startswith(prefix) and state in (None, run.state))
        return heapq.nlargest(limit, found, key=lambda run: (run.created_at, run.id))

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
        return self._ledger.by_key.get(key)

    def effects_in(self, scope: str, *, owner: str, since: float) -> list[Effect]:
        groups = self._ledger.by_scope.get(scope)
        if groups is None:
            return []
        return [
            effect
            for seen_by, group in groups.items()
            if seen_by != owner
            for effect in group.values()
            if effect.seen_at is None or effect.seen_at > since
        ]

    def effects_of(self, run_id: str) -> list[Effect]:
        return _oldest_first(self._ledger.by_run.get(run_id, {}).values())

    def unresolved(self, *, prefix: str = "") -> list[Effect]:
        effects = self._ledger.by_key.items()
        return _oldest_first(
            effect for key, effect in effects if effect.status in UNRESOLVED and key.startswith(prefix)
        )

    def put_effect(self, effect: Effect) -> None:
        self._old_effects.setdefault(effect.idempotency_key, self._ledger.put(effect))

    def mark_seen(self, keys: Sequence[str], *, by: str | None = None, at: float | None = None) -> None:
        for key in keys:
            effect = self.effect(key)
            if effect is not None and effect.status is EffectStatus.CONFIRMED:
                self.put_effect(evolve(effect, seen_by=by or effect.seen_by, seen_at=effect.seen_at or at))

    def cancels(self, run_ids: Iterable[str]) -> dict[str, bool]:
        requests = self._store._cancels
        return {run_id: requests[run_id][0] for run_id in run_ids if run_id in requests}

    def put_cancel(self, run_id: str, *, resumable: bool) -> None:
        self._set(self._store._cancels, run_id, (resumable and self.cancels([run_id]).get(run_id, True), self.now))
        self._store._cancelled.set()

    def drop_cancel(self, run_id: str) -> None:
        self._set(self._store._cancels, run_id, None)

    def prune(self, before: float, *, limit: int) -> Pruned:
        store, ledger = self._store, self._ledger
        if not store._keeps_runs:
            store._forgetter.drop_lapsed(self.now)
            return Pruned(0, 0)
        live: dict[_Audience, dict[str, float]] = {}
        for run in store._runs.values():
            if run.owner is not None:
                live.setdefault(_audience(run.conversation, run.id), {})[run.owner] = run.knows_until
        pinned = {
            effect.run_id
            for effect in ledger.by_key.values()
            if effect.updated_at >= before or self._matters(effect, {})
        }
        stale = [
            key
            for key, effect in ledger.by_key.items()
            if effect.updated_at < before
            and not self._matters(effect, live.get(_audience(effect.conversation, effect.run_id), {}))
            and not self._awaits_a_resume(effect, before, pinned)
        ][:limit]
        for key in stale:
            self._old_effects.setdefault(key, ledger.pop(key))
        old = [run.id for run in store._runs.values() if run.owner is None and run.updated_at < before]
        removed = [run_id for run_id in old if run_id not in ledger.by_run][:limit]
        for run_id in removed:
            for table in (store._runs, store._checkpoints, store._journals):
                self._set(table, run_id, None)
        for run_id, (_, asked_at) in list(store._cancels.items()):
            if asked_at < before and run_id not in store._runs:
                self.drop_cancel(run_id)
        return Pruned(len(removed), len(stale))

    def _awaits_a_resume(self, effect: Effect, before: float, pinned: set[str]) -> bool:
        run = self.run(effect.run_id)
        if run is None or run.state == "completed" or run.final or effect.status is not EffectStatus.CONFIRMED:
            return False
        stays = run.owner is not None or run.updated_at >= before or run.id in pinned
        return stays and (effect.seen_at is None or effect.seen_at > run.knows_until)

    def _matters(self, effect: Effect, attempts: Mapping[str, float]) -> bool:
        if effect.status in UNRESOLVED:
            return True
        if effect.status is EffectStatus.COMPENSATED or self.now - effect.updated_at >= LAPSE:
            return False
        return effect.status is EffectStatus.NOT_APPLIED or _missed(effect, attempts)


def _oldest_first(effects: Iterable[Effect]) -> list[Effect]:
    return sorted(effects, key=lambda effect: (effect.sent_at, effect.idempotency_key))


_DEFAULT = MemoryStore()


def default_store() -> MemoryStore:
    """The store of every run that names none."""
    return _DEFAULT
