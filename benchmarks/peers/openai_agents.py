from agents import Agent, Model, ModelResponse, Runner, Usage, function_tool
from openai.types.responses import ResponseFunctionToolCall, ResponseOutputMessage, ResponseOutputText


class Scripted(Model):
    def __init__(self, turns):
        self.turns = turns

    async def get_response(self, system_instructions, input, *args, **kwargs):
        turn = len(input) // 2 + 1
        if turn < self.turns:
            item = ResponseFunctionToolCall(
                type="function_call", name="tool", call_id=str(turn), arguments=f'{{"number": {turn}}}'
            )
        else:
            text = ResponseOutputText(type="output_text", text="done", annotations=[])
            item = ResponseOutputMessage(type="message", id="m", role="assistant", status="completed", content=[text])
        return ModelResponse(output=[item], usage=Usage(), response_id=None)

    def stream_response(self, *args, **kwargs):
        raise NotImplementedError


def build(turns, tool):
    agent = Agent("agent", model=Scripted(turns), tools=[function_tool(tool, name_override="tool")])
    return lambda: Runner.run(agent, "go", max_turns=turns)
