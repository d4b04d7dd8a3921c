"""For a framework that calls the user's functions itself.

The step goes directly around the function, so the framework's validation, error handling, timeouts and retries all
stay outside it: none of them can hide a lost reply, or be taken for one.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from functools import partial, wraps
from typing import Any, Unpack

from agentfsm.extension import Signal, async_backend, is_async
from agentfsm.integrations.core.calls import Call, Tool
from agentfsm.integrations.core.history import Asked, History
from agentfsm.integrations.core.policy import Policy
from agentfsm.integrations.core.results import NEVER_STARTED, Result


class Calls:
    """The tool calls of one reply. A framework may try each of them more than once."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self.tries: dict[str | None, list[Call]] = {}

    def begin(self, asked: Asked, history: History) -> Call:
        call = Call(self._policy, asked, history)
        self.tries.setdefault(asked.id, []).append(call)
        return call

    def result(self, id: str | None) -> Result:
        results = [call.result() for call in self.tries.get(id, ())]
        return next((result for result in reversed(results) if result is not NEVER_STARTED), NEVER_STARTED)


def awaitable(call: Call, arguments: Mapping[str, Any], **tool: Unpack[Tool]) -> Callable[..., Any]:
    """The tool's function as this call's step. It is async even if the function is not, and never blocks the loop."""
    function = tool["function"]
    assert function is not None

    @wraps(function)
    async def step(*args: Any, **kwargs: Any) -> Any:
        invoke = partial(function, *args, **kwargs)
        if is_async(function):
            return await call.run(invoke, arguments, **tool)
        value = await _from_thread(call, partial(call.run_sync, invoke, arguments, **tool))
        return await value if inspect.isawaitable(value) else value

    return step


async def _from_thread(call: Call, run: Callable[[], Any]) -> Any:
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
        call.result()  # The thread can't tell that its framework has left.
        raise
    value, error = ended.pop()
    if error is not None:
        raise error
    return value
