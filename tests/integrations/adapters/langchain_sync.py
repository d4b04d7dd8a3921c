from tests.integrations.adapters import langchain


class Agent(langchain.Agent):
    sync = True

    def turn(self, prompt):
        request = {"messages": [{"role": "user", "content": prompt}]}
        if not self.stream:
            return self.agent.invoke(request, self.config)["messages"][-1].text
        events = list(self.agent.stream(request, self.config, stream_mode=["messages", "values"]))
        return events[-1][1]["messages"][-1].text
