from langchain.agents import create_agent
from langchain.agents.middleware import AgentMiddleware
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult

from agentfsm.integrations.langchain import Guard
from tests.integrations.adapters.langchain import Agent as Guarded

TITLE = "LangChain"
PACKAGES = ("langchain", "langgraph")
BEST = "`create_agent` with a checkpointer, stopped by cancelling its task. It has no timeout for a tool."


class Alone(Guarded):
    def __init__(self, model, tools, /, *, tool_timeout=None):
        super().__init__(model, tools, stream=False, guarded=False)

    def cancel(self, task):
        task.cancel()


class Scripted(BaseChatModel):
    turns: int
    _llm_type = "scripted"

    def bind_tools(self, tools, **options):
        return self

    def _generate(self, messages, **options):
        turn = len(messages) // 2 + 1
        calls = [{"name": "tool", "args": {"number": turn}, "id": f"call_{turn}"}] if turn < self.turns else []
        return ChatResult(generations=[ChatGeneration(message=AIMessage("" if calls else "done", tool_calls=calls))])

    async def _agenerate(self, messages, **options):
        return self._generate(messages)


class Empty(AgentMiddleware):
    async def awrap_model_call(self, request, handler):
        return await handler(request)

    async def awrap_tool_call(self, request, handler):
        return await handler(request)


def scripted(turns, **declarations):
    return _scripted(turns, [Guard(**declarations)] if declarations else [])


def with_empty_hooks(turns):
    """LangChain traces each hook of any middleware on a worker thread, even with tracing off."""
    return _scripted(turns, [Empty()])


def _scripted(turns, middleware):
    async def tool(number: int) -> int:
        """Returns its argument."""
        return number

    agent = create_agent(Scripted(turns=turns), [tool], middleware=middleware)

    async def run():
        return await agent.ainvoke({"messages": "go"})

    return run
