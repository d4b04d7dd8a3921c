"""The process around a run: its signals, its stdout and its exit."""

import os
import signal
import sys
import threading
import time
from math import inf
from typing import NoReturn

import typer

from agentfsm import Run

_ECHO = 0.1
"""Seconds within which a signal is the same one again: `timeout` sends it to the process, then to its group."""


def stop_on_signals(run: Run) -> None:
    """The first signal cancels the run, which can then be resumed. A second one ends the process at once."""
    first_at = inf

    def handle(number: int, frame: object) -> None:
        nonlocal first_at
        again = time.monotonic() - first_at > _ECHO
        if os.isatty(2):  # The status is erased, or the next line covers the terminal's ^C.
            os.write(2, b"\x1b[J\n" if again else b"\r")
        if again:
            os._exit(128 + number)
        first_at = min(first_at, time.monotonic())
        run.cancel(signal.Signals(number), resumable=True)

    signal.signal(signal.SIGINT, handle)
    signal.signal(signal.SIGTERM, handle)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As it is under nohup.
        signal.signal(signal.SIGHUP, lambda number, frame: run.cancel(signal.SIGHUP, resumable=True))


def reserve_stdout() -> int:
    """From now on, what this process and its children print goes to stderr. Returns what stdout was."""
    reserved = os.dup(1)
    os.dup2(2, 1)
    return reserved


def leave(code: int, *, patience: float) -> NoReturn:
    """Exits within `patience` seconds, even if other threads or `atexit` callbacks have not finished."""
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    except OSError, ValueError:  # Python would flush again as it exits, fail, and change the exit code.
        patience = 0
    if not patience:
        os._exit(code)
    timer = threading.Timer(patience, os._exit, [code])
    timer.daemon = True
    timer.start()
    raise typer.Exit(code)
