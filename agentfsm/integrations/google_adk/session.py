"""Keeps a session true: after a stop, each tool call in it has a result that says what became of the call."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from google.adk.agents.invocation_context import InvocationContext, LlmCallsLimitExceededError
from google.adk.events import Event
from google.adk.models.llm_response import LlmResponse
from google.adk.plugins import BasePlugin
from google.genai import types

from agentfsm.extension import StepView, active_step
from agentfsm.integrations.core import Answered, Asked, Call, Invocation, Policy, Result

_DELEGATED = Result("This task was interrupted before it finished. Its own calls may have happened.", True)
_GOOD_FINISHES = (None, types.FinishReason.STOP, types.FinishReason.FINISH_REASON_UNSPECIFIED)


class Reply:
    """One model call of one agent. Those of parallel agents overlap."""

    def __init__(self, context: InvocationContext) -> None:
        self.origin: dict[str, Any] = {
            "invocation_id": context.invocation_id,
            "author": _author(context),
            "branch": context.branch,
            "isolation_scope": context.isolation_scope,
        }
        self.step: StepView | None = None
        self.is_whole = True

    def begin(self) -> None:
        self.step = active_step()

    def end(self, responses: list[LlmResponse]) -> None:
        self.is_whole = all(response.finish_reason in _GOOD_FINISHES for response in responses)


class Session(Invocation):
    """What one run knows of the tool calls in one session."""

    def __init__(self, policy: Policy, context: InvocationContext) -> None:
        super().__init__(policy, lambda error: "max_turns" if isinstance(error, LlmCallsLimitExceededError) else None)
        self._context = context
        self._has_failed = False
        """An invocation has raised an error, which the agent may have caught."""
        self._invocations: set[str] = set()
        self._task_agents: set[str] = set()
        """A call of one of these is no step: ADK hands the conversation over, and answers it when the task ends."""
        self._replies: dict[tuple[object, ...], Reply] = {}
        """The latest of each agent."""

    def follow(self, context: InvocationContext) -> None:
        self._context = context

    def starting(self, context: InvocationContext) -> None:
        """An invocation that goes on after a pause has its old id. A call that it runs again is no twin of itself."""
        self._invocations.add(context.invocation_id)
        self._replies = {key: reply for key, reply in self._replies.items() if key[0] != context.invocation_id}
        self.start()

    def asking(self, context: InvocationContext, task_agents: Iterable[str]) -> Reply:
        self._task_agents.update(task_agents)
        reply = self._replies[_speaker(context)] = Reply(context)
        return reply

    def reply_in(self, context: InvocationContext) -> Reply:
        """A call that goes on after a pause has none in this invocation."""
        return self._replies.get(_speaker(context)) or Reply(context)

    def call(self, name: str, call_id: str | None, context: InvocationContext) -> Call:
        calls = (call for event in reversed(context.session.events) for call in event.get_function_calls())
        asked = Asked(self._next_id(call_id), name, next((call.args for call in calls if call.id == call_id), None))
        history = partial(_exchanges, context)
        return self.begin(asked, history, checked=_checks_results(context), reply=self.reply_in(context))

    async def chosen(self, trigger: str, call_id: str | None) -> Result:
        return await self.choose(self._next_id(call_id), trigger)

    def fail(self) -> None:
        super().fail()
        self._has_failed = True

    def correct(self, aborted: Event) -> None:
        """ADK says that each open call was aborted, even a finished one."""
        for response in aborted.get_function_responses():
            response.response = self._truth(response.name, self._next_id(response.id))

    async def mend(self) -> None:
        """ADK hides a call that has no result from the model, though it may have happened."""
        if not self._has_failed and not self.is_stopping:
            return
        self._has_failed, answered = False, set[str | None]()
        session = self._context.session
        for event in session.events[::-1]:
            answered.update(response.id for response in event.get_function_responses())
            calls = event.get_function_calls() if event.invocation_id in self._invocations else []
            if parts := [self._answer(call) for call in calls if self._is_cut_off(call, event, call.id in answered)]:
                origin = event.model_dump(include={"invocation_id", "author", "branch", "isolation_scope"})
                await self._append("user", parts, origin)
        while self._replies:
            _, reply = self._replies.popitem()
            if text := self.cut_off_text(reply.step):
                await self._append("model", [types.Part(text=text)], reply.origin)
        self.keep_history(session.events.copy())

    async def _append(self, role: str, parts: list[types.Part], origin: dict[str, Any]) -> None:
        event = Event(content=types.Content(role=role, parts=parts), **origin)
        await self._context.session_service.append_event(self._context.session, event)

    def _is_cut_off(self, call: types.FunctionCall, event: Event, answered: bool) -> bool:
        try_id = self._next_id(call.id)
        was_tried = self.has_begun(try_id)
        if call.name in self._task_agents:
            return False
        if call.id in (event.long_running_tool_ids or ()):  # If it returns nothing, it is answered later.
            return was_tried and bool(self.result(try_id).value)
        return was_tried or not answered

    def _answer(self, call: types.FunctionCall) -> types.Part:
        response = self._truth(call.name, self._next_id(call.id))
        return types.Part(function_response=types.FunctionResponse(id=call.id, name=call.name, response=response))

    def _truth(self, name: str | None, try_id: str) -> dict[str, Any]:
        return as_response(_DELEGATED if name in self._task_agents else self.result(try_id))

    def _next_id(self, call_id: str | None) -> str:
        """A paused call is run again under its id, as after a confirmation. For the ledger that is a new call."""
        responses = (each for event in self._context.session.events for each in event.get_function_responses())
        return f"{call_id}#{sum(response.id == call_id for response in responses)}"


def _exchanges(context: InvocationContext) -> Iterator[Asked | Answered]:
    arguments, earlier = dict[str | None, Any](), Counter[str | None]()
    for event in context.session.events.copy():
        arguments.update((call.id, call.args) for call in event.get_function_calls())
        for response in event.get_function_responses():
            if _is_shown(event, context):
                try_id = f"{response.id}#{earlier[response.id]}"
                yield Asked(try_id, response.name or "", arguments.get(response.id))
                yield Answered(try_id, response.response, "error" in (response.response or ()))
            earlier[response.id] += 1


def _author(context: InvocationContext) -> str:
    return context.agent.name if context.agent else ""


def _speaker(context: InvocationContext) -> tuple[object, ...]:
    return context.invocation_id, context.branch, _author(context)


def _is_shown(event: Event, context: InvocationContext) -> bool:
    """A sub-agent that is called again starts a new branch, and is not shown what it did in the last one."""
    on_branch = not event.branch or not context.branch or f"{context.branch}.".startswith(f"{event.branch}.")
    return on_branch and event.isolation_scope == context.isolation_scope


def _checks_results(context: InvocationContext) -> bool:
    """A callback may change a tool's result, as to take a secret out of it."""
    callbacks = {type(plugin).after_tool_callback for plugin in context.plugin_manager.plugins}
    return bool(getattr(context.agent, "after_tool_callback", None) or callbacks - {BasePlugin.after_tool_callback})


def as_response(result: Result) -> dict[str, Any]:
    if result.is_error:
        return {"error": result.value}
    return result.value if isinstance(result.value, dict) else {"result": result.value}
