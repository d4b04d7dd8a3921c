from pydantic_ai import Agent, CancellationToken, Tool
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.toolsets import WrapperToolset

from agentfsm.integrations.pydantic_ai import Guard
from tests.integrations.adapters.pydantic_ai import Agent as Guarded

TITLE = "Pydantic AI"
PACKAGES = ("pydantic-ai-slim",)
BEST = "`capture_run_messages`, a `CancellationToken`, and the tool's own `timeout`."


class Alone(Guarded):
    def __init__(self, model, tools, /, *, tool_timeout=None):
        tools = [Tool(t, timeout=tool_timeout if t.__name__ == "refund" else None) for t in tools]
        super().__init__(model, tools, stream=False, guarded=False)

    async def turn(self, prompt):
        self.token = CancellationToken()
        return await super().turn(prompt, cancellation_token=self.token)

    def cancel(self, task):
        self.token.cancel()


def scripted(turns, **declarations):
    return _scripted(turns, [Guard(**declarations)] if declarations else [])


class Empty(AbstractCapability):
    def get_wrapper_model(self, model):
        return WrapperModel(model)

    def get_wrapper_toolset(self, toolset):
        return WrapperToolset(toolset)


def with_empty_hooks(turns):
    return _scripted(turns, [Empty()])


def _scripted(turns, capabilities):
    async def tool(number: int) -> int:
        return number

    async def reply(messages, info):
        turn = len(messages) // 2 + 1
        return ModelResponse([ToolCallPart("tool", {"number": turn}) if turn < turns else TextPart("done")])

    agent = Agent(FunctionModel(reply), name="agent", tools=[tool], capabilities=capabilities)

    async def run():
        return await agent.run("go")

    return run
