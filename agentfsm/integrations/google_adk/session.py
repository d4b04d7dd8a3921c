"""Keeps a session true: after a stop, each tool call in it has a result that says what became of the call."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

from google.adk.agents.invocation_context import InvocationContext
from google.adk.events import Event
from google.adk.plugins import BasePlugin
from google.genai import types

from agentfsm.extension import RunControl
from agentfsm.integrations.core import UNCHECKED, Answered, Asked, Call, Result
from agentfsm.integrations.core.framework import Calls

_DELEGATED = Result("This task was interrupted before it finished. Its own calls may have happened.", True)


class Session:
    """What one run knows of the tool calls in one session."""

    context: InvocationContext
    failed = False
    """An invocation has raised an error, which the agent may have caught."""

    def __init__(self, calls: Calls, control: RunControl) -> None:
        self._calls, self._control = calls, control
        self._checked: set[str] = set()
        self.invocations: set[str] = set()
        self.task_agents: set[str] = set()
        """A call of one of these is no step: ADK hands the conversation over, and answers it when the task ends."""

    def begin(self, name: str, call_id: str | None, context: InvocationContext) -> Call:
        try_id = self._next_id(call_id)
        if _checks_results(context):
            self._checked.add(try_id)
        return self._calls.begin(Asked(try_id, name or "", None), partial(self._history, context))

    def correct(self, aborted: Event) -> None:
        """ADK says that each open call was aborted, even a finished one."""
        for response in aborted.get_function_responses():
            response.response = self._truth(response.name, self._next_id(response.id))

    async def mend(self) -> None:
        """ADK hides a call that has no result from the model, though it may have happened."""
        if not self.failed and self._control.stop_reason in (None, "finish"):
            return
        self.failed, answered = False, set[str | None]()
        for event in self.context.session.events[::-1]:
            answered.update(response.id for response in event.get_function_responses())
            calls = event.get_function_calls() if event.invocation_id in self.invocations else []
            if parts := [self._answer(call) for call in calls if self._is_cut_off(call, event, call.id in answered)]:
                origin = event.model_dump(include={"invocation_id", "author", "branch", "isolation_scope"})
                results = Event(content=types.Content(role="user", parts=parts), **origin)
                await self.context.session_service.append_event(self.context.session, results)

    def _is_cut_off(self, call: types.FunctionCall, event: Event, answered: bool) -> bool:
        try_id = self._next_id(call.id)
        was_tried = try_id in self._calls.tries
        if call.name in self.task_agents:
            return False
        if call.id in (event.long_running_tool_ids or ()):  # If it returns nothing, it is answered later.
            return was_tried and bool(self._calls.result(try_id).value)
        return was_tried or not answered

    def _answer(self, call: types.FunctionCall) -> types.Part:
        response = self._truth(call.name, self._next_id(call.id))
        return types.Part(function_response=types.FunctionResponse(id=call.id, name=call.name, response=response))

    def _truth(self, name: str | None, try_id: str) -> dict[str, Any]:
        result = _DELEGATED if name in self.task_agents else self._calls.result(try_id)
        return as_response(UNCHECKED if try_id in self._checked and not result.is_error else result)

    def _next_id(self, call_id: str | None) -> str:
        """A paused call is run again under its id, as after a confirmation. For the ledger that is a new call."""
        return f"{call_id}#{sum(response.id == call_id for _, response in self._responses())}"

    def _responses(self) -> list[tuple[Event, types.FunctionResponse]]:
        events = self.context.session.events.copy()
        return [(event, response) for event in events for response in event.get_function_responses()]

    def _history(self, context: InvocationContext) -> Iterator[Asked | Answered]:
        earlier = Counter[str | None]()
        for event, response in self._responses():
            if _is_shown(event, context):
                yield Asked(try_id := f"{response.id}#{earlier[response.id]}", response.name or "", None)
                yield Answered(try_id, (response.response or {}).get("error"))
            earlier[response.id] += 1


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
