"""The tables and queries that SQLite and PostgreSQL share."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from enum import IntEnum
from functools import cache
from itertools import chain, compress
from operator import attrgetter, ne
from typing import Any, ClassVar

from attrs import asdict, fields_dict

from agentfsm.machine.effects import Effect, Lookup
from agentfsm.machine.ledger import Send, Timeline
from agentfsm.machine.position import Move, OpenWrite, Position
from agentfsm.machine.questions import Question, QuestionStatus
from agentfsm.machine.records import Record, Usage
from agentfsm.machine.step import EffectStatus, StepKind
from agentfsm.store.protocol import ANY_RUN, RunFilter, Spending, StoredRun, StoreError, Ticket

FORMAT = 2
"""Goes up with any change to the tables, or to the fields of `Record` and `Spending`, which are kept in order."""

LOCK_WAIT = 2.0
"""Seconds that a transaction waits for a lock."""

_UNRESOLVED = "status IN ('in_flight', 'uncertain')"
_UNFINISHED = "conversation IS NOT NULL AND state <> 'completed'"

NOT_CLEARED = 2**62
"""Stands for `None` in `cleared`, so that one index finds what is lost for a run."""

_SCHEMA = f"""
CREATE TABLE agentfsm_format (version INTEGER NOT NULL);
INSERT INTO agentfsm_format VALUES ({FORMAT});
CREATE TABLE agentfsm_runs (
    id {{name}} PRIMARY KEY, conversation TEXT, state TEXT NOT NULL, stop_reason TEXT, phase TEXT,
    final BOOLEAN NOT NULL, pause_asked BOOLEAN NOT NULL, superseded BOOLEAN NOT NULL, arguments TEXT,
    spending TEXT NOT NULL,
    attempt BIGINT NOT NULL, owner {{name}}, lease_until FLOAT NOT NULL, journalled BIGINT NOT NULL,
    created_at FLOAT NOT NULL, began BIGINT NOT NULL, learned TEXT NOT NULL, updated_at FLOAT NOT NULL
);
CREATE INDEX agentfsm_runs_by_age ON agentfsm_runs (created_at);
CREATE INDEX agentfsm_runs_unfinished ON agentfsm_runs (conversation) WHERE {_UNFINISHED};
CREATE TABLE agentfsm_checkpoints (run_id {{name}} PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE agentfsm_journal (batch {{serial}} PRIMARY KEY, run_id {{name}} NOT NULL, records TEXT NOT NULL);
CREATE INDEX agentfsm_journal_by_run ON agentfsm_journal (run_id);
CREATE TABLE agentfsm_effects (
    idempotency_key {{name}} PRIMARY KEY, tool_name TEXT NOT NULL, subject TEXT NOT NULL, details TEXT NOT NULL,
    status TEXT NOT NULL, error TEXT, run_id {{name}} NOT NULL, step_id TEXT NOT NULL, call_id TEXT, call_mark TEXT,
    conversation TEXT, scope {{name}} NOT NULL, function TEXT NOT NULL, digest TEXT NOT NULL, digest_after TEXT,
    target TEXT NOT NULL, once FLOAT NOT NULL, holder {{name}}, version BIGINT NOT NULL, key_reused BOOLEAN NOT NULL,
    sequence BIGINT NOT NULL, cleared BIGINT NOT NULL, given_to TEXT NOT NULL, kept_by TEXT NOT NULL,
    lookups TEXT NOT NULL, lookup_function TEXT NOT NULL, sent_at FLOAT NOT NULL, updated_at FLOAT NOT NULL, result TEXT
);
CREATE INDEX agentfsm_effects_by_scope ON agentfsm_effects (scope, cleared, sequence);
CREATE INDEX agentfsm_effects_by_run ON agentfsm_effects (run_id);
CREATE INDEX agentfsm_effects_by_holder ON agentfsm_effects (holder) WHERE holder <> run_id;
CREATE INDEX agentfsm_effects_unresolved ON agentfsm_effects (sent_at) WHERE {_UNRESOLVED};
CREATE TABLE agentfsm_timelines (id {{name}} PRIMARY KEY, sequence BIGINT NOT NULL, sends TEXT NOT NULL);
CREATE TABLE agentfsm_positions (
    timeline_id {{name}}, machine {{name}}, finished BOOLEAN NOT NULL, value TEXT NOT NULL,
    PRIMARY KEY (timeline_id, machine)
);
CREATE TABLE agentfsm_questions (
    id {{name}} PRIMARY KEY, step_id TEXT NOT NULL, name TEXT NOT NULL, approval BOOLEAN NOT NULL,
    content TEXT NOT NULL, run_id {{name}} NOT NULL, conversation TEXT, subject TEXT NOT NULL, details TEXT NOT NULL,
    call_id TEXT, digest TEXT NOT NULL, status TEXT NOT NULL, asked_at FLOAT NOT NULL, answer TEXT, reason TEXT
);
CREATE INDEX agentfsm_questions_by_run ON agentfsm_questions (run_id);
CREATE INDEX agentfsm_questions_open ON agentfsm_questions (conversation) WHERE status = 'open';
CREATE TABLE agentfsm_tickets (
    run_id {{name}} PRIMARY KEY, conversation TEXT NOT NULL, number BIGINT NOT NULL, lease_until FLOAT NOT NULL
);
CREATE INDEX agentfsm_tickets_by_conversation ON agentfsm_tickets (conversation);
CREATE TABLE agentfsm_cancels (run_id {{name}} PRIMARY KEY, resumable BOOLEAN NOT NULL, asked_at FLOAT NOT NULL)
"""

_dumps = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class _Table:
    """The statements for a table with a column for each field of an attrs class. Its key is put first."""

    def __init__(self, name: str, cls: type[Any], key: str | None = None) -> None:
        self.name = name
        self.columns = key, *others = tuple(sorted(fields_dict(cls), key=lambda column: column != key))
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
_TIMELINES = _Table("agentfsm_timelines", Timeline)
_TICKETS = _Table("agentfsm_tickets", Ticket)
_QUESTIONS = _Table("agentfsm_questions", Question, key="id")
_QUESTION_DATA = ("content", "subject", "details")
_RECORD_FIELDS = tuple(fields_dict(Record))
_record_values = attrgetter(*_RECORD_FIELDS)
_SPENDING_FIELDS = tuple(name for name in fields_dict(Spending) if name != "usage")
_spending_values = attrgetter(*_SPENDING_FIELDS, *(f"usage.{name}" for name in fields_dict(Usage)))


def _run(row: Sequence[Any]) -> StoredRun:
    data = _RUNS.named(row)
    spent = json.loads(data["spending"])
    usage = Usage(*spent[len(_SPENDING_FIELDS) :])
    data["spending"] = Spending(**dict(zip(_SPENDING_FIELDS, spent, strict=False)), usage=usage)
    data.update(final=bool(data["final"]), pause_asked=bool(data["pause_asked"]), superseded=bool(data["superseded"]))
    data["learned"] = _ids(data["learned"])
    return StoredRun(**data)


def _effect(row: Sequence[Any]) -> Effect:
    data = _EFFECTS.named(row)
    data.update(subject=json.loads(data["subject"]), status=EffectStatus(data["status"]))
    data.update(details=json.loads(data["details"]), key_reused=bool(data["key_reused"]))
    data.update(given_to=_ids(data["given_to"]), kept_by=_ids(data["kept_by"]))
    data["lookups"] = tuple([Lookup(*lookup) for lookup in json.loads(data["lookups"])])
    data["cleared"] = None if data["cleared"] == NOT_CLEARED else data["cleared"]
    return Effect(**data)


def _run_row(run: StoredRun) -> list[Any]:
    return _RUNS.row(run, learned=_ids_text(run.learned), spending=_dumps(_spending_values(run.spending)))


def _effect_row(effect: Effect) -> list[Any]:
    return _EFFECTS.row(
        effect,
        subject=_dumps(effect.subject),
        details=_dumps(effect.details),
        lookups=_dumps(effect.lookups),
        status=effect.status.value,
        cleared=NOT_CLEARED if effect.cleared is None else effect.cleared,
        given_to=_ids_text(effect.given_to),
        kept_by=_ids_text(effect.kept_by),
    )


def default_columns() -> dict[str, dict[str, Any]]:
    """By table, the stored form of each field's default."""
    run, effect = StoredRun(id=""), Effect(idempotency_key="", tool_name="")
    return {"runs": _RUNS.named(_run_row(run)), "effects": _EFFECTS.named(_effect_row(effect))}


def _ids_text(ids: Iterable[str]) -> str:
    """Each id is JSON after a comma, so that SQL can add one by joining texts."""
    return "".join([f",{_dumps(each)}" for each in ids])


def _ids(text: str) -> tuple[str, ...]:
    return tuple(json.loads(f"[{text[1:]}]")) if text else ()


def _timeline(row: Sequence[Any]) -> Timeline:
    return Timeline(row[0], row[1], tuple([Send(*send) for send in json.loads(row[2])]))


def _position(row: Sequence[Any]) -> tuple[str, Position]:
    data = json.loads(row[1])
    data["open_writes"] = tuple([OpenWrite(*write) for write in data["open_writes"]])
    data["trail"] = tuple([Move(*move)._replace(refused=tuple(move[-1])) for move in data["trail"]])
    return row[0], Position(**data | {name: tuple(data[name]) for name in ("counted", "writer")})


def _question(row: Sequence[Any]) -> Question:
    data = _QUESTIONS.named(row)
    data.update({name: json.loads(data[name]) for name in _QUESTION_DATA})
    data.update(approval=bool(data["approval"]), status=QuestionStatus(data["status"]))
    return Question(**data)


def _batch(row: Sequence[Any]) -> list[Record]:
    records = []
    for values in json.loads(row[0]):
        data = dict(zip(_RECORD_FIELDS, values, strict=False))  # Format 1 stored no `error`, the last field.
        data["kind"] = data["kind"] and StepKind(data["kind"])
        data["effect_status"] = data["effect_status"] and EffectStatus(data["effect_status"])
        records.append(Record(**data))
    return records


# Two ranges of one index. An effect is cleared after it is sent, which bounds the second range from below as well.
_IN_SCOPE = f"""{_EFFECTS.select} WHERE scope = ? AND cleared = {NOT_CLEARED} AND sequence > ? UNION ALL
    {_EFFECTS.select} WHERE scope = ? AND cleared > ? AND cleared < {NOT_CLEARED} AND sequence > ? ORDER BY sequence"""
_WROTE_ABOUT = "id IN (SELECT run_id FROM agentfsm_effects WHERE lower(subject) IN (lower(?), lower(?)))"
_OLDEST_FIRST = "ORDER BY sent_at, idempotency_key"
_OF_RUN = f"""{_EFFECTS.select} WHERE run_id = ?
    UNION ALL {_EFFECTS.select} WHERE holder = ? AND holder <> run_id {_OLDEST_FIRST}"""

_UNUSED_TIMELINES = """DELETE FROM agentfsm_timelines WHERE id IN (SELECT id FROM agentfsm_timelines
    EXCEPT SELECT coalesce('conversation:' || conversation, 'run:' || id) FROM agentfsm_runs
    EXCEPT SELECT coalesce('conversation:' || conversation, 'run:' || run_id) FROM agentfsm_effects)"""
_UNUSED_POSITIONS = """DELETE FROM agentfsm_positions WHERE (finished OR substr(timeline_id, 1, 4) = 'run:')
    AND timeline_id IN (SELECT timeline_id FROM agentfsm_positions EXCEPT SELECT 'run:' || id FROM agentfsm_runs
    EXCEPT SELECT 'conversation:' || conversation FROM agentfsm_runs)"""


def _starting_with(prefix: str) -> tuple[str, str]:
    return prefix, prefix + chr(0x10FFFF) * 8


class Guarded(IntEnum):
    """What a transaction can lock by name, whether or not it has a row."""

    RUN = 1
    SCOPE = 2
    EFFECT = 3
    TIMELINE = 4
    LINE = 5


class SqlTransaction(ABC):
    """A `Transaction` in terms of the little that the two databases do differently."""

    TYPES: ClassVar[Mapping[str, str]]
    """`name` is text that sorts by code point, and `serial` counts up by itself."""
    TABLES: ClassVar[str]
    """A query for the names of the tables."""
    STRINGS: ClassVar[str]
    """A query for the strings in a parameter that is a JSON array."""
    JSON_TEXT: ClassVar[str]
    """An expression for the string `{}` as JSON text."""
    JOINED: ClassVar[str]
    """An aggregate that joins the strings `{}`."""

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

    def stored_format(self, place: str) -> int | None:
        """`None` if there is no store. Raises if there is one that this version can neither use nor migrate."""
        if "agentfsm_format" not in self.tables():
            return None
        match self.execute("SELECT version FROM agentfsm_format"):
            case [(int(version),)] if version > FORMAT:
                raise StoreError(f"{place} has format {version}, and this agentfsm reads {FORMAT}. Upgrade agentfsm.")
            case [(int(version),)] if version >= 1:
                return version
        raise StoreError(f"{place} is damaged: it names no known format. Restore it from a backup.")

    def create_tables(self) -> None:
        for statement in _SCHEMA.format_map(self.TYPES).split(";"):
            self.execute(statement.strip())

    def _decoded(self, decode: Any, rows: list[Any]) -> list[Any]:
        try:
            return [decode(row) for row in rows]
        except ValueError, TypeError:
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
        elif any(changed := tuple(map(ne, row, old, strict=True))):
            self.execute(_update(table, changed), [*compress(row, changed), row[0]])

    def run(self, run_id: str) -> StoredRun | None:
        run: StoredRun | None = self._one(_RUNS, _run, self._run_rows(f"{_RUNS.select} WHERE id = ?", run_id))
        return run

    def runs(
        self, *, prefix: str = "", state: str | None = None, only: RunFilter = ANY_RUN, limit: int
    ) -> list[StoredRun]:
        subject = only.subject
        tests: dict[str, Sequence[object]] = {
            "id >= ? AND id < ?": _starting_with(prefix) if prefix else [None],
            "state = ?": [state],
            "conversation = ?": [only.conversation],
            "created_at > ?": [only.began_after],
            "created_at < ?": [only.began_before],
            "owner IS NOT NULL AND lease_until <= ?": [only.lapsed_by],
            _WROTE_ABOUT: [subject, _dumps(subject)],
        }
        given = {test: values for test, values in tests.items() if values[0] is not None}
        query = f"{_RUNS.select} WHERE {' AND '.join(given) or 'TRUE'} ORDER BY created_at DESC, id DESC LIMIT ?"
        return self._decoded(_run, self.execute(query, [*chain(*given.values()), limit]))

    def unfinished_runs(self, conversation: str) -> list[StoredRun]:
        query = f"{_RUNS.select} WHERE conversation = ? AND {_UNFINISHED}"
        return self._decoded(_run, self.execute(query, (conversation,)))

    def old_runs(self, before: float, *, after_id: str, limit: int) -> list[StoredRun]:
        query = f"{_RUNS.select} WHERE id > ? AND updated_at < ? ORDER BY id LIMIT ?"
        return self._decoded(_run, self.execute(query, (after_id, before, limit)))

    def drop_runs(self, run_ids: Sequence[str]) -> None:
        self._change_all("DELETE FROM agentfsm_runs WHERE id", run_ids)
        for table in ("checkpoints", "journal", "questions"):
            self._change_all(f"DELETE FROM agentfsm_{table} WHERE run_id", run_ids)

    def _change_all(self, statement: str, names: Sequence[str], *values: object) -> None:
        """Runs a statement that ends in a column's name, for the rows that have one of `names` there."""
        if names:
            self._read.clear()
            which, value = self._among(names)
            self.execute(f"{statement} {which}", (*values, value))

    def put_run(self, run: StoredRun) -> None:
        self._lock(Guarded.RUN, run.id)
        self._put(_RUNS, _run_row(run))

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

    def effects_in(self, scope: str, *, sent_after: int, cleared_after: int) -> list[Effect]:
        self._lock(Guarded.SCOPE, scope)
        return self._effects(_IN_SCOPE, scope, sent_after, scope, max(cleared_after, sent_after), sent_after)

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
        self._put(_EFFECTS, _effect_row(effect))

    # Neither of the next two needs a lock on the scope: a claim that reads the effects meanwhile only comes first.

    def clear(self, keys: Sequence[str], sequence: int) -> None:
        where = f"cleared = {NOT_CLEARED} AND status = 'confirmed' AND idempotency_key"
        self._change_all(f"UPDATE agentfsm_effects SET cleared = ? WHERE {where}", keys, sequence)

    def keep(self, keys: Sequence[str], run_id: str) -> None:
        where = "status = 'confirmed' AND idempotency_key"
        self._change_all(f"UPDATE agentfsm_effects SET kept_by = kept_by || ? WHERE {where}", keys, _ids_text([run_id]))

    def old_effects(self, before: float, *, after_key: str, limit: int) -> list[Effect]:
        query = f"{_EFFECTS.select} WHERE idempotency_key > ? AND updated_at < ? ORDER BY idempotency_key LIMIT ?"
        return self._effects(query, after_key, before, limit)

    def drop_effects(self, keys: Sequence[str]) -> None:
        self._change_all("DELETE FROM agentfsm_effects WHERE idempotency_key", keys)

    def timeline(self, timeline_id: str) -> Timeline:
        self._lock(Guarded.TIMELINE, timeline_id)
        rows = self.execute(f"{_TIMELINES.select} WHERE id = ?", (timeline_id,))
        return self._one(_TIMELINES, _timeline, rows) or Timeline(timeline_id)

    def put_timeline(self, timeline: Timeline) -> None:
        self._lock(Guarded.TIMELINE, timeline.id)
        self._read.pop((_TIMELINES, timeline.id), None)  # It is written whole, in case a prune has just removed it.
        self._put(_TIMELINES, _TIMELINES.row(timeline, sends=_dumps(timeline.sends)))

    def positions(self, timeline_id: str) -> dict[str, Position]:
        rows = self.execute("SELECT machine, value FROM agentfsm_positions WHERE timeline_id = ?", (timeline_id,))
        return dict(self._decoded(_position, rows))

    def put_position(self, timeline_id: str, machine: str, position: Position) -> None:
        self.execute(
            """INSERT INTO agentfsm_positions VALUES (?, ?, ?, ?) ON CONFLICT (timeline_id, machine)
            DO UPDATE SET finished = excluded.finished, value = excluded.value""",
            (timeline_id, machine, position.finished, _dumps(asdict(position, recurse=False))),
        )

    def _questions(self, where: str, *values: object) -> list[Question]:
        query = f"{_QUESTIONS.select} WHERE {where} ORDER BY asked_at, id"
        return self._decoded(_question, self.execute(query, values))

    def question(self, question_id: str) -> Question | None:
        return next(iter(self._questions("id = ?", question_id)), None)

    def questions_of(self, run_id: str) -> list[Question]:
        return self._questions("run_id = ? AND status IN ('open', 'answered')", run_id)

    def open_questions(self, conversation: str | None = None) -> list[Question]:
        if conversation is None:
            return self._questions("status = 'open'")
        return self._questions("status = 'open' AND conversation = ?", conversation)

    def decided_questions(self, question_ids: Sequence[str]) -> list[Question]:
        which, value = self._among(question_ids)
        return self._questions(f"status <> 'open' AND id {which}", value)

    def put_question(self, question: Question) -> None:
        data = {name: _dumps(getattr(question, name)) for name in _QUESTION_DATA}
        self.execute(_QUESTIONS.put, _QUESTIONS.row(question, status=question.status.value, **data))

    def announce(self) -> None:
        """A database whose every commit is noticed needs no more."""
        return

    def pauses(self, run_ids: Sequence[str]) -> list[str]:
        which, value = self._among(run_ids)
        rows = self.execute(f"SELECT id FROM agentfsm_runs WHERE pause_asked AND id {which}", (value,))
        return [run_id for (run_id,) in rows]

    def tickets(self, conversation: str) -> list[Ticket]:
        self._lock(Guarded.LINE, conversation)
        return [Ticket(*row) for row in self.execute(f"{_TICKETS.select} WHERE conversation = ?", (conversation,))]

    def put_ticket(self, ticket: Ticket) -> None:
        self._put(_TICKETS, _TICKETS.row(ticket))

    def drop_ticket(self, run_id: str) -> None:
        self.execute("DELETE FROM agentfsm_tickets WHERE run_id = ?", (run_id,))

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
        self.announce()

    def drop_cancel(self, run_id: str) -> None:
        self.execute("DELETE FROM agentfsm_cancels WHERE run_id = ?", (run_id,))

    def drop_leftovers(self, before: float) -> None:
        self.execute(_UNUSED_TIMELINES)
        self.execute(_UNUSED_POSITIONS)
        self.execute("DELETE FROM agentfsm_tickets WHERE lease_until < ?", (before,))
        self.execute(
            """DELETE FROM agentfsm_cancels
            WHERE asked_at < ? AND NOT EXISTS (SELECT 1 FROM agentfsm_runs WHERE id = run_id)""",
            (before,),
        )
