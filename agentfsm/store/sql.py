"""The tables and queries that SQLite and PostgreSQL share."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from enum import IntEnum
from functools import cache
from itertools import compress
from operator import attrgetter, ne
from typing import Any, ClassVar

from attrs import fields_dict

from agentfsm.machine.effects import LAPSE, Effect
from agentfsm.machine.records import Record, Usage
from agentfsm.machine.step import EffectStatus, StepKind
from agentfsm.store.protocol import Pruned, Spending, StoredRun, StoreError

FORMAT = 1
"""Goes up with any change to the tables, or to the fields of `Record` and `Spending`, which are kept in order."""

LOCK_WAIT = 2.0
"""Seconds that a transaction waits for a lock."""

_UNRESOLVED = "status IN ('in_flight', 'uncertain')"

_SCHEMA = f"""
CREATE TABLE agentfsm_format (version INTEGER NOT NULL);
INSERT INTO agentfsm_format VALUES ({FORMAT});
CREATE TABLE agentfsm_runs (
    id {{name}} PRIMARY KEY, conversation TEXT, state TEXT NOT NULL, stop_reason TEXT, phase TEXT,
    final BOOLEAN NOT NULL, spending TEXT NOT NULL, attempt BIGINT NOT NULL, owner {{name}},
    lease_until FLOAT NOT NULL, journalled BIGINT NOT NULL,
    created_at FLOAT NOT NULL, knows_until FLOAT NOT NULL, updated_at FLOAT NOT NULL
);
CREATE INDEX agentfsm_runs_by_age ON agentfsm_runs (created_at);
CREATE TABLE agentfsm_checkpoints (run_id {{name}} PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE agentfsm_journal (batch {{serial}} PRIMARY KEY, run_id {{name}} NOT NULL, records TEXT NOT NULL);
CREATE INDEX agentfsm_journal_by_run ON agentfsm_journal (run_id);
CREATE TABLE agentfsm_effects (
    idempotency_key {{name}} PRIMARY KEY, tool_name TEXT NOT NULL, subject TEXT NOT NULL, status TEXT NOT NULL,
    run_id {{name}} NOT NULL, step_id TEXT NOT NULL, call_id TEXT, conversation TEXT, scope {{name}} NOT NULL,
    digest TEXT NOT NULL, holder {{name}}, version BIGINT NOT NULL, sent_at FLOAT NOT NULL, updated_at FLOAT NOT NULL,
    seen_by {{name}} NOT NULL, seen_at FLOAT, result TEXT
);
CREATE INDEX agentfsm_effects_by_scope ON agentfsm_effects (scope, seen_at, seen_by);
CREATE INDEX agentfsm_effects_by_run ON agentfsm_effects (run_id);
CREATE INDEX agentfsm_effects_by_holder ON agentfsm_effects (holder) WHERE holder <> run_id;
CREATE INDEX agentfsm_effects_unresolved ON agentfsm_effects (sent_at) WHERE {_UNRESOLVED};
CREATE TABLE agentfsm_cancels (run_id {{name}} PRIMARY KEY, resumable BOOLEAN NOT NULL, asked_at FLOAT NOT NULL)
"""

_dumps = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class _Table:
    """The statements for a table with a column for each field of an attrs class. The first is its key."""

    def __init__(self, name: str, cls: type[Any]) -> None:
        self.name = name
        self.columns = key, *others = tuple(fields_dict(cls))
        self._places = {column: place for place, column in enumerate(self.columns)}
        self.values = attrgetter(*self.columns)
        self.select = f"SELECT {', '.join(self.columns)} FROM {name}"
        insert = f"INSERT INTO {name} ({', '.join(self.columns)}) VALUES ({', '.join('?' * len(self.columns))})"
        changes = ", ".join(f"{column} = excluded.{column}" for column in others)
        self.put = f"{insert} ON CONFLICT ({key}) DO UPDATE SET {changes}"

    def row(self, value: object, **encoded: object) -> list[Any]:
        row = list(self.values(value))
        for column, data in encoded.items():
            row[self._places[column]] = data
        return row

    def named(self, row: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self.columns, row, strict=True))


@cache
def _update(table: _Table, changed: tuple[bool, ...]) -> str:
    changes = ", ".join(f"{column} = ?" for column in compress(table.columns, changed))
    return f"UPDATE {table.name} SET {changes} WHERE {table.columns[0]} = ?"


_RUNS = _Table("agentfsm_runs", StoredRun)
_EFFECTS = _Table("agentfsm_effects", Effect)
_RECORD_FIELDS = tuple(fields_dict(Record))
_record_values = attrgetter(*_RECORD_FIELDS)
_SPENDING_FIELDS = tuple(name for name in fields_dict(Spending) if name != "usage")
_spending_values = attrgetter(*_SPENDING_FIELDS, *(f"usage.{name}" for name in fields_dict(Usage)))


def _run(row: Sequence[Any]) -> StoredRun:
    data = _RUNS.named(row)
    spent = json.loads(data["spending"])
    usage = Usage(*spent[len(_SPENDING_FIELDS) :])
    data["spending"] = Spending(**dict(zip(_SPENDING_FIELDS, spent, strict=False)), usage=usage)
    data["final"] = bool(data["final"])
    return StoredRun(**data)


def _effect(row: Sequence[Any]) -> Effect:
    data = _EFFECTS.named(row)
    data.update(subject=json.loads(data["subject"]), status=EffectStatus(data["status"]))
    data["seen_by"] = data["seen_by"] or None
    return Effect(**data)


def _batch(row: Sequence[Any]) -> list[Record]:
    records = []
    for values in json.loads(row[0]):
        data = dict(zip(_RECORD_FIELDS, values, strict=True))
        data["kind"] = data["kind"] and StepKind(data["kind"])
        data["effect_status"] = data["effect_status"] and EffectStatus(data["effect_status"])
        records.append(Record(**data))
    return records


# An index can't seek "is not", so each half of it is a range. That is why no `seen_by` is kept as '', not NULL.
_IN_SCOPE = " UNION ALL ".join(
    f"{_EFFECTS.select} WHERE scope = ? AND seen_at {when} AND seen_by {side} ?"
    for when in ("IS NULL", "> ?")
    for side in "<>"
)
_OLDEST_FIRST = "ORDER BY sent_at, idempotency_key"
_OF_RUN = f"""{_EFFECTS.select} WHERE run_id = ?
    UNION ALL {_EFFECTS.select} WHERE holder = ? AND holder <> run_id {_OLDEST_FIRST}"""

# `pinned` are the runs that stay for an effect's sake. One that stays keeps the writes that a resume would replay.
# Each DELETE tests the age again, for a row that another transaction has changed since it was chosen.
_PRUNE_EFFECTS = f"""
WITH live AS MATERIALIZED (SELECT id, conversation, owner, knows_until FROM agentfsm_runs WHERE owner IS NOT NULL),
pinned AS MATERIALIZED (SELECT run_id FROM agentfsm_effects WHERE {_UNRESOLVED} OR updated_at >= ? OR (
    updated_at > ? AND (status = 'not_applied' OR (status = 'confirmed' AND seen_at IS NULL))))
DELETE FROM agentfsm_effects WHERE updated_at < ? AND NOT {_UNRESOLVED} AND idempotency_key IN (
    SELECT idempotency_key FROM agentfsm_effects AS e WHERE updated_at < ? AND NOT {_UNRESOLVED} AND (
        status = 'compensated' OR updated_at <= ? OR (
            status <> 'not_applied' AND seen_at IS NOT NULL AND NOT EXISTS (
                SELECT 1 FROM live WHERE knows_until <= e.seen_at AND owner <> e.seen_by
                AND (live.conversation = e.conversation OR live.id = e.run_id))))
    AND NOT (status = 'confirmed' AND EXISTS (
        SELECT 1 FROM agentfsm_runs AS r WHERE r.id = e.run_id AND state <> 'completed' AND NOT final
        AND (e.seen_at IS NULL OR e.seen_at > r.knows_until)
        AND (owner IS NOT NULL OR r.updated_at >= ? OR r.id IN (SELECT run_id FROM pinned))))
    LIMIT ?) RETURNING 1"""
_PRUNE_RUNS = """
DELETE FROM agentfsm_runs WHERE updated_at < ? AND owner IS NULL AND id IN (
    SELECT id FROM agentfsm_runs AS r WHERE updated_at < ? AND owner IS NULL
    AND NOT EXISTS (SELECT 1 FROM agentfsm_effects WHERE run_id = r.id)
    AND NOT EXISTS (SELECT 1 FROM agentfsm_effects WHERE holder = r.id AND holder <> run_id)
    LIMIT ?) RETURNING id"""


def _starting_with(prefix: str) -> tuple[str, str]:
    return prefix, prefix + chr(0x10FFFF) * 8


class Guarded(IntEnum):
    """What a transaction can lock by name, whether or not it has a row."""

    RUN = 1
    SCOPE = 2
    EFFECT = 3


class SqlTransaction(ABC):
    """A `Transaction` in terms of the little that the two databases do differently."""

    TYPES: ClassVar[Mapping[str, str]]
    """`name` is text that sorts by code point, and `serial` counts up by itself."""
    TABLES: ClassVar[str]
    """A query for the names of the tables."""
    STRINGS: ClassVar[str]
    """A query for the strings in a parameter that is a JSON array."""

    now: float

    def __init__(self) -> None:
        self._read: dict[tuple[_Table, str], Sequence[Any]] = {}
        """Rows that were read by their key, and so can't have changed since."""

    @abstractmethod
    def execute(self, statement: str, values: Sequence[Any] = ()) -> list[Any]:
        """Runs a statement whose parameters are written `?`, and returns its rows."""

    def _lock(self, kind: Guarded, *names: str) -> bool:
        """Keeps other writers from these until the end. True if that is new, so what was read may be stale."""
        return False

    def _run_rows(self, query: str, run_id: str) -> list[Any]:
        """Reads one run, and keeps other writers from it."""
        return self.execute(query, (run_id,))

    def tables(self) -> set[str]:
        return {name for (name,) in self.execute(self.TABLES)}

    def check_format(self, place: str) -> bool:
        """Whether there is a store. Raises if there is one that this version can't use."""
        if "agentfsm_format" not in self.tables():
            return False
        match self.execute("SELECT version FROM agentfsm_format"):
            case [(version,)] if version == FORMAT:
                return True
            case [(int(version),)] if version > FORMAT:
                raise StoreError(f"{place} has format {version}, and this agentfsm reads {FORMAT}. Upgrade agentfsm.")
        raise StoreError(f"{place} is damaged: it names no known format. Restore it from a backup.")

    def create_tables(self) -> None:
        for statement in _SCHEMA.format_map(self.TYPES).split(";"):
            self.execute(statement.strip())

    def _decoded(self, decode: Any, rows: list[Any]) -> list[Any]:
        try:
            return [decode(row) for row in rows]
        except (ValueError, TypeError):
            raise StoreError("The store is damaged: a row can't be read. Restore it from a backup.") from None

    def _effects(self, query: str, *values: object) -> list[Effect]:
        return self._decoded(_effect, self.execute(query, values))

    def _among(self, names: Sequence[str]) -> tuple[str, str]:
        """A test of a column, and its parameter. One name is the usual case, and much the quicker."""
        return ("= ?", names[0]) if len(names) == 1 else (f"IN ({self.STRINGS})", _dumps(names))

    def _one(self, table: _Table, decode: Any, rows: list[Any]) -> Any:
        if not rows:
            return None
        self._read[table, rows[0][0]] = rows[0]
        return self._decoded(decode, rows)[0]

    def _put(self, table: _Table, row: list[Any]) -> None:
        """A column that is set has its indexes written again, even if it stays as it was."""
        old = self._read.pop((table, row[0]), None)
        if old is None:
            self.execute(table.put, row)
        elif any(changed := tuple(map(ne, row, old))):
            self.execute(_update(table, changed), [*compress(row, changed), row[0]])

    def run(self, run_id: str) -> StoredRun | None:
        run: StoredRun | None = self._one(_RUNS, _run, self._run_rows(f"{_RUNS.select} WHERE id = ?", run_id))
        return run

    def runs(self, *, prefix: str = "", state: str | None = None, limit: int) -> list[StoredRun]:
        where, values = "TRUE", list[object]()
        if prefix:
            where, values = "id >= ? AND id < ?", [*_starting_with(prefix)]
        if state is not None:
            where, values = f"{where} AND state = ?", [*values, state]
        query = f"{_RUNS.select} WHERE {where} ORDER BY created_at DESC, id DESC LIMIT ?"
        return self._decoded(_run, self.execute(query, [*values, limit]))

    def put_run(self, run: StoredRun) -> None:
        self._lock(Guarded.RUN, run.id)
        self._put(_RUNS, _RUNS.row(run, spending=_dumps(_spending_values(run.spending))))

    def renew(self, owners: Mapping[str, str], until: float) -> set[str]:
        self._read.clear()
        # One statement for any number of runs. The length of the id makes each pair's text unambiguous.
        pairs = [f"{len(run_id)}:{run_id}{owner}" for run_id, owner in owners.items()]
        statement = f"""UPDATE agentfsm_runs SET lease_until = ?
            WHERE id IN ({self.STRINGS}) AND length(id) || ':' || id || owner IN ({self.STRINGS}) RETURNING id"""
        return {run_id for (run_id,) in self.execute(statement, (until, _dumps(list(owners)), _dumps(pairs)))}

    def checkpoint(self, run_id: str) -> str | None:
        rows = self.execute("SELECT value FROM agentfsm_checkpoints WHERE run_id = ?", (run_id,))
        return rows[0][0] if rows else None

    def put_checkpoint(self, run_id: str, text: str) -> None:
        self.execute(
            "INSERT INTO agentfsm_checkpoints VALUES (?, ?) ON CONFLICT (run_id) DO UPDATE SET value = excluded.value",
            (run_id, text),
        )

    def journal(self, run_id: str) -> list[Record]:
        rows = self.execute("SELECT records FROM agentfsm_journal WHERE run_id = ? ORDER BY batch", (run_id,))
        return [record for batch in self._decoded(_batch, rows) for record in batch]

    def append(self, run_id: str, records: Sequence[Record]) -> None:
        if records:
            text = _dumps([_record_values(record) for record in records])
            self.execute("INSERT INTO agentfsm_journal (run_id, records) VALUES (?, ?)", (run_id, text))

    def effect(self, key: str) -> Effect | None:
        while True:
            rows = self.execute(f"{_EFFECTS.select} WHERE idempotency_key = ?", (key,))
            found: Effect | None = self._one(_EFFECTS, _effect, rows)
            if not (self._lock(Guarded.SCOPE, found.scope) if found else self._lock(Guarded.EFFECT, key)):
                return found

    def effects_in(self, scope: str, *, owner: str, since: float) -> list[Effect]:
        self._lock(Guarded.SCOPE, scope)
        return self._effects(_IN_SCOPE, *(scope, owner) * 2, *(scope, since, owner) * 2)

    def effects_of(self, run_id: str) -> list[Effect]:
        while True:
            found = self._effects(_OF_RUN, run_id, run_id)
            if not self._lock(Guarded.SCOPE, *(effect.scope for effect in found)):
                return found

    def unresolved(self, *, prefix: str = "") -> list[Effect]:
        query = f"{_EFFECTS.select} WHERE {_UNRESOLVED} AND substr(idempotency_key, 1, ?) = ? {_OLDEST_FIRST}"
        return self._effects(query, len(prefix), prefix)

    def put_effect(self, effect: Effect) -> None:
        self._lock(Guarded.SCOPE, effect.scope)
        self._lock(Guarded.EFFECT, effect.idempotency_key)
        subject, seen_by = _dumps(effect.subject), effect.seen_by or ""
        self._put(_EFFECTS, _EFFECTS.row(effect, subject=subject, status=effect.status.value, seen_by=seen_by))

    def mark_seen(self, keys: Sequence[str], *, by: str | None = None, at: float | None = None) -> None:
        # It needs no lock on the scope: a claim that reads them meanwhile only comes first.
        if keys:
            for key in keys:
                self._read.pop((_EFFECTS, key), None)
            which, value = self._among(keys)
            statement = f"""UPDATE agentfsm_effects SET seen_by = coalesce(?, seen_by), seen_at = coalesce(seen_at, ?)
                WHERE idempotency_key {which} AND status = 'confirmed'"""
            self.execute(statement, (by, at, value))

    def cancels(self, run_ids: Iterable[str]) -> dict[str, bool]:
        which, value = self._among(list(run_ids))
        rows = self.execute(f"SELECT run_id, resumable FROM agentfsm_cancels WHERE run_id {which}", (value,))
        return {run_id: bool(resumable) for run_id, resumable in rows}

    def put_cancel(self, run_id: str, *, resumable: bool) -> None:
        self.execute(
            """INSERT INTO agentfsm_cancels AS old VALUES (?, ?, ?) ON CONFLICT (run_id)
            DO UPDATE SET resumable = old.resumable AND excluded.resumable, asked_at = excluded.asked_at""",
            (run_id, resumable, self.now),
        )

    def drop_cancel(self, run_id: str) -> None:
        self.execute("DELETE FROM agentfsm_cancels WHERE run_id = ?", (run_id,))

    def prune(self, before: float, *, limit: int) -> Pruned:
        self._read.clear()
        lapsed = self.now - LAPSE
        effects = self.execute(_PRUNE_EFFECTS, (before, lapsed, before, before, lapsed, before, limit))
        removed = [run_id for (run_id,) in self.execute(_PRUNE_RUNS, (before, before, limit))]
        which, value = self._among(removed)
        for table in ("agentfsm_checkpoints", "agentfsm_journal"):
            self.execute(f"DELETE FROM {table} WHERE run_id {which}", (value,))
        self.execute(
            """DELETE FROM agentfsm_cancels
            WHERE asked_at < ? AND NOT EXISTS (SELECT 1 FROM agentfsm_runs WHERE id = run_id)""",
            (before,),
        )
        return Pruned(len(removed), len(effects))
