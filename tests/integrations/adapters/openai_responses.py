from tests.integrations.adapters import openai_chat


class Agent(openai_chat.Agent):
    def method(self, stream):
        return self.client.responses.stream if stream else self.client.responses.create

    async def reply(self):
        if self.stream:
            async with self.ask(model="m", input=self.messages) as stream:
                async for _ in stream:
                    pass
                reply = await stream.get_final_response()
        else:
            reply = await self.ask(model="m", input=self.messages)
        self.messages += reply.output
        return reply, reply.output_text
