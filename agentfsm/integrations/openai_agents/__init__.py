"""For the OpenAI Agents SDK: `agent = openai_agents.guard(agent)`."""

from collections.abc import Iterable
from typing import Any, Unpack, cast

from agents import Agent
from agents.mcp import MCPServer

from agentfsm.integrations.core import Declarations, Policy
from agentfsm.integrations.openai_agents.agent import STANDS_FOR, Guard, Guarded
from agentfsm.integrations.openai_agents.runner import install_runner

__all__ = ["guard"]


def guard[A: Agent[Any]](agent: A, /, *, trusted: Iterable[MCPServer] = (), **declarations: Unpack[Declarations]) -> A:
    """A guarded copy of `agent`. The declarations also hold for the agents that it hands off to or calls.

    `trusted` lists the MCP servers whose annotations count as declarations.
    """
    if not isinstance(agent, Agent):
        raise TypeError(f"guard takes an agents.Agent, not {type(agent).__name__}.")
    if isinstance(agent, Guarded):
        raise ValueError(f"The agent {agent.name!r} is guarded already. Give all its declarations to one guard().")
    servers = tuple(trusted) if isinstance(trusted, Iterable) else (trusted,)
    if not all(isinstance(server, MCPServer) for server in servers):
        raise TypeError(f"trusted= takes a list of the agent's MCP servers, not {trusted!r}.")
    policy = Policy("openai_agents.guard(agent, {})", "await fsm.Run().execute(Runner.run, agent, ...)", **declarations)
    install_runner()
    guarded = vars(agent)[STANDS_FOR] = Guard(agent, policy, servers).root
    return cast(A, guarded)
