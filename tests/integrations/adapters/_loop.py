"""What the hand-written loops share."""

import agentfsm as fsm


class Loop:
    def __init__(self, model, tools, /, *, stream, **declarations):
        options = declarations.pop("model", {})
        self.client = self.connect(model)
        self.tools = self.Tools(tools, **declarations)
        self.ask = fsm.model(self.method(stream), **options)
        self.stream = stream
        self.messages = []

    async def turn(self, prompt):
        self.messages.append({"role": "user", "content": prompt})
        while True:
            reply, text = await self.reply()
            if not await self.tools.run(reply, self.messages):
                return text

    async def aclose(self):
        await self.client.close()
