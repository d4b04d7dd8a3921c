"""Runs a tool call with the step directly around the tool's own code, inside LangChain's validation and handlers."""

from asyncio import CancelledError, Event
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from functools import partial, wraps
from typing import Any

from langchain.agents.middleware import ToolCallRequest
from langchain_core.tools import BaseTool
from langgraph.errors import GraphInterrupt, ParentCommand

from agentfsm.integrations.core import NOT_WHOLE, ORDINARY_ERRORS, Asked, Call, Policy, Result
from agentfsm.integrations.langchain.arguments import arguments_of
from agentfsm.integrations.langchain.messages import (
    WithArtifact,
    exchanges,
    last_reply,
    message_in,
    messages_of,
    result_id,
    tool_message,
)
from agentfsm.integrations.langchain.models import is_whole
from agentfsm.integrations.langchain.threads import Thread

_MCP_ADAPTERS = ("langchain.mcp", "langchain_mcp_adapters")


@dataclass
class _Request(ToolCallRequest):
    """Stays guarded when middleware after the guard changes its tool or its arguments, as a person's edit does."""

    guard: Callable[[ToolCallRequest], ToolCallRequest]

    def override(self, **overrides: Any) -> ToolCallRequest:
        return self.guard(super().override(**overrides))


class Serving:
    """One try at a tool call."""

    def __init__(self, request: ToolCallRequest, thread: Thread, policy: Policy, *, checked: bool) -> None:
        self._request, self._thread, self._asked = request, thread, request.tool_call
        self._policy, self._checked = policy, checked
        self._messages = messages_of(request.state)
        self._reply, after = last_reply(self._messages)
        self._id = result_id(self._reply, self._asked)
        self._tries: list[tuple[BaseTool, Call]] = []
        self._output: Any = None
        info = request.runtime.execution_info
        self._task = info.task_id if info else ""
        thread.serving(self._asked, self._messages, info.checkpoint_id if info else "")
        self._left = next((each for each in after if self._id and getattr(each, "id", None) == self._id), None)
        """What a stop has said of it, if the graph has been resumed."""
        if self._reply is not None and not is_whole(self._reply):
            self._tell(NOT_WHOLE)

    async def serve(self, handler: Callable[[ToolCallRequest], Awaitable[Any]]) -> Any:
        siblings = self._thread.ends_in_task(self._task)
        siblings.append(served := Event())
        try:
            with self._answering():
                if self._output is None and self._left is not None:
                    self._output = await self._thread.kept(self._left)
                if self._output is None and self._asked["name"] in self._thread.triggers:
                    self._tell(await self._thread.choose(self._asked["id"], self._asked["name"]))
                if self._output is None:
                    self._output = await handler(self._guarded(self._request))
        except GraphInterrupt:  # A `ToolNode` would return at once, and the end of the run would cut its writes short.
            served.set()
            for sibling in siblings:
                await sibling.wait()
            raise
        finally:
            served.set()
        return self._output

    def serve_sync(self, handler: Callable[[ToolCallRequest], Any]) -> Any:
        with self._answering():
            if self._output is None and self._left is not None:
                self._output = self._thread.kept_sync(self._left)
            if self._output is None and self._asked["name"] in self._thread.triggers:
                self._tell(self._thread.choose_sync(self._asked["id"], self._asked["name"]))
            if self._output is None:
                self._output = handler(self._guarded(self._request))
        return self._output

    @contextmanager
    def _answering(self) -> Iterator[None]:
        try:
            yield
        except ORDINARY_ERRORS as error:
            self._tell(Result.of_error(error))
        except CancelledError:
            for _, call in self._tries:
                call.leave()  # A sync tool's thread can't tell that the graph has left.
            raise
        except Exception as error:
            self._thread.raised(self._asked, error)
            raise
        if (message := message_in(self._output, self._asked)) is not None:
            message.id = self._id or message.id

    def _tell(self, result: Result) -> None:
        self._output = tool_message(self._reply, self._asked, result)

    def _guarded(self, request: ToolCallRequest) -> ToolCallRequest:
        self._request, tool = request, request.tool
        if tool is not None and not any(tool is stepped for stepped, _ in self._tries):
            call = self._thread.begin(
                Asked(self._asked["id"], self._asked["name"], self._asked["args"]),
                partial(exchanges, self._messages),
                name=request.tool_call["name"],
                checked=self._checked,
                reply=self._thread.token_of(self._reply),
                policy=self._policy,
            )
            self._tries.append((tool := self._with_step(tool, call), call))
        values = {field.name: getattr(request, field.name) for field in fields(ToolCallRequest)}
        return _Request(**{**values, "tool": tool}, guard=self._guarded)

    def _with_step(self, tool: BaseTool, call: Call) -> BaseTool:
        """A copy whose `_run` and `_arun`, which each kind of tool defines, are steps around the original's."""

        def shaped(value: Any) -> Any:
            """Applied to what the step returns as well: a result from the ledger or a lookup has lost its form."""
            if tool.response_format != "content_and_artifact":
                return value
            return WithArtifact(*value) if isinstance(value, tuple | list) and len(value) == 2 else WithArtifact(value)

        @wraps(tool._run)
        def run(*args: Any, **kwargs: Any) -> Any:
            def invoke() -> Any:
                try:
                    return shaped(tool._run(*args, **kwargs))
                except ParentCommand as raised:  # This is how a graph inside the tool returns a command to ours.
                    return shaped(raised.args[0])

            function = getattr(tool, "func", None) or tool._run
            return shaped(call.run_sync(invoke, arguments_of(function, args, kwargs, self._request), function=function))

        @wraps(tool._arun)
        async def arun(*args: Any, **kwargs: Any) -> Any:
            async def invoke() -> Any:
                try:
                    return shaped(await tool._arun(*args, **kwargs))
                except ParentCommand as raised:
                    return shaped(raised.args[0])

            function = getattr(tool, "coroutine", None) or tool._arun
            arguments = arguments_of(function, args, kwargs, self._request)
            if getattr(function, "__module__", "").startswith(_MCP_ADAPTERS):
                return shaped(await self._over_mcp(tool, call, invoke, arguments))
            return shaped(await call.run(invoke, arguments, function=function))

        own_arun = {} if type(tool)._arun is BaseTool._arun else {"_arun": arun}
        return tool.model_copy(update={"_run": run, **own_arun})

    async def _over_mcp(self, tool: BaseTool, call: Call, invoke: Callable[[], Any], arguments: dict[str, Any]) -> Any:
        from agentfsm.integrations.core.mcp_sessions import send_write

        if self._policy.is_write(call.name) and isinstance(tool.args_schema, dict):
            invoke = partial(send_write, invoke, tool.name, tool.args_schema, self._request.tool_call["args"])
        server = (tool.metadata or {}).get("mcp", {}).get("server", {})
        return await call.run(invoke, arguments, origin=server.get("name", "mcp"))
