from tests.integrations.adapters import langchain


class Agent(langchain.Agent):
    sync = True
    redacting = None

    def turn(self, prompt):
        request = self.request(prompt)
        if not self.stream:
            return self.agent.invoke(request, self.config)["messages"][-1].text
        events = list(self.agent.stream(request, self.config, stream_mode=["messages", "values"]))
        return events[-1][1]["messages"][-1].text
