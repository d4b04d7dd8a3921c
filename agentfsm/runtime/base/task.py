"""A call of the user's code that can be interrupted, and abandoned if it will not stop.

An agent, a step, a lookup and a cleanup are each a `DetachedTask`. The run never waits for the call itself, only for
`conclude`, so the call may run in a task or thread of its own (`launch`) or in its caller's (`run`).

Methods are called under the run's lock, unless they are async or say otherwise.

Who wins a race: `conclude` is called once, for the call's end or for its abandonment, whichever comes first.
"""

import os
import threading
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack
from contextvars import Context, ContextVar, copy_context
from enum import Enum, StrEnum, auto
from functools import partial
from inspect import isawaitable, iscoroutine
from math import inf
from types import CoroutineType
from typing import Any, Protocol

from agentfsm.concurrency.backends import Backend, Scope
from agentfsm.concurrency.clock import Timer
from agentfsm.concurrency.interrupts import hang_up
from agentfsm.concurrency.lock import Signal
from agentfsm.machine.step import StepKind
from agentfsm.runtime.base.core import AttemptCore
from agentfsm.runtime.base.errors import Refused
from agentfsm.runtime.base.functions import is_async

CURRENT: ContextVar[DetachedTask | Unguarded | None] = ContextVar("agentfsm.task", default=None)
# A forked child has its parent's context, but none of the threads that serve the parent's run.
os.register_at_fork(after_in_child=lambda: CURRENT.set(None) if isinstance(CURRENT.get(), DetachedTask) else None)

STRAGGLERS: set[DetachedTask] = set()
"""All that was abandoned and still runs. This also keeps their asyncio tasks from being collected."""

PARKED = sentinel("PARKED")
"""What `serve` returns for a stream that is still open, but that no task or thread is busy with."""

_UNSET = sentinel("_UNSET")


class Unguarded:
    """Stands in `CURRENT` inside `with fsm.unguarded()`, with a new key for each step that is called there."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.key = os.urandom(16).hex()


class Interruption(StrEnum):
    """Each is also the name of the trigger that it fires on a step."""

    CANCEL = "cancel"
    TIME_OUT = "time_out"


class TaskState(Enum):
    NEW = auto()
    RUNNING = auto()
    ENDED = auto()
    ABANDONED = auto()
    """The run has given up on it, and its code still runs."""
    ENDED_LATE = auto()


_RUNNING, _ABANDONED = TaskState.RUNNING, TaskState.ABANDONED


class Receipt(Protocol):
    """A write's result on its way up to the root agent. Each step or child run that it passes through may lose it."""

    def lose(self, *, by_a_framework: bool = False) -> None: ...

    def arrive(self) -> None: ...


def current_task() -> DetachedTask | None:
    """What the calling code is part of. Code that outlives the step that started it belongs to that step's caller."""
    task = CURRENT.get()
    if not isinstance(task, DetachedTask):
        return None
    while task.state is not _RUNNING and not task.interrupted and task.parent and task.parent.attempt is task.attempt:
        task = task.parent
    return task


def _changed_since(start: Context) -> list[tuple[ContextVar[Any], Any]]:
    """The collector can't see through a context's iterator, so one in a frame that a traceback holds is never freed."""
    return [(variable, value) for variable, value in copy_context().items() if start.get(variable, _UNSET) is not value]


class DetachedTask:
    __slots__ = ("__dict__", "attempt", "name", "parent", "reply", "state")

    absorbs: tuple[StepKind, ...] = ()
    """Steps of these kinds that it calls are plain calls, and part of it."""
    interrupted: Interruption | None = None
    in_callers_task = False
    deadline = inf
    limit = "timeout"
    """The name of the time limit that is armed."""
    backend: Backend | None = None
    """Where it runs. `None` while it is parked: its caller has been given something to await, or a stream to read."""
    result: Any = None
    error: BaseException | None = None
    key: str | None = None
    """The idempotency key of the write that it sends."""
    nested: dict[DetachedTask, None] | None = None
    """The open steps, child runs and commands that it has called."""
    refused = False
    """A call from inside it has been refused."""
    began_write = False
    receipts: list[Receipt] | None = None
    passed_on: BaseException | None = None
    """The last error that a nested step gave it."""
    _uncollected: set[DetachedTask] | None = None
    """Those of its calls that have ended with receipts, which its code has yet to wake and take."""
    _scope: Scope | None = None
    _timer: Timer | None = None
    _context_changes: Sequence[tuple[ContextVar[Any], Any]] = ()

    def __init__(self, attempt: AttemptCore, parent: DetachedTask | None, name: str) -> None:
        self.attempt = attempt
        self.parent = parent
        self.name = name
        self.state = TaskState.NEW
        self.reply = Signal()
        """Set when there is something for whoever waits for it."""

    @property
    def running(self) -> bool:
        """Its code has begun and not ended, whether or not the run still waits for it."""
        return self.state is _RUNNING or self.state is _ABANDONED

    @property
    def abandoned(self) -> bool:
        return self.state is _ABANDONED or self.state is TaskState.ENDED_LATE

    def lineage(self) -> Iterator[DetachedTask]:
        task: DetachedTask | None = self
        while task is not None:
            yield task
            task = task.parent

    @property
    def holds_up(self) -> DetachedTask | None:
        return self.parent if self.in_callers_task else None

    def is_on_this_thread(self) -> bool:
        return self._scope is not None and self._scope.thread == threading.get_ident()

    # What its nested calls tell it

    def adopt(self, task: DetachedTask) -> None:
        if self.nested is None:
            self.nested = {}
        self.nested[task] = None

    def disown(self, task: DetachedTask) -> None:
        if self.nested:
            self.nested.pop(task, None)
        if task.receipts:
            self._uncollected = self._uncollected or set()
            self._uncollected.add(task)

    def forget(self, task: DetachedTask) -> None:
        if self._uncollected:
            self._uncollected.discard(task)

    def mark_refused(self) -> None:
        self.refused = True

    def mark_began_write(self) -> None:
        self.began_write = True

    def note_output(self, output: Callable[[], str]) -> None:
        """A command that it runs gives its output so far through this function."""

    def got_error(self, error: BaseException) -> None:
        self.passed_on = error

    def receive(self, receipts: list[Receipt]) -> None:
        if not self.running and self.parent is not None:  # The caller is a task that has outlived this step.
            self.parent.receive(receipts)
        elif self.receipts is None:
            self.receipts = receipts
        else:
            self.receipts += receipts

    def mark_delivered(self) -> None:
        """Its caller has got its result, and with it the results of the writes that were made inside it."""
        if self.receipts and self.parent is not None:
            self.parent.receive(self._take_receipts())

    def mark_undelivered(self) -> None:
        """Its caller may try again at once, so even the results that are still on their way to it are lost now."""
        for receipt in self._take_receipts():
            receipt.lose()
        for task in list(self._uncollected or ()):
            task.mark_undelivered()

    def _take_receipts(self) -> list[Receipt]:
        receipts, self.receipts = self.receipts or [], None
        if self.parent is not None:
            self.parent.forget(self)
        return receipts

    def mark_left(self) -> None:
        """Its caller no longer waits, so no result from inside it will arrive, however long it takes to end."""
        self.mark_undelivered()
        for task in list(self.nested or ()):
            task.mark_left()

    def expect_reply(self) -> None:
        self.reply = Signal()

    # Running

    def launch(self, backend: Backend, call: Callable[[], Any], context: Context | None = None) -> None:
        """Starts the call in a task or thread of its own. This needs no lock."""
        backend.spawn(partial(self._run_detached, backend, call), context)

    async def _run_detached(self, backend: Backend, call: Callable[[], Any]) -> None:
        try:
            await self.run(backend, call, copy_context())
        except BaseException:  # Its event loop is shutting down, and `conclude` has been told.
            return

    async def run(self, backend: Backend, call: Callable[[], Any], detached_from: Context | None = None) -> None:
        """Makes the call in the current task or thread. It raises only a cancel that is meant for that task."""
        attempt = self.attempt
        while True:
            with attempt.lock:
                if self.interrupted:
                    return
                if self.state is _RUNNING or self.begin():
                    self.state, self.backend = _RUNNING, backend
                    scope = self._scope = backend.open_scope(_RUN)
                    break
                change = self.obstacle()
            if change is None:
                return
            await backend.wait(change)
        token, surroundings, error = CURRENT.set(self), None, None
        try:
            if attempt.observers:
                surroundings = self.enter_observers()
            value = call()
            if backend.is_loop and (type(value) is CoroutineType or isawaitable(value)):
                value = await value
            if self.outlives_call(value):
                value = await self.serve(value, backend, detached=detached_from is not None)
            scope.close(None)
        except BaseException as raised:
            value, error, goes_on = None, raised, scope.close(raised)
            if isinstance(raised, GeneratorExit):  # The collector is closing a task whose loop has gone.
                attempt.lock.post(partial(self._exit, None, raised))
                raise
        if surroundings is not None:
            surroundings.close()
        CURRENT.reset(token)
        if detached_from is not None:
            self._context_changes = _changed_since(detached_from)
        if value is PARKED or (not backend.is_loop and isawaitable(value)):
            self._park(value)
        else:
            self.exit(value, error)
        if error is not None and goes_on:
            raise error

    def share_context(self) -> None:
        """Sets in the current context each variable that the call has set in its own. This needs no lock."""
        changes, self._context_changes = self._context_changes, ()
        for variable, value in changes:
            variable.set(value)

    def _park(self, value: Any) -> None:
        with self.attempt.lock:
            self.backend = self._scope = None
            if value is not PARKED:
                self.result = value
            if self.interrupted:
                self.drop_parked()
            elif value is not PARKED:
                self.hand_over(value)
            else:
                self.reply.set()

    def drop_parked(self) -> None:
        """It was interrupted while no code of it was running."""
        if iscoroutine(self.result):
            self.result.close()
        self._exit(None, Refused())

    def exit(self, value: Any, error: BaseException | None) -> None:
        """The user's code has ended. This is called outside the lock."""
        if self.interrupted and not isinstance(error, Exception | None):
            error.__traceback__ = None  # The frames of our own cancel would only keep the code's variables alive.
        with self.attempt.lock:
            self._exit(value, error)

    def _exit(self, value: Any, error: BaseException | None) -> None:
        self._scope, self.result, self.error = None, value, error
        if self._timer is not None:
            self._timer.cancel()
        if not self.abandoned:
            self.state = TaskState.ENDED
            self.conclude()
            return
        self.state = TaskState.ENDED_LATE
        STRAGGLERS.discard(self)
        self.conclude_late()
        self.attempt.revise_outcome()

    # Time limits and stops

    def arm(self, when: float, limit: str = "timeout") -> None:
        """Sets the one time limit, in place of any other."""
        if not self.interrupted:
            self.limit = limit
            self._set_timer(when, self._expire)

    def _set_timer(self, when: float, action: Callable[[], None]) -> None:
        def ring() -> None:
            if self._timer is timer and self.running:
                action()

        if self._timer is not None:
            self._timer.cancel()
        timer = self._timer = None if when == inf else self.attempt.call_at(when, ring)

    def _expire(self) -> None:
        self.interrupt(Interruption.TIME_OUT, self.time_to_unwind())

    def time_to_unwind(self, most: float = 0.05) -> float:
        """No cancel reaches a thread, so there is nothing to wait for there."""
        return min(most, self.attempt.grace / 10) if self.backend and self.backend.is_loop else 0.0

    def interrupt(self, why: Interruption = Interruption.CANCEL, patience: float = inf) -> None:
        """Cancels the code, once, and abandons it after `patience`."""
        if not self.interrupted:
            self.interrupted = why
            for task in list(self.nested or ()):
                task.orphan()
            if self._scope is not None and self.backend is not None:
                self._reach(self._scope, self.backend)
            elif self.running:
                self.drop_parked()
        elif patience == inf:
            return
        if self.state is _RUNNING:
            if patience:
                self._set_timer(self.attempt.clock.now() + patience, self.abandon)
            else:
                self.abandon()

    def _reach(self, scope: Scope, backend: Backend) -> None:
        if not backend.is_loop:
            self.hang_up(scope)
        elif self.holds_up is not None and self.holds_up.interrupted:
            scope.cancel_after_its_caller()
        else:
            scope.cancel()

    def hang_up(self, scope: Scope) -> None:
        """Sync code has been interrupted."""
        hang_up(scope, Refused)

    def abandon(self) -> None:
        self.interrupt()
        if self.state is _RUNNING:
            self.state = _ABANDONED
            if self._scope is not None:
                self._scope.abandon()
                self._free_callers_thread(self._scope)
            STRAGGLERS.add(self)
            self.attempt.add_straggler(self)
            self.conclude()

    def _free_callers_thread(self, scope: Scope) -> None:
        """`execute` can't return while abandoned code blocks the thread that called it."""
        for attempt in reversed(self.attempt.self_and_ancestors):
            interrupter = attempt.places.interrupter
            if interrupter is not None and interrupter.thread == scope.thread:
                return interrupter.force(scope, Refused)
        return None

    # What each kind of task decides

    def begin(self) -> bool:
        """Whether the code may be called now."""
        return True

    def obstacle(self) -> Signal | None:
        """After `begin` has said no: when to ask it again, or `None` if the code is never to be called."""
        return None

    def enter_observers(self) -> ExitStack | None:
        """Called outside the lock, in the call's own context."""
        return None

    def hand_over(self, awaitable: Any) -> None:
        """A sync function has returned something to await."""
        raise NotImplementedError

    def outlives_call(self, value: Any) -> bool:
        """Whether the value is a stream, which is then served."""
        return False

    def serve(self, value: Any, backend: Backend, *, detached: bool) -> Awaitable[Any]:
        raise NotImplementedError

    def orphan(self) -> None:
        """Its caller has left."""

    def conclude(self) -> None:
        """The code has ended or been abandoned."""

    def conclude_late(self) -> None:
        """Abandoned code has ended."""


_RUN = DetachedTask.run.__code__


class Errand(DetachedTask):
    """A call that the runtime makes for itself, with a time limit, such as a lookup or a cleanup."""

    def __init__(
        self,
        attempt: AttemptCore,
        name: str,
        loop: Callable[[], Backend],
        *,
        deadline: float,
        key: str | None = None,
        parent: DetachedTask | None = None,
    ) -> None:
        super().__init__(attempt, parent, name)
        self._loop = loop
        self.deadline = deadline
        self.key = key

    def start(self, call: partial[Any], threads: Backend, context: Context | None = None) -> None:
        self.launch(self._loop() if is_async(call) else threads, call, context)

    def begin(self) -> bool:
        self.arm(self.deadline)
        return True

    def hand_over(self, awaitable: Any) -> None:
        self.launch(self._loop(), lambda: awaitable)

    @property
    def succeeded(self) -> bool:
        return self.state is TaskState.ENDED and self.error is None and not self.interrupted

    def orphan(self) -> None:
        """Whoever waits for it is let go at once if it has not begun, and otherwise after a moment to unwind."""
        if self.running:
            self.interrupt(patience=self.time_to_unwind())
        elif not self.reply.done:
            self.abandon()

    def abandon(self) -> None:
        super().abandon()
        self.reply.set()

    def conclude(self) -> None:
        self.reply.set()
