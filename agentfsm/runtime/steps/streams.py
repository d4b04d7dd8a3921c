"""The consumer's side of a stream: a stand-in with the interface of what the step returned."""

from collections.abc import Callable
from functools import partial
from inspect import isawaitable
from typing import Any

from agentfsm.concurrency.backends import Backend, async_backend, drive, sync_backend
from agentfsm.concurrency.interrupts import interruptible
from agentfsm.machine.step import StepKind, StepStatus
from agentfsm.providers import DRAINING
from agentfsm.runtime.base.errors import NoActiveRun, Refused
from agentfsm.runtime.base.functions import is_async
from agentfsm.runtime.base.task import current_task
from agentfsm.runtime.steps.refusal import await_reply, collect, refuse
from agentfsm.runtime.steps.register import StepRegister
from agentfsm.runtime.steps.source import Move, Request, StreamSource, is_stream
from agentfsm.runtime.steps.step import Step

_Response = tuple[Any, BaseException | None]
_MOVES = {"close": Move.CLOSE, "aclose": Move.CLOSE, **dict.fromkeys(("send", "asend", "throw", "athrow"), Move.NEXT)}


class _Consumer:
    """Shared by the stand-ins of one step. When the last of them is dropped, so is the stream."""

    def __init__(self, step: Step, source: StreamSource, register: StepRegister) -> None:
        self.step = step
        self.source = source
        self._register = register

    @property
    def is_async(self) -> bool:
        backend = self.step.backend
        return not self.source.stays_with_consumer and (backend is None or backend.is_loop)

    def __del__(self) -> None:
        if not self.step.closed:
            self.source.drop(by_choice=not self.step.left)
            self.step.attempt.lock.post(self.step.orphan)

    async def request(self, request: Request, backend: Backend) -> _Response:
        step, source, attempt = self.step, self.source, self.step.attempt
        closing = request.move in (Move.EXIT, Move.CLOSE)
        with attempt.lock:
            serving = step.running and not step.interrupted and (closing or not attempt.unwinding)
            is_parked = step.backend is None
            if serving:
                source.ask(request)
            elif not step.closed and not closing:
                step.expect_reply()
        if serving:
            if is_parked:
                await step.go_on(backend, lambda: source.stream)
        elif closing:
            return source.close_late(request), None
        elif attempt.unwinding:
            if attempt.ended.done and current_task() is None:
                raise NoActiveRun(f"The stream of {step.name} has ended with its run. Read it inside the agent.")
            await refuse(step.parent, self._register, backend)
        elif step.machine.state in (StepStatus.SUCCEEDED, StepStatus.FAILED):
            return await self._afterwards(request, backend)
        await await_reply(step, backend)
        if request.unwinding and isinstance(step.raises, Refused | None):  # The consumer's own exception goes on.
            return source.response[0], None
        if step.closed:
            await collect(step, self._register, backend)
        elif attempt.unwinding and not closing:
            await refuse(step.parent, self._register, backend)
        return source.response

    async def _afterwards(self, request: Request, backend: Backend) -> _Response:
        """What is left of a finished stream is data, such as the final message."""
        if request.move is Move.NEXT:
            return None, StopAsyncIteration() if backend.is_loop else StopIteration()
        value = request.call()
        return await value if backend.is_loop and isawaitable(value) else value, None


@interruptible
def _advance(target: Any, iterator: list[Any], begin: Callable[[Any], Any], advance: Callable[[Any], Any]) -> Any:
    """This is no method: the source keeps its last request, which would then keep the stand-in alive."""
    if not iterator:
        iterator.append(begin(target))
    return advance(iterator[0])


def stand_in(step: Step, source: StreamSource, register: StepRegister) -> Any:
    return Stream(_Consumer(step, source, register), source.stream)


class Stream:
    __slots__ = ("__weakref__", "_consumer", "_iterator", "_target")

    def __init__(self, consumer: _Consumer, target: Any) -> None:
        object.__setattr__(self, "_consumer", consumer)
        object.__setattr__(self, "_target", target)
        object.__setattr__(self, "_iterator", [])

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._target)

    def __repr__(self) -> str:
        return repr(self._target)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._target, name, value)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._target, name)
        if not callable(value) or isinstance(value, type):
            return self._wrapped(value)
        move = _MOVES.get(name, Move.OTHER)
        if name in DRAINING and self._consumer.step.running:
            return partial(self._drain_async if is_async(value) else self._drain, value)
        if name in ("aclose", "asend", "athrow") or is_async(value):
            return lambda *args, **kwargs: self._async(move, partial(value, *args, **kwargs))
        if self._consumer.is_async:  # A plain method of an async stream doesn't wait.
            return lambda *args, **kwargs: self._wrapped(value(*args, **kwargs))
        return lambda *args, **kwargs: self._sync(move, partial(value, *args, **kwargs))

    def _drain(self, method: Callable[[], Any]) -> Any:
        for _ in self:
            pass
        return self._sync(Move.OTHER, method)

    async def _drain_async(self, method: Callable[[], Any]) -> Any:
        async for _ in self:
            pass
        return await self._async(Move.OTHER, method)

    def _check_kind(self, mistaken: tuple[str, str], meant: str, mend: str) -> None:
        """The wrong kind of loop would wait for itself."""
        if not any(hasattr(self._target, name) for name in mistaken) and hasattr(self._target, meant):
            raise TypeError(f"Read the stream of {self._consumer.step.name} with `{mend}`.")

    def _wrapped(self, value: Any) -> Any:
        if value is self._target:
            return self
        return Stream(self._consumer, value) if is_stream(value, StepKind.MODEL) else value

    def _request(self, move: Move, call: Callable[[], Any], unwinding: bool) -> Request:
        # Only the step's own stream begins and ends the step; one that was got from it just yields chunks.
        own = self._target is self._consumer.source.stream
        return Request(move if own or move is Move.NEXT else Move.OTHER, call, unwinding)

    def _taken(self, move: Move, response: _Response) -> Any:
        value, error = response
        if error is not None:
            raise error
        if move is Move.ENTER and value is not self._target and not self._is_data(value):
            return Stream(self._consumer, value)
        return value if move is Move.NEXT else self._wrapped(value)

    def _is_data(self, value: Any) -> bool:
        return self._consumer.step.spec.kind is not StepKind.MODEL or type(value).__module__ == "builtins"

    def _sync(self, move: Move, call: Callable[[], Any], unwinding: bool = False) -> Any:
        return self._taken(move, drive(self._consumer.request(self._request(move, call, unwinding), sync_backend())))

    async def _async(self, move: Move, call: Callable[[], Any], unwinding: bool = False) -> Any:
        backend = async_backend(self._consumer.step.backend)
        return self._taken(move, await self._consumer.request(self._request(move, call, unwinding), backend))

    def __iter__(self) -> Stream:
        self._check_kind(("__iter__", "__next__"), "__aiter__", "async for")
        return self

    def __next__(self) -> Any:
        return self._sync(Move.NEXT, partial(_advance, self._target, self._iterator, iter, next))

    def __aiter__(self) -> Stream:
        self._check_kind(("__aiter__", "__anext__"), "__iter__", "for")
        return self

    def __anext__(self) -> Any:
        return self._async(Move.NEXT, partial(_advance, self._target, self._iterator, aiter, anext))

    def __enter__(self) -> Any:
        return self._sync(Move.ENTER, self._target.__enter__)

    def __exit__(self, *error: Any) -> Any:
        return self._sync(Move.EXIT, partial(self._target.__exit__, *error), error[0] is not None)

    def __aenter__(self) -> Any:
        return self._async(Move.ENTER, self._target.__aenter__)

    def __aexit__(self, *error: Any) -> Any:
        return self._async(Move.EXIT, partial(self._target.__aexit__, *error), error[0] is not None)
