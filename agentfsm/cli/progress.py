"""Shows a run's transitions and the time that it has left."""

import threading
import time
from math import ceil, inf
from queue import Empty, SimpleQueue

import typer

from agentfsm.cli.output import count
from agentfsm.cli.screen import Screen
from agentfsm.machine.records import Record
from agentfsm.machine.run import WORKING
from agentfsm.machine.step import OPEN_STATUSES
from agentfsm.machine.text import printable
from agentfsm.runtime.journal import Observer
from agentfsm.runtime.run import Run
from agentfsm.runtime.step import Step

_REDRAW = 0.1
_LAST_LINES = 1.0
"""Seconds for which the end waits for a reader of stderr who has fallen behind."""
_COLOURS = {
    **dict.fromkeys(("completed", "succeeded"), "green"),
    **dict.fromkeys(("reconciling", "draining", "stopping", "cancelled", "timed_out"), "yellow"),
    **dict.fromkeys(("max_turns", "over_budget", "skipped"), "yellow"),
    **dict.fromkeys(("failed", "effect_uncertain"), "red"),
}


class Progress(Observer):
    """An observer holds the run's lock, so it only queues. A thread of its own waits for the terminal."""

    def __init__(self, run: Run, screen: Screen) -> None:
        self._run = run
        self._screen = screen
        self._began = time.time()
        self._queue: SimpleQueue[tuple[Record, float] | None] = SimpleQueue()
        self._open: dict[str, str] = {}
        self._turns = 0
        self._painter = threading.Thread(target=self._paint, daemon=True)

    def __enter__(self) -> None:
        self._screen.line(printable(f"Run {self._run.id}"))
        self._run.observe(self)
        self._painter.start()

    def __exit__(self, *error: object) -> None:
        self._queue.put(None)
        self._painter.join(_LAST_LINES)

    def recorded(self, record: Record, step: Step | None) -> None:
        self._queue.put((record, self._run.remaining))

    def _paint(self) -> None:
        while True:
            try:
                if (news := self._queue.get(timeout=_REDRAW if self._screen.is_live else None)) is None:
                    return self._screen.erase_status()
                self._show(*news)
            except Empty:
                pass
            if self._screen.is_live and self._queue.empty():
                self._draw_status()

    def _show(self, record: Record, remaining: float) -> None:
        self._turns += record.trigger == "start_model" and record.machine == "run"
        if record.step_id is not None:
            self._open.pop(record.step_id, None)
            if record.dest in OPEN_STATUSES:
                self._open[record.step_id] = str(record.tool_name)
            if record.dest == "awaiting_input":  # The question says so.
                return
            subject = f"  {record.tool_name}"
            change = f"{record.dest}{' (replayed, not sent)' * (record.trigger == 'replay')}"
            change += f" ({record.trigger})" * (record.source == "effect_uncertain")
        elif record.source == record.dest and record.machine == "run":
            return
        else:
            subject = "phase" if record.machine == "phase" else "run" if record.run_id == self._run.id else "child run"
            change = f"{record.source} -> {record.dest} ({record.trigger})"
        text = printable(f"{subject}: {change}")
        if not self._screen.is_live and remaining != inf and record.machine == "run" and record.dest in WORKING:
            text += f", {_clock(remaining)} left"
        elapsed = self._styled(f"{max(0.0, record.at - self._began):7.2f} s", dim=True)
        self._screen.line(f"{elapsed}  {self._styled(text, _COLOURS.get(record.dest))}")

    def _draw_status(self) -> None:
        run = self._run
        if run.waiting:  # The user is typing.
            return self._screen.erase_status()
        left = "" if run.remaining == inf or run.state in ("stopping", "closing") else f"{_clock(run.remaining)} left"
        parts = [run.state, left, count(self._turns, "turn"), ", ".join(dict.fromkeys(self._open.values()))]
        return self._screen.status(self._styled(printable(" | ".join(filter(None, parts))), "cyan"))

    def _styled(self, text: str, colour: str | None = None, *, dim: bool | None = None) -> str:
        return typer.style(text, fg=colour, dim=dim) if self._screen.has_colour else text


def _clock(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 60 else "{}:{:02}".format(*divmod(ceil(seconds), 60))
