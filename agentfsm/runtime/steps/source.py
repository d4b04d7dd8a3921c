"""The step's side of a stream, which it opens, advances and closes at the requests of its consumer.

A stream is served by one task or thread from its first request to its end, since a cancel scope that it opens must be
closed in the same task. A sync stream of a step that runs on its caller's thread is served on its consumer's thread.

`ask` is called under the run's lock. The async methods run in the step's own call, and take the lock themselves.
"""

import io
import os
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from functools import lru_cache, partial
from inspect import isawaitable, isroutine
from typing import Any, Protocol

from attrs import frozen

from agentfsm.concurrency.backends import Backend
from agentfsm.concurrency.interrupts import interruptible
from agentfsm.concurrency.lock import Signal
from agentfsm.machine.step import StepKind
from agentfsm.providers import StreamCounts, chunk_text, reply_usage, snapshot_usage
from agentfsm.runtime.base.errors import Refused
from agentfsm.runtime.base.task import PARKED, DetachedTask
from agentfsm.runtime.steps.output import Output
from agentfsm.runtime.steps.spec import Spec


def is_stream(value: Any, kind: StepKind) -> bool:
    return _is_stream_type(type(value), kind)  # type: ignore[arg-type]


@lru_cache(maxsize=1024)
def _is_stream_type(cls: type, kind: StepKind) -> bool:
    def defines(*names: str) -> bool:
        return any(isroutine(getattr(cls, name, None)) for name in names)

    if hasattr(cls, "gi_frame") or hasattr(cls, "ag_frame"):
        return True
    # A cursor or a file that a tool returns is its result, which the agent may keep and use in any way.
    if kind is StepKind.MODEL and defines("__next__") and not issubclass(cls, (io.StringIO, io.BytesIO)):
        return True
    if kind is not StepKind.WRITE and defines("__aiter__"):
        return True
    # A response or a client can be used without `with`, and so may never be entered.
    return defines("__enter__", "__aenter__") and not defines("close", "aclose") and not issubclass(cls, os.PathLike)


class Move(Enum):
    NEXT = auto()
    ENTER = auto()
    EXIT = auto()
    CLOSE = auto()
    OTHER = auto()


@frozen
class Request:
    move: Move
    call: Callable[[], Any]
    unwinding: bool = False
    """The consumer leaves its `with` block by an exception."""


class Watch(Protocol):
    def __call__(self, seconds: float = ..., limit: str = ...) -> None:
        """Arms the step's timeout, or the named limit if its `seconds` from now are over sooner."""


class StreamSource:
    request: Request | None = None
    response: tuple[Any, BaseException | None] = (None, None)
    """For the consumer. The end of an iterator is an error here, as it can't be raised through a coroutine."""
    entered = False
    complete = False
    dropped = False
    """Its consumer has let go of it, without closing it."""
    _inside: Any = None
    _chunks = 0

    def __init__(
        self,
        stream: Any,
        task: DetachedTask,
        spec: Spec,
        output: Output,
        watch: Watch,
        keep_text: Callable[[str], None],
        *,
        first_chunk_left: float,
        in_callers_task: bool,
    ) -> None:
        self.stream = stream
        self._task, self._attempt, self._spec, self._output = task, task.attempt, spec, output
        self._counts = StreamCounts()
        self._watch, self._keep_text = watch, keep_text
        self._asked = Signal()
        self._first_chunk_left = first_chunk_left
        self.is_sync = hasattr(stream, "__next__") or hasattr(stream, "__enter__")
        self.stays_with_consumer = in_callers_task and self.is_sync and not self._is_async()

    def _is_async(self) -> bool:
        return hasattr(self.stream, "__aiter__") or hasattr(self.stream, "__aenter__")

    @property
    def is_idle(self) -> bool:
        """It does nothing until it is asked for a chunk. One that has been entered may yet be left in good order."""
        return self.request is None and not self.entered

    def wake(self) -> None:
        self._asked.set()

    def drop(self, *, by_choice: bool) -> None:
        """Its consumer has gone. A stream that nobody else serves is left to the collector, as it is without a run."""
        self.dropped = by_choice
        if self.stays_with_consumer:
            self.stream = self._inside = None

    def close_late(self, request: Request) -> Any:
        """The step is over. Its own task or thread has closed the stream, unless it had none."""
        if not self.stays_with_consumer or not (self.entered or request.move is Move.CLOSE):
            return None
        self.entered = False
        return request.call()

    def ask(self, request: Request) -> None:
        """The step's `reply` is set when there is a response."""
        if self.request is not None:
            raise RuntimeError(f"The stream of {self._spec.name} is already being read by another task.")
        self.request, self.response = request, (None, None)
        self._task.expect_reply()
        if request.move in (Move.NEXT, Move.ENTER):
            self._watch(*((self._spec.idle, "idle") if self._chunks else (self._first_chunk_left, "first_chunk")))
        self.wake()

    @interruptible
    async def serve(self, backend: Backend, *, detached: bool) -> Any:
        """Until the stream is over if this is the step's own task or thread, and else for one request at most."""
        stays = detached and (backend.is_loop or self.is_sync)
        with self._attempt.lock:
            if self.request is None and not self._task.interrupted:
                self._watch()
                if not stays:
                    return PARKED
                self._task.reply.set()
        try:
            while True:
                await backend.wait(self._asked)
                with self._attempt.lock:
                    request, self._asked = self.request, Signal()
                    if self._task.interrupted:
                        raise Refused
                if request is not None and await self._do(request, backend):
                    return self._result()
                if not stays:
                    return PARKED
        except BaseException as error:
            await self.shut(error, backend)
            raise

    @interruptible
    async def _do(self, request: Request, backend: Backend) -> bool:
        """Whether the stream is over."""
        task, move, began = self._task, request.move, self._attempt.clock.now()
        if move is Move.EXIT:
            self.entered = False
            self._output.add_usage(snapshot_usage(self._inside))
        try:
            value = await _settled(request.call, backend)
        except _End as end:
            self.response, self.complete = (None, end.args[0]), True
            over = not self.entered
        except Exception as error:
            if task.interrupted or (move is not Move.OTHER and not self.entered):
                raise
            self.response, over = (None, error), False
            task.got_error(error)
        else:
            self.response = value, None
            over = move is Move.EXIT or (move is Move.CLOSE and not self.entered)
            if move is Move.ENTER:
                self.entered, self._inside = True, value
            elif move is Move.EXIT:
                self._judge_exit(request)
            elif move is Move.OTHER and self._spec.kind is StepKind.MODEL:  # It may return the whole reply.
                self._output.add_usage(reply_usage(value))
        with self._attempt.lock:
            if not over and (task.interrupted or (self._attempt.unwinding and not self.entered)):
                raise Refused
            if move is Move.NEXT and self.response[1] is None:
                self._note(self.response[0])
            if not over:
                self._first_chunk_left -= self._attempt.clock.now() - began
                self.request = None
                self._watch()
                task.reply.set()
        return over

    def _judge_exit(self, request: Request) -> None:
        if not request.unwinding:
            self.complete = self.complete or not self._chunks
        elif self._task.passed_on is not None:
            raise self._task.passed_on
        elif not self.complete:
            raise Refused

    def _result(self) -> Any:
        if self._spec.kind is StepKind.WRITE and not self.complete:
            raise Refused
        return "".join(self._output.pieces) if self._output.pieces else None

    def _note(self, chunk: Any) -> None:
        self._chunks += 1
        if self._spec.kind is StepKind.MODEL:
            self._output.read_usage(chunk, self._counts.read)
        with suppress(Exception):
            if text := (self._spec.text or chunk_text)(chunk):
                self._keep_text(text)

    async def shut(self, error: BaseException, backend: Backend) -> None:
        stream = self.stream
        close = getattr(stream, "aclose", None) or getattr(stream, "close", None)
        if self.entered:
            self.entered = False
            leave = stream.__aexit__ if hasattr(stream, "__aexit__") else stream.__exit__
            close = partial(leave, type(error), error, error.__traceback__)
        if close is not None:
            with suppress(Exception):
                await _settled(close, backend)


class _End(Exception):
    """Carries `StopIteration`, which Python turns into `RuntimeError` when it leaves a coroutine."""


@interruptible
async def _settled(call: Callable[[], Any], backend: Backend) -> Any:
    try:
        value = call()
        return await value if backend.is_loop and isawaitable(value) else value
    except (StopIteration, StopAsyncIteration) as end:
        raise _End(end) from None
