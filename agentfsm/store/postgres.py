"""A store in PostgreSQL, which workers on many machines may share."""

import atexit
import os
import threading
import time
import weakref
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, ClassVar

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg_pool import ConnectionPool, PoolTimeout

from agentfsm.machine.text import printable
from agentfsm.store.migration import OPEN_WAIT, bring_up_to_date, when_available
from agentfsm.store.protocol import Store, StoreError, StoreUnavailable
from agentfsm.store.sql import LOCK_WAIT, Guarded, SqlTransaction

_Connection = psycopg.Connection[Any]

_CHANNEL = "agentfsm_cancels"

_SWEEP = 0.5
"""Seconds after which the cancels are read again, in case a notification was lost."""

_SLICE = 0.1
"""The longest that `close` waits for the listener."""

_LOCK_SPACE = 0x46534D00
_BUCKETS = 1024
"""Names share this many advisory locks of each kind, since the server has room for only some thousands."""

# Without these, a server that has vanished from the network would hold a thread for many minutes.
_DEFAULTS: dict[str, Any] = {
    "connect_timeout": 5,
    "keepalives_idle": 5,
    "keepalives_interval": 1,
    "tcp_user_timeout": 10_000,
    "fallback_application_name": "agentfsm",
}

_NOW = "SELECT CAST(extract(epoch FROM clock_timestamp()) AS FLOAT)"
_BEGIN_READ = f"BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET LOCAL lock_timeout = '{LOCK_WAIT}s'"
# The server ends a frozen worker's transaction, whose locks would block the takeover. Every commit waits for the
# disk, because a crash of the server alone would lose the others.
_BEGIN_WRITE = f"""BEGIN ISOLATION LEVEL READ COMMITTED;
SET LOCAL lock_timeout = '{LOCK_WAIT}s'; SET LOCAL idle_in_transaction_session_timeout = '3s';
SELECT set_config('synchronous_commit', 'on', true) WHERE current_setting('synchronous_commit') = 'off'"""

_SCHEMAS_WITH_A_STORE = """SELECT quote_ident(schemaname) FROM pg_tables
WHERE tablename = 'agentfsm_format' AND schemaname = ANY (current_schemas(FALSE)) ORDER BY 1"""

# Lost connection, deadlock, too many connections, lock timeout, shutdown, idle timeout, a primary turned standby.
_PASSING = ("08", "40", "53300", "55P03", "57", "25P03", "25006")


class _Transaction(SqlTransaction):
    """A run is guarded by its row's lock. Scopes, and rows that don't exist yet, are guarded by advisory locks."""

    TYPES: ClassVar = {"name": 'TEXT COLLATE "C"', "serial": "BIGINT GENERATED ALWAYS AS IDENTITY"}
    TABLES = "SELECT tablename FROM pg_tables WHERE schemaname = current_schema()"
    STRINGS = "SELECT json_array_elements_text(CAST(? AS JSON))"
    JSON_TEXT = "CAST(to_json({}) AS TEXT)"
    JOINED = "string_agg({}, '')"

    def __init__(self, connection: _Connection, schema: str, *, write: bool) -> None:
        super().__init__()
        self._write = write
        self._locks: set[tuple[Guarded, int]] = set()
        self._runs: set[str] = set()
        begin = _BEGIN_WRITE if write else _BEGIN_READ
        self._cursor = connection.execute(f"{begin}; SET LOCAL search_path = {schema}; {_NOW}", prepare=False)
        while self._cursor.nextset():
            pass
        [(self.now,)] = self._cursor.fetchall()

    def execute(self, statement: str, values: Sequence[Any] = ()) -> list[Any]:
        try:
            self._cursor.execute(statement.replace("?", "%s"), values)
        except UnicodeEncodeError:
            raise StoreError("A name is not valid Unicode, so it can't be stored.") from None
        return self._cursor.fetchall() if self._cursor.pgresult and self._cursor.pgresult.nfields else []

    def _lock(self, kind: Guarded, *names: str) -> bool:
        if not self._write or (kind is Guarded.RUN and self._runs.issuperset(names)):
            return False
        wanted = {(kind, zlib.crc32(name.encode(errors="replace")) % _BUCKETS) for name in names} - self._locks
        if wanted:
            # In order, so that two transactions that want the same ones can't each hold a part.
            calls = (f"pg_advisory_xact_lock({_LOCK_SPACE + kind}, {bucket})" for _, bucket in sorted(wanted))
            self._cursor.execute(f"SELECT {', '.join(calls)}", prepare=False)
            self._locks |= wanted
        return bool(wanted)

    def _run_rows(self, query: str, run_id: str) -> list[Any]:
        if not self._write:
            return self.execute(query, (run_id,))
        while not (rows := self.execute(f"{query} FOR UPDATE", (run_id,))) and self._lock(Guarded.RUN, run_id):
            pass
        self._runs.add(run_id)
        return rows

    def announce(self) -> None:
        self.execute(f"NOTIFY {_CHANNEL}")


def _parameters(url: str) -> dict[str, Any]:
    """Refuses a URL in which a part of the password would be read, and later quoted, as something else."""
    with suppress(psycopg.Error, ValueError):
        given = conninfo_to_dict(url)
        address = "".join(str(given.get(part, "")) for part in ("host", "port", "dbname"))
        ports = str(given.get("port", "")).replace(",", "")
        if "@" not in address and "?" not in str(given.get("user")) and (ports.isdigit() or not ports):
            return {**_DEFAULTS, **given, "client_encoding": "UTF8", "autocommit": True}
    raise StoreError(
        "The store's URL can't be read. Write it as postgresql://user:password@host:port/database, "
        "and percent-encode any @, /, ? or % in the password."
    )


def _schema(connection: _Connection) -> str:
    """Where the store is, or will be made. It need not be first on the path, since a new schema can come before it."""
    found: list[str] = [name for (name,) in connection.execute(_SCHEMAS_WITH_A_STORE)]
    if len(found) > 1:
        raise StoreError(
            f"The schemas {printable(' and '.join(found))} each hold a store, and one would hide the other's writes. "
            "Choose one, by adding ?options=-csearch_path%3DNAME to the URL or with ALTER ROLE … SET search_path."
        )
    [(first,)] = connection.execute("SELECT quote_ident(current_schema())")
    if first is None:
        raise StoreError("No schema on PostgreSQL's search path exists and is open to this user. Create one.")
    return found[0] if found else str(first)


def _owns_its_session(connection: _Connection) -> bool:
    """A pooler, such as PgBouncer, makes up the process id that it gives a client, and shares sessions among them."""
    [(pid,)] = connection.execute("SELECT pg_backend_pid()")
    return bool(pid == connection.info.backend_pid)


def _configure(connection: _Connection) -> None:
    if not _owns_its_session(connection):
        connection.prepare_threshold = None


def _explained(error: psycopg.Error) -> StoreError:
    if isinstance(error, PoolTimeout):
        return StoreUnavailable("The PostgreSQL store gave no connection in time. Check that the server is up.")
    # The detail of a server's error may quote a row, so only its first line is passed on.
    cause = printable(error.diag.message_primary or str(error).partition("\n")[0])
    passing = error.sqlstate.startswith(_PASSING) if error.sqlstate else isinstance(error, psycopg.OperationalError)
    return (StoreUnavailable if passing else StoreError)(f"The PostgreSQL store failed: {cause}")


@contextmanager
def _explaining() -> Iterator[None]:
    try:
        yield
    except psycopg.Error as error:
        raise _explained(error) from None


class PostgresStore(Store):
    """Its tables are named `agentfsm_…`, and are in one schema of the search path.

    Behind a pooler it leaves nothing in a session: it prepares no statement, and finds cancels by its sweep alone.
    """

    lanes = 8
    keeps_runs = True

    def __init__(self, url: str) -> None:
        self._parameters = _parameters(url)
        self._closed = False
        self._swept_at = -_SWEEP
        # Not through the pool, which would keep trying, and report a wrong password as a timeout.
        with _explaining(), self._connect() as connection:
            self._schema = _schema(connection)
            when_available(lambda: self._prepare(connection))
        self._start()
        _stores.add(self)

    def _prepare(self, connection: _Connection) -> None:
        place = "The PostgreSQL store"
        try:
            tx = _Transaction(connection, self._schema, write=True)
            tx.execute(f"SET LOCAL lock_timeout = '{OPEN_WAIT}s'")
            tx.execute(f"SELECT pg_advisory_xact_lock({_LOCK_SPACE}, 0)")
            bring_up_to_date(tx, tx.stored_format(place), place)
        except StoreError:
            connection.rollback()
            raise

    def _connect(self) -> _Connection:
        return psycopg.connect(**self._parameters)

    def _start(self) -> None:
        self._listening = threading.Lock()
        self._listener: _Connection | None = None
        # One more than the lanes, for the leases. A short `reconnect_timeout` keeps the pool's waits from doubling,
        # which would leave it asleep long after a restart.
        self._pool: ConnectionPool[_Connection] = ConnectionPool(
            kwargs=self._parameters,
            configure=_configure,
            min_size=1,
            max_size=self.lanes + 1,
            timeout=LOCK_WAIT,
            reconnect_timeout=0.2,
            num_workers=1,
            open=True,
        )
        self._pid = os.getpid()

    def _check_open(self) -> None:
        if self._closed:
            raise StoreError("The PostgreSQL store has been closed.")
        if self._pid != os.getpid():  # After a fork, the connections are still the parent's.
            self._start()

    @contextmanager
    def transaction(self, *, write: bool = True, durable: bool = False) -> Iterator[_Transaction]:
        self._check_open()
        with _explaining(), self._pool.connection() as connection:
            try:
                yield _Transaction(connection, self._schema, write=write)
            except psycopg.Error:
                if connection.broken:  # After a restart the idle ones are dead too, and each would fail a transaction.
                    self._pool.check()
                raise

    def await_cancels(self, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        while (left := deadline - time.monotonic()) > 0:
            self._check_open()
            if self._notified(min(left, _SLICE)) or time.monotonic() - self._swept_at >= _SWEEP:
                self._swept_at = time.monotonic()
                return True
        return False

    def _notified(self, timeout: float) -> bool:
        with self._listening:
            try:
                if self._listener is not None:
                    return bool(list(self._listener.notifies(timeout=timeout, stop_after=1)))
                self._check_open()
                self._listener = self._connect()
                if _owns_its_session(self._listener):
                    self._listener.execute(f"LISTEN {_CHANNEL}")
                return True  # Whatever was sent until now went unheard.
            except psycopg.Error:
                self._stop_listening()
        time.sleep(timeout)
        return False

    def _stop_listening(self) -> None:
        if self._listener is not None:
            self._listener.close()
            self._listener = None

    def close(self) -> None:
        self._closed = True
        if self._pid == os.getpid():
            with self._listening:
                self._stop_listening()
            self._pool.close()


_stores: weakref.WeakSet[PostgresStore] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    # A pool that is still open delays the exit by 10 s, waiting for threads that no longer run.
    for store in list(_stores):
        store.close()
