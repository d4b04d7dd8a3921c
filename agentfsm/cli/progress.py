"""Shows a run's transitions and the time that it has left."""

import threading
import time
from math import ceil, inf

import typer

from agentfsm import Observer, Record, Run
from agentfsm.cli.screen import Screen
from agentfsm.extension import StepView
from agentfsm.machine.account import REPLAYED
from agentfsm.machine.run import ENDS, WORKING
from agentfsm.machine.step import OPEN_STATUSES
from agentfsm.machine.text import counted, printable

_REDRAW = 0.1
_COLOURS = {
    **dict.fromkeys(("completed", "succeeded"), "green"),
    **dict.fromkeys(("reconciling", "draining", "stopping", "cancelled", "timed_out"), "yellow"),
    **dict.fromkeys(("paused", "max_turns", "over_budget", "skipped"), "yellow"),
    **dict.fromkeys(("failed", "effect_uncertain"), "red"),
}


class Progress(Observer):
    """An observer holds the run's lock, so it only posts its lines. A thread of its own waits for the terminal."""

    def __init__(self, run: Run, screen: Screen) -> None:
        self._run = run
        self._screen = screen
        self._began = time.time()
        self._open: dict[str, str] = {}
        self._turns = 0
        self._over = threading.Event()
        self._painter = threading.Thread(target=self._paint, daemon=True)

    def __enter__(self) -> None:
        self._screen.line(printable(f"Run {self._run.id}"))
        self._run.observe(self)
        self._painter.start()

    def __exit__(self, *error: object) -> None:
        self._over.set()
        self._painter.join()

    def recorded(self, record: Record, step: StepView | None) -> None:
        self._turns += record.trigger == "start_model" and record.machine == "run"
        if record.step_id is not None:
            self._open.pop(record.step_id, None)
            if record.dest in OPEN_STATUSES:
                self._open[record.step_id] = str(record.tool_name)
        if event := self._event(record):
            state = self._run.state
            columns = (
                self._styled(f"{max(0.0, record.at - self._began):7.2f} s", dim=True),
                self._styled(f"{state:<16}", _COLOURS.get(state)),
                self._styled(printable(event), _COLOURS.get(record.dest) if record.step_id else None),
            )
            self._screen.post("  ".join(columns))

    def _event(self, record: Record) -> str | None:
        if record.machine == "phase":
            return f"phase {record.source} -> {record.dest} ({record.trigger})"
        if record.machine == "run" and record.run_id == self._run.id:
            return None if record.dest in (*WORKING, record.source) else record.trigger
        if record.machine == "run":
            return f"child run {record.run_id} {record.dest}" if record.dest in ENDS else None
        if record.trigger == "start":
            left = "" if self._screen.is_live else self._time_left()
            return f"{record.tool_name} started{left and f', {left}'}"
        if record.trigger == "replay":
            return f"{record.tool_name} {REPLAYED}"
        if record.source == "effect_uncertain":
            return f"{record.tool_name} {record.effect_status}"
        return None if record.dest in OPEN_STATUSES else f"{record.tool_name} {record.dest}"

    def _paint(self) -> None:
        screen = self._screen
        while not self._over.wait(_REDRAW):
            screen.catch_up()
            if screen.is_live and not self._run.waiting:
                screen.status(self._status())
            else:  # The user may be typing an answer.
                screen.erase_status()
        screen.catch_up()
        screen.erase_status()

    def _status(self) -> str:
        steps = ", ".join(dict.fromkeys(self._open.copy().values()))
        parts = [self._run.state, self._time_left(), counted(self._turns, "turn"), steps]
        return self._styled(printable(" | ".join(filter(None, parts))), "cyan")

    def _time_left(self) -> str:
        seconds = self._run.remaining
        if seconds == inf or self._run.state in ("stopping", "closing"):
            return ""
        return f"{seconds:.1f} s left" if seconds < 60 else "{}:{:02} left".format(*divmod(ceil(seconds), 60))

    def _styled(self, text: str, colour: str | None = None, *, dim: bool | None = None) -> str:
        return typer.style(text, fg=colour, dim=dim) if self._screen.has_colour else text
