"""A tool's call as a step, which goes inside ADK's own error handling so that no lost reply is taken for a result.

A tool is shared between calls, so each call changes a copy of it.
"""

from collections.abc import Iterator
from copy import copy
from functools import partial
from types import MethodType
from typing import Any

from google.adk.agents import BaseAgent, LlmAgent, LoopAgent, ParallelAgent, SequentialAgent
from google.adk.agents.context import Context
from google.adk.tools.agent_tool import AgentTool
from google.adk.tools.base_tool import BaseTool
from google.adk.tools.function_tool import FunctionTool

from agentfsm.extension import context_object, declaration_of, function_name, yields
from agentfsm.integrations.core import Call
from agentfsm.integrations.core.functions import awaitable
from agentfsm.integrations.core.seams import Method
from agentfsm.integrations.google_adk import private
from agentfsm.integrations.google_adk.remote import is_mcp, mcp_tool, open_api_tool

_STEERING = {
    "transfer_to_agent",
    "exit_loop",
    "finish_task",
    "set_model_response",
    "get_user_choice",
    "adk_request_input",
}
"""ADK's own tools that only steer the invocation."""


context_object(Context, lambda context: (context.user_id, context.state.to_dict()))


async def run_tool(call: Call, method: Method, tool: BaseTool, args: Any, context: Context, is_write: bool) -> Any:
    run = partial(method, args=args, tool_context=context)
    function, read_only = function_of(tool), changes_nothing_itself(tool)
    if function is not None and _is_adks(method) and not yields(function):
        step = awaitable(call, function=function, read_only=read_only)
        if isinstance(tool, private.NodeTool):
            return await run(private.with_function(tool, step))
        if isinstance(tool, FunctionTool):
            stepped = copy(tool)
            stepped.func = step
            return await run(stepped)
    if is_mcp(tool):
        return await run(mcp_tool(tool, call, is_write))
    if is_write and isinstance(tool, private.NodeTool):
        _refuse_hidden_retries(tool)
    invoke = partial(run, open_api_tool(tool) if is_write else tool)
    arguments = {**args, "tool_context": context}
    return await call.run(invoke, arguments, function=function or MethodType(method, tool), read_only=read_only)


def function_of(tool: BaseTool) -> Any:
    return private.function_of(tool.node) if isinstance(tool, private.NodeTool) else getattr(tool, "func", None)


def _refuse_hidden_retries(tool: private.NodeTool) -> None:
    for node in private.nodes_in(tool.node):
        function = private.function_of(node)
        if function is not None and node.retry_config is not None and declaration_of(function) is None:
            raise ValueError(
                f"{tool.name} is a write, and ADK would retry its node {node.name} where no step sees it. Decorate "
                "that node's function with fsm.write or fsm.read, or take its retry_config off."
            )


def tool_names(agent: Any) -> Iterator[str]:
    """Of an agent or a workflow and all below it, as far as they are known without asking a toolset."""
    agents = [agent]
    for each in agents:
        for node in private.nodes_in(each):
            tools = getattr(node, "tools", ())
            yield from (getattr(tool, "name", None) or function_name(tool) for tool in tools)
            below = (*getattr(node, "sub_agents", ()), *(tool.agent for tool in tools if isinstance(tool, AgentTool)))
            agents += [new for new in below if not any(new is known for known in agents)]


def changes_nothing_itself(tool: BaseTool) -> bool:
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
