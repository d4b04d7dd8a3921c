"""For Google's Agent Development Kit: `App(..., plugins=[Guard()])`.

A plugin is called before and after a model or a tool, but can't wrap either, and answering in its place would skip the
agent's own callbacks and confirmations. So the "before" callback announces the call, and the method that ADK goes on
to call is decorated to hand an announced call over. Any other call passes through it untouched.
"""

from __future__ import annotations

import asyncio
import inspect
from collections import Counter
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextvars import ContextVar
from copy import copy
from functools import partial, wraps
from typing import Any, Unpack

from google.adk.agents import LlmAgent
from google.adk.agents.context import Context
from google.adk.agents.invocation_context import InvocationContext, LlmCallsLimitExceededError
from google.adk.events import Event
from google.adk.models.llm_request import LlmRequest
from google.adk.models.llm_response import LlmResponse
from google.adk.plugins import BasePlugin
from google.adk.tools.agent_tool import AgentTool
from google.adk.tools.base_tool import BaseTool
from google.adk.tools.function_tool import FunctionTool
from google.adk.workflow._errors import NodeInterruptedError
from google.genai import types

from agentfsm.integrations.core import ORDINARY_ERRORS, Call, Declarations, Policy, Result
from agentfsm.integrations.core.framework import Calls, awaitable, hearing
from agentfsm.machine.records import Usage
from agentfsm.runtime.execution import Execution
from agentfsm.runtime.work import current_work

_STEERING = {"transfer_to_agent", "exit_loop", "finish_task", "set_model_response", "get_user_choice"}
"""ADK's own tools, which only steer the invocation."""

_ANNOUNCED: ContextVar[tuple[object, Callable[..., Any]] | None] = ContextVar("agentfsm.announced", default=None)
"""The request or tool context of the call that ADK is about to make, and what makes it instead."""


class Guard(BasePlugin):
    """Makes the model calls and tools of each agent steps of the current run. An undeclared tool is a write."""

    def __init__(self, **declarations: Unpack[Declarations]) -> None:
        super().__init__("agentfsm")
        running = "await fsm.Run().execute(your_function_that_reads_run_async, ...)"
        self._policy = Policy("Guard({})", running, (NodeInterruptedError,), **declarations)
        self._ask = self._policy.model(_read, usage=_usage)
        self._sessions: dict[tuple[object, ...], _Session] = {}

    async def on_user_message_callback(self, *, invocation_context: InvocationContext, user_message: Any) -> None:
        if (session := self._session(invocation_context)) is not None:
            await session.mend()

    async def before_run_callback(self, *, invocation_context: InvocationContext) -> None:
        if (session := self._session(invocation_context)) is not None:
            session.invocations.add(invocation_context.invocation_id)

    async def on_run_error_callback(self, *, invocation_context: InvocationContext, error: Exception) -> None:
        if (session := self._session(invocation_context)) is not None:
            session.failed = True

    async def before_model_callback(self, *, callback_context: Context, llm_request: LlmRequest) -> None:
        agent: Any = callback_context.get_invocation_context().agent
        _announce(
            await agent.canonical_model_async(callback_context), "generate_content_async", llm_request, self._model
        )

    async def before_tool_callback(self, *, tool: BaseTool, tool_args: dict[str, Any], tool_context: Context) -> None:
        _announce(tool, "run_async", tool_context, self._tool)

    async def on_event_callback(self, *, invocation_context: InvocationContext, event: Event) -> None:
        if event.error_code == "INVOCATION_ABORTED" and (session := self._session(invocation_context)):
            for response in event.get_function_responses():  # ADK says this of each open call, even a finished one.
                response.response = _response(session.calls.result(session.next_id(response.id)))

    async def after_run_callback(self, *, invocation_context: InvocationContext) -> None:
        if (caller := current_work()) is None:
            return
        is_outermost = caller is caller.execution.agent
        if invocation_context.is_aborted and is_outermost:
            caller.execution.run.cancel()

    def _session(self, context: InvocationContext) -> _Session | None:
        """`None` outside a run. ADK would rewrap an error from a callback, so it is left to the model call."""
        if (caller := current_work()) is None:
            return None
        execution = caller.execution
        key = execution, context.app_name, context.user_id, context.session.id
        if (session := self._sessions.get(key)) is None:
            session = self._sessions[key] = _Session(Calls(self._policy), execution)
            execution.stop_for = _trigger
            execution.run.on_dispose(partial(self._close, key))
        session.context = context
        return session

    async def _close(self, key: tuple[object, ...]) -> None:
        await self._sessions.pop(key).mend()

    async def _model(
        self, method: Callable[..., Any], model: Any, request: LlmRequest, stream: bool = False
    ) -> AsyncGenerator[LlmResponse, None]:
        """ADK runs a reply's tools before it asks for more, so whole replies are held until the step has ended."""
        self._policy.caller()
        partials: asyncio.Queue[LlmResponse | None] = asyncio.Queue()
        asking: Awaitable[list[LlmResponse]] = self._ask(partial(method, model, request, stream=stream), partials)
        if stream:
            asking = task = asyncio.ensure_future(asking)
            task.add_done_callback(lambda _: partials.put_nowait(None))
            try:
                while (response := await partials.get()) is not None:
                    yield response
            finally:
                task.cancel()
                await asyncio.gather(task, return_exceptions=True)
        for response in await asking:
            yield response

    async def _tool(self, method: Callable[..., Any], tool: BaseTool, *, args: Any, tool_context: Context) -> Any:
        self._policy.caller()
        session = self._session(tool_context.get_invocation_context())
        assert session is not None
        call = session.begin(tool.name, tool_context.function_call_id)
        function, read_only = getattr(tool, "func", None), _changes_nothing_itself(tool)
        try:
            if type(tool).run_async is not FunctionTool.run_async or _is_generator(function):
                invoke = partial(method, tool, args=args, tool_context=tool_context)
                return await call.run(invoke, args, function=function, read_only=read_only)
            stepped: Any = copy(tool)
            stepped.func = awaitable(call, args, function=function, read_only=read_only)
            return await method(stepped, args=args, tool_context=tool_context)
        except ORDINARY_ERRORS as error:
            return _response(Result.of_error(error))


class _Session:
    """What one run knows of the tool calls in one session."""

    context: InvocationContext
    failed = False
    """An invocation has raised an error, which the agent may have caught."""

    def __init__(self, calls: Calls, execution: Execution) -> None:
        self.calls, self._execution = calls, execution
        self.invocations: set[str] = set()

    def begin(self, name: str, call_id: str | None) -> Call:
        return self.calls.begin(name, self.next_id(call_id), self._history)

    def next_id(self, call_id: str | None) -> str:
        """A paused call is run again under its id, as after a confirmation. For the ledger that is a new call."""
        return f"{call_id}#{sum(response.id == call_id for response in self._responses())}"

    def _responses(self) -> list[types.FunctionResponse]:
        return [response for event in self.context.session.events.copy() for response in event.get_function_responses()]

    def _history(self) -> Iterator[tuple[str, Any]]:
        earlier = Counter[str | None]()
        for response in self._responses():
            yield f"{response.id}#{earlier[response.id]}", response.response
            earlier[response.id] += 1

    async def mend(self) -> None:
        """ADK hides a call that has no result from the model, though it may have happened."""
        if not self.failed and self._execution.machine.stop_reason in (None, "finish"):
            return
        self.failed, answered = False, set[str | None]()
        for event in self.context.session.events[::-1]:
            answered.update(response.id for response in event.get_function_responses())
            calls = event.get_function_calls() if event.invocation_id in self.invocations else []
            if parts := [part for call in calls if (part := self._answer(call, event, call.id in answered))]:
                origin = event.model_dump(include={"invocation_id", "author", "branch", "isolation_scope"})
                results = Event(content=types.Content(role="user", parts=parts), **origin)
                await self.context.session_service.append_event(self.context.session, results)

    def _answer(self, call: types.FunctionCall, event: Event, answered: bool) -> types.Part | None:
        result = self.calls.result(try_id := self.next_id(call.id))
        answered_later = call.id in (event.long_running_tool_ids or ())
        if (try_id not in self.calls.tries and (answered or answered_later)) or (answered_later and not result.value):
            return None
        response = types.FunctionResponse(id=call.id, name=call.name, response=_response(result))
        return types.Part(function_response=response)


def _announce(target: object, name: str, subject: object, instead: Callable[..., Any]) -> None:
    owner = next(cls for cls in type(target).__mro__ if name in vars(cls))
    if not hasattr(method := vars(owner)[name], "__hands_over__"):
        setattr(owner, name, _handing_over(method))
    _ANNOUNCED.set((subject, instead))


def _handing_over(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def decorated(*args: Any, **kwargs: Any) -> Any:
        announced = _ANNOUNCED.get()
        if announced is None or not any(value is announced[0] for value in (*args, *kwargs.values())):
            return method(*args, **kwargs)
        _ANNOUNCED.set(None)
        return announced[1](method, *args, **kwargs)

    decorated.__hands_over__ = True  # type: ignore[attr-defined]
    return decorated


async def _read(generate: Callable[[], Any], partials: asyncio.Queue[LlmResponse | None]) -> list[LlmResponse]:
    """It never waits for ADK: Gemini's client hangs up only if the cancel finds it reading."""
    held, hear = list[LlmResponse](), hearing()
    async for response in generate():
        hear(_text(response))
        if response.partial and not held:
            partials.put_nowait(response)
        else:
            held.append(response)
    return held


def _usage(responses: list[LlmResponse]) -> Usage | None:
    counts = next((each.usage_metadata for each in reversed(responses) if each.usage_metadata), None)
    if counts is None:
        return None
    output = counts.candidates_token_count
    return Usage(counts.prompt_token_count, None if output is None else output + (counts.thoughts_token_count or 0))


def _text(response: LlmResponse) -> str:
    parts = response.content.parts if response.partial and response.content else None
    return "".join(part.text for part in parts or () if part.text and not part.thought)


def _changes_nothing_itself(tool: BaseTool) -> bool:
    if isinstance(tool, AgentTool):  # This plugin guards the steps inside it.
        return tool.include_plugins and isinstance(tool.agent, LlmAgent)
    return tool.name in _STEERING and getattr(tool, "func", type(tool)).__module__.startswith("google.adk.")


def _is_generator(function: Any) -> bool:
    return inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)


def _response(result: Result) -> dict[str, Any]:
    if result.is_error:
        return {"error": result.value}
    return result.value if isinstance(result.value, dict) else {"result": result.value}


def _trigger(error: BaseException) -> str | None:
    return "max_turns" if isinstance(error, LlmCallsLimitExceededError) else None
