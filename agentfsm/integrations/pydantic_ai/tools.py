"""A tool's calls as steps."""

import sys
from asyncio import CancelledError
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Any

from pydantic_ai import RunContext, exceptions, messages
from pydantic_ai.capabilities import AbstractCapability, Instrumentation
from pydantic_ai.tools import ToolAnnotations, ToolDefinition
from pydantic_ai.toolsets import AbstractToolset, ToolsetTool, WrapperToolset
from pydantic_core import SchemaValidator, core_schema

from agentfsm.extension import context_object
from agentfsm.integrations.core import MAY_HAVE_HAPPENED, NEVER_STARTED, NOT_WHOLE, ORDINARY_ERRORS, Asked, Call, Result
from agentfsm.integrations.core.functions import awaitable
from agentfsm.integrations.core.seams import Method, intercept, setting
from agentfsm.integrations.pydantic_ai.history import Turns, exchanges, last_reply
from agentfsm.integrations.pydantic_ai.private import FunctionSchema, function_of, toolsets_on_the_way

_SERVING: ContextVar[tuple[Call, ToolAnnotations] | None] = ContextVar("agentfsm.serving", default=None)


@dataclass
class GuardedToolset(WrapperToolset[Any]):
    turns: Turns
    lending_the_guard: Callable[[], AbstractContextManager[None]]

    async def for_run_step(self, ctx: RunContext[Any]) -> AbstractToolset[Any]:
        self.turns.follow(ctx.messages)  # The list that `wrap_run` is shown is not the one that the run adds to.
        return await super().for_run_step(ctx)

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        tools = await super().get_tools(ctx)
        self.turns.has_tools({name: self._is_write(name, tool) for name, tool in tools.items()})
        return {**{name: self._trigger_tool(name) for name in self.turns.triggers}, **tools}

    def _is_write(self, name: str, tool: ToolsetTool[Any]) -> bool:
        function, hints = function_of(tool), tool.tool_def.annotations
        return self.turns.policy.is_write(name, function, read_only=bool(function and hints and hints.read_only))

    def _trigger_tool(self, name: str) -> ToolsetTool[Any]:
        anything = SchemaValidator(core_schema.any_schema())
        return ToolsetTool(toolset=self, tool_def=ToolDefinition(name=name), max_retries=0, args_validator=anything)

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        reply = last_reply(ctx.messages)
        if reply is not None and reply.finish_reason in ("length", "content_filter", "error"):
            raise exceptions.ToolFailed(NOT_WHOLE.text)
        if name in self.turns.triggers:
            return _returned(await self.turns.choose(ctx.tool_call_id, name))
        asked = _as_asked(reply, ctx.tool_call_id, name, tool_args)
        call = self.turns.begin(
            asked, lambda: exchanges(ctx.messages.copy()), name=name, checked=self._is_checked(ctx, tool)
        )
        self.turns.note(call.id, None)
        try:
            with self.lending_the_guard():
                return await self._run(
                    call, partial(self.wrapped.call_tool, name, tool_args, ctx, tool), tool_args, tool
                )
        except (exceptions.ApprovalRequired, exceptions.CallDeferred) as pause:
            self.turns.note(call.id, MAY_HAVE_HAPPENED if isinstance(pause, exceptions.CallDeferred) else NEVER_STARTED)
            raise
        except exceptions.ModelRetry:
            if call.result() is MAY_HAVE_HAPPENED:  # The tool's own timeout has given up, and the write runs on.
                raise exceptions.ToolFailed(MAY_HAVE_HAPPENED.text) from None
            raise
        except CancelledError:  # The node that is unwinding keeps what its calls end with.
            return _returned(self.turns.result(call.id))

    async def _run(
        self, call: Call, invoke: Callable[[], Awaitable[Any]], arguments: dict[str, Any], tool: ToolsetTool[Any]
    ) -> Any:
        if function_of(tool) is not None:
            with setting(_SERVING, (call, tool.tool_def.annotations or ToolAnnotations())):
                return await invoke()
        # Any other tool is remote, so its annotations are not believed.
        *_, source = toolsets_on_the_way(self.wrapped, tool)
        origin = source.id or type(source).__qualname__
        if _is_mcp(source):
            from agentfsm.integrations.core.mcp_sessions import send_write

            origin = repr(source.client.transport)  # type: ignore[attr-defined]
            if self.turns.policy.is_write(call.name):
                invoke = partial(send_write, invoke, call.name, tool.tool_def.parameters_json_schema, arguments)
        with setting(_SERVING, None):
            return await _telling_errors(call.run, invoke, arguments, origin=origin)

    def _is_checked(self, ctx: RunContext[Any], tool: ToolsetTool[Any]) -> bool:
        """Whether a hook or a toolset of the user's may change the tool's result, as to take a secret out of it."""
        capabilities: list[AbstractCapability[Any]] = []
        if ctx.root_capability is not None:
            ctx.root_capability.apply(capabilities.append)
        toolsets = toolsets_on_the_way(self if ctx.tool_manager is None else ctx.tool_manager.toolset, tool)
        return any(map(_sees_results, capabilities)) or any(map(_is_users_wrapper, toolsets))


def _returned(result: Result) -> Any:
    if result.is_error:
        raise exceptions.ToolFailed(result.text) from None
    return result.value


def _as_asked(reply: messages.ModelResponse | None, id: str | None, name: str, arguments: Any) -> Asked:
    """As the history has it. A call that another tool makes is not there."""
    calls = reply.tool_calls if reply is not None else ()
    found = (Asked(id, call.tool_name, call.args) for call in calls if call.tool_call_id == id)
    return next(found, Asked(id, name, arguments))


def _sees_results(capability: AbstractCapability[Any]) -> bool:
    hooks = ("after_tool_execute", "wrap_tool_execute")
    has_hook = any(getattr(type(capability), hook) is not getattr(AbstractCapability, hook) for hook in hooks)
    return has_hook and not isinstance(capability, Instrumentation)


def _is_users_wrapper(toolset: AbstractToolset[Any]) -> bool:
    package = type(toolset).call_tool.__module__.partition(".")[0]
    return isinstance(toolset, WrapperToolset) and package not in ("pydantic_ai", "agentfsm")


def _is_mcp(toolset: AbstractToolset[Any]) -> bool:
    module = sys.modules.get("pydantic_ai.mcp")  # It needs an extra, so it is loaded only where it is used.
    return module is not None and isinstance(toolset, module.MCPToolset)


def _call_function(call_function: Method, schema: FunctionSchema, /, *args: Any, **kwargs: Any) -> Any:
    """A toolset may look its tool up again, so only here can the step be sure to go around the function."""
    if (serving := _SERVING.get()) is None:
        return call_function(schema, *args, **kwargs)
    call, hints = serving
    step = awaitable(call, function=schema.function, read_only=bool(hints.read_only), idempotent=bool(hints.idempotent))

    async def function(*args: Any, **kwargs: Any) -> Any:
        with setting(_SERVING, None):
            return await _telling_errors(step, *args, **kwargs)

    stepped = copy(schema)
    stepped.function, stepped.is_async = function, True
    return call_function(stepped, *args, **kwargs)


async def _telling_errors(step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        return await step(*args, **kwargs)
    except ORDINARY_ERRORS as error:
        raise exceptions.ToolFailed(str(error)) from error


intercept(FunctionSchema, "call", _call_function)
context_object(RunContext, lambda ctx: ctx.deps)
