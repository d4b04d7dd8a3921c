"""For a framework that calls the user's functions itself.

The step goes directly around the function, so the framework's validation, error handling, timeouts and retries all
stay outside it: none of them can hide a lost reply, or be taken for one.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from functools import partial, wraps
from typing import Any, Unpack

from agentfsm.integrations.core.calls import Call, Tool
from agentfsm.integrations.core.history import History
from agentfsm.integrations.core.policy import Policy
from agentfsm.integrations.core.results import NEVER_STARTED, Result
from agentfsm.runtime.errors import Refused
from agentfsm.runtime.gate import Signal
from agentfsm.runtime.hosts import THREAD, async_host
from agentfsm.runtime.spec import is_async
from agentfsm.runtime.step import Step
from agentfsm.runtime.work import current_work


class Calls:
    """The tool calls of one reply. A framework may try each of them more than once."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self.tries: dict[str | None, list[Call]] = {}

    def begin(self, name: str, id: str | None, history: History) -> Call:
        call = Call(self._policy, name, id, history)
        self.tries.setdefault(id, []).append(call)
        return call

    def result(self, id: str | None) -> Result:
        results = [call.result() for call in self.tries.get(id, ())]
        return next((result for result in reversed(results) if result is not NEVER_STARTED), NEVER_STARTED)


def hearing() -> Callable[[str], None]:
    """For a model step that reads its own stream. Call this in the step, and what it returns with each chunk's text."""
    step = current_work()
    assert isinstance(step, Step)

    def hear(text: str) -> None:
        with step.execution.gate:
            if step.interrupted:  # No cancel reaches a thread, and `asyncio.wait_for` can swallow one.
                raise Refused
            step.heard(text)

    return hear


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

    THREAD.spawn(body)
    try:
        await async_host().wait(done)
    except BaseException:
        call.result()  # The thread can't tell that its framework has left.
        raise
    value, error = ended.pop()
    if error is not None:
        raise error
    return value
