from anthropic import Anthropic

from tests.integrations.adapters import anthropic_messages


class Agent(anthropic_messages.Agent):
    sync = True

    def connect(self, model):
        return Anthropic(base_url=model.url, api_key="none", max_retries=0)

    def turn(self, prompt):
        self.messages.append({"role": "user", "content": prompt})
        while True:
            if self.stream:
                with self.ask(model="m", messages=self.messages, max_tokens=99) as stream:
                    reply, text = self.keep(stream.get_final_message())
            else:
                reply, text = self.keep(self.ask(model="m", messages=self.messages, max_tokens=99))
            if not self.tools.run_sync(reply, self.messages):
                return text

    async def aclose(self):
        self.client.close()
