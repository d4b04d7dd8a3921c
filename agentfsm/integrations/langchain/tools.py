"""Runs a tool call with the step directly around the tool's own code, inside LangChain's validation and handlers."""

from __future__ import annotations

from asyncio import CancelledError, Event
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from functools import partial, wraps
from typing import Any

from langchain.agents.middleware import ToolCallRequest
from langchain_core.tools import BaseTool
from langgraph.errors import GraphInterrupt, ParentCommand

from agentfsm.integrations.core import ORDINARY_ERRORS, Asked, Call, Result
from agentfsm.integrations.langchain.messages import (
    WithArtifact,
    cut_off,
    exchanges,
    last_reply,
    message_in,
    messages_of,
    result_id,
    tool_message,
)
from agentfsm.integrations.langchain.threads import Thread


@dataclass
class _Request(ToolCallRequest):
    """Stays guarded when middleware after the guard changes its tool or its arguments, as a person's edit does."""

    guard: Callable[[ToolCallRequest], ToolCallRequest]

    def override(self, **overrides: Any) -> ToolCallRequest:
        return self.guard(super().override(**overrides))


class Serving:
    """One try at a tool call."""

    def __init__(self, request: ToolCallRequest, thread: Thread) -> None:
        self._request, self._thread, self._asked = request, thread, request.tool_call
        self._messages = messages_of(request.state)
        self._reply, after = last_reply(self._messages)
        self._id = result_id(self._reply, self._asked)
        self._calls: list[Call] = []
        self._output: Any = None
        self._task = ""
        if (info := request.runtime.execution_info) is not None:
            thread.state_at, self._task = (info.checkpoint_id, self._messages), info.task_id
        self._left = next((each for each in after if self._id and getattr(each, "id", None) == self._id), None)
        """What a stop has said of it, if the graph has been resumed."""
        if self._reply is not None and cut_off(self._reply) and self._reply.tool_calls[-1:] == [self._asked]:
            self._tell(f"{self._asked['name']} was not called: the reply was cut off before this call was complete.")

    async def serve(self, handler: Callable[[ToolCallRequest], Awaitable[Any]]) -> Any:
        siblings = self._thread.served.setdefault(self._task, [])
        siblings.append(served := Event())
        try:
            with self._answering():
                if self._output is None and self._left is not None:
                    self._output = await self._thread.kept(self._left)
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
            if self._output is None:
                self._output = handler(self._guarded(self._request))
        return self._output

    @contextmanager
    def _answering(self) -> Iterator[None]:
        thread, call_id = self._thread, self._asked["id"]
        thread.waiting.discard(call_id)
        thread.outputs.pop(call_id, None)
        try:
            yield
        except ORDINARY_ERRORS as error:
            self._tell(str(error))
        except CancelledError:
            for call in self._calls:
                call.result()  # A sync tool's thread can't tell that the graph has left.
            raise
        except Exception as error:
            thread.unanswered = True
            if isinstance(error, GraphInterrupt):
                thread.waiting.add(call_id)
            raise
        if (message := message_in(self._output, self._asked)) is not None:
            message.id = self._id or message.id
            thread.outputs[call_id] = self._output

    def _tell(self, text: str) -> None:
        self._output = tool_message(self._reply, self._asked, Result(text, True))

    def _guarded(self, request: ToolCallRequest) -> ToolCallRequest:
        self._request, tool = request, request.tool
        if tool is not None and getattr(tool._run, "serving", None) is not self:
            asked = Asked(self._asked["id"], request.tool_call["name"], self._asked["args"])
            self._calls.append(self._thread.calls.begin(asked, partial(exchanges, self._messages)))
            tool = self._with_step(tool, self._calls[-1])
        values = {field.name: getattr(request, field.name) for field in fields(ToolCallRequest)}
        return _Request(**{**values, "tool": tool}, guard=self._guarded)

    def _with_step(self, tool: BaseTool, call: Call) -> BaseTool:
        """A copy whose `_run` and `_arun`, which each kind of tool defines, are steps around the original's."""

        def arguments(validated: dict[str, Any]) -> dict[str, Any]:
            given = tool._filter_injected_args(self._request.tool_call["args"])
            return {name: validated.get(name, value) for name, value in given.items()}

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

            return shaped(call.run_sync(invoke, arguments(kwargs), function=getattr(tool, "func", tool._run)))

        @wraps(tool._arun)
        async def arun(*args: Any, **kwargs: Any) -> Any:
            async def invoke() -> Any:
                try:
                    return shaped(await tool._arun(*args, **kwargs))
                except ParentCommand as raised:
                    return shaped(raised.args[0])

            return shaped(await call.run(invoke, arguments(kwargs), function=getattr(tool, "coroutine", tool._arun)))

        vars(run)["serving"] = self
        own_arun = {} if type(tool)._arun is BaseTool._arun else {"_arun": arun}
        return tool.model_copy(update={"_run": run, **own_arun})
