"""A command in a process group of its own, which ends with the step that runs it. POSIX only."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, TypedDict, Unpack

from agentfsm.runtime.calls import caller_of
from agentfsm.runtime.clock import SYSTEM_CLOCK
from agentfsm.runtime.gate import Signal
from agentfsm.runtime.hosts import Host, async_host, drive, sync_host
from agentfsm.runtime.refusal import refuse
from agentfsm.runtime.threads import in_thread
from agentfsm.runtime.work import Work

if TYPE_CHECKING:
    from selectors import BaseSelector
    from subprocess import CompletedProcess, Popen

Command = str | Sequence[str | os.PathLike[str]]

OUTPUT_LIMIT = 4 * 2**20
"""The bytes that are kept of each of stdout and stderr."""
_POLL = 0.02
_TO_TERMINATE = 1 / 25
"""The part of `grace` between SIGTERM and SIGKILL. It fits in what an interrupted write has left."""


class ProcessOptions(TypedDict, total=False):
    input: str | bytes
    shell: bool
    cwd: str | os.PathLike[str]
    env: Mapping[str, str]


async def run_process(command: Command, /, **options: Unpack[ProcessOptions]) -> CompletedProcess[str]:
    """Runs a command to its end, and returns its exit code and its output as text.

    When it exits, or its step is interrupted or times out, every process in its group is killed.
    """
    return await _run(command, options, async_host())


def run_process_sync(command: Command, /, **options: Unpack[ProcessOptions]) -> CompletedProcess[str]:
    return drive(_run(command, options, sync_host()))


async def _run(command: Command, options: ProcessOptions, host: Host) -> CompletedProcess[str]:
    if unknown := [key for key in options if key not in ProcessOptions.__annotations__]:
        raise TypeError(f"run_process has no option {unknown[0]!r}. It has input, shell, cwd and env.")
    if isinstance(command, str) != bool(options.get("shell")) or not command:
        raise TypeError('Give run_process a list, such as ["ls", "-l"], or a string together with shell=True.')
    caller = caller_of("run_process")
    with _Process(caller) as process:
        in_thread(partial(process.attend, command, options))
        try:
            await host.wait(process.done)
        except BaseException:
            process.orphan()
            await host.outlast(process.done)
            raise
    if process.error is not None:
        raise process.error
    if process.interrupted:
        await refuse(caller, host)
    completed: CompletedProcess[str] = process.result
    return completed


class _Process(Work):
    """Nested in its caller, so it hears of an interruption that a caller on a thread would not."""

    parent: Work
    _group: int | None = None
    _sent: signal.Signals
    """The last signal, which it has missed if it was being spawned."""

    def __init__(self, caller: Work) -> None:
        super().__init__(caller.execution, caller, "process")
        self.done = Signal()

    def __enter__(self) -> _Process:
        with self.execution.gate:
            self.interrupted, self._sent = self.parent.interrupted, signal.SIGKILL
            self.parent.nested = {**(self.parent.nested or {}), self: None}
        return self

    def __exit__(self, *error: object) -> None:
        with self.execution.gate:
            (self.parent.nested or {}).pop(self, None)

    def orphan(self) -> None:
        if self.interrupted:
            return
        self.interrupted = "cancel"
        if self.execution.ending and self.parent.interrupted != "time_out":
            self._signal(signal.SIGTERM)
            patience = self.execution.grace * _TO_TERMINATE
            SYSTEM_CLOCK.call_at(SYSTEM_CLOCK.now() + patience, partial(self._signal, signal.SIGKILL))
        else:  # The agent goes on at once, and must not find it still at work.
            self._signal(signal.SIGKILL)

    def _signal(self, number: signal.Signals) -> None:
        self._sent = number
        if (group := self._group) is not None:
            with suppress(ProcessLookupError, PermissionError):  # macOS refuses to signal a group of zombies.
                os.killpg(group, number)

    def attend(self, command: Command, options: ProcessOptions) -> None:
        try:
            if not self.interrupted:
                with _spawn(command, options) as child:
                    self.result = self._see_out(child)
        except Exception as error:
            self.error = error
        self.done.set()

    def _see_out(self, child: Popen[bytes]) -> CompletedProcess[str]:
        from selectors import EVENT_READ, DefaultSelector
        from subprocess import CompletedProcess

        out, err = _Output(), _Output()
        with DefaultSelector() as pipes:
            try:
                with self.execution.gate:
                    self._group = child.pid
                    if self.interrupted:
                        self._signal(self._sent)
                assert child.stdout is not None and child.stderr is not None
                pipes.register(child.stdout, EVENT_READ, out)
                pipes.register(child.stderr, EVENT_READ, err)
                while pipes.get_map() and child.poll() is None:
                    _read(pipes)
                child.wait()
            finally:
                self._signal(signal.SIGKILL)
                self._group = None
            # The pipes close as the group dies. A process that has left the group may hold them for ever.
            until = time.monotonic() + _POLL
            while pipes.get_map():
                last = time.monotonic() > until
                _read(pipes)
                if last:
                    break
        return CompletedProcess(child.args, child.returncode, out.text(), err.text())


def _spawn(command: Command, options: ProcessOptions) -> Popen[bytes]:
    # Imported here, as few programs need them and they are slow to load.
    from subprocess import PIPE, Popen
    from tempfile import TemporaryFile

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
