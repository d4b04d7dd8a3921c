import agents
from openai import AsyncOpenAI

from agentfsm.integrations import openai_agents

agents.set_tracing_disabled(True)
agents.set_trace_processors([])


class Agent:
    def __init__(self, model, tools, /, *, stream, **declarations):
        self.client = AsyncOpenAI(base_url=model.openai_url, api_key="none", max_retries=0)
        self.model = agents.OpenAIResponsesModel("m", self.client)
        self.session = agents.SQLiteSession("chat")
        self.stream = stream
        self.agent = self.build(tools, **declarations)

    def build(self, tools, **declarations):
        agent = agents.Agent("Shop", model=self.model, tools=[agents.function_tool(tool) for tool in tools])
        return openai_agents.guard(agent, **declarations)

    async def run(self, input, **options):
        if not self.stream:
            return await agents.Runner.run(self.agent, input, session=self.session, **options)
        self.result = agents.Runner.run_streamed(self.agent, input, session=self.session, **options)
        async for _ in self.result.stream_events():
            pass
        return self.result

    async def turn(self, prompt):
        return (await self.run(prompt)).final_output

    async def aclose(self):
        await self.client.close()
        self.session.close()
