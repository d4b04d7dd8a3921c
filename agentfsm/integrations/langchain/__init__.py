"""For LangChain and LangGraph: `create_agent(..., middleware=[Guard()])`, or `model` and `tool_node` in a graph."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Unpack

from langchain.agents.middleware import AgentMiddleware, ToolCallRequest
from langchain_core.runnables import Runnable, RunnableBinding, RunnableLambda
from langchain_core.tools import BaseTool, ToolException
from langgraph.errors import GraphDrained, GraphInterrupt
from langgraph.prebuilt import ToolNode

from agentfsm.extension import is_unguarded
from agentfsm.integrations.core import Declarations, Policy
from agentfsm.integrations.langchain.graphs import current_thread, follow_graphs, has_other_middleware, lending
from agentfsm.integrations.langchain.models import ask, ask_sync, usage
from agentfsm.integrations.langchain.requests import ChatRequest, described, prepared
from agentfsm.integrations.langchain.tools import Serving

__all__ = ["Guard"]

_SIGNALS = (ToolException, GraphInterrupt, GraphDrained)


class Guard(AgentMiddleware[Any, Any, Any]):
    """Makes the agent's model calls and tools steps of the current run. An undeclared tool is a write.

    Put it last in the list, so that each try of a retry or a fallback is a turn, with its own timeout. The
    declarations also hold for an agent that one of its tools calls, unless that has a guard of its own.
    """

    def __init__(self, **declarations: Unpack[Declarations]) -> None:
        running = "await fsm.Run().execute(agent.ainvoke, input)"
        self._policy = Policy("Guard({})", running, _SIGNALS, **declarations)
        self._ask = self._policy.model(ask, usage=usage)
        self._ask_sync = self._policy.model(ask_sync, usage=usage)
        self._tools: dict[str, BaseTool] = {}
        """Those of its tool nodes."""
        follow_graphs()

    def model(self, model: Runnable[Any, Any]) -> Runnable[Any, Any]:
        """For a hand-built graph: a chat model, with its tools already bound, whose calls are steps."""
        chat, options = (model.bound, dict(model.kwargs)) if isinstance(model, RunnableBinding) else (model, {})

        def bound(request: ChatRequest) -> Runnable[Any, Any]:
            return model.model_copy(update={"kwargs": request.options}) if isinstance(model, RunnableBinding) else model

        def invoke(input: Any) -> Any:
            return self.wrap_model_call(ChatRequest(chat, input, options), lambda r: bound(r).invoke(r.input))

        async def ainvoke(input: Any) -> Any:
            return await self.awrap_model_call(ChatRequest(chat, input, options), lambda r: bound(r).ainvoke(r.input))

        return RunnableLambda(invoke, ainvoke, name=self.name)

    def tool_node(self, tools: Sequence[BaseTool | Callable[..., Any]], **options: Any) -> ToolNode:
        """For a hand-built graph: a `ToolNode` whose tools are steps."""
        if options.get("messages_key", "messages") != "messages":
            raise ValueError('The guard mends the history under "messages". Keep it there, with no messages_key.')
        node = ToolNode(tools, wrap_tool_call=self.wrap_tool_call, awrap_tool_call=self.awrap_tool_call, **options)
        self._tools.update(node.tools_by_name)
        self._policy.check_names(self._tools)
        return node

    async def awrap_model_call(self, request: Any, handler: Callable[..., Awaitable[Any]]) -> Any:
        if is_unguarded():
            return await handler(request)
        thread = current_thread(self._policy)
        return await self._ask(
            handler, prepared(request, thread, self._policy, self._tools), thread, **described(request)
        )

    def wrap_model_call(self, request: Any, handler: Callable[..., Any]) -> Any:
        if is_unguarded():
            return handler(request)
        thread = current_thread(self._policy)
        return self._ask_sync(
            handler, prepared(request, thread, self._policy, self._tools), thread, **described(request)
        )

    async def awrap_tool_call(self, request: ToolCallRequest, handler: Callable[..., Awaitable[Any]]) -> Any:
        if is_unguarded():
            return await handler(request)
        serving = self._serving(request)
        with lending(self):
            return await serving.serve(handler)

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[..., Any]) -> Any:
        if is_unguarded():
            return handler(request)
        serving = self._serving(request)
        with lending(self):
            return serving.serve_sync(handler)

    def _serving(self, request: ToolCallRequest) -> Serving:
        return Serving(request, current_thread(self._policy), self._policy, checked=has_other_middleware(self))
