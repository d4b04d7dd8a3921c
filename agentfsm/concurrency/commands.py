"""A command in a process group of its own, which dies with the command, and with this process. POSIX only.

A thread of its own spawns the command and reads its output. `send` is safe from any thread.
"""

import os
import signal
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import TypedDict
lazy from selectors import EVENT_READ, BaseSelector, DefaultSelector
lazy from subprocess import DEVNULL, PIPE, CompletedProcess, Popen
lazy from tempfile import TemporaryFile

from agentfsm.concurrency.lock import Signal
from agentfsm.concurrency.threads import in_thread

Command = str | Sequence[str | os.PathLike[str]]

OUTPUT_LIMIT = 4 * 2**20
"""The bytes that are kept of each of stdout and stderr."""
_POLL = 0.02

_WATCHDOG = 'read group && { read never; kill -9 "-$group"; }'
"""It reads a pipe that only this process writes to, so its second read returns when this process dies."""


class ProcessOptions(TypedDict, total=False):
    input: str | bytes
    shell: bool
    cwd: str | os.PathLike[str]
    env: Mapping[str, str]


class RunningCommand:
    result: CompletedProcess[str]
    error: Exception | None = None
    _group: int | None = None
    _sent: signal.Signals | None = None

    def __init__(self, command: Command, options: ProcessOptions) -> None:
        self._command, self._options = command, options
        self._out, self._err = _Output(), _Output()
        self._lock = threading.RLock()
        self.done = Signal()

    def start(self) -> None:
        in_thread(self._attend)

    def output(self) -> str:
        """What it has printed so far."""
        return self._out.text() + self._err.text()

    def send(self, number: signal.Signals) -> None:
        """Signals the whole group. A command that is still being spawned gets the last signal when it has been."""
        with self._lock:
            self._sent = number
            if self._group is not None:
                with suppress(ProcessLookupError, PermissionError):  # macOS refuses to signal a group of zombies.
                    os.killpg(self._group, number)

    def _attend(self) -> None:
        try:
            if self._sent is None:
                with _watchdog() as watchdog, _spawn(self._command, self._options) as child:
                    self.result = self._see_out(child, watchdog)
        except Exception as error:
            self.error = error
        self.done.set()

    def _see_out(self, child: Popen[bytes], watchdog: int) -> CompletedProcess[str]:
        with DefaultSelector() as pipes:
            try:
                with self._lock:
                    self._group = child.pid
                    if self._sent is not None:
                        self.send(self._sent)
                os.write(watchdog, b"%d\n" % child.pid)
                assert child.stdout is not None and child.stderr is not None
                pipes.register(child.stdout, EVENT_READ, self._out)
                pipes.register(child.stderr, EVENT_READ, self._err)
                while pipes.get_map() and child.poll() is None:
                    _read(pipes)
                child.wait()
            finally:
                with self._lock:
                    self.send(signal.SIGKILL)
                    self._group = None
            # The pipes close as the group dies. A process that has left the group may hold them for ever.
            until = time.monotonic() + _POLL
            while pipes.get_map():
                last = time.monotonic() > until
                _read(pipes)
                if last:
                    break
        return CompletedProcess(child.args, child.returncode, self._out.text(), self._err.text())


@contextmanager
def _watchdog() -> Iterator[int]:
    """A shell that kills the group whose id is written to it, should this process die first, as by `kill -9`."""
    with Popen(_WATCHDOG, shell=True, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL, start_new_session=True) as shell:
        try:
            assert shell.stdin is not None
            yield shell.stdin.fileno()
        finally:
            shell.kill()


def _spawn(command: Command, options: ProcessOptions) -> Popen[bytes]:
    with TemporaryFile() as stdin:
        given = options.get("input") or b""
        stdin.write(given.encode() if isinstance(given, str) else given)
        stdin.seek(0)
        shell, cwd, env = options.get("shell", False), options.get("cwd"), options.get("env")
        return Popen(
            command, stdin=stdin, stdout=PIPE, stderr=PIPE, start_new_session=True, shell=shell, cwd=cwd, env=env
        )


def _read(pipes: BaseSelector) -> None:
    for key, _ in pipes.select(_POLL):
        if chunk := os.read(key.fd, 2**20):
            key.data.add(chunk)
        else:
            pipes.unregister(key.fileobj)


class _Output:
    def __init__(self) -> None:
        self._kept, self._size = bytearray(), 0

    def add(self, chunk: bytes) -> None:
        self._kept += chunk[: OUTPUT_LIMIT - len(self._kept)]
        self._size += len(chunk)

    def text(self) -> str:
        left_out = self._size - len(self._kept)
        return self._kept.decode(errors="replace") + (f"\n[{left_out} more bytes were left out]" if left_out else "")
