"""For LangChain and LangGraph: `create_agent(..., middleware=[Guard()])`, or `model` and `tool_node` in a graph."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, Unpack

from langchain.agents.middleware import AgentMiddleware, ToolCallRequest
from langchain.agents.middleware.model_call_limit import ModelCallLimitExceededError
from langchain.agents.middleware.tool_call_limit import ToolCallLimitExceededError
from langchain_core.runnables import Runnable, RunnableLambda
from langchain_core.runnables.config import var_child_runnable_config
from langchain_core.tools import BaseTool
from langgraph.errors import GraphDrained, GraphInterrupt, GraphRecursionError
from langgraph.prebuilt import ToolNode

from agentfsm.extension import RunControl
from agentfsm.integrations.core import Declarations, Policy
from agentfsm.integrations.langchain.models import answered, ask, ask_sync, usage
from agentfsm.integrations.langchain.threads import Thread
from agentfsm.integrations.langchain.tools import Serving

__all__ = ["Guard"]

_TRIGGERS = {
    GraphRecursionError: "max_turns",
    ModelCallLimitExceededError: "max_turns",
    ToolCallLimitExceededError: "budget",
    GraphDrained: "cancel",
}


class Guard(AgentMiddleware[Any, Any, Any]):
    """Makes the agent's model calls and tools steps of the current run. An undeclared tool is a write.

    Put it last in the list, so that each try of a retry or a fallback is a turn, with its own timeout.
    """

    def __init__(self, **declarations: Unpack[Declarations]) -> None:
        running = "await fsm.Run().execute(agent.ainvoke, input)"
        self._policy = Policy("Guard({})", running, (GraphInterrupt, GraphDrained), **declarations)
        self._ask = self._policy.model(ask, usage=usage)
        self._ask_sync = self._policy.model(ask_sync, usage=usage)

    def model(self, model: Runnable[Any, Any]) -> Runnable[Any, Any]:
        """For a hand-built graph: a chat model, with its tools already bound, whose calls are steps."""
        return RunnableLambda(
            partial(self.wrap_model_call, handler=model.invoke),
            partial(self.awrap_model_call, handler=model.ainvoke),
            name=self.name,
        )

    def tool_node(self, tools: Sequence[BaseTool | Callable[..., Any]], **options: Any) -> ToolNode:
        """For a hand-built graph: a `ToolNode` whose tools are steps."""
        if options.get("messages_key", "messages") != "messages":
            raise ValueError('The guard mends the history under "messages". Keep it there, with no messages_key.')
        return ToolNode(tools, wrap_tool_call=self.wrap_tool_call, awrap_tool_call=self.awrap_tool_call, **options)

    async def awrap_model_call(self, request: Any, handler: Callable[..., Awaitable[Any]]) -> Any:
        thread = self._thread(sync=False)
        return await self._ask(handler, answered(request, thread), thread)

    def wrap_model_call(self, request: Any, handler: Callable[..., Any]) -> Any:
        thread = self._thread(sync=True)
        return self._ask_sync(handler, answered(request, thread), thread)

    async def awrap_tool_call(self, request: ToolCallRequest, handler: Callable[..., Awaitable[Any]]) -> Any:
        return await Serving(request, self._thread(sync=False)).serve(handler)

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[..., Any]) -> Any:
        return Serving(request, self._thread(sync=True)).serve_sync(handler)

    def _thread(self, *, sync: bool) -> Thread:
        RunControl(self._policy.run()).translate_errors(_trigger)
        return Thread.of(self._policy, var_child_runnable_config.get(), sync=sync)


def _trigger(error: BaseException) -> str | None:
    return _TRIGGERS.get(type(error))
