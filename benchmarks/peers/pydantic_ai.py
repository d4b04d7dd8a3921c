from pydantic_ai import Agent, ModelResponse, RequestUsage, TextPart, Tool, ToolCallPart, UsageLimits
from pydantic_ai.models.function import FunctionModel


def build(turns, tool):
    async def scripted(messages, info):
        turn = len(messages) // 2 + 1
        part = ToolCallPart("tool", {"number": turn}, str(turn)) if turn < turns else TextPart("done")
        # Without usage, the model would estimate it from the whole history.
        return ModelResponse([part], usage=RequestUsage(input_tokens=1, output_tokens=1))

    agent = Agent(FunctionModel(scripted), tools=[Tool(tool, name="tool")])
    return lambda: agent.run("go", usage_limits=UsageLimits(request_limit=turns))
