"""A tool's calls as steps."""

import asyncio
import copy
import inspect
import json
from collections.abc import Callable, Iterable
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
    RunContextWrapper,
    ShellTool,
    Tool,
)
from agents.mcp import MCPServer
from agents.tool_context import ToolContext

from agentfsm import NotApplied
from agentfsm.extension import context_object, is_unguarded, signature_of
from agentfsm.integrations import mcp
from agentfsm.integrations.core import (
    MAY_HAVE_HAPPENED,
    NOT_WHOLE,
    ORDINARY_ERRORS,
    Policy,
    Result,
    as_text,
    no_arguments,
)
from agentfsm.integrations.core.calls import Tool as Known
from agentfsm.integrations.core.functions import awaitable
from agentfsm.integrations.openai_agents import private
from agentfsm.integrations.openai_agents.private import Invoke
from agentfsm.integrations.openai_agents.servers import WordedFailure, request_to
from agentfsm.integrations.openai_agents.turns import current_turns

_IS_WRITE = "_agentfsm_is_write"

context_object(RunContextWrapper, lambda wrapper: wrapper.context)


def guarded_tool(tool: Tool, policy: Policy, trusted: tuple[MCPServer, ...]) -> Tool:
    """A copy. A tool that the provider hosts has nothing here to guard."""
    tool, is_write = copy.copy(tool), policy.is_write(name_of(tool))
    step = partial(_callback, policy, tool.name)
    if isinstance(tool, FunctionTool):
        server = private.server_of(tool)
        read_only = mcp.declared_by(tool.mcp_annotations if server in trusted else None)["read_only"]
        read_only |= private.is_agent_tool(tool)  # An agent's writes are steps of their own.
        is_write = policy.is_write(name_of(tool), getattr(tool, "__wrapped__", None), read_only=read_only)
        private.wrap_inside_error_handling(tool, partial(_as_step, tool, policy, read_only))
        if tool.timeout_error_function is not None and tool.output_json_schema is None:
            tool.timeout_error_function = partial(_timed_out, tool.timeout_error_function)
    elif isinstance(tool, CustomTool):
        tool.on_invoke_tool = step(tool.on_invoke_tool, lambda context, text: (context.tool_call_id, {"input": text}))
    elif isinstance(tool, ShellTool | LocalShellTool) and tool.executor is not None:
        tool.executor = step(tool.executor, lambda request: (request.data.call_id, {"action": request.data.action}))
    elif isinstance(tool, ApplyPatchTool):
        edits = ("create_file", "update_file", "delete_file")
        tool.editor = SimpleNamespace(**{edit: step(getattr(tool.editor, edit), _patch) for edit in edits})
    else:
        return tool
    setattr(tool, _IS_WRITE, is_write)
    return tool


def stepping(tools: Iterable[Tool]) -> dict[str, bool]:
    """The names of those that take steps, each with whether it is a write."""
    return {name_of(tool): getattr(tool, _IS_WRITE) for tool in tools if hasattr(tool, _IS_WRITE)}


def trigger_tool(name: str, description: str = "") -> FunctionTool:
    async def choose(context: ToolContext[Any], text: str) -> Any:
        return (await current_turns().chosen(name, context.tool_call_id, context.tool_call)).flagged

    return FunctionTool(name, description, no_arguments(), choose)


def name_of(tool: Tool) -> str:
    """As it is declared, which is with its namespace."""
    return tool.qualified_name if isinstance(tool, FunctionTool) else tool.name


def _patch(operation: Any) -> tuple[str | None, dict[str, Any]]:
    return operation.call_id, {name: getattr(operation, name) for name in ("type", "path", "diff", "move_to")}


def _callback(policy: Policy, name: str, function: Callable[..., Any], identify: Callable[..., Any]) -> Any:
    def step(*args: Any) -> Any:
        if is_unguarded():
            return function(*args)
        call_id, arguments = identify(*args)
        call = current_turns().call(policy, name, call_id)
        return awaitable(call, arguments, function=function)(*args)

    return step


def _as_step(tool: FunctionTool, policy: Policy, read_only: bool, own: Invoke) -> Invoke:
    name, function = name_of(tool), getattr(tool, "__wrapped__", own)
    known = Known(function=function, read_only=read_only)
    invoke, context_name = own, _context_name(function, tool)
    if server := private.server_of(tool):
        known, context_name = Known(function=None, origin=server.name, read_only=read_only), None
        invoke = _over_mcp(own, tool, server, policy.is_write(name, read_only=read_only))
    if not policy.is_step(name, function):
        invoke = _checking_input(_on_a_thread(invoke) if private.runs_on_a_thread(tool) else invoke)

    async def step(context: ToolContext[Any], text: str) -> Any:
        if is_unguarded():
            return await own(context, text)
        if context.tool_call is not None and context.tool_call.status == "incomplete":
            return _as_error(NOT_WHOLE, tool, context)
        call = current_turns().call(
            policy,
            name,
            context.tool_call_id,
            context.tool_call,
            checked=_is_checked(tool, context),
            timeout_message=private.timeout_message(tool),
        )
        arguments = {**_arguments(text), **({context_name: context} if context_name else {})}
        try:
            return await call.run(partial(invoke, context, text), arguments, **known)
        except _BadInput as error:
            raise error.args[0] from None
        except WordedFailure as failure:
            return failure.output
        except ORDINARY_ERRORS as error:
            return _as_error(Result.of_error(error), tool, context)

    return step


def _context_name(function: Callable[..., Any], tool: FunctionTool) -> str | None:
    """The SDK gives its context as the first argument, and leaves that parameter out of the schema."""
    first = next(iter(signature_of(function).parameters), None)
    return None if first in tool.params_json_schema.get("properties", {}) else first


def _is_checked(tool: FunctionTool, context: ToolContext[Any]) -> bool:
    """Whether a guardrail may stand between the tool's result and the session."""
    agent, config = context.agent, context.run_config
    if isinstance(agent, Agent) and agent.tool_use_behavior != "run_llm_again":  # The result may be the final output.
        return bool(tool.tool_output_guardrails or agent.output_guardrails or (config and config.output_guardrails))
    return bool(tool.tool_output_guardrails)


def _as_error(result: Result, tool: FunctionTool, context: ToolContext[Any]) -> Any:
    if tool.output_json_schema is not None:
        private.skip_output_schema(context)
    return result.flagged


async def _timed_out(word: Callable[..., Any], context: ToolContext[Any], error: Exception) -> Any:
    """The SDK's history has no mark for an error, so the user's own words alone would pass for a write's result."""
    message = word(context, error)
    message = await message if inspect.isawaitable(message) else message
    if not is_unguarded() and current_turns().result(context.tool_call_id) is MAY_HAVE_HAPPENED:
        return f"{as_text(message)} {MAY_HAVE_HAPPENED.text}"
    return message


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
        return await request_to(server, partial(invoke, context, text), is_write=is_write)

    return requesting
