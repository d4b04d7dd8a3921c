"""For Strands Agents: `Agent(..., plugins=[Guard()])`. It uses only public hooks and middleware.

A call that a stop cuts short still returns its true result through the agent's middleware and hooks, so that they can
redact it. The last hook then raises the stop again.
"""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import aclosing, suppress
from copy import copy
from functools import partial
from math import inf
from typing import Any, Unpack
from weakref import WeakSet

from strands import Agent, hooks, middleware
from strands.interrupt import InterruptException
from strands.plugins import Plugin
from strands.tools import PythonAgentTool

from agentfsm.extension import active_run, is_unguarded
from agentfsm.integrations.core import NOT_WHOLE, Answered, Asked, Declarations, Invocation, Policy
from agentfsm.integrations.core.offers import Offering, no_arguments
from agentfsm.integrations.strands.steps import Events, Reply, ToolStep, agent_of, model_step, result_event

__all__ = ["Guard"]

_guarded: WeakSet[Agent] = WeakSet()


class Guard(Plugin):
    """Makes the agent's model calls and tools steps of the current run. An undeclared tool is a write."""

    name = "agentfsm"

    def __init__(self, **declarations: Unpack[Declarations]) -> None:
        super().__init__()
        running = "await fsm.Run().execute(agent.invoke_async, prompt)"
        self._policy = Policy("Guard({})", running, (InterruptException,), **declarations)

    def init_agent(self, agent: Agent) -> None:
        _Guarded(agent, self._policy)


class _Guarded:
    """One agent. If it has `inherited` its caller's guard, it can still be used alone outside a run."""

    def __init__(self, agent: Agent, policy: Policy, *, inherited: bool = False) -> None:
        self._agent, self._policy, self._inherited = agent, policy, inherited
        self._ask = model_step(policy)
        self._has_middleware = False
        self._invocation: Invocation | None = None
        self._reply = Reply()
        self._stops: dict[str, BaseException] = {}
        self._checked: dict[str | None, Any] = {}
        _guarded.add(agent)
        agent.add_hook(self._begin, hooks.BeforeInvocationEvent)
        agent.add_hook(self._add_middleware, [hooks.BeforeModelCallEvent, hooks.BeforeToolCallEvent])
        agent.add_hook(self._find_trigger, hooks.BeforeToolCallEvent)
        agent.add_hook(self._note_checked, hooks.AfterToolCallEvent, order=inf)
        agent.add_hook(self._correct, hooks.MessageAddedEvent, order=-inf)
        agent.add_hook(self._mend, hooks.AfterInvocationEvent, order=-inf)

    def _new_invocation(self) -> Invocation | None:
        if is_unguarded() or (self._inherited and active_run() is None):
            return None
        return Invocation(self._policy, lambda _: None)

    def _begin(self, event: object) -> None:
        self._invocation = self._new_invocation()

    def _add_middleware(self, event: object) -> None:
        """At first use, so that it comes inside all other middleware, and each of their retries is a step."""
        if not self._has_middleware:
            self._has_middleware = True
            self._agent.add_middleware(middleware.InvokeModelStage, self._model)
            self._agent.add_middleware(middleware.ExecuteToolStage, self._tool)

    def _model(self, context: middleware.InvokeModelContext, next_fn: Callable[[Any], Events]) -> Events:
        if self._invocation is None:
            return next_fn(context)
        self._reply, self._checked = Reply(), {}
        stream = partial(self._reply.stream, self._ask, self._invocation, context.model)
        return next_fn(self._offered(context).replace(model=_with_stream(context.model, stream)))

    def _offered(self, context: middleware.InvokeModelContext) -> middleware.InvokeModelContext:
        tools = self._agent.tool_registry.registry.items()
        writes = {name: self._policy.is_write(name, getattr(tool, "__wrapped__", None)) for name, tool in tools}
        offering = Offering(self._policy, writes)
        # The tool for a structured answer is in no registry, and is how the agent ends.
        specs = [spec for spec in context.tool_specs if spec["name"] not in writes or offering.keeps(spec["name"])]
        specs += (_trigger_spec(name, description) for name, description in offering.triggers.items())
        prompt: Any = context.system_prompt
        if offering.instructions:
            prompt = [
                *([{"text": prompt}] if isinstance(prompt, str) else prompt or ()),
                {"text": offering.instructions},
            ]
        return context.replace(tool_specs=specs, system_prompt=prompt)

    def _find_trigger(self, event: hooks.BeforeToolCallEvent[Any]) -> None:
        if self._invocation and event.tool_use["name"] in self._invocation.triggers:
            event.selected_tool = _Trigger(self._invocation, event.tool_use["name"])

    def _tool(self, context: middleware.ExecuteToolContext, next_fn: Callable[[Any], Events]) -> Events:
        tool: Any = context.tool
        invocation = self._invocation or self._new_invocation()  # `agent.tool.name()` begins none.
        if invocation is None or tool is None or tool.tool_type == "structured_output" or isinstance(tool, _Trigger):
            return next_fn(context)
        if (inner := agent_of(tool)) is not None and inner not in _guarded:
            _Guarded(inner, self._policy, inherited=True)
        return next_fn(context.replace(tool=_with_stream(tool, partial(self._call, invocation, tool))))

    async def _call(self, invocation: Invocation, tool: Any, use: Any, /, *args: Any, **kwargs: Any) -> Events:
        id = use["toolUseId"]
        if not self._reply.is_whole(id):
            yield result_event(id, NOT_WHOLE)
            return
        asked = Asked(id, use["name"], use["input"])
        call = invocation.begin(asked, lambda: _exchanges(self._agent.messages.copy()), checked=True)
        try:
            async with aclosing(ToolStep(call, tool, partial(tool.stream, use, *args, **kwargs)).events()) as events:
                async for event in events:
                    yield event
        except Exception, GeneratorExit:
            raise
        except BaseException as stop:
            if not invocation.is_stopping:  # Other middleware's timeout, perhaps, which must get its cancel back.
                call.leave()
                raise
            self._stops[id] = stop
            settling = asyncio.ensure_future(invocation.settle())
            while not settling.done():  # Strands may cancel a tool's task more than once.
                with suppress(asyncio.CancelledError):
                    await asyncio.wait([settling])
            yield result_event(id, call.result())

    def _note_checked(self, event: hooks.AfterToolCallEvent[Any]) -> None:
        id = event.tool_use["toolUseId"]
        self._checked[id] = event.result
        if (stop := self._stops.pop(id, None)) is not None:
            raise stop

    def _result(self, invocation: Invocation, id: str | None) -> Any:
        return {"toolResult": self._checked.get(id) or result_event(id, invocation.result(id)).tool_result}

    def _correct(self, event: hooks.MessageAddedEvent[Any]) -> None:
        """After a cancel, Strands says of each call whose result it lacks only that it was interrupted."""
        for block in event.message["content"]:
            result = block.get("toolResult")
            if self._invocation and result and result["content"] == [{"text": "Tool was interrupted."}]:
                block.update(self._result(self._invocation, result["toolUseId"]))

    async def _mend(self, event: hooks.AfterInvocationEvent) -> None:
        """After any other stop, Strands leaves the calls with no results. It also drops a reply that was cut off."""
        invocation, self._invocation, messages = self._invocation, None, self._agent.messages
        if invocation is None:
            return
        invocation.keep_history(messages)
        if event.result is not None:
            return
        invocation.fail()
        if ids := [each.id for each in _exchanges(messages[-1:]) if isinstance(each, Asked)]:
            await self._append({"role": "user", "content": [self._result(invocation, id) for id in ids]})
        elif text := invocation.cut_off_text():
            await self._append({"role": "assistant", "content": [{"text": text}]})

    async def _append(self, message: Any) -> None:
        self._agent.messages.append(message)
        await self._agent.hooks.invoke_callbacks_async(hooks.MessageAddedEvent(agent=self._agent, message=message))


class _Trigger(PythonAgentTool):
    def __init__(self, invocation: Invocation, name: str) -> None:
        async def choose(use: Any, /, **_: Any) -> Any:
            return result_event(use["toolUseId"], await invocation.choose(use["toolUseId"], name)).tool_result

        super().__init__(name, _trigger_spec(name, name), choose)


def _trigger_spec(name: str, description: str) -> Any:
    return {"name": name, "description": description, "inputSchema": {"json": no_arguments()}}


def _with_stream(original: Any, stream: Callable[..., Events]) -> Any:
    stand_in = copy(original)
    stand_in.stream = stream
    return stand_in


def _exchanges(messages: list[Any]) -> Iterator[Asked | Answered]:
    for block in (block for message in messages for block in message["content"]):
        if use := block.get("toolUse"):
            yield Asked(use["toolUseId"], use["name"], use["input"])
        elif result := block.get("toolResult"):
            yield Answered(result["toolUseId"], str(result["content"]), result["status"] == "error")
