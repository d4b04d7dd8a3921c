import agents

from agentfsm.integrations import openai_agents
from benchmarks.peers.openai_agents import Scripted
from tests.integrations.adapters.openai_agents import Agent as Guarded

TITLE = "OpenAI Agents"
PACKAGES = ("openai-agents",)
BEST = "a `SQLiteSession`, a streamed run stopped by `result.cancel()`, and the tool's own `timeout`."


class Alone(Guarded):
    def __init__(self, model, tools, /, *, tool_timeout=None):
        super().__init__(model, [], stream=True, guarded=False)
        self.agent.tools = [
            agents.function_tool(t, timeout=tool_timeout if t.__name__ == "refund" else None) for t in tools
        ]

    def cancel(self, task):
        self.result.cancel()


def scripted(turns, **declarations):
    async def tool(number: int) -> int:
        return number

    agent = agents.Agent("agent", model=Scripted(turns), tools=[agents.function_tool(tool)])
    if declarations:
        agent = openai_agents.guard(agent, **declarations)

    async def run():
        return await agents.Runner.run(agent, "go", max_turns=turns)

    return run
