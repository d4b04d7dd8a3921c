"""Tells live runs of the steps that were called outside any run, as from a thread that lacks its run's context.

A framework may hand that `NoActiveRun` to the model as text, and then nobody else would hear of it. Which run the call
belonged to can't be known, so each run that was live is told. This is safe from any thread.
"""

import os
from collections import deque
from itertools import count

from agentfsm.machine.text import printable
from agentfsm.runtime.base.journal import log

_numbers = count(1)
_latest: deque[tuple[int, str]] = deque(maxlen=16)
_live: set[int] = set()
os.register_at_fork(after_in_child=_live.clear)


def _message(name: str) -> str:
    return f"{name} was called outside any run, and was refused. If it belongs to a run, wrap it in run.bind."


def note_stray_call(name: str) -> None:
    if _live:
        _latest.append((next(_numbers), name))
        log.warning("%s", printable(_message(name)))


def begin_listening() -> int:
    _live.add(since := next(_numbers))
    return since


def stop_listening(since: int) -> list[str]:
    """A hint for each stray call since `begin_listening`."""
    _live.discard(since)
    return [_message(name) for number, name in _latest.copy() if number > since] if _latest else []
