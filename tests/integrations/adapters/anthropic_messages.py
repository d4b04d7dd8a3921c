from anthropic import AsyncAnthropic

from agentfsm.integrations.anthropic import Tools
from tests.integrations.adapters._loop import Loop


class Agent(Loop):
    Tools = Tools

    def connect(self, model):
        return AsyncAnthropic(base_url=model.url, api_key="none", max_retries=0)

    def method(self, stream):
        return self.client.messages.stream if stream else self.client.messages.create

    async def reply(self):
        if self.stream:
            async with self.ask(model="m", messages=self.messages, max_tokens=99) as stream:
                reply = await stream.get_final_message()
        else:
            reply = await self.ask(model="m", messages=self.messages, max_tokens=99)
        return self.keep(reply)

    def keep(self, reply):
        self.messages.append({"role": "assistant", "content": reply.content})
        return reply, "".join(block.text for block in reply.content if block.type == "text")
