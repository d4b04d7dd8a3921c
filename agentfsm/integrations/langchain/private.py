"""Each name of LangChain and LangGraph that we use and that they don't document."""

from collections.abc import Callable
from copy import copy
from inspect import unwrap
from typing import Any

from langchain_core.tools import base
from langgraph import constants
from langgraph.prebuilt import ToolNode, tool_node

from agentfsm.integrations.core.seams import require

RUN_ONE, ARUN_ONE = "_run_one", "_arun_one"
"""The methods of `ToolNode` that take one call through all of its middleware."""

require("langchain-core", ">=1.8,<1.10", {"langchain_core.tools.base": "_get_runnable_config_param"})
require(
    "langgraph",
    ">=1.2.25,<1.4",
    {
        "langgraph.constants": "CONFIG_KEY_CHECKPOINTER",
        "langgraph.prebuilt.tool_node": "msg_content_output",
        "langgraph.prebuilt:ToolNode": (
            f"{RUN_ONE} {ARUN_ONE} _execute_tool_sync _execute_tool_async _wrap_tool_call _awrap_tool_call"
        ),
    },
)

CHECKPOINTER = constants.CONFIG_KEY_CHECKPOINTER
NO_TASK = "00000000-0000-0000-0000-000000000000"
"""LangGraph keeps a `Command(update=...)` under this task id. It applies that to the state that it reads, resumes or
adds a new turn to, through the graph's own reducer."""

config_parameter = base._get_runnable_config_param
as_content = tool_node.msg_content_output


def middleware_of(node: ToolNode) -> list[object]:
    """What wraps its calls: one middleware, or else a function that composes several."""
    wrappers = (unwrap(wrapper) for wrapper in (node._wrap_tool_call, node._awrap_tool_call) if wrapper is not None)
    return [getattr(wrapper, "__self__", wrapper) for wrapper in wrappers]


def with_innermost(node: ToolNode, wrap: Callable[..., Any], awrap: Callable[..., Any]) -> ToolNode:
    """A copy with one more middleware, after its own."""

    def around(wrapper: Callable[..., Any], execute: Callable[..., Any]) -> Callable[..., Any]:
        return lambda request, *rest: wrapper(request, lambda request: execute(request, *rest))

    wrapped = copy(node)
    vars(wrapped).update(
        _execute_tool_sync=around(wrap, node._execute_tool_sync),
        _execute_tool_async=around(awrap, node._execute_tool_async),
    )
    return wrapped
