"""The store that a command works on, and the runs in it."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated

import typer

from agentfsm import CannotResolve, NotResumable, RunExists, Store, StoreError, open_store
from agentfsm.cli.errors import refuse
from agentfsm.extension import checked_text
from agentfsm.machine.account import plain_command
from agentfsm.store import is_address
from agentfsm.store.protocol import Transaction

DEFAULT_STORE = ".agentfsm/runs.db"
_VARIABLE = "AGENTFSM_STORE"
_RANDOM_ID = re.compile(r"[0-9a-f]{16,}|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_MOST_NAMED = 5

Place = Annotated[
    str, typer.Option("--store", envvar=_VARIABLE, metavar="PATH", help="A SQLite file or a postgresql:// URL.")
]
RunId = Annotated[str, typer.Argument(metavar="ID", help="A run's id, or the start of it.")]


@contextmanager
def reported() -> Iterator[None]:
    try:
        yield
    except (StoreError, NotResumable, RunExists, CannotResolve) as error:
        refuse(error)


def store_at(place: str, *, create: bool = False) -> Store:
    """Without `create`, a mistyped path or the wrong folder must not pass for a store in which all is well."""
    if not place.strip():
        refuse("--store is empty. Give a SQLite file's path or a postgresql:// URL.")
    if not (create or is_address(place) or os.path.exists(os.path.expanduser(place))):
        refuse(f"There is no store at {place}. Name the one that the runs use, with --store or {_VARIABLE}.")
    with reported():
        return open_store(place)


@contextmanager
def opened(place: str) -> Iterator[Store]:
    with reported(), store_at(place) as store:
        yield store


def command(place: str, *words: str) -> str:
    """A line to paste, which uses the same store. A URL may hold a password, so it is left for the user to fill in."""
    if place != (os.environ.get(_VARIABLE) or DEFAULT_STORE):
        words = (*words, "--store", "URL" if is_address(place) else place)
    return plain_command(*words)


def checked(name: str, value: str) -> str:
    try:
        return checked_text(name, value)
    except ValueError as error:
        refuse(error)


def only(matches: Sequence[str], given: str) -> str:
    """The one id that begins with `given`, or `given` itself if there is none."""
    if given in matches or not matches:
        return given
    if len(matches) > 1:
        named = ", ".join(matches[:_MOST_NAMED]) + (" and more" if len(matches) > _MOST_NAMED else "")
        refuse(f"{given!r} is the start of {named}. Give more of it.")
    return matches[0]


def full_id(tx: Transaction, given: str, *, to_change: bool) -> str:
    """Stray space is ignored, and so are capitals in a random id.

    With `to_change`, only a random id may be shortened: job-1, which has yet to start, is not job-10.
    """
    if tx.run(checked("ID", given)) is not None:
        return given
    given = checked("ID", given.strip())
    ids = [run.id for prefix in {given, given.lower()} for run in tx.runs(prefix=prefix, limit=_MOST_NAMED + 1)]
    named = [id for id in ids if id == given or (id.startswith(given) and not to_change) or _RANDOM_ID.fullmatch(id)]
    return only(named, given)
