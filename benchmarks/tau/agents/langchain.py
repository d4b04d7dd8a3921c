from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.checkpoint.memory import InMemorySaver

from agentfsm.integrations.langchain import Guard
from benchmarks.tau.agents import answered, called, said
from benchmarks.tau.trial import scripted_reply

TITLE = "LangChain"
THREAD = {"configurable": {"thread_id": "chat"}}


def as_openai(message):
    if message.type == "tool":
        return [answered(message.tool_call_id, message.content)]
    if message.type == "human":
        return [said("user", message.content)]
    return [said("assistant", message.content), *(called(c["id"], c["name"], c["args"]) for c in message.tool_calls)]


class Scripted(BaseChatModel):
    _llm_type = "scripted"

    def bind_tools(self, tools, **options):
        return self

    def _generate(self, messages, **options):
        reply = scripted_reply([item for message in messages for item in as_openai(message)])
        calls = [{"name": call.name, "args": call.arguments, "id": call.id} for call in reply.calls]
        return ChatResult(generations=[ChatGeneration(message=AIMessage(reply.text, tool_calls=calls))])

    async def _agenerate(self, messages, **options):
        return self._generate(messages)


def build(functions, declarations):
    guards = [] if declarations is None else [Guard(**declarations)]
    return create_agent(Scripted(), functions, middleware=guards, checkpointer=InMemorySaver())


class Chat:
    def __init__(self, agent):
        self.agent, self._history, self._restored = agent, [], []
        agent.checkpointer.delete_thread("chat")

    async def turn(self, prompt):
        messages, self._restored = [*self._restored, ("user", prompt)], []
        self._history = (await self.agent.ainvoke({"messages": messages}, THREAD))["messages"]

    async def save(self):
        return self._history

    async def restore(self, saved):
        self.agent.checkpointer.delete_thread("chat")
        self._restored = saved
