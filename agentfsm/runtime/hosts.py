"""Where code runs: asyncio, trio or a plain thread. No other module tells them apart.

The runtime's logic is written once, as coroutines that wait only through a host. On the thread host a wait blocks
instead of suspending, so `drive` runs such a coroutine to its end in one step.
"""

from __future__ import annotations

import sys
import threading
import types
from collections.abc import Awaitable, Callable, Coroutine, Generator
from contextlib import suppress
from contextvars import Context, copy_context
from functools import partial
from typing import Any, TypeVar

from agentfsm.runtime.gate import Signal
from agentfsm.runtime.threads import in_thread

T = TypeVar("T")
Body = Callable[[], Coroutine[Any, Any, None]]
"""It raises nothing."""


def drive(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    raise AssertionError("A coroutine on the thread host has suspended.")


class Host:
    """A plain thread, and the interface of the event loops."""

    __slots__ = ()
    is_loop = False
    blocks_a_loop = False

    def spawn(self, body: Body, context: Context | None = None) -> None:
        """Starts a detached task, from any thread. It never begins before this returns to a caller on its loop."""
        in_thread(partial((copy_context() if context is None else context).run, _run_in_thread, body))

    def wait(self, signal: Signal) -> Awaitable[Any]:
        return _block(signal)

    def wait_for_task(self, signal: Signal) -> Awaitable[Any]:
        """Like `wait`, for a signal that a task which was started or woken just now may set at once."""
        return self.wait(signal)

    async def outlast(self, signal: Signal) -> None:
        """Waits, though the caller has been cancelled."""
        await self.wait(signal)

    def current_task(self) -> Any:
        return None

    def has_ended(self, task: Any) -> bool:
        return True

    def interrupt(self, task: Any) -> None:
        """Cancels a task that `spawn` started, from any thread."""

    def abandon(self, task: Any) -> None:
        """Leaves an interrupted task in peace."""


class _BlockedLoop(Host):
    """Sync code on an event loop's own thread. It must wait for nothing that needs that loop."""

    __slots__ = ()
    blocks_a_loop = True


THREAD = Host()
_BLOCKED_LOOP = _BlockedLoop()


def _run_in_thread(body: Body) -> None:
    if sniffio := sys.modules.get("sniffio"):  # The copied context would tell libraries that a loop runs here.
        sniffio.current_async_library_cvar.set(None)
    drive(body())


async def _block(signal: Signal) -> None:
    lock = threading.Lock()
    lock.acquire()
    signal.then(lock.release)
    # A process signal that lands on another thread doesn't wake the main one, which alone runs its handler.
    while not lock.acquire(timeout=0.1 if threading.current_thread() is threading.main_thread() else -1):
        pass


class _Asyncio(Host):
    __slots__ = ("_asyncio", "loop")
    is_loop = True

    def __init__(self, loop: Any) -> None:
        self.loop = loop
        self._asyncio = sys.modules["asyncio"]

    def _call(self, function: Callable[..., object], *args: Any) -> None:
        # Without a current task this may be a signal handler, and the loop asleep.
        if self._asyncio._get_running_loop() is self.loop and self._asyncio.current_task(self.loop) is not None:
            function(*args)
        else:
            with suppress(RuntimeError):  # The loop has closed.
                self.loop.call_soon_threadsafe(function, *args)

    def spawn(self, body: Body, context: Context | None = None) -> None:
        self._call(self._start, body, copy_context() if context is None else context)

    def _start(self, body: Body, context: Context) -> Any:
        # Not `create_task`: an eager task factory would run the body at once.
        return self._asyncio.Task(body(), loop=self.loop, context=context, name="agentfsm")

    def wait(self, signal: Signal) -> Awaitable[Any]:
        future: Awaitable[Any] = self._asyncio.Future(loop=self.loop)
        signal.then(partial(self._call, _wake, future))
        return future

    @types.coroutine
    def wait_for_task(self, signal: Signal) -> Generator[Any, None, None]:
        yield  # That task is ahead in the queue, so both get their turn in one pass of the loop.
        if not signal.done:
            yield from self.wait(signal).__await__()

    async def outlast(self, signal: Signal) -> None:
        try:
            await self.wait(signal)
        except self._asyncio.CancelledError:
            import anyio

            # A cancel scope cancels without end, and the shield stops that. A native cancel pierces it.
            with anyio.CancelScope(shield=True):
                while not signal.done:
                    with suppress(self._asyncio.CancelledError):
                        await self.wait(signal)

    def current_task(self) -> Any:
        return self._asyncio.current_task(self.loop)

    def has_ended(self, task: Any) -> bool:
        return bool(task.done())

    def interrupt(self, task: Any) -> None:
        # One native cancel: under a cancel scope, `finally` could not await and a task group would spin.
        self._call(task.cancel)


def _wake(future: Any) -> None:
    if not future.done():
        future.set_result(None)


class _Trio(Host):
    __slots__ = ("_trio", "loop")
    is_loop = True

    def __init__(self, token: Any) -> None:
        self.loop = token
        self._trio = sys.modules["trio"]

    def _call(self, function: Callable[[], object]) -> None:
        if self._trio.lowlevel.in_trio_task() and self._trio.lowlevel.current_trio_token() is self.loop:
            function()
        else:
            with suppress(self._trio.RunFinishedError):
                self.loop.run_sync_soon(function)

    def spawn(self, body: Body, context: Context | None = None) -> None:
        self._call(partial(self._start, body, copy_context() if context is None else context))

    def _start(self, body: Body, context: Context) -> None:
        with suppress(RuntimeError):  # The loop is shutting down.
            self._trio.lowlevel.spawn_system_task(self._scoped, body, name="agentfsm", context=context)

    async def _scoped(self, body: Body) -> None:
        task = self.current_task()
        with self._trio.CancelScope() as outer, self._trio.CancelScope() as inner:
            _trio_scopes[task] = outer, inner
            await body()
        del _trio_scopes[task]

    def wait(self, signal: Signal) -> Awaitable[Any]:
        event = self._trio.Event()
        signal.then(partial(self._call, event.set))
        return event.wait()  # type: ignore[no-any-return]

    async def outlast(self, signal: Signal) -> None:
        with self._trio.CancelScope(shield=True):
            await self.wait(signal)

    def current_task(self) -> Any:
        return self._trio.lowlevel.current_task()

    def has_ended(self, task: Any) -> bool:
        return task.coro.cr_frame is None

    def interrupt(self, task: Any) -> None:
        if scopes := _trio_scopes.get(task):
            self._call(scopes[0].cancel)

    def abandon(self, task: Any) -> None:
        # Otherwise each of its awaits raises at once, and a task that swallows them spins.
        if scopes := _trio_scopes.get(task):
            self.spawn(partial(self._shield, scopes[1]))

    async def _shield(self, scope: Any) -> None:
        # Trio gives a cancel only to a task that waits, so one that is runnable first gets some turns to meet it.
        for _ in range(4):
            await self._trio.lowlevel.cancel_shielded_checkpoint()
        scope.shield = True


_trio_scopes: dict[Any, tuple[Any, Any]] = {}


class OwnLoop(_Asyncio):
    """An asyncio loop on a daemon thread, for async code that is reached from sync code."""

    __slots__ = ("_for_one_task", "_released", "_tasks")

    def __init__(self, *, for_one_task: bool = False) -> None:
        import asyncio

        super().__init__(asyncio.new_event_loop())
        self._tasks: set[Any] = set()
        self._released, self._for_one_task = Signal(), for_one_task
        in_thread(self._serve)

    def release(self) -> None:
        """Closes the loop once its tasks have ended."""
        self._released.set()

    def _start(self, body: Body, context: Context) -> None:
        task = super()._start(body, context)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        if self._for_one_task:
            self.release()

    def _serve(self) -> None:
        with self._asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            runner.run(self._linger())

    async def _linger(self) -> None:
        await self.wait(self._released)
        while self._tasks:
            await self._asyncio.wait(self._tasks)


def running_loop(likely: Any = None) -> Host | None:
    """The host of this thread's event loop, if it has one."""
    asyncio = sys.modules.get("asyncio")
    # Another thread may be halfway through importing either library.
    if hasattr(asyncio, "_get_running_loop") and (loop := asyncio._get_running_loop()) is not None:  # type: ignore[union-attr]
        return likely if getattr(likely, "loop", None) is loop else _Asyncio(loop)
    trio = getattr(sys.modules.get("trio"), "lowlevel", None)
    if trio is not None and trio.in_trio_run():
        token = trio.current_trio_token()
        return likely if getattr(likely, "loop", None) is token else _Trio(token)
    return None


def async_host(likely: Any = None) -> Host:
    """The host of an async caller."""
    host = running_loop(likely)
    if host is None:
        raise RuntimeError("agentfsm's async calls need a running asyncio or trio loop.")
    return host


def sync_host() -> Host:
    """The host of a sync caller."""
    return THREAD if running_loop() is None else _BLOCKED_LOOP
