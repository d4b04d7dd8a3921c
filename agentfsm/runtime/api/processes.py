"""`run_process`: a command that ends with the step that runs it."""

import signal
from contextlib import nullcontext
from functools import partial
from typing import Unpack
lazy from subprocess import CompletedProcess

from agentfsm.concurrency.backends import Backend, async_backend, drive, sync_backend
from agentfsm.concurrency.clock import SYSTEM_CLOCK
from agentfsm.concurrency.commands import Command, ProcessOptions, RunningCommand
from agentfsm.runtime.api.callers import is_unguarded, outside_a_run
from agentfsm.runtime.base.task import DetachedTask, Interruption, current_task
from agentfsm.runtime.lifecycle.attempt import attempt_of
from agentfsm.runtime.steps.refusal import refuse

_TO_TERMINATE = 1 / 25
"""The part of `grace` between SIGTERM and SIGKILL. It fits in what an interrupted write has left."""


async def run_process(command: Command, /, **options: Unpack[ProcessOptions]) -> CompletedProcess[str]:
    """Runs a command to its end, and returns its exit code and its output as text.

    When it exits, or its step is interrupted or times out, every process in its group is killed.
    """
    return await _run(command, options, async_backend())


def run_process_sync(command: Command, /, **options: Unpack[ProcessOptions]) -> CompletedProcess[str]:
    return drive(_run(command, options, sync_backend()))


async def _run(command: Command, options: ProcessOptions, backend: Backend) -> CompletedProcess[str]:
    if unknown := [key for key in options if key not in ProcessOptions.__annotations__]:
        raise TypeError(f"run_process has no option {unknown[0]!r}. It has input, shell, cwd and env.")
    if isinstance(command, str) != bool(options.get("shell")) or not command:
        raise TypeError('Give run_process a list, such as ["ls", "-l"], or a string together with shell=True.')
    caller, running = current_task(), RunningCommand(command, options)
    if caller is None and not is_unguarded():
        raise outside_a_run("run_process")
    with nullcontext() if caller is None else _Nested(caller, running) as nested:
        running.start()
        try:
            await backend.wait(running.done)
        except BaseException:
            running.send(signal.SIGKILL) if nested is None else nested.orphan()
            await backend.outlast(running.done)
            raise
    if running.error is not None:
        raise running.error
    if nested is not None and nested.interrupted:
        await refuse(nested.parent, attempt_of(nested).steps, backend)
    return running.result


class _Nested(DetachedTask):
    """Stands for the command inside its caller, so it hears of an interruption that a caller on a thread would not."""

    parent: DetachedTask

    def __init__(self, caller: DetachedTask, command: RunningCommand) -> None:
        super().__init__(caller.attempt, caller, "process")
        self._command = command

    def __enter__(self) -> _Nested:
        with self.attempt.lock:
            self.parent.adopt(self)
            self.parent.note_output(self._command.output)
            if self.parent.interrupted:
                self.orphan()
        return self

    def __exit__(self, *error: object) -> None:
        with self.attempt.lock:
            self.parent.disown(self)

    def orphan(self) -> None:
        if self.interrupted:
            return
        self.interrupted = Interruption.CANCEL
        if self.attempt.unwinding and self.parent.interrupted is not Interruption.TIME_OUT:
            self._command.send(signal.SIGTERM)
            kill_at = SYSTEM_CLOCK.now() + self.attempt.grace * _TO_TERMINATE
            SYSTEM_CLOCK.call_at(kill_at, partial(self._command.send, signal.SIGKILL))
        else:  # The agent goes on at once, and must not find the command still at work.
            self._command.send(signal.SIGKILL)
