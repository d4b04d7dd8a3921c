from langchain.agents import create_agent
from langchain.agents.middleware import wrap_tool_call
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from openai import DefaultAsyncHttpxClient, DefaultHttpxClient

from agentfsm.integrations.langchain import Guard


class Agent:
    guards_inner_agents = offers = True

    def __init__(self, model, tools, /, *, stream, guarded=True, hooks=(), **declarations):
        self.stream, self.hooks, self.history = stream, hooks, []
        self.agent = self.build(self.connect(model), tools, Guard(**declarations) if guarded else None)

    @classmethod
    def alone(cls, *args, **options):
        return cls(*args, guarded=False, **options)

    @classmethod
    def redacting(cls, model, tools, redact, **options):
        @wrap_tool_call
        async def hook(request, handler):
            message = await handler(request)
            return message.model_copy(update={"content": await redact(message.text)})

        return cls(model, tools, hooks=[hook], **options)

    def go_on_from(self, history):
        self.config, self.history = {"configurable": {"thread_id": "new"}}, history

    def request(self, prompt):
        earlier, self.history = self.history, []
        return {"messages": [*earlier, {"role": "user", "content": prompt}]}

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
        return create_agent(chat, tools, middleware=[*self.hooks, guard] if guard else [], checkpointer=InMemorySaver())

    async def turn(self, prompt):
        request = self.request(prompt)
        if not self.stream:
            return (await self.agent.ainvoke(request, self.config))["messages"][-1].text
        events = [event async for event in self.agent.astream(request, self.config, stream_mode=["messages", "values"])]
        return events[-1][1]["messages"][-1].text

    async def aclose(self):
        self.chat.http_client.close()
        await self.chat.http_async_client.aclose()
