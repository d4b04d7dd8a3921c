import pydantic_ai
from openai import AsyncOpenAI
from pydantic_ai.capabilities import Hooks
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from agentfsm.integrations.pydantic_ai import Guard


class Agent:
    guards_inner_agents = offers = True

    def __init__(self, model, tools, /, *, stream, guarded=True, hooks=(), **declarations):
        self.stream = stream
        capabilities = [*hooks, Guard(**declarations)] if guarded else []
        self.client = AsyncOpenAI(base_url=model.openai_url, api_key="none", max_retries=0)
        chat = OpenAIChatModel("m", provider=OpenAIProvider(openai_client=self.client))
        self.agent = pydantic_ai.Agent(chat, name="support", tools=tools, capabilities=capabilities)
        self.messages = []

    @classmethod
    def alone(cls, *args, **options):
        return cls(*args, guarded=False, **options)

    @classmethod
    def redacting(cls, model, tools, redact, **options):
        async def hook(ctx, *, result, **_):
            return await redact(str(result))

        return cls(model, tools, hooks=[Hooks(after_tool_execute=hook)], **options)

    def go_on_from(self, history):
        self.messages = history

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
