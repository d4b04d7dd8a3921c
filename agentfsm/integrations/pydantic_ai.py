"""For Pydantic AI: `Agent(..., capabilities=[Guard()])`."""

from __future__ import annotations

from asyncio import CancelledError
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self, Unpack

from pydantic_ai import AgentRunResult, RunContext, exceptions, messages
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering, WrapOutputProcessHandler, WrapRunHandler
from pydantic_ai.models import Model, StreamedResponse
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.output import OutputContext
from pydantic_ai.toolsets import AbstractToolset, ToolsetTool, WrapperToolset
from pydantic_ai.toolsets.function import FunctionToolsetTool

from agentfsm import Usage
from agentfsm.extension import RunControl
from agentfsm.integrations.core import (
    MAY_HAVE_HAPPENED,
    NEVER_STARTED,
    ORDINARY_ERRORS,
    Answered,
    Asked,
    Call,
    Declarations,
    ErrorResult,
    Policy,
    Result,
)
from agentfsm.integrations.core.framework import Calls, awaitable
from agentfsm.machine.codec import json_converter, to_data

_REFUSALS = (exceptions.ModelRetry, exceptions.ToolFailed)

# The rest of a `ToolReturn` is not the result: the history doesn't show it, and the model must not see its metadata.
json_converter().register_unstructure_hook(messages.ToolReturn, lambda result: to_data(result.return_value))


class Guard(AbstractCapability[Any]):
    """Makes the agent's model calls and tools steps of the current run. An undeclared tool is a write."""

    _calls: Calls
    _messages: list[messages.ModelMessage]
    _unfinished: dict[str | None, Result]
    """What is true of calls whose steps don't tell it: those that have paused, and output functions."""

    def __init__(self, **declarations: Unpack[Declarations]) -> None:
        super().__init__()
        control_flow = (*_REFUSALS, exceptions.ApprovalRequired, exceptions.CallDeferred)
        self._policy = Policy("Guard({})", "await fsm.Run().execute(agent.run, prompt)", control_flow, **declarations)
        self._request = self._policy.model(_request, usage=_usage)

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="innermost")

    async def for_run(self, ctx: RunContext[Any]) -> Self:
        guard = copy(self)
        guard._calls, guard._messages, guard._unfinished = Calls(self._policy), [], {}
        return guard

    def get_wrapper_model(self, model: Model) -> Model:
        return _Model(model, self)

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        inner = toolset
        while isinstance(inner, WrapperToolset):
            if isinstance(inner, _Toolset):
                raise exceptions.UserError("This agent is guarded already. Give it one Guard, with all declarations.")
            inner = inner.wrapped
        return _Toolset(toolset, self)

    async def wrap_run(self, ctx: RunContext[Any], *, handler: WrapRunHandler) -> AgentRunResult[Any]:
        run = self._policy.run()
        RunControl(run).translate_errors(_trigger)
        try:
            return await handler()
        except BaseException as error:
            if not isinstance(error, CancelledError):  # A cancelled node has yet to add what it has to the history.
                await self._mend()
            run.on_dispose(self._mend)
            raise

    async def wrap_output_process(
        self, ctx: RunContext[Any], *, output_context: OutputContext, output: Any, handler: WrapOutputProcessHandler
    ) -> Any:
        """An output function is a step only if it is decorated, as no hook is shown the function itself."""
        if not output_context.has_function:
            return await handler(output)
        if output_context.tool_call is not None and not ctx.partial_output:
            self._unfinished[output_context.tool_call.tool_call_id] = MAY_HAVE_HAPPENED
        with Call(self._policy, Asked(None, "output", None)).serving():
            return await handler(output)

    def _next_reply(self) -> None:
        """Models use call ids again."""
        self._calls.tries.clear()
        self._unfinished.clear()

    async def _mend(self) -> None:
        """Gives each call of the last reply its result. A write that ran on may have a better one than before."""
        history = self._messages
        replies = [at for at, message in enumerate(history) if isinstance(message, messages.ModelResponse)]
        if not replies:
            return
        reply, *after = history[replies[-1] :]
        given, missing = {part.tool_call_id: part for part in _returns(after)}, []
        for call in reply.parts:
            if isinstance(call, messages.ToolCallPart):
                if (part := given.get(call.tool_call_id)) is None:
                    missing.append(part := messages.ToolReturnPart(call.tool_name, None, call.tool_call_id))
                    _fill(part, self._unfinished.get(call.tool_call_id) or self._calls.result(call.tool_call_id))
                elif part.content is MAY_HAVE_HAPPENED.value and call.tool_call_id in self._calls.tries:
                    _fill(part, self._calls.result(call.tool_call_id))
        if missing and after and isinstance(request := after[0], messages.ModelRequest):
            request.parts = [*missing, *request.parts]
        elif missing:
            history.append(messages.ModelRequest(missing, run_id=reply.run_id, conversation_id=reply.conversation_id))


class _Model(WrapperModel):
    def __init__(self, wrapped: Model, guard: Guard) -> None:
        super().__init__(wrapped)
        self._guard = guard

    async def request(self, *args: Any, **kwargs: Any) -> messages.ModelResponse:
        self._guard._next_reply()
        return await self._guard._request(self.wrapped, *args, **kwargs)

    @asynccontextmanager
    async def request_stream(self, *args: Any, **kwargs: Any) -> AsyncIterator[StreamedResponse]:
        async def open_stream() -> Any:
            return self.wrapped.request_stream(*args, **kwargs)

        self._guard._next_reply()
        step = self._guard._policy.model(open_stream, usage=lambda _: _usage(stream), text=_text)
        async with await step() as stream:
            yield stream


@dataclass
class _Toolset(WrapperToolset[Any]):
    guard: Guard

    async def for_run_step(self, ctx: RunContext[Any]) -> AbstractToolset[Any]:
        self.guard._messages = ctx.messages  # The list that `wrap_run` is shown is not the one that the run adds to.
        return await super().for_run_step(ctx)

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        asked = next(
            each
            for each in [*_exchanges(ctx.messages)][::-1]
            if isinstance(each, Asked) and each.id == ctx.tool_call_id
        )
        call = self.guard._calls.begin(asked._replace(name=name), lambda: _exchanges(ctx.messages.copy()))
        self.guard._unfinished.pop(call.id, None)
        invoke = partial(self.wrapped.call_tool, name, tool_args, ctx)
        try:
            if (stepped := _with_step(tool, call, tool_args)) is not None:
                return await invoke(stepped)
            return await _telling_errors(call.run, partial(_remote, invoke, tool), tool_args)
        except (exceptions.ApprovalRequired, exceptions.CallDeferred) as pause:
            handed_on = isinstance(pause, exceptions.CallDeferred)
            self.guard._unfinished[call.id] = MAY_HAVE_HAPPENED if handed_on else NEVER_STARTED
            raise
        except exceptions.ModelRetry:
            if call.result() is MAY_HAVE_HAPPENED:  # The tool's own timeout has given up, and the write runs on.
                raise exceptions.ToolFailed(MAY_HAVE_HAPPENED.text) from None
            raise
        except CancelledError:  # The node that is unwinding keeps what its calls end with.
            if (result := call.result()).is_error:
                raise exceptions.ToolFailed(result.text) from None
            return result.value


def _with_step(tool: Any, call: Call, arguments: dict[str, Any]) -> ToolsetTool[Any] | None:
    """A copy whose function is a step. Other tools are remote, so their annotations are not believed."""
    if source := getattr(tool, "source_tool", None):
        stepped = _with_step(source, call, arguments)
        return stepped and replace(tool, source_tool=stepped)
    schema: Any = getattr(tool.call_func, "__self__", None) if isinstance(tool, FunctionToolsetTool) else None
    if not hasattr(schema, "function"):
        return None
    hints = tool.tool_def.annotations
    read_only, idempotent = bool(hints and hints.read_only), bool(hints and hints.idempotent)
    step = awaitable(call, arguments, function=schema.function, read_only=read_only, idempotent=idempotent)
    schema = copy(schema)
    schema.function, schema.is_async = partial(_telling_errors, step), True
    return replace(tool, call_func=schema.call)  # type: ignore[no-any-return]


async def _remote(invoke: Callable[..., Any], tool: ToolsetTool[Any]) -> Any:
    try:
        return await invoke(tool)
    except _REFUSALS as error:
        raise error from ErrorResult()


async def _telling_errors(step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        return await step(*args, **kwargs)
    except ORDINARY_ERRORS as error:
        raise exceptions.ToolFailed(str(error)) from error


async def _request(model: Model, /, *args: Any, **kwargs: Any) -> messages.ModelResponse:
    return await model.request(*args, **kwargs)


def _usage(reply: Any) -> Usage | None:
    usage = reply.usage
    return Usage(usage.input_tokens, usage.output_tokens) if usage.input_tokens or usage.output_tokens else None


def _text(event: Any) -> str | None:
    match event:
        case messages.PartStartEvent(part=messages.TextPart(content=text)):
            return text
        case messages.PartDeltaEvent(delta=messages.TextPartDelta(content_delta=text)):
            return text
    return None


def _returns(history: list[messages.ModelMessage]) -> list[messages.ToolReturnPart]:
    return [part for message in history for part in message.parts if isinstance(part, messages.ToolReturnPart)]


def _exchanges(history: list[messages.ModelMessage]) -> Iterator[Asked | Answered]:
    for part in (part for message in history for part in message.parts):
        if isinstance(part, messages.ToolCallPart):
            yield Asked(part.tool_call_id, part.tool_name, part.args)
        elif isinstance(part, messages.ToolReturnPart):
            yield Answered(part.tool_call_id, part.content, part.outcome != "success")


def _fill(part: messages.ToolReturnPart, result: Result) -> None:
    part.content, part.outcome = result.value, "interrupted" if result.is_error else "success"
    if isinstance(result.value, messages.ToolReturn):
        part.content, part.metadata = result.value.return_value, result.value.metadata


def _trigger(error: BaseException) -> str | None:
    if isinstance(error, exceptions.UsageLimitExceeded):
        return "max_turns" if "request_limit" in error.message else "budget"
    if isinstance(error, exceptions.RunCancelled):
        return "deadline" if isinstance(error, exceptions.RunTimedOut) else "cancel"
    return None
