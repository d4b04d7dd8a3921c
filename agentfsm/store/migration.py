"""Brings a database to the current format when a store is opened, in one transaction.

To migrate format 1, its tables are set aside, the current ones are made, and the rows are copied over. Format 1 ordered
events by the store's clock, so each of its times, in microseconds, becomes a place on a timeline. That keeps every
comparison that it made, and new places count on from the last of them.
"""

import time
from collections.abc import Callable, Mapping

from agentfsm.machine.effects import VOID
from agentfsm.store.protocol import StoreUnavailable
from agentfsm.store.sql import FORMAT, NOT_CLEARED, SqlTransaction, default_columns

OPEN_WAIT = 20.0
"""Seconds that opening a store waits for another process's migration, or for a dead worker's lease to lapse."""

_PAUSE = 0.02

_OLD_TABLES = {
    "format": "",
    "runs": """id conversation state stop_reason phase final spending attempt owner lease_until journalled created_at
        updated_at""",
    "effects": """idempotency_key tool_name subject status run_id step_id call_id conversation scope digest holder
        version sent_at updated_at result""",
    "checkpoints": "run_id value",
    "journal": "run_id records",
    "cancels": "run_id resumable asked_at",
}
"""With the columns that are copied as they are."""
_OLD_INDEXES = "runs_by_age journal_by_run effects_by_scope effects_by_run effects_by_holder effects_unresolved"


def when_available(prepare: Callable[[], None]) -> None:
    give_up = time.monotonic() + OPEN_WAIT
    while True:
        try:
            return prepare()
        except StoreUnavailable:
            if time.monotonic() > give_up:
                raise
        time.sleep(_PAUSE)


def bring_up_to_date(tx: SqlTransaction, found: int | None, place: str) -> None:
    """The transaction must keep other processes from doing the same."""
    if found is None:
        tx.create_tables()
    elif found < FORMAT:
        if tx.execute("SELECT 1 FROM agentfsm_runs WHERE owner IS NOT NULL AND lease_until > ? LIMIT 1", (tx.now,)):
            raise StoreUnavailable(f"{place} can't be migrated while an older agentfsm runs in it. Stop that first.")
        _migrate(tx)


def _migrate(tx: SqlTransaction) -> None:
    for index in _OLD_INDEXES.split():
        tx.execute(f"DROP INDEX IF EXISTS agentfsm_{index}")
    for table in _OLD_TABLES:
        tx.execute(f"ALTER TABLE agentfsm_{table} RENAME TO agentfsm_old_{table}")
    tx.create_tables()
    _copy(tx, "runs", {"began": _place("created_at")})
    _copy_effects(tx)
    _copy(tx, "checkpoints", {})
    _copy(tx, "journal", {}, "ORDER BY batch")
    _copy(tx, "cancels", {})
    _make_timelines(tx)
    for table in _OLD_TABLES:
        tx.execute(f"DROP TABLE agentfsm_old_{table}")


def _copy(tx: SqlTransaction, table: str, computed: Mapping[str, str], clauses: str = "") -> None:
    """A column that format 1 says nothing about gets its default."""
    known = {**{column: column for column in _OLD_TABLES[table].split()}, **computed}
    others = {column: value for column, value in default_columns().get(table, {}).items() if column not in known}
    columns, values = ", ".join([*known, *others]), ", ".join([*known.values(), *"?" * len(others)])
    statement = f"INSERT INTO agentfsm_{table} ({columns}) SELECT {values} FROM agentfsm_old_{table} {clauses}"
    tx.execute(statement, list(others.values()))


def _place(time: str) -> str:
    return f"CAST({time} * 1000000 AS BIGINT)"


def _timeline(run_id: str) -> str:
    return f"coalesce('conversation:' || conversation, 'run:' || {run_id})"


def _copy_effects(tx: SqlTransaction) -> None:
    """`seen_at` is when a run that had the result made a checkpoint or completed, and `knows_until` is a run's last
    checkpoint. A checkpoint now keeps a result for its own run, and only a completed run clears it for the others.
    """
    keepers = tx.JOINED.format(f"',' || {tx.JSON_TEXT.format('id')}")
    joins = f"""LEFT JOIN (
        WITH unfinished AS MATERIALIZED (
            SELECT {_timeline("id")} AS timeline, id, created_at, knows_until FROM agentfsm_old_runs
            WHERE state <> 'completed' AND knows_until > created_at)
        SELECT idempotency_key, {keepers} AS keepers FROM agentfsm_old_effects JOIN unfinished
        ON timeline = {_timeline("run_id")} AND seen_at > created_at AND seen_at <= knows_until GROUP BY idempotency_key
    ) AS kept USING (idempotency_key) LEFT JOIN (
        SELECT conversation, max(updated_at) AS last_completed FROM agentfsm_old_runs WHERE state = 'completed'
        GROUP BY conversation
    ) AS completed USING (conversation)"""
    cleared = f"""CASE WHEN status = 'compensated' THEN {VOID}
        WHEN seen_at IS NOT NULL AND (keepers IS NULL OR last_completed >= seen_at) THEN {_place("seen_at")}
        ELSE {NOT_CLEARED} END"""
    _copy(tx, "effects", {"sequence": _place("sent_at"), "cleared": cleared, "kept_by": "coalesce(keepers, '')"}, joins)


def _make_timelines(tx: SqlTransaction) -> None:
    """Each remembers its last send, which is enough to show that an earlier write is no longer fresh."""
    last_place = f"""SELECT max(place) FROM (
        SELECT max(began) AS place FROM agentfsm_runs UNION ALL SELECT max(sequence) FROM agentfsm_effects
        UNION ALL SELECT max(cleared) FROM agentfsm_effects WHERE cleared < {NOT_CLEARED}) AS places"""
    send = f"'[[' || sequence || ',' || {tx.JSON_TEXT.format('tool_name')} || ',' || subject || ']]'"
    tx.execute(f"""INSERT INTO agentfsm_timelines (id, sequence, sends) SELECT id, ({last_place}), sends FROM (
        SELECT id, sends, row_number() OVER (PARTITION BY id ORDER BY sequence DESC) AS number FROM (
            SELECT {_timeline("run_id")} AS id, sequence, {send} AS sends FROM agentfsm_effects
            UNION ALL SELECT {_timeline("id")}, 0, '[]' FROM agentfsm_runs) AS events
        ) AS numbered WHERE number = 1""")
