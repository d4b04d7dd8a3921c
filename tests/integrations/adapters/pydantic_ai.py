import pydantic_ai
from openai import AsyncOpenAI
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from agentfsm.integrations.pydantic_ai import Guard


class Agent:
    def __init__(self, model, tools, /, *, stream, **declarations):
        self.stream = stream
        self.build(model, tools=tools, capabilities=[Guard(**declarations)])

    def build(self, model, **options):
        self.client = AsyncOpenAI(base_url=model.openai_url, api_key="none", max_retries=0)
        chat = OpenAIChatModel("m", provider=OpenAIProvider(openai_client=self.client))
        self.agent = pydantic_ai.Agent(chat, name="support", **options)
        self.messages = []

    async def turn(self, prompt, **options):
        history = self.messages
        with pydantic_ai.capture_run_messages() as self.messages:
            handler = {"event_stream_handler": _read} if self.stream else {}
            return (await self.agent.run(prompt, message_history=history, **handler, **options)).output

    async def aclose(self):
        await self.client.close()


async def _read(ctx, events):
    async for _ in events:
        pass
