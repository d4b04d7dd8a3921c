"""A model's stream and a tool's stream, each as one step."""

import asyncio
import json
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from functools import partial
from typing import Any

from strands import Agent
from strands.middleware import ToolResultEvent, TypedEvent
from strands.tools.mcp import MCPAgentTool

from agentfsm import NotApplied, Usage
from agentfsm.extension import hearing, is_async
from agentfsm.integrations.core import ORDINARY_ERRORS, Call, ErrorResult, Invocation, Policy, Result
from agentfsm.integrations.core.functions import from_thread
from agentfsm.integrations.mcp import check_arguments

Events = AsyncGenerator[Any]
Emit = Callable[[Any], None]

_PROVIDERS = {"bedrock": "aws.bedrock", "gemini": "gcp.gemini", "mistral": "mistral_ai", "openai_responses": "openai"}
"""OpenTelemetry's names, where they differ from those of Strands' modules."""


async def _emitted(step: Callable[[Emit], Awaitable[object]]) -> Events:
    """The step never waits for its consumer: Strands' clients hang up only if the cancel finds them reading."""
    events: asyncio.Queue[Any] = asyncio.Queue()
    task = asyncio.ensure_future(step(events.put_nowait))
    task.add_done_callback(events.put_nowait)
    try:
        while (event := await events.get()) is not task:
            yield event
    finally:
        if not task.cancelling():  # A second cancel would cut a decorated tool's cleanup short.
            task.cancel()
        task.add_done_callback(lambda _: task.cancelled() or task.exception())  # Else asyncio would log it.
    task.result()


class Reply:
    def __init__(self) -> None:
        self._arguments: dict[str, str] = {}
        """The text of each call's arguments so far, by its id."""

    def is_whole(self, id: str) -> bool:
        """Strands would call the tool with no arguments in place of half of them."""
        try:
            json.loads(self._arguments.get(id, "").strip() or "{}")
        except ValueError:
            return False
        return True

    def stream(
        self, step: Callable[..., Any], invocation: Invocation, model: Any, /, *args: Any, **kwargs: Any
    ) -> Events:
        async def read(emit: Emit) -> Any:
            invocation.next_reply()
            hear, counts, call_id = hearing(), None, ""
            async for chunk in model.stream(*args, **kwargs):
                match chunk:
                    case {"contentBlockStart": {"start": {"toolUse": {"toolUseId": call_id}}}}:
                        self._arguments[call_id] = ""
                    case {"contentBlockDelta": {"delta": {"toolUse": {"input": str(piece)}}}}:
                        self._arguments[call_id] = self._arguments.get(call_id, "") + piece
                    case {"metadata": {"usage": counts}}:
                        pass
                hear(chunk.get("contentBlockDelta", {}).get("delta", {}).get("text", ""))
                emit(chunk)
            return counts

        module, config = type(model).__module__.rpartition(".")[2], model.get_config()
        name = config.get("model_id") if isinstance(config, dict) else None
        return _emitted(partial(step, read, provider=_PROVIDERS.get(module, module), model=name))


def model_step(policy: Policy) -> Callable[..., Any]:
    async def ask(read: Callable[[Emit], Awaitable[Any]], emit: Emit, **_: object) -> Any:
        return await read(emit)

    return policy.model(ask, usage=_usage)


def _usage(counts: Any) -> Usage | None:
    """Providers differ in whether the input includes the cache. Only the total always does."""
    return Usage(counts["totalTokens"] - counts["outputTokens"], counts["outputTokens"]) if counts else None


class ToolStep:
    """Strands turns a tool's error into a result. This raises it again inside the step, where the ledger sees it."""

    def __init__(self, call: Call, tool: Any, stream: Callable[[], Events]) -> None:
        self._call, self._tool, self._stream = call, tool, stream
        self._last: Any = None
        self._raised: Exception | None = None

    def events(self) -> Events:
        return _emitted(self._run)

    async def _run(self, emit: Emit) -> None:
        try:
            emit(result_event(self._call.id, Result(await self._step(partial(self._execute, emit)))))
        except Exception as error:
            if error is not self._raised and not isinstance(error, ORDINARY_ERRORS):
                raise
            emit(self._last if error is self._raised else result_event(self._call.id, Result.of_error(error), error))

    async def _step(self, execute: Callable[[], Any]) -> Any:
        call, function = self._call, getattr(self._tool, "__wrapped__", None)
        if function is None or is_async(function):
            takes_steps = agent_of(self._tool) is not None  # Those say what it has changed.
            return await call.run(execute, call.asked.arguments, function=function, read_only=takes_steps)
        loop = asyncio.get_running_loop()

        def wait() -> Any:  # No cancel reaches the tool's thread, so its step must last as long as that does.
            return asyncio.run_coroutine_threadsafe(execute(), loop).result()

        return await from_thread(call, partial(call.run_sync, wait, call.asked.arguments, function=function))

    async def _execute(self, emit: Emit) -> Any:
        if is_mcp := isinstance(self._tool, MCPAgentTool):
            check_arguments(self._call.name, self._tool.tool_spec["inputSchema"]["json"], self._call.asked.arguments)
        async with aclosing(self._stream()) as events:
            async for self._last in events:
                if isinstance(self._last, TypedEvent) and "tool_interrupt_event" in self._last:
                    self._raised = NotApplied("The tool has asked for an interrupt.")
                    raise self._raised
                if isinstance(self._last, ToolResultEvent):
                    break
                emit(self._last)
            else:  # A tool of the user's own class may end with a bare result.
                self._last = ToolResultEvent(self._last)
        self._raised = _error(self._last, is_mcp=is_mcp)
        if self._raised is not None:
            raise self._raised
        return self._last.tool_result


def agent_of(tool: Any) -> Agent | None:
    return tool.agent if tool.tool_type == "agent" and isinstance(tool.agent, Agent) else None


def _error(event: ToolResultEvent, *, is_mcp: bool) -> Exception | None:
    if type(event.exception) is ValueError and str(event.exception).startswith("Validation failed for input"):
        return NotApplied(str(event.exception))
    if event.exception is not None or event.tool_result["status"] != "error":
        return event.exception
    text = "\n".join(block.get("text", "") for block in event.tool_result["content"])
    # Its MCP client reports a lost connection as a result too, though without `isError`.
    return ConnectionError(text) if is_mcp and not event.tool_result.get("isError") else ErrorResult(text)


def result_event(id: str | None, result: Result, error: Exception | None = None) -> ToolResultEvent:
    """A lookup or a reviewer may give any value for a write's result."""
    whole: Any = result.value
    if not (isinstance(whole, dict) and {"status", "content"} <= whole.keys()):
        whole = {"status": "error" if result.is_error else "success", "content": [{"text": result.text}]}
    whole = {**whole, "toolUseId": id}
    return ToolResultEvent(whole, error)
