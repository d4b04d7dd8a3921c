"""The user's code, detached from its caller so that it can be interrupted, and abandoned if it will not stop.

An agent, a step, a lookup and a cleanup are each a `Work`. Methods are called inside the gate, unless they are async.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextvars import Context, ContextVar
from functools import partial
from inspect import isawaitable, iscoroutine
from math import inf
from types import CoroutineType
from typing import TYPE_CHECKING, Any

from agentfsm.machine.step import StepKind
from agentfsm.runtime.clock import Timer
from agentfsm.runtime.errors import Refused
from agentfsm.runtime.gate import Signal
from agentfsm.runtime.hosts import THREAD, Host
from agentfsm.runtime.spec import is_async

if TYPE_CHECKING:
    from agentfsm.runtime.execution import Execution

CURRENT: ContextVar[Work | None] = ContextVar("agentfsm.work", default=None)

STRAGGLERS: set[Work] = set()
"""All that was abandoned and still runs. This also keeps their tasks from being collected."""


def current_work() -> Work | None:
    """What the calling code is part of. A task that outlives its step belongs to the step's caller."""
    work = CURRENT.get()
    while work is not None and not work.running and not work.interrupted and work.parent is not None:
        if work.parent.execution is not work.execution:
            break
        work = work.parent
    return work


class Work:
    absorbs: tuple[StepKind, ...] = ()
    """Steps of these kinds, called from inside, are part of this work."""
    running = False
    interrupted: str | None = None
    """`cancel` or `time_out`."""
    abandoned = False
    deadline = inf
    limit = "timeout"
    """The name of the time limit that is armed."""
    host: Host | None = None
    """`None` while a value that is still to be awaited lies with the caller."""
    task: Any = None
    result: Any = None
    error: BaseException | None = None
    key: str | None = None
    """The idempotency key of the write that this sends."""
    nested: dict[Work, None] | None = None
    """The open steps and child runs that it has called."""
    refused = False
    """A call from inside it has been refused."""
    began_write = False
    wrote: list[str] | None = None
    """Keys of the writes whose results it got. Whoever doesn't get its own result has not seen them."""
    passed_on: BaseException | None = None
    """The last error that a nested step gave it."""
    _timer: Timer | None = None

    def __init__(self, execution: Execution, parent: Work | None, name: str) -> None:
        self.execution = execution
        self.parent = parent
        self.name = name

    def lineage(self) -> Iterator[Work]:
        work: Work | None = self
        while work is not None:
            yield work
            work = work.parent

    def launch(self, host: Host, call: Callable[[], Any], context: Context | None = None) -> None:
        host.spawn(partial(self._body, host, call), context)

    async def _body(self, host: Host, call: Callable[[], Any]) -> None:
        CURRENT.set(self)
        with self.execution.gate:
            if self.interrupted or not (self.running or self.begin(host, call)):
                return
            self.running, self.host, self.task = True, host, host.current_task()
        for observer in self.execution.observers if hasattr(self, "spec") else ():
            self._around = observer.around(self), getattr(self, "_around", None)  # type: ignore[arg-type]
            self._around[0].__enter__()
        try:
            value = call()
            if type(value) is CoroutineType or isawaitable(value):
                if not host.is_loop:
                    self._park(value)
                    return
                value = await value
            if self.outlives_call(value):
                value = await self.serve(value, host)
                if self.host is None:
                    return
        except BaseException as error:
            if self.interrupted and not isinstance(error, Exception):
                error.__traceback__ = None  # Our own cancel's frames would only keep the code's locals alive.
            self.exit(None, error)
        else:
            self.exit(value, None)

    def _park(self, awaitable: Any) -> None:
        with self.execution.gate:
            self.host = self.task = None
            self.result = awaitable
            if self.interrupted:
                self._drop_parked()
            else:
                self.hand_over(awaitable)

    def _drop_parked(self) -> None:
        if iscoroutine(self.result):
            self.result.close()
        self.exit(None, Refused())

    def exit(self, value: Any, error: BaseException | None) -> None:
        """The user's code has ended."""
        with self.execution.gate:
            self.running, self.task, self.result, self.error = False, None, value, error
            if self._timer is not None:
                self._timer.cancel()
            if not self.abandoned:
                self.conclude()
                return
            STRAGGLERS.discard(self)
            self.conclude_late()
            self.execution.revise_outcome()

    def arm(self, when: float, limit: str = "timeout") -> None:
        """Sets the one time limit, in place of any other."""
        if not self.interrupted:
            self.limit = limit
            self._set_timer(when, self.expire)

    def _set_timer(self, when: float, action: Callable[[], None]) -> None:
        def ring() -> None:
            if self._timer is timer and self.running:
                action()

        if self._timer is not None:
            self._timer.cancel()
        timer = self._timer = None if when == inf else self.execution.call_at(when, ring)

    def expire(self) -> None:
        self.interrupt("time_out", self.time_to_unwind())

    def time_to_unwind(self, most: float = 0.05) -> float:
        """A thread can't be interrupted, so there is nothing to wait for."""
        return min(most, self.execution.grace / 10) if self.host and self.host.is_loop else 0.0

    def interrupt(self, why: str = "cancel", patience: float = inf) -> None:
        """Cancels the code, once, and abandons it after `patience`."""
        if not self.interrupted:
            self.interrupted = why
            for work in list(self.nested or ()):
                work.orphan()
            if self.running and self.host is None:
                self._drop_parked()
            elif self.running and self.host is not None:
                self.host.interrupt(self.task)
        elif patience == inf:
            return
        if self.running and not self.abandoned:
            if patience:
                self._set_timer(self.execution.machine.clock() + patience, self.abandon)
            else:
                self.abandon()

    def abandon(self) -> None:
        self.interrupt()
        if self.running and not self.abandoned and self.host is not None:
            self.abandoned = True
            self.host.abandon(self.task)
            STRAGGLERS.add(self)
            for execution in self.execution.line:
                execution.stragglers += (self,)
            self.conclude()

    def begin(self, host: Host, call: Callable[[], Any]) -> bool:
        """Whether the code may be called."""
        return True

    def hand_over(self, awaitable: Any) -> None:
        """A sync function has returned something to await."""
        self.launch(self.execution.loop(), lambda: awaitable)

    def outlives_call(self, value: Any) -> bool:
        """Whether the value is a stream, which is then served."""
        return False

    async def serve(self, value: Any, host: Host) -> Any:
        raise NotImplementedError

    def orphan(self) -> None:
        """Its caller has left."""

    def conclude(self) -> None:
        """The code has ended or been abandoned. Called once."""

    def conclude_late(self) -> None:
        """Abandoned code has ended."""


class Errand(Work):
    """A call that the runtime makes for itself, with a time limit: a lookup, a compensation, a resend or a cleanup."""

    def __init__(self, execution: Execution, name: str, loop: Callable[[], Host]) -> None:
        super().__init__(execution, None, name)
        self._loop = loop
        self.done = Signal()

    def start(self, call: partial[Any], deadline: float, context: Context | None = None) -> None:
        self.deadline = deadline
        self.launch(self._loop() if is_async(call) else THREAD, call, context)

    def begin(self, host: Host, call: Callable[[], Any]) -> bool:
        self.arm(self.deadline)
        return True

    def hand_over(self, awaitable: Any) -> None:
        self.launch(self._loop(), lambda: awaitable)

    @property
    def succeeded(self) -> bool:
        return self.done.done and not self.running and self.error is None and not self.interrupted

    def abandon(self) -> None:
        super().abandon()
        self.done.set()

    def conclude(self) -> None:
        self.done.set()
