import strands
from openai import AsyncOpenAI
from strands.models.openai import OpenAIModel

from agentfsm.integrations.strands import Guard


class Agent:
    def __init__(self, model, tools, /, *, stream, **declarations):
        self.client = AsyncOpenAI(base_url=model.openai_url, api_key="none", max_retries=0)
        self.model = OpenAIModel(self.client, model_id="m", stream=stream)
        tools = [strands.tool(tool) for tool in tools]
        self.agent = strands.Agent(self.model, tools=tools, plugins=[Guard(**declarations)], callback_handler=None)

    async def turn(self, prompt):
        return str(await self.agent.invoke_async(prompt)).strip()

    async def aclose(self):
        await self.client.close()
