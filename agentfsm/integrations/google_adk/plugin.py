"""Connects ADK's callbacks to the current run."""

from collections.abc import AsyncGenerator
from functools import partial
from typing import Any, Unpack

from google.adk.agents.context import Context
from google.adk.agents.invocation_context import InvocationContext
from google.adk.events import Event
from google.adk.models.llm_request import LlmRequest
from google.adk.plugins import BasePlugin
from google.adk.tools.base_tool import BaseTool

from agentfsm.extension import active_run, active_step, is_unguarded
from agentfsm.integrations.core import NOT_WHOLE, ORDINARY_ERRORS, Declarations, Offering, Policy, Result
from agentfsm.integrations.core.seams import Method
from agentfsm.integrations.google_adk import private
from agentfsm.integrations.google_adk.model import ModelSteps
from agentfsm.integrations.google_adk.offers import offered
from agentfsm.integrations.google_adk.seam import announce, handed_over
from agentfsm.integrations.google_adk.session import Session, as_response
from agentfsm.integrations.google_adk.tools import changes_nothing_itself, function_of, run_tool, tool_names


class _Trigger(BaseTool):
    """Lets ADK find a trigger that the model calls. The guard answers for it."""


class Guard(BasePlugin):
    """Makes the model calls and tools of each agent steps of the current run. An undeclared tool is a write."""

    def __init__(self, **declarations: Unpack[Declarations]) -> None:
        super().__init__("agentfsm")
        running = "await fsm.Run().execute(your_function_that_reads_run_async, ...)"
        self._policy = Policy("Guard({})", running, (private.NodeInterruptedError,), **declarations)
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
            session.starting(invocation_context)

    async def on_run_error_callback(self, *, invocation_context: InvocationContext, error: Exception) -> None:
        if (session := self._session(invocation_context)) is not None:
            session.fail()

    async def before_model_callback(self, *, callback_context: Context, llm_request: LlmRequest) -> None:
        if not is_unguarded():
            context = callback_context.get_invocation_context()
            agent: Any = context.agent
            model = await agent.canonical_model_async(callback_context)
            announce(type(model), "generate_content_async", (llm_request,), partial(self._model, context))

    async def before_tool_callback(self, *, tool: BaseTool, tool_args: dict[str, Any], tool_context: Context) -> None:
        if not is_unguarded():
            announce(type(tool), "run_async", (tool, tool_context), self._tool)

    async def on_event_callback(self, *, invocation_context: InvocationContext, event: Event) -> None:
        if event.error_code == "INVOCATION_ABORTED" and (session := self._session(invocation_context)):
            session.correct(event)

    async def after_run_callback(self, *, invocation_context: InvocationContext) -> None:
        if invocation_context.is_aborted and (run := active_run()) and active_step() is None:  # Not in an `AgentTool`.
            run.cancel()

    def _session(self, context: InvocationContext) -> Session | None:
        """`None` outside a run. ADK would rewrap an error from a callback, so it is left to the model call."""
        return None if is_unguarded() or active_run() is None else self._session_in_run(context)

    def _session_in_run(self, context: InvocationContext) -> Session:
        run = self._policy.run()
        key = run, context.app_name, context.user_id, context.session.id
        if (session := self._sessions.get(key)) is None:
            session = self._sessions[key] = Session(self._policy, context)
            run.on_dispose(partial(self._close, key))
        session.follow(context)
        return session

    async def _close(self, key: tuple[object, ...]) -> None:
        await self._sessions.pop(key).mend()

    def _model(
        self, context: InvocationContext, method: Method, model: Any, llm_request: LlmRequest, stream: bool = False
    ) -> AsyncGenerator[Any]:
        session, tools = self._session_in_run(context), llm_request.tools_dict
        writes = {name: self._is_write(tool) for name, tool in tools.items() if not isinstance(tool, _Trigger)}
        offering = Offering(self._policy, writes, tool_names(getattr(context.agent, "root_agent", None)))
        tools.update((name, _Trigger(name=name, description="")) for name in session.triggers)
        reply = session.asking(context, (name for name, tool in tools.items() if private.answers_later(tool)))
        return self._models.generate(session, reply, method, model, offered(llm_request, offering), stream)

    def _is_write(self, tool: BaseTool) -> bool:
        return self._policy.is_write(tool.name, function_of(tool), read_only=changes_nothing_itself(tool))

    async def _tool(self, method: Method, tool: BaseTool, *, args: Any, tool_context: Context) -> Any:
        session = self._session_in_run(context := tool_context.get_invocation_context())
        if not session.reply_in(context).is_whole:
            return as_response(NOT_WHOLE)
        if isinstance(tool, _Trigger):
            return as_response(await session.chosen(tool.name, tool_context.function_call_id))
        call = session.call(tool.name, tool_context.function_call_id, context)
        try:
            with handed_over(), session.noticing_a_cancel():
                return await run_tool(call, method, tool, args, tool_context, self._policy.is_write(tool.name))
        except ORDINARY_ERRORS as error:
            return as_response(Result.of_error(error))
