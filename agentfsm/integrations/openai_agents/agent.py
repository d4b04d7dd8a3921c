"""A guarded copy of an agent, and of each agent that it can reach."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

from agents import Agent, FunctionTool, Handoff, Model, RunContextWrapper, Tool
from agents.mcp import MCPServer

from agentfsm.integrations.core import Policy
from agentfsm.integrations.openai_agents.model import Models
from agentfsm.integrations.openai_agents.tools import guarded_tool
from agentfsm.integrations.openai_agents.turns import current_turns

T = TypeVar("T")
A = TypeVar("A", bound=Agent[Any])

STANDS_FOR = "_agentfsm_copy"
"""On an agent that was given to `guard`. In a run its copy stands for it, so that a lost assignment loses no guard."""

_MARK = "_agentfsm_guarded"


class Guard:
    def __init__(self, policy: Policy, trusted: tuple[MCPServer, ...]) -> None:
        self.policy = policy
        self.models = Models(policy)
        self._trusted = trusted
        self._classes: dict[type, type] = {}
        self._copies: dict[int, tuple[object, Any]] = {}

    def agent(self, agent: A) -> A:
        """Always the same copy, as the SDK tells agents apart by identity. One with a guard of its own keeps it."""
        if isinstance(agent, Guarded):
            return agent
        known = self._copies.get(id(agent))
        return known[1] if known else vars(agent).get(STANDS_FOR) or self.copy(agent)

    def copy(self, agent: A) -> A:
        key, cls = id(agent), type(agent)
        if cls not in self._classes:  # The guard is on the class, so that `clone` keeps it.
            self._classes[cls] = type(cls.__name__, (Guarded, cls), {"_guard": self})
        guarded: A = object.__new__(self._classes[cls])
        vars(guarded).update(vars(agent), tools=list(agent.tools), handoffs=list(agent.handoffs))
        vars(guarded).pop(STANDS_FOR, None)
        guarded.model = agent.model
        self._copies[key] = weakref.ref(agent, lambda _: self._copies.pop(key)), guarded
        return guarded

    def tool(self, tool: Tool) -> Tool:
        guarded = guarded_tool(tool, self.policy, self._trusted)
        if isinstance(guarded, FunctionTool) and guarded._agent_instance is not None:
            guarded._agent_instance = self.agent(guarded._agent_instance)  # A saved `RunState` finds it here.
        return _marked(guarded)

    def handoff(self, handoff: Agent[Any] | Handoff[Any, Any]) -> Agent[Any] | Handoff[Any, Any]:
        if isinstance(handoff, Agent):
            return self.agent(handoff)

        async def on_invoke_handoff(context: RunContextWrapper[Any], arguments: str) -> Any:
            return self.agent(await handoff.on_invoke_handoff(context, arguments))

        guarded = copy.copy(handoff)
        guarded.on_invoke_handoff = on_invoke_handoff
        if handoff._agent_ref and isinstance(target := handoff._agent_ref(), Agent):
            guarded._agent_ref = weakref.ref(self.agent(target))
        return _marked(guarded)


def _marked(value: T) -> T:
    setattr(value, _MARK, True)
    return value


def _guarded_list(name: str, guarding: Callable[[Guard, Any], Any]) -> property:
    """Its items are guarded as it is read: agents may form a cycle, and be given more tools at any time."""

    def get(agent: Guarded) -> list[Any]:
        items: list[Any] = vars(agent)[name]
        for index, item in enumerate(items):
            if not hasattr(item, _MARK):
                items[index] = guarding(agent._guard, item)
        return items

    def put(agent: Guarded, items: list[Any]) -> None:
        if items is not vars(agent).get(name):
            vars(agent)[name] = copy.copy(items)

    return property(get, put)


class Guarded:
    """Comes before the agent's own class."""

    _guard: ClassVar[Guard]
    _agentfsm_guarded = True

    tools = _guarded_list("tools", Guard.tool)
    handoffs = _guarded_list("handoffs", Guard.handoff)

    @property
    def model(self) -> Model | str | None:
        return self._guarded_model

    @model.setter
    def model(self, model: Model | str | None) -> None:
        self._guarded_model: Model | str | None = self._guard.models.guarded(model)

    async def get_system_prompt(self, run_context: RunContextWrapper[Any]) -> Any:
        """The SDK asks before each model call, so this is where a runner that goes round the guard is found."""
        self._guard.policy.run()
        current_turns()
        return await super().get_system_prompt(run_context)  # type: ignore[misc]

    async def get_mcp_tools(self, run_context: RunContextWrapper[Any]) -> list[Tool]:
        return [self._guard.tool(tool) for tool in await super().get_mcp_tools(run_context)]  # type: ignore[misc]
