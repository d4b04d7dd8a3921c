from agents import Agent, Model, ModelResponse, Runner, Usage, function_tool
from openai.types.responses import ResponseFunctionToolCall, ResponseOutputMessage, ResponseOutputText

from agentfsm.integrations.openai_agents import guard
from benchmarks.tau.agents import ListChat, called
from benchmarks.tau.trial import MAX_TURNS, scripted_reply

TITLE = "OpenAI Agents"


class Scripted(Model):
    async def get_response(self, system_instructions, input, *args, **kwargs):
        reply = scripted_reply(input)
        # The SDK drops a call from the history if a later one has its id, and the recorded model reused ids.
        calls = [called(f"call_{len(input)}", call.name, call.arguments) for call in reply.calls]
        text = ResponseOutputText(type="output_text", text=reply.text, annotations=[])
        message = ResponseOutputMessage(type="message", id="m", role="assistant", status="completed", content=[text])
        output = [ResponseFunctionToolCall(**call) for call in calls] or [message]
        return ModelResponse(output=output, usage=Usage(), response_id=None)

    def stream_response(self, *args, **kwargs):
        raise NotImplementedError


def build(functions, declarations):
    agent = Agent("airline", model=Scripted(), tools=[function_tool(each, strict_mode=False) for each in functions])
    return agent if declarations is None else guard(agent, **declarations)


class Chat(ListChat):
    """It is the SDK's session too."""

    session_id, session_settings = "chat", None

    async def turn(self, prompt):
        await Runner.run(self.agent, prompt, session=self, max_turns=MAX_TURNS)

    async def get_items(self, limit=None):
        return self.history[-limit:] if limit else list(self.history)

    async def add_items(self, items):
        self.history += items

    async def pop_item(self):
        return self.history.pop() if self.history else None

    async def clear_session(self):
        self.history = []
