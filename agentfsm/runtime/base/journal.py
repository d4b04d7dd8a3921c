"""Every row that a run, its steps and its children take, for its store, its subscribers, its observers and the log.

Methods are called under the run's lock. No entry or log line holds a payload.
"""

import logging
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from itertools import batched
from typing import Any, Protocol

from agentfsm.concurrency.lock import RunLock
from agentfsm.machine.engine import Edge
from agentfsm.machine.records import Record
from agentfsm.machine.run import RUN, WORKING, RunMachine
from agentfsm.machine.step import OPEN_STATUSES, StepMachine, effect_status
from agentfsm.machine.text import printable

log = logging.getLogger("agentfsm")

BUFFER = 4096
"""The fewest records that are kept for a late subscriber."""


class Listener(Protocol):
    """An `Observer`, as the layers below the public API know it. Its other methods are called through `tell`."""

    def around(self, step: Any) -> AbstractContextManager[object]: ...

    def wrap(self, step: Any, function: Callable[..., Any]) -> Callable[..., Any]: ...


class JournalledRun(Protocol):
    id: str
    machine: RunMachine
    observers: tuple[Listener, ...]

    @property
    def self_and_ancestors(self) -> Sequence[JournalledRun]: ...


class JournalledStep(Protocol):
    name: str
    machine: StepMachine

    @property
    def id(self) -> str: ...

    @property
    def view(self) -> object: ...


def tell(observers: Iterable[Listener], event: str, *args: Any) -> None:
    for observer in observers:
        try:
            getattr(observer, event)(*args)
        except Exception as error:
            log.warning("The observer %s failed with %s.", type(observer).__name__, type(error).__name__)


_Entry = tuple[float, JournalledRun, Edge, JournalledStep | None, str | None, bool, type | None]
"""The time, the run, the row, the step, the run's stop reason, whether the step had started, and the error's type."""
_WIDTH = 7
_MOST_FIELDS = 2 * BUFFER * _WIDTH


class Journal:
    """One for a run and its children. An entry becomes a `Record` only when somebody reads it."""

    __slots__ = ("_epoch", "_fields", "_first", "_lock", "_on_entry", "_stored")

    def __init__(self, lock: RunLock, now: float) -> None:
        self._lock = lock
        self._fields: list[Any] = []
        """The entries, end to end. A tuple for each would be most of what the garbage collector has to visit."""
        self._epoch = time.time() - now
        self._first = 0
        self._stored: int | None = None
        self._on_entry: Callable[[], None] | None = None

    def __len__(self) -> int:
        return self._first + len(self._fields) // _WIDTH

    def stored_up_to(self, position: int) -> None:
        """The entries from `position` on are kept until the store has them too."""
        self._stored = position

    def on_entry(self, callback: Callable[[], None] | None) -> None:
        self._on_entry = callback

    def note(
        self, run: JournalledRun, edge: Edge | None, step: JournalledStep | None = None, error: type | None = None
    ) -> bool:
        """Notes the row if one was taken, and returns whether one was."""
        if edge is None:
            return False
        machine, fields, started = run.machine, self._fields, step is not None and step.machine.started
        fields += (entry := (machine.clock(), run, edge, step, machine.stop_reason, started, error))
        if len(fields) > _MOST_FIELDS and (self._stored is None or self._stored >= self._first + BUFFER):
            del fields[: BUFFER * _WIDTH]
            self._first += BUFFER
        if run.observers or log.isEnabledFor(logging.INFO):
            record = self._record(entry)
            _log(record)
            tell(run.observers, "recorded", record, None if step is None else step.view)
        if self._on_entry is not None:
            self._on_entry()
        self._lock.changed()
        return True

    def since(self, position: int, run: JournalledRun) -> list[Record]:
        """The records of a run and its children, from `position` as far as they are still kept."""
        entries: Any = batched(self._fields[max(0, position - self._first) * _WIDTH :], _WIDTH, strict=True)
        return [self._record(entry) for entry in entries if run in entry[1].self_and_ancestors]

    def _record(self, entry: _Entry) -> Record:
        at, run, edge, step, stop_reason, started, error = entry
        common = {
            "run_id": run.id,
            "at": at + self._epoch,
            "stop_reason": stop_reason,
            "error": error and error.__name__,
        }
        if step is None:
            return Record.of(edge, "run" if edge.table.definition is RUN else "phase", **common)
        kind = step.machine.kind
        status = effect_status(kind, str(edge.dest), edge.row.trigger, started=started)
        return Record.of(edge, "step", step_id=step.id, tool_name=step.name, kind=kind, effect_status=status, **common)


def _log(record: Record) -> None:
    routine = record.dest in (OPEN_STATUSES if record.step_id else WORKING) or record.source == record.dest
    level = logging.DEBUG if routine else logging.INFO
    if log.isEnabledFor(level):
        what = record.tool_name or record.machine
        text = f"run {record.run_id}: {what} {record.source} -> {record.dest} ({record.trigger})"
        fields = {name: getattr(record, name) for name in ("run_id", "tool_name", "stop_reason", "effect_status")}
        log.log(level, "%s", printable(text), extra={**fields, "step_id": record.step_id, "record": record})
