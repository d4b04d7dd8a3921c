"""Where code runs: asyncio, trio or a plain thread. Nothing outside this package tells them apart.

The runtime's logic is written once, as coroutines that wait only through a backend. On a thread a wait blocks instead
of suspending, so `drive` runs such a coroutine to its end in one step.

`spawn`, and a scope's `cancel` and `abandon`, are safe from any thread and from a signal handler.
"""

import sys
import threading
import types
from collections.abc import Awaitable, Callable, Coroutine, Generator
from contextlib import suppress
from contextvars import Context, copy_context
from functools import partial
from typing import Any

lazy import anyio

from agentfsm.concurrency.interrupts import Call, interruptible
from agentfsm.concurrency.lock import Signal
from agentfsm.concurrency.threads import SHARED_POOL, ThreadPool

Body = Callable[[], Coroutine[Any, Any, None]]
"""What a detached task runs. It raises nothing."""

_PASSES_TO_PASS_ON = 16
"""Passes of an asyncio loop in which a cancel gets down through nested task groups."""


@interruptible
def drive[T](coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    raise AssertionError("A coroutine on the thread backend has suspended.")


class Scope(Call):
    """A call of the user's code that can be cancelled by itself, in whichever task it runs. On a thread it can't."""

    __slots__ = ()

    def cancel(self) -> None:
        """Cancels the call once, unless it has ended by the time that the cancel arrives."""

    def cancel_after_its_caller(self) -> None:
        """The same, for a call whose caller is being cancelled too, and may pass that cancel on to it."""
        self.cancel()

    def abandon(self) -> None:
        """Leaves a cancelled call in peace."""

    def close(self, error: BaseException | None) -> bool:
        """The call has ended. Returns whether `error` is a cancel of the task around it, which must go on."""
        self.is_open = False
        return False


class Backend:
    """The threads of one pool, and the interface of the event loops."""

    __slots__ = ("_pool",)
    is_loop = False
    blocks_a_loop = False

    def __init__(self, pool: ThreadPool) -> None:
        self._pool = pool

    def spawn(self, body: Body, context: Context | None = None) -> None:
        """Starts a detached task. It never begins before this returns to a caller on its loop."""
        self._pool.submit(blocking_job(body, context))

    def wait(self, signal: Signal) -> Awaitable[Any]:
        return _block(signal)

    def wait_for_task(self, signal: Signal) -> Awaitable[Any]:
        """Like `wait`, for a signal that a task which was started or woken just now may set at once."""
        return self.wait(signal)

    def wake(self) -> None:
        """Makes the loop take a turn, so that signal handlers run. Only asyncio's can sleep through a signal."""

    async def checkpoint(self) -> None:
        """Lets a cancel that is on its way to this task arrive."""

    async def outlast(self, signal: Signal) -> None:
        """Waits, though the caller has been cancelled."""
        await self.wait(signal)

    def open_scope(self, maker: types.CodeType) -> Scope:
        """Called in the task that is about to call the user's code from the function `maker`."""
        return Scope(maker)

    def current_task(self) -> Any:
        return None

    def has_ended(self, task: Any) -> bool:
        return True

    def is_cancel(self, error: BaseException) -> bool:
        """Whether the error is how this backend cancels a task."""
        return False


class _BlockedLoop(Backend):
    """Sync code on an event loop's own thread. It must wait for nothing that needs that loop."""

    __slots__ = ()
    blocks_a_loop = True


THREAD = Backend(SHARED_POOL)
_BLOCKED_LOOP = _BlockedLoop(SHARED_POOL)


def blocking_job(body: Body, context: Context | None) -> Callable[[], None]:
    return partial((copy_context() if context is None else context).run, _run_blocking, body)


def _run_blocking(body: Body) -> None:
    if sniffio := sys.modules.get("sniffio"):  # The copied context would tell libraries that a loop runs here.
        sniffio.current_async_library_cvar.set(None)
    drive(body())


@interruptible
async def _block(signal: Signal) -> None:
    if signal.done:
        return
    lock = threading.Lock()
    lock.acquire()
    signal.then(lock.release)
    # A process signal that lands on another thread doesn't wake the main one, which alone runs its handler.
    timeout = 0.1 if threading.current_thread() is threading.main_thread() else -1
    while not lock.acquire(timeout=timeout):
        pass


class AsyncioBackend(Backend):
    __slots__ = ("asyncio", "loop")
    is_loop = True

    def __init__(self, loop: Any) -> None:
        self.loop = loop
        self.asyncio = sys.modules["asyncio"]

    def call(self, function: Callable[..., object], *args: Any, not_from: Any = None) -> None:
        """Calls `function` on the loop: at once from one of its tasks other than `not_from`, and otherwise soon."""
        task = self.asyncio.current_task(self.loop) if self.asyncio._get_running_loop() is self.loop else None
        if task is None:  # This is another thread, or it may be a signal handler while the loop is asleep.
            with suppress(RuntimeError):  # The loop has closed.
                self.loop.call_soon_threadsafe(function, *args)
        elif task is not_from:
            self.loop.call_soon(function, *args)
        else:
            function(*args)

    def spawn(self, body: Body, context: Context | None = None) -> None:
        self.call(self._start, body, copy_context() if context is None else context)

    def _start(self, body: Body, context: Context) -> Any:
        # Not `create_task`: an eager task factory would run the body at once.
        return self.asyncio.Task(body(), loop=self.loop, context=context, name="agentfsm")

    def wait(self, signal: Signal) -> Awaitable[Any]:
        future: Awaitable[Any] = self.asyncio.Future(loop=self.loop)
        signal.then(partial(self.call, _wake, future))
        return future

    @types.coroutine
    def wait_for_task(self, signal: Signal) -> Generator[Any]:
        yield  # The other task is ahead in the queue, so both get their turn in one pass of the loop.
        if not signal.done:
            yield from self.wait(signal).__await__()

    def wake(self) -> None:
        self.call(lambda: None)

    def checkpoint(self) -> Any:
        return self.asyncio.sleep(0)

    async def outlast(self, signal: Signal) -> None:
        try:
            await self.wait(signal)
        except self.asyncio.CancelledError:
            # A cancel scope cancels without end, and the shield stops that. A native cancel pierces the shield.
            with anyio.CancelScope(shield=True):
                while not signal.done:
                    with suppress(self.asyncio.CancelledError):
                        await self.wait(signal)

    def open_scope(self, maker: types.CodeType) -> Scope:
        return _AsyncioScope(maker, self)

    def current_task(self) -> Any:
        return self.asyncio.current_task(self.loop)

    def has_ended(self, task: Any) -> bool:
        return bool(task.done())

    def is_cancel(self, error: BaseException) -> bool:
        return isinstance(error, (self.asyncio.CancelledError, GeneratorExit))


def _wake(future: Any) -> None:
    if not future.done():
        future.set_result(None)


class _AsyncioScope(Scope):
    """One native cancel. Under anyio's cancel scopes, `finally` could not await and a task group would spin."""

    __slots__ = ("_backend", "_cancelled", "_cancels_before", "_task")

    def __init__(self, maker: types.CodeType, backend: AsyncioBackend) -> None:
        Call.__init__(self, maker)
        self._backend = backend
        self._task = task = backend.asyncio.current_task(backend.loop)
        self._cancels_before = task.cancelling()
        self._cancelled = False

    def cancel(self) -> None:
        # A task that cancels itself would get the error at its next await, which may be after this call has ended.
        self._backend.call(self._deliver, not_from=self._task)

    def cancel_after_its_caller(self) -> None:
        self._backend.call(lambda: self._deliver_unless_passed_on(self._task.cancelling(), _PASSES_TO_PASS_ON))

    def _deliver_unless_passed_on(self, cancels: int, passes_left: int) -> None:
        if self._task.cancelling() > cancels:  # A second cancel would abort the call's `finally`.
            return
        if passes_left:
            self._backend.loop.call_soon(self._deliver_unless_passed_on, cancels, passes_left - 1)
        else:
            self._deliver()

    def _deliver(self) -> None:
        if self.is_open:
            self._cancelled = True
            self._task.cancel()

    def close(self, error: BaseException | None) -> bool:
        self.is_open = False
        is_only_ours = self._cancelled and self._task.uncancel() <= self._cancels_before
        return error is not None and not is_only_ours and self._backend.is_cancel(error)


class _TrioBackend(Backend):
    __slots__ = ("loop", "trio")
    is_loop = True

    def __init__(self, token: Any) -> None:
        self.loop = token
        self.trio = sys.modules["trio"]

    def call(self, function: Callable[[], object]) -> None:
        if self.trio.lowlevel.in_trio_task() and self.trio.lowlevel.current_trio_token() is self.loop:
            function()
        else:
            with suppress(self.trio.RunFinishedError):
                self.loop.run_sync_soon(function)

    def spawn(self, body: Body, context: Context | None = None) -> None:
        self.call(partial(self._start, body, copy_context() if context is None else context))

    def _start(self, body: Body, context: Context) -> None:
        with suppress(RuntimeError):  # The loop is shutting down.
            self.trio.lowlevel.spawn_system_task(body, name="agentfsm", context=context)

    def wait(self, signal: Signal) -> Awaitable[Any]:
        event = self.trio.Event()
        signal.then(partial(self.call, event.set))
        return event.wait()  # type: ignore[no-any-return]

    async def outlast(self, signal: Signal) -> None:
        with self.trio.CancelScope(shield=True):
            await self.wait(signal)

    def open_scope(self, maker: types.CodeType) -> Scope:
        return _TrioScope(maker, self)

    def current_task(self) -> Any:
        return self.trio.lowlevel.current_task()

    def has_ended(self, task: Any) -> bool:
        return task.coro.cr_frame is None

    def is_cancel(self, error: BaseException) -> bool:
        if isinstance(error, BaseExceptionGroup):
            return error.subgroup(self.trio.Cancelled) is not None
        return isinstance(error, (self.trio.Cancelled, GeneratorExit))


class _TrioScope(Scope):
    __slots__ = ("_backend", "_inner", "_outer", "_task")

    def __init__(self, maker: types.CodeType, backend: _TrioBackend) -> None:
        super().__init__(maker)
        self._backend = backend
        self._task = backend.current_task()
        self._outer = backend.trio.CancelScope().__enter__()
        self._inner = backend.trio.CancelScope().__enter__()

    def cancel(self) -> None:
        self._backend.call(self._outer.cancel)

    def abandon(self) -> None:
        # Without the shield each of the call's awaits raises at once, and a call that swallows them spins.
        self._backend.spawn(self._shield)

    async def _shield(self) -> None:
        # Trio gives a cancel only to a task that waits, so one that is runnable first gets some turns to meet it.
        for _ in range(4):
            await self._backend.trio.lowlevel.cancel_shielded_checkpoint()
        self._inner.shield = True

    def close(self, error: BaseException | None) -> bool:
        self.is_open = False
        self._inner.__exit__(None, None, None)
        cancel = error if error is not None and self._backend.is_cancel(error) else None
        try:
            is_only_ours = self._outer.__exit__(cancel and type(cancel), cancel, None)
        except BaseExceptionGroup:  # The scope has taken its own cancel out of a group, and raises the rest.
            return False
        return cancel is not None and not is_only_ours


def running_backend(likely: Any = None) -> Backend | None:
    """The backend of this thread's event loop, if it has one."""
    asyncio = sys.modules.get("asyncio")
    # Another thread may be halfway through importing either library.
    if hasattr(asyncio, "_get_running_loop") and (loop := asyncio._get_running_loop()) is not None:  # type: ignore[union-attr]
        return likely if getattr(likely, "loop", None) is loop else AsyncioBackend(loop)
    trio = getattr(sys.modules.get("trio"), "lowlevel", None)
    if trio is not None and trio.in_trio_run():
        token = trio.current_trio_token()
        return likely if getattr(likely, "loop", None) is token else _TrioBackend(token)
    return None


def async_backend(likely: Any = None) -> Backend:
    """The backend of an async caller."""
    backend = running_backend(likely)
    if backend is None:
        raise RuntimeError("agentfsm's async calls need a running asyncio or trio loop.")
    return backend


def sync_backend() -> Backend:
    """The backend of a sync caller."""
    return THREAD if running_backend() is None else _BLOCKED_LOOP
