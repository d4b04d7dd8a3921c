"""Each name of the OpenAI Agents SDK that we use and that it doesn't document."""

import weakref
from collections.abc import Awaitable, Callable
from typing import Any

from agents import Agent, FunctionTool, Handoff, RunResult, RunResultStreaming, RunState
from agents import tool as tool_module
from agents.run_internal import tool_execution
from agents.tool_context import ToolContext

from agentfsm.integrations.core.seams import require

require(
    "openai-agents",
    ">=0.28,<0.31",
    {
        "agents:FunctionTool": "_agent_instance _is_agent_tool _mcp_server_ref",
        "agents:Handoff": "_agent_ref",
        "agents:RunResult": "_last_agent",
        "agents:RunResultStreaming": "_cancel_mode",
        "agents:RunState": "_current_agent",
        "agents.run": "AgentRunner get_default_agent_runner set_default_agent_runner",
        "agents.run_internal.tool_execution": "normalize_shell_output_entries serialize_shell_output",
        "agents.tool": "_DEFAULT_FAILURE_HANDLED_ATTR _SYNC_FUNCTION_TOOL_MARKER default_tool_timeout_error_message",
        "agents.tool:_FailureHandlingFunctionToolInvoker": "_invoke_tool_impl",
    },
)

Invoke = Callable[[ToolContext[Any], str], Awaitable[Any]]


class StandInModel:
    def _reports_dispatch(self, *, stream: bool) -> bool:
        """The real model would report as itself, where the SDK listens for this stand-in. 0.28 never asks."""
        return False


def _invoker(tool: FunctionTool) -> Any:
    return getattr(tool.on_invoke_tool, "_invoke", tool.on_invoke_tool)


def wrap_inside_error_handling(tool: FunctionTool, wrap: Callable[[Invoke], Invoke]) -> None:
    """The SDK's error handling would pass a lost reply off as a result."""
    if isinstance(invoker := _invoker(tool), tool_module._FailureHandlingFunctionToolInvoker):
        own = invoker._invoke_tool_impl
        invoker._invoke_tool_impl = wrap(own)
        vars(invoker._invoke_tool_impl).update(vars(own))  # The SDK keeps the function and its validator here.
    else:
        tool.on_invoke_tool = wrap(tool.on_invoke_tool)


def runs_on_a_thread(tool: FunctionTool) -> bool:
    return hasattr(_invoker(tool), tool_module._SYNC_FUNCTION_TOOL_MARKER)


def skip_output_schema(context: ToolContext[Any]) -> None:
    """The SDK checks a result against the tool's output schema, unless the result is one of its own errors."""
    setattr(context, tool_module._DEFAULT_FAILURE_HANDLED_ATTR, True)


def timeout_message(tool: FunctionTool) -> str | None:
    if tool.timeout_seconds is None:
        return None
    return tool_module.default_tool_timeout_error_message(tool_name=tool.name, timeout_seconds=tool.timeout_seconds)


def server_of(tool: FunctionTool) -> Any:
    return tool._mcp_server_ref and tool._mcp_server_ref()


def is_agent_tool(tool: FunctionTool) -> bool:
    return tool._is_agent_tool


def agent_of(holder: object) -> Agent[Any] | None:
    """The agent behind a tool, a handoff or a saved state, if it is known."""
    if isinstance(holder, FunctionTool):
        holder = holder._agent_instance
    elif isinstance(holder, Handoff):
        holder = holder._agent_ref and holder._agent_ref()
    elif isinstance(holder, RunState):
        holder = holder._current_agent
    return holder if isinstance(holder, Agent) else None


def set_agent(holder: FunctionTool | Handoff[Any, Any] | RunResult | RunResultStreaming, agent: Agent[Any]) -> None:
    if isinstance(holder, FunctionTool):
        holder._agent_instance = agent
    elif isinstance(holder, Handoff):
        holder._agent_ref = weakref.ref(agent)
    elif isinstance(holder, RunResult):
        holder._last_agent = agent
    else:
        holder.current_agent = agent


def was_cancelled(streamed: RunResultStreaming) -> bool:
    return streamed._cancel_mode == "immediate"


def shell_output(entries: Any) -> Any:
    serialized = [tool_execution.serialize_shell_output(each) for each in entries]
    return tool_execution.normalize_shell_output_entries(serialized)
