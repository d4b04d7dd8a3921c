"""A tool's calls as steps."""

from __future__ import annotations

import asyncio
import copy
import json
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

from agents import (
    Agent,
    ApplyPatchTool,
    CustomTool,
    FunctionTool,
    LocalShellTool,
    ModelBehaviorError,
    ShellTool,
    Tool,
)
from agents.mcp import MCPServer
from agents.tool import _DEFAULT_FAILURE_HANDLED_ATTR, _SYNC_FUNCTION_TOOL_MARKER, _FailureHandlingFunctionToolInvoker
from agents.tool_context import ToolContext

from agentfsm import NotApplied
from agentfsm.integrations import mcp
from agentfsm.integrations.core import ORDINARY_ERRORS, Policy
from agentfsm.integrations.core.calls import Tool as Known
from agentfsm.integrations.core.framework import awaitable
from agentfsm.integrations.openai_agents.servers import request_to
from agentfsm.integrations.openai_agents.turns import current_turns

Invoke = Callable[[ToolContext[Any], str], Awaitable[Any]]


def guarded_tool(tool: Tool, policy: Policy, trusted: tuple[MCPServer, ...]) -> Tool:
    """A copy. A tool that the provider hosts has nothing here to guard."""
    tool = copy.copy(tool)
    step = partial(_callback, policy, tool.name)
    if isinstance(tool, FunctionTool):
        _guard_function(tool, policy, trusted)
    elif isinstance(tool, CustomTool):
        tool.on_invoke_tool = step(tool.on_invoke_tool, lambda context, text: (context.tool_call_id, {"input": text}))
    elif isinstance(tool, ShellTool | LocalShellTool) and tool.executor is not None:
        tool.executor = step(tool.executor, lambda request: (request.data.call_id, {"action": request.data.action}))
    elif isinstance(tool, ApplyPatchTool):
        edits = ("create_file", "update_file", "delete_file")
        tool.editor = SimpleNamespace(**{edit: step(getattr(tool.editor, edit), _patch) for edit in edits})
    return tool


def _patch(operation: Any) -> tuple[str | None, dict[str, Any]]:
    return operation.call_id, {name: getattr(operation, name) for name in ("type", "path", "diff", "move_to")}


def _callback(policy: Policy, name: str, function: Callable[..., Any], identify: Callable[..., Any]) -> Any:
    async def step(*args: Any) -> Any:
        call_id, arguments = identify(*args)
        call = current_turns().call(policy, name, call_id)
        return await awaitable(call, arguments, function=function)(*args)

    return step


def _guard_function(tool: FunctionTool, policy: Policy, trusted: tuple[MCPServer, ...]) -> None:
    # The step goes inside the SDK's error handling, which would pass a lost reply off as a result.
    invoker = getattr(tool.on_invoke_tool, "_invoke", tool.on_invoke_tool)
    handled = isinstance(invoker, _FailureHandlingFunctionToolInvoker)
    own: Invoke = invoker._invoke_tool_impl if handled else tool.on_invoke_tool  # type: ignore[union-attr]
    name, function = tool.qualified_name, getattr(tool, "__wrapped__", own)
    known = Known(function=function, read_only=tool._is_agent_tool)  # An agent's writes are steps of their own.
    invoke = own
    if server := tool._mcp_server_ref and tool._mcp_server_ref():
        known = Known(
            function=None,
            origin=str(id(server)),
            **mcp.declared_by(tool.mcp_annotations if server in trusted else None),
        )
        invoke = _over_mcp(own, tool, server, policy.is_write(name, read_only=known["read_only"]))
    if not policy.is_step(name, function):
        invoke = _checking_input(_on_a_thread(invoke) if hasattr(invoker, _SYNC_FUNCTION_TOOL_MARKER) else invoke)

    async def step(context: ToolContext[Any], text: str) -> Any:
        call = current_turns().call(policy, name, context.tool_call_id, context.tool_call, _is_checked(tool, context))
        try:
            return await call.run(partial(invoke, context, text), _arguments(text), **known)
        except _BadInput as error:
            raise error.args[0] from None
        except ORDINARY_ERRORS as error:
            return str(error) if tool.output_json_schema is None else _as_error_output(context, error)

    if handled:
        vars(step).update(vars(own))  # The SDK keeps the function and its validator here.
        invoker._invoke_tool_impl = step  # type: ignore[union-attr]
    else:
        tool.on_invoke_tool = step


def _is_checked(tool: FunctionTool, context: ToolContext[Any]) -> bool:
    """Whether a guardrail may stand between the tool's result and the session."""
    agent, config = context.agent, context.run_config
    if isinstance(agent, Agent) and agent.tool_use_behavior != "run_llm_again":  # The result may be the final output.
        return bool(tool.tool_output_guardrails or agent.output_guardrails or (config and config.output_guardrails))
    return bool(tool.tool_output_guardrails)


def _as_error_output(context: ToolContext[Any], error: Exception) -> str:
    """The SDK checks a result against the tool's output schema, unless the result is one of its own errors."""
    setattr(context, _DEFAULT_FAILURE_HANDLED_ATTR, True)
    return str(error)


def _arguments(text: str) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(arguments := json.loads(text or "{}"), dict):
            return arguments
    return {"input": text}


class _BadInput(NotApplied):
    """The SDK has refused the arguments, so the function was not called."""


def _checking_input(invoke: Invoke) -> Invoke:
    async def checking(context: ToolContext[Any], text: str) -> Any:
        try:
            return await invoke(context, text)
        except ModelBehaviorError as error:
            if str(error).partition(":")[0] == f"Invalid JSON input for tool {context.tool_name}":
                raise _BadInput(error) from None
            raise

    return checking


def _on_a_thread(invoke: Invoke) -> Invoke:
    """A cancel doesn't stop the SDK's thread, so the step must not seem to have stopped."""

    async def outlasting(context: ToolContext[Any], text: str) -> Any:
        task = asyncio.ensure_future(invoke(context, text))
        with suppress(asyncio.CancelledError):
            await asyncio.wait([task])
        return await task

    return outlasting


def _over_mcp(invoke: Invoke, tool: FunctionTool, server: Any, is_write: bool) -> Invoke:
    async def requesting(context: ToolContext[Any], text: str) -> Any:
        if is_write:
            mcp.check_arguments(tool.name, tool.params_json_schema, _arguments(text))
        with request_to(server, is_write=is_write):
            return await invoke(context, text)

    return requesting
