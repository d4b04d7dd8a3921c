"""For a framework that calls the user's functions itself.

The step goes directly around the function, so the framework's validation, error handling, timeouts and retries all
stay outside it: none of them can hide a lost reply, or be taken for one.
"""

import inspect
from collections.abc import Callable, Mapping
from functools import partial, wraps
from typing import Any, Unpack

from agentfsm.extension import Signal, async_backend, is_async, signature_of
from agentfsm.integrations.core.calls import Call, Tool


def by_name(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of this call of `function`."""
    if not args:
        return kwargs
    try:
        return {**signature_of(function).bind_partial(*args).arguments, **kwargs}
    except TypeError:  # It is about to say that they don't fit.
        return {"args": args, **kwargs}


def awaitable(call: Call, arguments: Mapping[str, Any] | None = None, **tool: Unpack[Tool]) -> Callable[..., Any]:
    """The tool's function as this call's step. It is async even if the function is not, and never blocks the loop.

    `arguments` stand in for those that it is called with, to tell this call from others.
    """
    function = tool["function"]
    assert function is not None

    @wraps(function)
    async def step(*args: Any, **kwargs: Any) -> Any:
        invoke = partial(function, *args, **kwargs)
        named = by_name(function, args, kwargs) if arguments is None else arguments
        if is_async(function):
            return await call.run(invoke, named, **tool)
        value = await from_thread(call, partial(call.run_sync, invoke, named, **tool))
        return await value if inspect.isawaitable(value) else value

    return step


async def from_thread(call: Call, run: Callable[[], Any]) -> Any:
    done = Signal()
    ended: list[tuple[Any, BaseException | None]] = []

    async def body() -> None:
        try:
            ended.append((run(), None))
        except BaseException as error:
            ended.append((None, error))
        done.set()

    call.control.threads().spawn(body)
    try:
        await async_backend().wait(done)
    except BaseException:
        call.leave()  # The thread can't tell that its framework has left.
        raise
    value, error = ended.pop()
    if error is not None:
        raise error
    return value
