"""The step's side of a stream. One task opens, advances and closes it, at the requests of its consumer."""

from __future__ import annotations

import io
import os
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from functools import lru_cache
from inspect import isawaitable
from typing import TYPE_CHECKING, Any

from attrs import frozen

from agentfsm.machine.step import StepKind
from agentfsm.providers import chunk_text, chunk_usage, reply_usage, snapshot_usage, updated
from agentfsm.runtime.errors import Refused
from agentfsm.runtime.gate import Signal
from agentfsm.runtime.hosts import Host

if TYPE_CHECKING:
    from agentfsm.runtime.step import Step


def is_stream(value: Any, kind: StepKind) -> bool:
    return _is_stream_type(type(value), kind)  # type: ignore[arg-type]


@lru_cache(maxsize=1024)
def _is_stream_type(cls: type, kind: StepKind) -> bool:
    def has(*names: str) -> bool:
        return any(hasattr(cls, name) for name in names)

    if issubclass(cls, (io.StringIO, io.BytesIO)) or cls.__module__ == "unittest.mock":  # They only look like one.
        return False
    # A cursor that a write returns is its result; only a generator has yet to do the work.
    if has("gi_frame", "ag_frame") or (kind is not StepKind.WRITE and has("__next__", "__aiter__")):
        return True
    # A response or a client can be used without `with`, and so may never be entered.
    return has("__enter__", "__aenter__") and not has("close", "aclose") and not issubclass(cls, os.PathLike)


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


class Pump:
    request: Request | None = None
    response: tuple[Any, BaseException | None] = (None, None)
    """For the consumer. The end of an iterator is an error here, as it can't be raised through a coroutine."""
    entered = False
    inside: Any = None
    complete = False
    dropped = False
    """Its consumer has let go of it, without closing it."""
    _chunks = 0

    def __init__(self, step: Step, source: Any) -> None:
        self.step = step
        self.source = source
        self._asked = Signal()
        self._first_chunk_left = step.spec.first_chunk - (step.execution.machine.clock() - step.started_at)

    @property
    def is_parked(self) -> bool:
        """It does nothing until it is asked for a chunk. One that has been entered may yet be left in good order."""
        return self.request is None and not self.entered

    def wake(self) -> None:
        self._asked.set()

    def ask(self, request: Request, host: Host) -> None:
        """Inside the gate, while the step runs. The step's `reply` is set when there is a response."""
        step = self.step
        if self.request is not None:
            raise RuntimeError(f"The stream of {step.name} is already being read by another task.")
        self.request, self.response, step.reply = request, (None, None), Signal()
        if request.move in (Move.NEXT, Move.ENTER):
            limit, seconds = ("idle", step.spec.idle) if self._chunks else ("first_chunk", self._first_chunk_left)
            step.watch(step.execution.machine.clock() + seconds, limit)
        if step.host is None:
            step.launch(host, lambda: self.source)
        self.wake()

    async def serve(self, host: Host) -> Any:
        step, gate = self.step, self.step.execution.gate
        with gate:
            if self.request is None and not step.interrupted:
                step.watch()
                step.reply.set()
                if not host.is_loop and not (hasattr(self.source, "__next__") or hasattr(self.source, "__enter__")):
                    step.host = step.task = None  # It is async, so it goes on in a task of its consumer's loop.
                    return None
        try:
            while True:
                await host.wait(self._asked)
                with gate:
                    request, self._asked = self.request, Signal()
                    if step.interrupted:
                        raise Refused
                if request is not None and await self._do(request, host):
                    return self._result()
        except BaseException as error:
            with suppress(Exception):
                await _settled(self._shut(error), host)
            raise

    async def _do(self, request: Request, host: Host) -> bool:
        """Whether the stream is over."""
        step, move = self.step, request.move
        began = step.execution.machine.clock()
        if move is Move.EXIT:
            self.entered = False
            self._count(snapshot_usage(self.inside))
        try:
            value = request.call()
            if host.is_loop and isawaitable(value):
                value = await value
        except (StopIteration, StopAsyncIteration) as end:
            self.response, self.complete = (None, end), True
            over = not self.entered
        except Exception as error:
            if step.interrupted or (move is not Move.OTHER and not self.entered):
                raise
            self.response, over = (None, error), False
            step.passed_on = error
        else:
            self.response = value, None
            over = move is Move.EXIT or (move is Move.CLOSE and not self.entered)
            if move is Move.ENTER:
                self.entered, self.inside = True, value
            elif move is Move.EXIT:
                self._judge_exit(request)
            elif move is Move.OTHER and step.spec.kind is StepKind.MODEL:  # Such as `get_final_completion`.
                self._count(reply_usage(value))
        with step.execution.gate:
            if not over and (step.interrupted or (step.execution.ending and not self.entered)):
                raise Refused
            if move is Move.NEXT and self.response[1] is None:
                self._note(self.response[0])
            if not over:
                self._first_chunk_left -= step.execution.machine.clock() - began
                self.request = None
                step.watch()
                step.reply.set()
        return over

    def _judge_exit(self, request: Request) -> None:
        if not request.unwinding:
            self.complete = self.complete or not self._chunks
        elif self.step.passed_on is not None:
            raise self.step.passed_on
        elif not self.complete:
            raise Refused

    def _result(self) -> Any:
        if self.step.spec.kind is StepKind.WRITE and not self.complete:
            raise Refused
        return self.step.pieces and "".join(self.step.pieces)

    def _note(self, chunk: Any) -> None:
        step = self.step
        self._chunks += 1
        if step.spec.kind is StepKind.MODEL:
            self._count(step.read_usage(chunk, chunk_usage))
        with suppress(Exception):
            if text := (step.spec.text or chunk_text)(chunk):
                step.keep_text(text)

    def _count(self, usage: Any) -> None:
        if usage is not None:
            self.step.usage = updated(self.step.usage, usage)

    def _shut(self, error: BaseException) -> Any:
        source = self.source
        if self.entered:
            self.entered = False
            leave = source.__aexit__ if hasattr(source, "__aexit__") else source.__exit__
            return leave(type(error), error, error.__traceback__)
        close = getattr(source, "aclose", None) or getattr(source, "close", None)
        return close and close()


async def _settled(value: Any, host: Host) -> Any:
    return await value if host.is_loop and isawaitable(value) else value
