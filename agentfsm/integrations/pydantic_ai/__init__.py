"""For Pydantic AI: `Agent(..., capabilities=[Guard()])`."""

from asyncio import CancelledError
from contextvars import ContextVar
from copy import copy
from typing import Any, Self, Unpack

from pydantic_ai import Agent, AgentRunResult, RunContext, exceptions
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering, WrapOutputProcessHandler, WrapRunHandler
from pydantic_ai.models import Model
from pydantic_ai.output import OutputContext
from pydantic_ai.toolsets import AbstractToolset, WrapperToolset

from agentfsm.extension import active_run, is_unguarded
from agentfsm.integrations.core import MAY_HAVE_HAPPENED, Asked, Call, Declarations, Policy
from agentfsm.integrations.core.seams import Method, intercept, setting
from agentfsm.integrations.pydantic_ai.history import Turns
from agentfsm.integrations.pydantic_ai.model import Models
from agentfsm.integrations.pydantic_ai.tools import GuardedToolset

__all__ = ["Guard"]

_SIGNALS = (exceptions.ModelRetry, exceptions.ToolFailed, exceptions.ApprovalRequired, exceptions.CallDeferred)

_GUARD: ContextVar[Guard | None] = ContextVar("agentfsm.guard", default=None)
"""The guard of the agent that is running."""


class Guard(AbstractCapability[Any]):
    """Makes the agent's model calls and tools steps of the current run. An undeclared tool is a write.

    The declarations also hold for an agent that one of its tools calls, unless that has a guard of its own.
    """

    def __init__(self, **declarations: Unpack[Declarations]) -> None:
        super().__init__()
        self._policy = Policy("Guard({})", "await fsm.Run().execute(agent.run, prompt)", _SIGNALS, **declarations)
        self._models = Models(self._policy)
        self._turns: Turns | None = None
        """Each call of the agent has a copy of the guard, with its own."""
        intercept(Agent, "iter", _with_callers_guard)

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="innermost")

    async def for_run(self, ctx: RunContext[Any]) -> Self:
        guard = copy(self)
        guard._turns = None if is_unguarded() or active_run() is None else Turns(self._policy)
        return guard

    def get_wrapper_model(self, model: Model) -> Model | None:
        return None if self._turns is None else self._models.guarded(model, self._turns)

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any] | None:
        inner = toolset
        while isinstance(inner, WrapperToolset):
            if isinstance(inner, GuardedToolset):
                raise exceptions.UserError("This agent is guarded already. Give it one Guard, with all declarations.")
            inner = inner.wrapped
        return None if self._turns is None else GuardedToolset(toolset, self._turns, lambda: setting(_GUARD, self))

    async def wrap_run(self, ctx: RunContext[Any], *, handler: WrapRunHandler) -> AgentRunResult[Any]:
        if (turns := self._turns) is None:
            if not is_unguarded():
                self._policy.run()
            return await handler()
        try:
            return await handler()
        except BaseException as error:
            turns.fail()
            if not isinstance(error, CancelledError):  # A cancelled node has yet to add what it has to the history.
                await turns.mend()
            turns.run.on_dispose(turns.mend)
            raise

    async def wrap_output_process(
        self, ctx: RunContext[Any], *, output_context: OutputContext, output: Any, handler: WrapOutputProcessHandler
    ) -> Any:
        """An output function is a step only if it is decorated, as no hook is shown the function itself."""
        if self._turns is None or not output_context.has_function:
            return await handler(output)
        if output_context.tool_call is not None and not ctx.partial_output:
            self._turns.note(output_context.tool_call.tool_call_id, MAY_HAVE_HAPPENED)
        with setting(_GUARD, self), Call(self._policy, Asked(None, "output", None)).serving():
            return await handler(output)


def _with_callers_guard(method: Method, agent: Agent[Any, Any], /, *args: Any, **options: Any) -> Any:
    if (guard := _GUARD.get()) is not None and active_run() is not None:
        given, present = options.get("capabilities") or (), list[object]()
        for capability in (agent.root_capability, *given):
            if isinstance(capability, AbstractCapability):
                capability.apply(present.append)
        if not any(isinstance(capability, Guard) for capability in present):
            options["capabilities"] = [*given, guard]
    return method(agent, *args, **options)
