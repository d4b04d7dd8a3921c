"""One tool call of the model, run as a step."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, Unpack

from attrs import evolve

from agentfsm.integrations.core.history import History, has_result
from agentfsm.integrations.core.policy import Annotations, Policy
from agentfsm.integrations.core.results import NEVER_STARTED, Result, result_of
from agentfsm.machine.step import StepKind
from agentfsm.runtime.decorators import as_step
from agentfsm.runtime.errors import StepError
from agentfsm.runtime.hosts import async_host
from agentfsm.runtime.spec import identity_of
from agentfsm.runtime.step import TOOL_CALL, ToolCall
from agentfsm.runtime.write import Write

_INVOKE: ContextVar[Callable[[], Any]] = ContextVar("agentfsm.invoke")
"""Reaches the step through its context, so that one step function serves every call of a tool."""


class Tool(Annotations, total=False):
    """What the framework knows about a tool."""

    function: Callable[..., Any] | None
    """The user's own function, which may be decorated already."""
    server: object
    """What stands for its server, if it is remote."""


class Call:
    def __init__(self, policy: Policy, name: str, id: str | None = None, history: History | None = None) -> None:
        self.name, self.id = name, id
        self._policy = policy
        answered = None if history is None else partial(has_result, history)
        self._tool_call = ToolCall(policy.caller(), id, answered, policy.control_flow)

    @contextmanager
    def serving(self) -> Iterator[None]:
        """The steps that are called in this block are this call's."""
        token = TOOL_CALL.set(self._tool_call)
        try:
            yield
        finally:
            TOOL_CALL.reset(token)

    async def run(
        self, invoke: Callable[[], Awaitable[Any]], arguments: Mapping[str, Any], **tool: Unpack[Tool]
    ) -> Any:
        """Awaits `invoke`, the framework's way to call the tool. `arguments` only tell this call from others."""
        with self._step(_invoke, invoke, arguments, tool) as step:
            return await step()

    def run_sync(self, invoke: Callable[[], Any], arguments: Mapping[str, Any], **tool: Unpack[Tool]) -> Any:
        with self._step(_invoke_sync, invoke, arguments, tool) as step:
            return step()

    @contextmanager
    def _step(
        self, function: Callable[..., Any], invoke: Callable[[], Any], arguments: Mapping[str, Any], tool: Tool
    ) -> Iterator[Callable[[], Any]]:
        own, steps = tool.get("function"), self._tool_call.steps
        serving, invoking = TOOL_CALL.set(self._tool_call), _INVOKE.set(invoke)
        before, asks = len(steps), False
        try:
            if self._policy.is_step(self.name, own):
                yield invoke
                return
            read_only, idempotent = tool.get("read_only", False), tool.get("idempotent", False)
            spec, step = self._policy.shared_step(self.name, function, identity_of(own), read_only, idempotent)
            if spec.kind is StepKind.WRITE and (targets := _targets(tool)):
                step = as_step(evolve(spec, function=partial(function, *targets)))
            asks = bool(spec.subject or callable(spec.approve))
            if own is not None and asks:
                arguments = {**_defaults(own), **arguments}
            yield partial(step, **arguments)
        except TypeError as error:
            if len(steps) > before or not asks:
                raise
            raise StepError(f"{self.name} was not called, as its arguments don't fit: {error}") from error
        finally:
            TOOL_CALL.reset(serving)
            _INVOKE.reset(invoking)

    async def settle(self) -> None:
        """Waits for its writes, which go on when their caller leaves."""
        for step in self._tool_call.steps:
            while step.began_write or isinstance(step, Write):
                with step.execution.gate:
                    if step.closed and not step.nested:
                        break
                    change = step.execution.gate.next_change()
                await async_host().wait(change)

    def result(self) -> Result:
        """The truth about a call that gave the framework no result. To keep it true, the call then starts nothing."""
        with self._tool_call.caller.execution.gate:
            steps, self._tool_call.left = self._tool_call.steps, True
            for step in steps:
                if not step.closed:
                    step.orphan()
            # A retry that the stop has refused says less than the try before it.
            results = (result_of(step) for step in reversed(steps))
            return next((result for result in results if result is not NEVER_STARTED), NEVER_STARTED)


def _targets(tool: Tool) -> tuple[object, ...]:
    """What tells apart two tools from one factory, or on two servers. The ledger compares a partial's arguments."""
    if "server" in tool:
        return (id(tool["server"]),)
    own = tool.get("function")
    return (own.__closure__ or ()) if inspect.isfunction(own) else ()


async def _invoke(*_: object, **__: Any) -> Any:
    return await _INVOKE.get()()


def _invoke_sync(*_: object, **__: Any) -> Any:
    return _INVOKE.get()()


def _defaults(function: Callable[..., Any]) -> dict[str, Any]:
    with suppress(ValueError):
        return {p.name: p.default for p in inspect.signature(function).parameters.values() if p.default is not p.empty}
    return {}
