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

    @classmethod
    def alone(cls, *args, **options):
        """There is no loop without `Tools`, so this one has its guard turned off."""
        agent = cls(*args, **options)
        turn = agent.turn

        def turn_sync(prompt):
            with fsm.unguarded():
                return turn(prompt)

        async def turn_async(prompt):
            with fsm.unguarded():
                return await turn(prompt)

        agent.turn = turn_sync if getattr(cls, "sync", False) else turn_async
        return agent

    async def turn(self, prompt):
        self.messages.append({"role": "user", "content": prompt})
        while True:
            reply, text = await self.reply()
            if not await self.tools.run(reply, self.messages):
                return text

    async def aclose(self):
        await self.client.close()
