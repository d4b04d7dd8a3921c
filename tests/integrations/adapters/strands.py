import strands
from openai import AsyncOpenAI
from strands.hooks import AfterToolCallEvent
from strands.models.openai import OpenAIModel

from agentfsm.integrations.strands import Guard


class Agent:
    offers = True

    def __init__(self, model, tools, /, *, stream, guarded=True, **declarations):
        self.client = AsyncOpenAI(base_url=model.openai_url, api_key="none", max_retries=0)
        self.agent = strands.Agent(
            OpenAIModel(self.client, model_id="m", stream=stream),
            tools=[strands.tool(tool) for tool in tools],
            plugins=[Guard(**declarations)] if guarded else [],
            callback_handler=None,
        )

    @classmethod
    def alone(cls, *args, **options):
        return cls(*args, guarded=False, **options)

    @classmethod
    def redacting(cls, model, tools, redact, **options):
        async def hook(event: AfterToolCallEvent):
            event.result = {**event.result, "content": [{"text": await redact(event.result["content"][0]["text"])}]}

        adapter = cls(model, tools, **options)
        adapter.agent.add_hook(hook)
        return adapter

    def go_on_from(self, history):
        self.agent.messages = history

    async def turn(self, prompt):
        return str(await self.agent.invoke_async(prompt)).strip()

    async def aclose(self):
        await self.client.close()
