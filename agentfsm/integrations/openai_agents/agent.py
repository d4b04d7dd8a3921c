"""A guarded copy of an agent, and of each agent that it can reach."""

import copy
import weakref
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

from agents import Agent, FunctionTool, Handoff, Model, RunContextWrapper, Tool
from agents.mcp import MCPServer

from agentfsm.extension import is_unguarded
from agentfsm.integrations.core import Policy
from agentfsm.integrations.openai_agents import private
from agentfsm.integrations.openai_agents.model import Models
from agentfsm.integrations.openai_agents.tools import guarded_tool, name_of, trigger_tool
from agentfsm.integrations.openai_agents.turns import TURNS, current_turns

STANDS_FOR = "_agentfsm_copy"
"""On an agent that was given to `guard`. In a run its copy stands for it, so that a lost assignment loses no guard."""

_REACHED_BY = "_agentfsm_guard"
"""On an agent that a run has ended with, for the run that goes on from it."""

_MARK = "_agentfsm_guarded"


class Guard:
    def __init__(self, agent: Agent[Any], policy: Policy, trusted: tuple[MCPServer, ...]) -> None:
        self.policy = policy
        self.models = Models(policy, self._tool_names)
        self._trusted = trusted
        self._classes: dict[type, type] = {}
        self._copies: dict[int, tuple[weakref.ref[Agent[Any]], Any]] = {}
        self.root = self.copy(agent)

    def agent[A: Agent[Any]](self, agent: A) -> A:
        """Always the same copy, as the SDK tells agents apart by identity. One with a guard of its own keeps it."""
        if isinstance(agent, Guarded):
            return agent
        known = self._copies.get(id(agent))
        return known[1] if known else vars(agent).get(STANDS_FOR) or self.copy(agent)

    def copy[A: Agent[Any]](self, agent: A) -> A:
        key, cls = id(agent), type(agent)
        if cls not in self._classes:  # The guard is on the class, so that `clone` keeps it.
            self._classes[cls] = type(cls.__name__, (Guarded, cls), {"_guard": self})
        guarded: A = object.__new__(self._classes[cls])
        vars(guarded).update(vars(agent), tools=list(agent.tools), handoffs=list(agent.handoffs))
        for mark in (STANDS_FOR, _REACHED_BY):
            vars(guarded).pop(mark, None)
        guarded.model = agent.model
        self._copies[key] = weakref.ref(agent, lambda _: self._copies.pop(key)), guarded
        return guarded

    def hand_back(self, guarded: Agent[Any]) -> Agent[Any]:
        """The user's own agent for a copy that a handoff has led to. From now on, a run that starts with it is guarded.

        It can stand for one set of declarations only, so a second guarded agent that leads to it hands back its copy.
        """
        own = next((own() for own, known in list(self._copies.values()) if known is guarded), None)
        if own is None or vars(own).get(_REACHED_BY, self).root.name != self.root.name:
            return guarded
        vars(own)[_REACHED_BY] = self
        return own

    def _tool_names(self) -> Iterator[str]:
        agents = [self.root]
        for agent in agents:
            yield from map(name_of, agent.tools)
            reached = (private.agent_of(each) for each in (*agent.tools, *agent.handoffs))
            agents += [each for each in reached if each is not None and not any(each is known for known in agents)]

    def tool(self, tool: Tool) -> Tool:
        guarded = guarded_tool(tool, self.policy, self._trusted)
        if isinstance(guarded, FunctionTool) and (agent := private.agent_of(guarded)) is not None:
            private.set_agent(guarded, self.agent(agent))  # A saved `RunState` finds it here.
        return _marked(guarded)

    def handoff(self, handoff: Agent[Any] | Handoff[Any, Any]) -> Agent[Any] | Handoff[Any, Any]:
        if isinstance(handoff, Agent):
            return self.agent(handoff)

        async def on_invoke_handoff(context: RunContextWrapper[Any], arguments: str) -> Any:
            return self.agent(await handoff.on_invoke_handoff(context, arguments))

        guarded = copy.copy(handoff)
        guarded.on_invoke_handoff = on_invoke_handoff
        if (target := private.agent_of(handoff)) is not None:
            private.set_agent(guarded, self.agent(target))
        return _marked(guarded)


def stand_in_for(agent: Agent[Any]) -> Any:
    """The copy that a run takes in place of an agent that has been guarded, or that a guarded one has led to."""
    guard = vars(agent).get(_REACHED_BY)
    return vars(agent).get(STANDS_FOR) or (guard and guard.agent(agent))


def _marked[T](value: T) -> T:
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
        if not is_unguarded():
            self._guard.policy.run()
            current_turns()
        return await super().get_system_prompt(run_context)  # type: ignore[misc]

    async def get_all_tools(self, run_context: RunContextWrapper[Any]) -> list[Tool]:
        tools: list[Tool] = await super().get_all_tools(run_context)  # type: ignore[misc]
        turns = TURNS.get()
        return tools if turns is None else [*tools, *map(trigger_tool, turns.triggers)]

    async def get_mcp_tools(self, run_context: RunContextWrapper[Any]) -> list[Tool]:
        return [self._guard.tool(tool) for tool in await super().get_mcp_tools(run_context)]  # type: ignore[misc]
