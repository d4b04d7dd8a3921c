"""Every row that a run takes, for its store, its subscribers, its observers and the log."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

from agentfsm.machine.engine import Edge
from agentfsm.machine.records import Record
from agentfsm.machine.run import RUN, WORKING
from agentfsm.machine.step import OPEN_STATUSES, effect_status
from agentfsm.machine.text import printable

if TYPE_CHECKING:
    from agentfsm.runtime.execution import Execution
    from agentfsm.runtime.run import Run
    from agentfsm.runtime.step import Step

log = logging.getLogger("agentfsm")

BUFFER = 4096
"""The fewest records that are kept for a late subscriber."""


class Observer:
    """Is told what runs do, on any thread and with the run's lock held, so it must be quick. Failures are contained."""

    def run_started(self, run: Run) -> None:
        """Called in the context that the agent will run in."""

    def recorded(self, record: Record, step: Step | None) -> None:
        """A row was taken. For a step's `start`, this is called in the context that its function will run in."""

    def streamed(self, step: Step, text: str) -> None:
        """A piece of text is on its way from a step's stream to the consumer."""

    def run_ended(self, run: Run) -> None:
        """Its outcome is ready."""

    def around(self, step: Step) -> AbstractContextManager[object]:
        """Entered before a step's function is called, in its task and context, and left when the function ends."""
        return nullcontext()

    def wrap(self, step: Step, function: Callable[..., Any]) -> Callable[..., Any]:
        """What to call in place of a step's function. The test kit injects its faults here."""
        return function


def tell(observers: Iterable[Observer], event: str, *args: Any) -> None:
    for observer in observers:
        try:
            getattr(observer, event)(*args)
        except Exception as error:
            log.warning("The observer %s failed with %s.", type(observer).__name__, type(error).__name__)


def warn(execution: Execution, message: str, *args: object) -> None:
    fields = {"run_id": execution.id, "tool_name": None, "stop_reason": execution.machine.stop_reason}
    log.warning("run %s: " + message, printable(execution.id), *args, extra={**fields, "effect_status": None})


_Entry = tuple[float, "Execution", Edge, "Step | None", str | None, bool]


class Journal:
    """One for a run and its children. An entry becomes a `Record` only when somebody reads it."""

    __slots__ = ("_entries", "_epoch", "_first", "keep_from", "on_entry")

    def __init__(self, now: float) -> None:
        self._entries: list[_Entry] = []
        self._epoch = time.time() - now
        self._first = 0
        self.keep_from: int | None = None
        """The first entry that the store doesn't have yet."""
        self.on_entry: Callable[[], None] | None = None

    def __len__(self) -> int:
        return self._first + len(self._entries)

    def note(self, execution: Execution, edge: Edge | None, step: Step | None = None) -> bool:
        """Whether a row was taken."""
        if edge is None:
            return False
        machine, entries = execution.machine, self._entries
        entry = (machine.clock(), execution, edge, step, machine.stop_reason, step is not None and step.machine.started)
        entries.append(entry)
        if len(entries) > 2 * BUFFER and (self.keep_from is None or self.keep_from >= self._first + BUFFER):
            del entries[:BUFFER]
            self._first += BUFFER
        if execution.observers or log.isEnabledFor(logging.INFO):
            record = self._record(entry)
            _log(record)
            tell(execution.observers, "recorded", record, step)
        if self.on_entry is not None:
            self.on_entry()
        execution.gate.changed()
        return True

    def since(self, position: int, execution: Execution) -> list[Record]:
        """The records of a run and its children, from `position` as far as they are still kept."""
        entries = self._entries[max(0, position - self._first) :]
        return [self._record(entry) for entry in entries if execution in entry[1].line]

    def _record(self, entry: _Entry) -> Record:
        at, execution, edge, step, stop_reason, started = entry
        at += self._epoch
        if step is None:
            machine: Any = "run" if edge.table.definition is RUN else "phase"
            return Record.of(edge, machine, run_id=execution.id, at=at, stop_reason=stop_reason)
        return Record.of(
            edge,
            "step",
            run_id=execution.id,
            at=at,
            stop_reason=stop_reason,
            step_id=step.id,
            tool_name=step.name,
            kind=step.spec.kind,
            effect_status=effect_status(step.spec.kind, str(edge.dest), edge.row.trigger, started=started),
        )


def _log(record: Record) -> None:
    routine = record.dest in (OPEN_STATUSES if record.step_id else WORKING) or record.source == record.dest
    level = logging.DEBUG if routine else logging.INFO
    if log.isEnabledFor(level):
        what = record.tool_name or record.machine
        text = f"run {record.run_id}: {what} {record.source} -> {record.dest} ({record.trigger})"
        fields = {name: getattr(record, name) for name in ("run_id", "tool_name", "stop_reason", "effect_status")}
        log.log(level, "%s", printable(text), extra={**fields, "step_id": record.step_id, "record": record})
