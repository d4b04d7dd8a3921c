"""Daemon threads, reused and without a limit: a hung call starves nothing, and doesn't keep the process alive."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue

_IDLE_SECONDS = 2.0

_Inbox = SimpleQueue[Callable[[], object]]
_idle: list[_Inbox] = []
os.register_at_fork(after_in_child=_idle.clear)


def in_thread(function: Callable[[], object]) -> None:
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = SimpleQueue()
        threading.Thread(target=_serve, args=(inbox,), name="agentfsm-worker", daemon=True).start()
    inbox.put(function)


def _serve(inbox: _Inbox) -> None:
    while True:
        try:
            function = inbox.get(timeout=_IDLE_SECONDS)
        except Empty:
            try:
                return _idle.remove(inbox)
            except ValueError:  # Someone has just taken this thread.
                continue
        function()
        del function
        _idle.append(inbox)
