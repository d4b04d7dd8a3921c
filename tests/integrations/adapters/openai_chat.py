from openai import AsyncOpenAI

from agentfsm.integrations.openai import Tools
from tests.integrations.adapters._loop import Loop


class Agent(Loop):
    Tools = Tools

    def connect(self, model):
        return AsyncOpenAI(base_url=model.openai_url, api_key="none", max_retries=0)

    def method(self, stream):
        return self.client.chat.completions.stream if stream else self.client.chat.completions.create

    async def reply(self):
        if self.stream:
            async with self.ask(model="m", messages=self.messages, stream_options={"include_usage": True}) as stream:
                async for _ in stream:
                    pass
                reply = await stream.get_final_completion()
        else:
            reply = await self.ask(model="m", messages=self.messages)
        self.messages.append(reply.choices[0].message)
        return reply, reply.choices[0].message.content
