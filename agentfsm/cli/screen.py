"""Lines on stderr, and on a terminal a status below them. The agent's own output goes on unharmed in between."""

import os
import sys
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO

_ERASE_BELOW = "\x1b[J"
# Make room for a line, save the cursor, write there without wrapping, and go back.
_BELOW = "\x1bD\x1bM\x1b7\x1b[J\x1b[E\x1b[?7l{}\x1b[?7h\x1b8"


class Screen:
    def __init__(self) -> None:
        self._stream = sys.stderr
        self.is_live = self._stream.isatty() and os.environ.get("TERM") != "dumb"
        self.has_colour = self.is_live and not os.environ.get("NO_COLOR")
        self._lock = threading.RLock()
        self._posted: deque[str] = deque()
        self._has_status = False
        self._mid_line = False

    def post(self, line: str) -> None:
        """Never waits. The line is shown by `catch_up`, or before whatever is printed next."""
        self._posted.append(line)

    def catch_up(self) -> None:
        with self._lock:
            if lines := [self._posted.popleft() for _ in range(len(self._posted))]:
                self.erase_status()
                self._send("\n" * self._mid_line + "\n".join(lines) + "\n")
                self._mid_line = False

    def line(self, text: str) -> None:
        self.post(text)
        self.catch_up()

    def status(self, text: str) -> None:
        with self._lock:
            self._send(_BELOW.format(text))
            self._has_status = True

    def erase_status(self) -> None:
        with self._lock:
            if self._has_status:
                self._send(_ERASE_BELOW)
                self._has_status = False

    def _send(self, text: str) -> None:
        with suppress(OSError):  # A closed stderr must not disturb the run.
            self._stream.write(text)
            self._stream.flush()

    def pass_on(self, text: str, stream: TextIO) -> int:
        with self._lock:
            self.catch_up()
            self.erase_status()
            self._mid_line = not text.endswith("\n") if text else self._mid_line
            written = stream.write(text)
            stream.flush()
            return written

    @contextmanager
    def shared(self) -> Iterator[None]:
        """Meanwhile, whatever else is printed to the terminal makes the status give way."""
        with ExitStack() as stack:
            for stream, redirect in ((sys.stdout, redirect_stdout), (sys.stderr, redirect_stderr)):
                if self.is_live and stream.isatty():
                    guest: Any = _Guest(self, stream)
                    stack.enter_context(redirect(guest))
            yield


class _Guest:
    def __init__(self, screen: Screen, stream: TextIO) -> None:
        self._screen = screen
        self._stream = stream

    def write(self, text: str) -> int:
        return self._screen.pass_on(text, self._stream)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
