from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from openai import DefaultAsyncHttpxClient, DefaultHttpxClient

from agentfsm.integrations.langchain import Guard


class Agent:
    def __init__(self, model, tools, /, *, stream, **declarations):
        self.stream = stream
        self.agent = self.build(self.connect(model), tools, Guard(**declarations))

    def connect(self, model):
        self.config = {"configurable": {"thread_id": "chat"}}
        # The default clients are shared by the whole process, and would outlive the test's loop.
        clients = {
            "http_client": DefaultHttpxClient(verify=False),
            "http_async_client": DefaultAsyncHttpxClient(verify=False),
        }
        self.chat = ChatOpenAI(
            model="m", base_url=model.openai_url, api_key="none", max_retries=0, stream_usage=True, **clients
        )
        return self.chat

    def build(self, chat, tools, guard):
        return create_agent(chat, tools, middleware=[guard], checkpointer=InMemorySaver())

    async def turn(self, prompt):
        request = {"messages": [{"role": "user", "content": prompt}]}
        if not self.stream:
            return (await self.agent.ainvoke(request, self.config))["messages"][-1].text
        events = [event async for event in self.agent.astream(request, self.config, stream_mode=["messages", "values"])]
        return events[-1][1]["messages"][-1].text

    async def aclose(self):
        self.chat.http_client.close()
        await self.chat.http_async_client.aclose()
