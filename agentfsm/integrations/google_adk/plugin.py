"""Connects ADK's callbacks to the current run."""

from __future__ import annotations

from functools import partial
from typing import Any, Unpack

from google.adk.agents.context import Context
from google.adk.agents.invocation_context import InvocationContext, LlmCallsLimitExceededError
from google.adk.events import Event
from google.adk.models.llm_request import LlmRequest
from google.adk.plugins import BasePlugin
from google.adk.tools.base_tool import BaseTool
from google.adk.workflow._errors import NodeInterruptedError

from agentfsm.extension import RunControl, active_run, active_step
from agentfsm.integrations.core import ORDINARY_ERRORS, Declarations, Policy, Result
from agentfsm.integrations.core.framework import Calls
from agentfsm.integrations.google_adk.model import ModelSteps
from agentfsm.integrations.google_adk.seam import Method, announce, handed_over
from agentfsm.integrations.google_adk.session import Session, as_response
from agentfsm.integrations.google_adk.tools import run_tool


class Guard(BasePlugin):
    """Makes the model calls and tools of each agent steps of the current run. An undeclared tool is a write."""

    def __init__(self, **declarations: Unpack[Declarations]) -> None:
        super().__init__("agentfsm")
        running = "await fsm.Run().execute(your_function_that_reads_run_async, ...)"
        self._policy = Policy("Guard({})", running, (NodeInterruptedError,), **declarations)
        self._models = ModelSteps(self._policy)
        self._sessions: dict[tuple[object, ...], Session] = {}

    async def on_user_message_callback(self, *, invocation_context: InvocationContext, user_message: Any) -> None:
        if (session := self._session(invocation_context)) is not None:
            await session.mend()

    async def before_run_callback(self, *, invocation_context: InvocationContext) -> None:
        # A plugin that returns a value hides that callback from later ones. This one returns none, so it goes first.
        manager = invocation_context.plugin_manager
        manager.plugins = sorted(manager.plugins, key=lambda plugin: plugin is not self)
        if (session := self._session(invocation_context)) is not None:
            session.invocations.add(invocation_context.invocation_id)

    async def on_run_error_callback(self, *, invocation_context: InvocationContext, error: Exception) -> None:
        if (session := self._session(invocation_context)) is not None:
            session.failed = True

    async def before_model_callback(self, *, callback_context: Context, llm_request: LlmRequest) -> None:
        context = callback_context.get_invocation_context()
        if (session := self._session(context)) is not None:
            session.task_agents.update(name for name, tool in llm_request.tools_dict.items() if tool._defers_response)
        agent: Any = context.agent
        model = await agent.canonical_model_async(callback_context)
        announce(type(model), "generate_content_async", (llm_request,), self._models.generate)

    async def before_tool_callback(self, *, tool: BaseTool, tool_args: dict[str, Any], tool_context: Context) -> None:
        announce(type(tool), "run_async", (tool, tool_context), self._tool)

    async def on_event_callback(self, *, invocation_context: InvocationContext, event: Event) -> None:
        if event.error_code == "INVOCATION_ABORTED" and (session := self._session(invocation_context)):
            session.correct(event)

    async def after_run_callback(self, *, invocation_context: InvocationContext) -> None:
        if invocation_context.is_aborted and (run := active_run()) and active_step() is None:  # Not in an `AgentTool`.
            run.cancel()

    def _session(self, context: InvocationContext) -> Session | None:
        """`None` outside a run. ADK would rewrap an error from a callback, so it is left to the model call."""
        if (run := active_run()) is None:
            return None
        key = run, context.app_name, context.user_id, context.session.id
        if (session := self._sessions.get(key)) is None:
            control = RunControl(run)
            session = self._sessions[key] = Session(Calls(self._policy), control)
            control.translate_errors(_trigger)
            run.on_dispose(partial(self._close, key))
        session.context = context
        return session

    async def _close(self, key: tuple[object, ...]) -> None:
        await self._sessions.pop(key).mend()

    async def _tool(self, method: Method, tool: BaseTool, *, args: Any, tool_context: Context) -> Any:
        self._policy.run()
        session = self._session(context := tool_context.get_invocation_context())
        assert session is not None
        call = session.begin(tool.name, tool_context.function_call_id, context)
        try:
            with handed_over():
                return await run_tool(call, method, tool, args, tool_context, self._policy.is_write(tool.name))
        except ORDINARY_ERRORS as error:
            return as_response(Result.of_error(error))


def _trigger(error: BaseException) -> str | None:
    return "max_turns" if isinstance(error, LlmCallsLimitExceededError) else None
