"""`model`, `read` and `write`: they make a function a step, and keep its signature, docstring, types and kind."""

import inspect
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Mapping
from contextlib import AbstractContextManager, aclosing, nullcontext
from functools import partial, wraps
from typing import Any, Literal, TypedDict, Unpack, overload

from agentfsm.concurrency.backends import Backend, async_backend, drive, running_backend, sync_backend
from agentfsm.concurrency.interrupts import interruptible
from agentfsm.machine.effects import Effect
from agentfsm.machine.step import StepKind
from agentfsm.runtime.api import repeats
from agentfsm.runtime.api.callers import acting_as, is_unguarded, stray_step
from agentfsm.runtime.base.functions import function_name, is_async
from agentfsm.runtime.base.limits import Duration, ThreadChoice
from agentfsm.runtime.base.task import DetachedTask, Unguarded, current_task
from agentfsm.runtime.steps.calls import Pending, perform
from agentfsm.runtime.steps.spec import Spec, specify
from agentfsm.runtime.steps.step import Step
from agentfsm.runtime.writes.identity import WriteTool, label_of
from agentfsm.runtime.writes.write import Write


class StepOptions(TypedDict, total=False):
    name: str | None
    timeout: Duration
    needs: Duration
    thread: ThreadChoice


class ModelOptions(StepOptions, total=False):
    usage: Callable[[Any], Any] | None
    text: Callable[[Any], str | None] | None
    first_chunk: Duration
    idle: Duration


class ReadOptions(StepOptions, total=False):
    retries: int


class WriteOptions(StepOptions, total=False):
    subject: Callable[..., Any] | None
    details: Callable[..., Any] | None
    reconcile: Callable[[Effect], Any] | None
    compensate: Callable[[Effect], Any] | None
    idempotent: bool | Duration
    not_applied: type[BaseException] | Iterable[type[BaseException]]
    approve: bool | Callable[..., object]
    once: bool | Duration
    on_uncertain: Literal["stop", "tell"]


@overload
def model[F: Callable[..., Any]](function: F, /, **options: Unpack[ModelOptions]) -> F: ...
@overload
def model[F: Callable[..., Any]](**options: Unpack[ModelOptions]) -> Callable[[F], F]: ...
def model(function: Any = None, /, **options: Any) -> Any:
    """A call to a language model. Each is one turn."""
    return _decorator(StepKind.MODEL, function, options)


@overload
def read[F: Callable[..., Any]](function: F, /, **options: Unpack[ReadOptions]) -> F: ...
@overload
def read[F: Callable[..., Any]](**options: Unpack[ReadOptions]) -> Callable[[F], F]: ...
def read(function: Any = None, /, **options: Any) -> Any:
    """A tool that changes nothing, so it is safe to interrupt and to repeat."""
    return _decorator(StepKind.READ, function, options)


@overload
def write[F: Callable[..., Any]](function: F, /, **options: Unpack[WriteOptions]) -> F: ...
@overload
def write[F: Callable[..., Any]](**options: Unpack[WriteOptions]) -> Callable[[F], F]: ...
def write(function: Any = None, /, **options: Any) -> Any:
    """A tool with an effect. It is entered in the ledger before it is sent, and never sent twice by accident."""
    return _decorator(StepKind.WRITE, function, options)


def declaration_of(function: object) -> tuple[StepKind, str] | None:
    """The kind and name that a function, or one that it wraps, was decorated with."""
    return getattr(function, "__agentfsm__", None)


def write_tool_of(function: object) -> WriteTool | None:
    return getattr(function, "__agentfsm_write__", None)


def may_look_up(function: object) -> bool:
    """Whether `reconcile` takes the function. It refuses only a write that has no lookup."""
    tool = write_tool_of(function)
    return tool is None or tool.spec.reconcile is not None


def _decorator(kind: StepKind, function: Any, options: dict[str, Any]) -> Any:
    return partial(make_step, kind, options=options) if function is None else make_step(kind, function, options)


def make_step(
    kind: StepKind,
    function: Callable[..., Any],
    options: Mapping[str, Any],
    *,
    stands_for: Callable[..., Any] | None = None,
    origin: str = "",
    hint: str | None = None,
) -> Callable[..., Any]:
    """`function` as a step, with the options of `fsm.model`, `fsm.read` or `fsm.write`.

    If `function` only forwards to the user's tool, give that as `stands_for`: its name, its `self` and its closure
    tell its writes from another function's. `origin` does the same for a remote tool, such as its server's address.
    The outcome adds `hint` if the write is left uncertain.
    """
    spec, tool = specify(kind, function, options), None
    if kind is StepKind.WRITE:
        label = "" if options.get("name") and stands_for is None else label_of(stands_for or function)
        tool = WriteTool(spec, label=label, stands_for=stands_for, origin=origin, hint=hint)
    return _wrapper(spec, tool)


def _wrapper(spec: Spec, tool: WriteTool | None) -> Callable[..., Any]:
    function, kind, name = spec.function, spec.kind, spec.name

    def performed(caller: DetachedTask, args: tuple[Any, ...], kwargs: dict[str, Any], backend: Backend) -> Any:
        attempt: Any = caller.attempt
        if tool is None:
            return perform(
                Step(spec, attempt.steps, caller, partial(function, *args, **kwargs), backend), attempt.steps
            )
        return perform(Write(tool, attempt.ledger(), attempt.steps, caller, args, kwargs, backend), attempt.steps)

    def as_step(caller: DetachedTask, args: tuple[Any, ...], kwargs: dict[str, Any], backend: Backend) -> Any:
        if caller.attempt.budgeted and kind is not StepKind.MODEL and repeats.counts_repeats(caller):
            step = partial(performed, caller, args, kwargs, backend)
            return repeats.counted(step, repeats.identify(spec, args, kwargs), caller.attempt)
        return performed(caller, args, kwargs, backend)

    def plain_call(caller: DetachedTask | None) -> AbstractContextManager[None]:
        if caller is None and not is_unguarded():
            raise stray_step(name)
        return nullcontext() if caller is not None or kind is not StepKind.WRITE else acting_as(Unguarded(name))

    @interruptible
    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        caller = current_task()
        if caller is not None and kind not in caller.absorbs:
            return await as_step(caller, args, kwargs, async_backend(caller.backend))
        with plain_call(caller):
            value = function(*args, **kwargs)
            return await value if inspect.isawaitable(value) else value

    @interruptible
    def plain(*args: Any, **kwargs: Any) -> Any:
        caller = current_task()
        if caller is None or kind in caller.absorbs:
            with plain_call(caller):
                return function(*args, **kwargs)
        if spec.returns.awaitable and running_backend():
            return Pending(coroutine(*args, **kwargs))
        return drive(as_step(caller, args, kwargs, sync_backend()))

    @interruptible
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
    wraps(function)(wrapper).__agentfsm__ = kind, name  # type: ignore[attr-defined]
    wrapper.__agentfsm_write__ = tool
    return wrapper  # type: ignore[no-any-return]
