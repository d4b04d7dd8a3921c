"""Where runs and effects are kept: one small protocol, and the operations that are written once on top of it."""

import os
import re

from agentfsm.store.memory import MemoryStore
from agentfsm.store.protocol import Store, StoreError
lazy from agentfsm.store.sqlite import SqliteStore

_ADDRESS = re.compile(r"://|^\W*postgres(ql)?:|(^|[\s;\"'])(host|dbname|user|password)\s*=", re.IGNORECASE)
"""Taken for a path, it would give each worker a store of its own, with the password in its name."""


def is_address(place: str) -> bool:
    """Whether it is meant for a server, and so may hold a password."""
    return _ADDRESS.search(place) is not None


def open_store(path_or_url: str | os.PathLike[str]) -> Store:
    """Opens a SQLite file, a `postgresql://` URL or `":memory:"`, and makes the store there if there is none."""
    if isinstance(path_or_url, str):
        if path_or_url == ":memory:":
            return MemoryStore(keeps_runs=True)
        if url := re.match(r"\s*([\w+.-]+)://", path_or_url):
            return _open_url(url[1], path_or_url.strip())
        if is_address(path_or_url):
            raise StoreError(
                "That looks like a database's address. Write it as postgresql://user:password@host:port/database, "
                "with no quotes around it."
            )

    return SqliteStore(path_or_url)


def _open_url(scheme: str, url: str) -> Store:
    if scheme not in ("postgresql", "postgres"):
        raise StoreError(f"There is no store for {scheme}:// URLs. Give a SQLite file's path or a postgresql:// URL.")
    try:
        from agentfsm.store.postgres import PostgresStore
    except ImportError as error:
        raise StoreError("A PostgreSQL store needs psycopg. Install agentfsm with its `postgres` extra.") from error
    return PostgresStore(url)
