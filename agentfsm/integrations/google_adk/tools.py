"""A tool's call as a step, which goes inside ADK's own error handling so that no lost reply is taken for a result.

A tool is shared between calls, so each call changes a copy of it.
"""

from __future__ import annotations

import inspect
from copy import copy
from functools import partial
from typing import Any

from google.adk.agents import BaseAgent, LlmAgent, LoopAgent, ParallelAgent, SequentialAgent
from google.adk.agents.context import Context
from google.adk.tools.agent_tool import AgentTool
from google.adk.tools.base_tool import BaseTool
from google.adk.tools.function_tool import FunctionTool

from agentfsm.extension import yields
from agentfsm.integrations.core import Call
from agentfsm.integrations.core.framework import awaitable
from agentfsm.integrations.google_adk.remote import is_mcp, mcp_tool, open_api_tool
from agentfsm.integrations.google_adk.seam import Method

_STEERING = {
    "transfer_to_agent",
    "exit_loop",
    "finish_task",
    "set_model_response",
    "get_user_choice",
    "adk_request_input",
}
"""ADK's own tools that only steer the invocation."""


async def run_tool(call: Call, method: Method, tool: BaseTool, args: Any, context: Context, is_write: bool) -> Any:
    run = partial(method, args=args, tool_context=context)
    function, read_only = getattr(tool, "func", None), _changes_nothing_itself(tool)
    if isinstance(tool, FunctionTool) and _is_adks(method) and not yields(function):
        stepped = copy(tool)
        stepped.func = awaitable(call, _taken(tool.func, args), function=function, read_only=read_only)
        return await run(stepped)
    if is_mcp(tool):
        return await run(mcp_tool(tool, call, is_write))
    if is_write:
        tool = open_api_tool(tool)
    return await call.run(partial(run, tool), args, function=function, read_only=read_only)


def _taken(function: Any, args: dict[str, Any]) -> dict[str, Any]:
    """ADK drops an argument that the function doesn't take, so it must not tell one write from another."""
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:
        return args
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return {name: value for name, value in args.items() if takes_any or name in parameters}


def _changes_nothing_itself(tool: BaseTool) -> bool:
    if isinstance(tool, AgentTool):
        return tool.include_plugins and _only_takes_steps(tool.agent)
    return tool.name in _STEERING and _is_adks(getattr(tool, "func", type(tool)))


def _only_takes_steps(agent: BaseAgent) -> bool:
    """A custom or remote agent, or a code executor, acts where no plugin sees it."""
    if isinstance(agent, LlmAgent):
        is_seen = agent.code_executor is None
    else:
        is_seen = type(agent) in (SequentialAgent, ParallelAgent, LoopAgent)
    return is_seen and all(map(_only_takes_steps, agent.sub_agents))


def _is_adks(definition: object) -> bool:
    return definition.__module__.startswith("google.adk.")
