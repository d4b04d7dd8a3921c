"""For LangChain and LangGraph: `create_agent(..., middleware=[Guard()])`, or `model` and `tool_node` in a graph."""

from __future__ import annotations

from asyncio import CancelledError
from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any, Self, Unpack

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse, ToolCallRequest
from langchain.agents.middleware.model_call_limit import ModelCallLimitExceededError
from langchain.agents.middleware.tool_call_limit import ToolCallLimitExceededError
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.runnables import Runnable, RunnableLambda
from langchain_core.runnables.config import var_child_runnable_config
from langchain_core.tools import BaseTool
from langchain_core.tracers.context import register_configure_hook
from langgraph.errors import GraphBubbleUp, GraphDrained, GraphRecursionError
from langgraph.prebuilt import ToolNode

from agentfsm.integrations.core import ORDINARY_ERRORS, Call, Declarations, Policy, Result
from agentfsm.integrations.core.framework import hearing
from agentfsm.integrations.langgraph_threads import (
    Thread,
    WithArtifact,
    last_reply,
    message_in,
    messages_of,
    result_id,
    tool_message,
)
from agentfsm.machine.records import Usage
from agentfsm.runtime.replies import as_usage

_TRIGGERS = {
    GraphRecursionError: "max_turns",
    ModelCallLimitExceededError: "max_turns",
    ToolCallLimitExceededError: "budget",
    GraphDrained: "cancel",
}


class Guard(AgentMiddleware[Any, Any, Any]):
    """Makes the agent's model calls and tools steps of the current run. An undeclared tool is a write.

    Put it last in the list, so that it sees each call as the other middleware has left it.
    """

    def __init__(self, **declarations: Unpack[Declarations]) -> None:
        running = "await fsm.Run().execute(agent.ainvoke, input)"
        self._policy = Policy("Guard({})", running, (GraphBubbleUp,), **declarations)
        self._ask = self._policy.model(_ask, usage=_usage)
        self._ask_sync = self._policy.model(_ask_sync, usage=_usage)

    def model(self, model: Runnable[Any, Any]) -> Runnable[Any, Any]:
        """For a hand-built graph: a chat model, with its tools already bound, whose calls are steps."""
        return RunnableLambda(
            partial(self.wrap_model_call, handler=model.invoke),
            partial(self.awrap_model_call, handler=model.ainvoke),
            name=self.name,
        )

    def tool_node(self, tools: Sequence[BaseTool | Callable[..., Any]], **options: Any) -> ToolNode:
        """For a hand-built graph: a `ToolNode` whose tools are steps."""
        return ToolNode(tools, wrap_tool_call=self.wrap_tool_call, awrap_tool_call=self.awrap_tool_call, **options)

    async def awrap_model_call(self, request: Any, handler: Callable[..., Awaitable[Any]]) -> Any:
        thread = self._thread(sync=False)
        return await self._ask(handler, _answered(request, thread), thread)

    def wrap_model_call(self, request: Any, handler: Callable[..., Any]) -> Any:
        thread = self._thread(sync=True)
        return self._ask_sync(handler, _answered(request, thread), thread)

    async def awrap_tool_call(self, request: ToolCallRequest, handler: Callable[..., Awaitable[Any]]) -> Any:
        with _Serving(request, self._thread(sync=False)) as serving:
            serving.output = serving.output or await serving.invoke(handler, Call.run)
        return serving.output

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[..., Any]) -> Any:
        with _Serving(request, self._thread(sync=True)) as serving:
            serving.output = serving.output or serving.invoke(handler, Call.run_sync)
        return serving.output

    def _thread(self, *, sync: bool) -> Thread:
        self._policy.caller().execution.stop_for = _trigger
        return Thread.of(self._policy, var_child_runnable_config.get(), sync=sync)


def _trigger(error: BaseException) -> str | None:
    return _TRIGGERS.get(type(error))


# Model calls


class _Listener(BaseCallbackHandler):
    """A chat model streams through callbacks, and returns only the whole reply."""

    run_inline = True
    ignore_chat_model = ignore_chain = True

    def __init__(self) -> None:
        self._hear = hearing()

    def on_llm_new_token(self, token: Any, *, chunk: Any = None, **_: Any) -> None:
        self._hear(token if chunk is None else chunk.text)


_LISTENER: ContextVar[BaseCallbackHandler | None] = ContextVar("agentfsm.listener", default=None)
register_configure_hook(_LISTENER, inheritable=True)


async def _ask(handler: Callable[[Any], Awaitable[Any]], request: Any, thread: Thread) -> Any:
    _LISTENER.set(_Listener())
    thread.asked(_reply(response := await handler(request)))
    return response


def _ask_sync(handler: Callable[[Any], Any], request: Any, thread: Thread) -> Any:
    _LISTENER.set(_Listener())
    thread.asked(_reply(response := handler(request)))
    return response


def _answered(request: Any, thread: Thread) -> Any:
    if isinstance(request, ModelRequest):
        return request.override(messages=thread.answered(request.messages))
    return thread.answered(request) if isinstance(request, list) else request


def _reply(response: Any) -> AIMessage:
    return last_reply(response.result if isinstance(response, ModelResponse) else [response])[0] or AIMessage("")


def _usage(response: Any) -> Usage | None:
    return as_usage(_reply(response).usage_metadata)


# Tool calls


class _Serving:
    """One try at a tool call."""

    output: Any = None

    def __init__(self, request: ToolCallRequest, thread: Thread) -> None:
        self._request, self._thread, self._asked = request, thread, request.tool_call
        self._messages = messages_of(request.state)
        self._reply, after = last_reply(self._messages)
        self._id = result_id(self._reply, self._asked)
        self._call = thread.calls.begin(self._asked["name"], self._asked["id"], self._history)
        if (info := request.runtime.execution_info) is not None:
            thread.state_at = info.checkpoint_id, self._messages
        for message in after:  # It had finished when the run stopped, and the graph has been resumed.
            if isinstance(message, ToolMessage) and self._id and (message.id, message.status) == (self._id, "success"):
                self.output = message
        if self._reply is not None and _cut_off(self._reply) and self._reply.tool_calls[-1:] == [self._asked]:
            self._tell(
                f"{self._call.name} was not called, because the reply was cut off before this call was complete."
            )

    def invoke(self, handler: Callable[[ToolCallRequest], Any], run: Callable[..., Any]) -> Any:
        request, arguments = self._request, self._asked["args"]
        if request.tool is None:  # Other middleware may yet supply it.
            return run(self._call, partial(handler, request), arguments)
        return handler(request.override(tool=_with_step(request.tool, self._call, arguments)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        if isinstance(error, ORDINARY_ERRORS):
            self._tell(str(error))
        elif isinstance(error, CancelledError):
            self._call.result()  # A sync tool's thread can't tell that the graph has left.
        elif error is not None and not isinstance(error, GraphBubbleUp):
            self._thread.failed = True
        if (message := message_in(self.output, self._asked)) is not None:
            message.id = message.id or self._id
            self._thread.outputs[self._call.id] = message
        return isinstance(error, ORDINARY_ERRORS)

    def _tell(self, text: str) -> None:
        self.output = tool_message(self._reply, self._asked, Result(text, True))

    def _history(self) -> list[tuple[str, Any]]:
        results = (each for each in self._messages if isinstance(each, ToolMessage))
        return [
            (each.tool_call_id, [each.content, each.artifact] if each.artifact else each.content) for each in results
        ]


def _cut_off(reply: AIMessage) -> bool:
    """LangChain completes the JSON of a streamed call, so `"cents": 5` would be sent for `"cents": 500`."""
    metadata = reply.response_metadata
    reason = metadata.get("finish_reason") or metadata.get("stop_reason") or metadata.get("status")
    return str(reason).lower() in ("length", "max_tokens", "content_filter", "incomplete")


def _with_step(tool: BaseTool, call: Call, arguments: dict[str, Any]) -> BaseTool:
    """A copy whose `_run` and `_arun`, the methods that each kind of tool defines, are steps around the original's."""

    def shaped(value: Any) -> Any:
        """It is applied to what the step returns as well: a result from the ledger or a lookup has lost its form."""
        if tool.response_format != "content_and_artifact":
            return value
        return WithArtifact(*value) if isinstance(value, tuple | list) and len(value) == 2 else WithArtifact(value)

    @wraps(tool._run)
    def run(*args: Any, **kwargs: Any) -> Any:
        function = getattr(tool, "func", tool._run)
        return shaped(call.run_sync(lambda: shaped(tool._run(*args, **kwargs)), arguments, function=function))

    @wraps(tool._arun)
    async def arun(*args: Any, **kwargs: Any) -> Any:
        async def invoke() -> Any:
            return shaped(await tool._arun(*args, **kwargs))

        return shaped(await call.run(invoke, arguments, function=getattr(tool, "coroutine", tool._arun)))

    return tool.model_copy(update={"_run": run} if type(tool)._arun is BaseTool._arun else {"_run": run, "_arun": arun})
