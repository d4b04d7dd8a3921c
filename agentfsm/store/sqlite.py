"""A store in one SQLite file, which the processes of one machine may share."""

import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, ClassVar

from agentfsm.machine.text import printable
from agentfsm.store.migration import bring_up_to_date, when_available
from agentfsm.store.protocol import Store, StoreError, StoreUnavailable
from agentfsm.store.sql import FORMAT, LOCK_WAIT, SqlTransaction

_POLL = 0.02
"""Seconds between two looks for a commit, which may be a cancel."""

_RETRY = 0.0005
"""Seconds between two tries for the file. SQLite's own waits grow to 100 ms, in which busier processes starve one."""


class _Transaction(SqlTransaction):
    """A writer has the whole file to itself, so it needs no other lock."""

    TYPES: ClassVar = {"name": "TEXT", "serial": "INTEGER"}
    TABLES = "SELECT name FROM sqlite_master"
    STRINGS = "SELECT value FROM json_each(?)"
    JSON_TEXT = "json_quote({})"
    JOINED = "group_concat({}, '')"

    def __init__(self, connection: sqlite3.Connection) -> None:
        super().__init__()
        self._connection = connection
        self.now = time.time()

    def execute(self, statement: str, values: Sequence[Any] = ()) -> list[Any]:
        try:
            return self._connection.execute(statement, values).fetchall()
        except UnicodeEncodeError, OverflowError:
            raise StoreError("A name is not valid Unicode or a number is too large, so it can't be stored.") from None


class _Line:
    """One connection, made when it is needed and used by one thread at a time."""

    def __init__(self, path: Path, *, write: bool) -> None:
        self._path = path
        self._write = write
        self._connection: sqlite3.Connection | None = None
        self.lock = threading.Lock()
        self.closed = False
        self._durable: bool | None = None
        self.data_version: int | None = None
        with _files:
            _lines.add(self)

    def __enter__(self) -> sqlite3.Connection:
        if not self.lock.acquire(timeout=LOCK_WAIT):
            raise StoreUnavailable(f"{_place(self._path)} is busy with another transaction.")
        try:
            if self.closed:
                raise StoreError(f"{_place(self._path)} has been closed.")
            return self._connection or self._connect()
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.lock.release()
        if isinstance(error, sqlite3.Error):
            raise _explained(error, self._path) from None

    def _connect(self) -> sqlite3.Connection:
        uri = f"{self._path.as_uri()}?mode=rw"
        wait = 0 if self._write else LOCK_WAIT
        connection = sqlite3.connect(uri, uri=True, timeout=wait, isolation_level=None, check_same_thread=False)
        # On macOS, a plain fsync leaves the data in the drive's cache.
        connection.execute("PRAGMA fullfsync = ON" if self._write else "PRAGMA query_only = ON")
        self._connection = connection
        return connection

    def begin_write(self, connection: sqlite3.Connection, *, durable: bool) -> None:
        give_up = time.monotonic() + LOCK_WAIT
        while True:
            try:
                if durable is not self._durable:
                    connection.execute("PRAGMA synchronous = FULL" if durable else "PRAGMA synchronous = NORMAL")
                    self._durable = durable
                connection.execute("BEGIN IMMEDIATE")
                return
            except sqlite3.OperationalError as error:
                if _code(error) != sqlite3.SQLITE_BUSY or time.monotonic() > give_up:
                    raise
            time.sleep(_RETRY)

    def disconnect(self) -> None:
        if self._connection is not None:
            self._connection.close()
        self._connection = self._durable = self.data_version = None


_files = threading.RLock()
_lines: weakref.WeakSet[_Line] = weakref.WeakSet()


def _before_fork() -> None:
    # A child would believe that it holds its parent's file locks, and lose commits when the parent lets them go.
    _files.acquire()
    for line in _lines:
        line.lock.acquire()
        line.disconnect()


def _after_fork() -> None:
    for line in _lines:
        line.lock.release()
    _files.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)


def _place(path: Path) -> str:
    return f"The store {printable(str(path))}"


def _foreign(path: Path) -> StoreError:
    return StoreError(f"{printable(str(path))} is not an agentfsm store, and was left as it is. Give another path.")


def _code(error: sqlite3.Error) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _explained(error: sqlite3.Error, path: Path) -> StoreError:
    place = _place(path)
    match _code(error):
        case sqlite3.SQLITE_BUSY | sqlite3.SQLITE_LOCKED | sqlite3.SQLITE_PROTOCOL:
            return StoreUnavailable(f"{place} is locked by another connection.")
        case sqlite3.SQLITE_NOTADB:
            return _foreign(path)
        case sqlite3.SQLITE_CORRUPT:
            return StoreError(f"{place} is damaged. Restore it from a backup.")
        case sqlite3.SQLITE_FULL:
            return StoreError(f"{place} can't grow: the disk is full. Free some space.")
        case sqlite3.SQLITE_CANTOPEN | sqlite3.SQLITE_READONLY:
            return StoreError(f"{place} can't be used: {error}. Check that you may write to it and to its folder.")
        case 0:
            # These come from Python's module, and may quote a row.
            return StoreError(f"{place} was given, or holds, a value of the wrong type ({type(error).__name__}).")
    return StoreError(f"{place} failed: {error}.")


class SqliteStore(Store):
    """Reads have their own connection, so a cancel is noticed even while a write waits for the file."""

    lanes = 1
    keeps_runs = True

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if sqlite3.sqlite_version_info < (3, 35):  # Without `RETURNING`, runs would start and their leases lapse.
            raise StoreError(
                f"This Python has SQLite {sqlite3.sqlite_version}, and a store needs 3.35 or later. "
                "Use a newer build of Python, or a postgresql:// URL."
            )
        self._path = Path(os.path.abspath(os.path.expanduser(path)))
        self._writer = _Line(self._path, write=True)
        self._reader = _Line(self._path, write=False)
        try:
            self._make_file()
            when_available(self._prepare)
        except BaseException:
            self.close()
            raise

    def _make_file(self) -> None:
        try:
            # Closing any descriptor of a file drops this process's locks on it: only a new file is opened here, and
            # no other store can be made meanwhile. SQLite gives the WAL the same mode.
            with _files, suppress(FileExistsError):
                self._path.parent.mkdir(parents=True, exist_ok=True)
                os.close(os.open(os.path.realpath(self._path), os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
            size = self._path.stat().st_size
        except OSError as error:
            raise StoreError(f"{_place(self._path)} can't be made: {error.strerror}. Give another path.") from None
        if not self._path.is_file() or size == 1:  # SQLite takes a file of one byte for an empty one.
            raise _foreign(self._path)

    def _prepare(self) -> None:
        """It may need several tries: SQLite doesn't wait for the lock that the change to WAL needs."""
        with self.transaction(write=False) as tx:
            found = self._format(tx)
        if found is None:
            with suppress(OSError):  # An empty file may be another user's, or on a disk without modes.
                self._path.chmod(0o600)
        with self._writer as connection:
            # A write changes a dozen pages by a few bytes each, and waits until all of them are on the disk.
            connection.execute("PRAGMA page_size = 1024")
            connection.execute("PRAGMA journal_mode = WAL")
        if found != FORMAT:
            with self.transaction(durable=True) as tx:
                bring_up_to_date(tx, self._format(tx), _place(self._path))

    def _format(self, tx: _Transaction) -> int | None:
        found = tx.stored_format(_place(self._path))
        if found is None and tx.tables():
            raise _foreign(self._path)
        return found

    @contextmanager
    def transaction(self, *, write: bool = True, durable: bool = False) -> Iterator[_Transaction]:
        line = self._writer if write else self._reader
        with line as connection:
            try:
                if write:
                    line.begin_write(connection, durable=durable)
                else:
                    connection.execute("BEGIN")
                yield _Transaction(connection)
                connection.execute("COMMIT")
            except BaseException:
                connection.rollback()
                raise

    def await_cancels(self, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        while (left := deadline - time.monotonic()) > 0:
            # Sleeping first keeps a busy store, where every look finds a commit, from taking a whole core.
            time.sleep(min(_POLL, left))
            with self._reader as connection:
                [(version,)] = connection.execute("PRAGMA data_version")
                if version != self._reader.data_version:
                    self._reader.data_version = version
                    return True
        return False

    def close(self) -> None:
        for line in (self._reader, self._writer):
            with line.lock:
                line.closed = True
                line.disconnect()
