from pydantic_ai import Agent, RequestUsage, capture_run_messages
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from agentfsm.integrations.pydantic_ai import Guard
from benchmarks.tau.agents import ListChat, answered, called, said
from benchmarks.tau.trial import scripted_reply

TITLE = "Pydantic AI"


def as_openai(part):
    match part.part_kind:
        case "user-prompt":
            return said("user", part.content)
        case "text":
            return said("assistant", part.content)
        case "tool-call":
            return called(part.tool_call_id, part.tool_name, part.args)
        case _:
            return answered(part.tool_call_id, part.content)


async def scripted(messages, info):
    reply = scripted_reply([as_openai(part) for message in messages for part in message.parts])
    parts = [ToolCallPart(call.name, call.arguments, call.id) for call in reply.calls] or [TextPart(reply.text)]
    return ModelResponse(parts, usage=RequestUsage(input_tokens=1, output_tokens=1))


def build(functions, declarations):
    guards = [] if declarations is None else [Guard(**declarations)]
    return Agent(FunctionModel(scripted), name="airline", tools=functions, capabilities=guards)


class Chat(ListChat):
    async def turn(self, prompt):
        history = self.history
        with capture_run_messages() as self.history:
            await self.agent.run(prompt, message_history=history)
