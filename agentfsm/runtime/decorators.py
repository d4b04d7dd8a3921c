"""`model`, `read` and `write`: they make a function a step, and keep its signature, docstring, types and kind."""

from __future__ import annotations

import inspect
from collections.abc import AsyncGenerator, Callable, Generator, Iterable
from contextlib import aclosing
from functools import wraps
from typing import Any, TypedDict, TypeVar, Unpack, overload

from agentfsm.machine.effects import Effect
from agentfsm.machine.step import StepKind
from agentfsm.runtime.calls import Pending, caller_of, perform
from agentfsm.runtime.hosts import async_host, drive, running_loop, sync_host
from agentfsm.runtime.limits import Duration
from agentfsm.runtime.spec import Spec, function_name, is_async, specify

F = TypeVar("F", bound=Callable[..., Any])


class StepOptions(TypedDict, total=False):
    name: str | None
    timeout: Duration
    needs: Duration


class ModelOptions(StepOptions, total=False):
    usage: Callable[[Any], Any] | None
    text: Callable[[Any], str | None] | None
    first_chunk: Duration
    idle: Duration


class ReadOptions(StepOptions, total=False):
    retries: int


class WriteOptions(StepOptions, total=False):
    subject: Callable[..., Any] | None
    reconcile: Callable[[Effect], Any] | None
    compensate: Callable[[Effect], Any] | None
    idempotent: bool | Duration
    not_applied: type[BaseException] | Iterable[type[BaseException]]
    approve: bool | Callable[..., object]


@overload
def model(function: F, /, **options: Unpack[ModelOptions]) -> F: ...
@overload
def model(**options: Unpack[ModelOptions]) -> Callable[[F], F]: ...
def model(function: Any = None, /, **options: Any) -> Any:
    """A call to a language model. Each is one turn."""
    return _decorator(StepKind.MODEL, function, options)


@overload
def read(function: F, /, **options: Unpack[ReadOptions]) -> F: ...
@overload
def read(**options: Unpack[ReadOptions]) -> Callable[[F], F]: ...
def read(function: Any = None, /, **options: Any) -> Any:
    """A tool that changes nothing, so it is safe to interrupt and to repeat."""
    return _decorator(StepKind.READ, function, options)


@overload
def write(function: F, /, **options: Unpack[WriteOptions]) -> F: ...
@overload
def write(**options: Unpack[WriteOptions]) -> Callable[[F], F]: ...
def write(function: Any = None, /, **options: Any) -> Any:
    """A tool with an effect. It is entered in the ledger before it is sent, and never sent twice by accident."""
    return _decorator(StepKind.WRITE, function, options)


def spec_of(function: object) -> Spec | None:
    """What a function, or one that it wraps, was decorated with."""
    return getattr(function, "__agentfsm__", None)


def _decorator(kind: StepKind, function: Any, options: dict[str, Any]) -> Any:
    if function is None:
        return lambda function: as_step(specify(kind, function, options))
    return as_step(specify(kind, function, options))


def as_step(spec: Spec) -> Callable[..., Any]:
    function, kind, name = spec.function, spec.kind, spec.name

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        caller = caller_of(name)
        if kind in caller.absorbs:
            value = function(*args, **kwargs)
            return await value if inspect.isawaitable(value) else value
        return await perform(spec, caller, args, kwargs, async_host(caller.host))

    def plain(*args: Any, **kwargs: Any) -> Any:
        caller = caller_of(name)
        if kind in caller.absorbs:
            return function(*args, **kwargs)
        if spec.awaits and running_loop():
            return Pending(coroutine(*args, **kwargs))
        return drive(perform(spec, caller, args, kwargs, sync_host()))

    def generator(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        return (yield from plain(*args, **kwargs))

    async def async_generator(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        async with aclosing(await coroutine(*args, **kwargs)) as stream:
            advance = stream.asend(None)
            while True:
                try:
                    chunk = await advance
                except StopAsyncIteration:
                    return
                try:
                    advance = stream.asend((yield chunk))
                except Exception as error:
                    advance = stream.athrow(error)

    wrapper: Any = coroutine if is_async(function) else plain
    if inspect.isasyncgenfunction(function):
        wrapper = async_generator
    elif inspect.isgeneratorfunction(function):
        wrapper = generator
    wrapper.__name__ = function_name(function)
    wraps(function)(wrapper).__agentfsm__ = spec  # type: ignore[attr-defined]
    return wrapper  # type: ignore[no-any-return]
