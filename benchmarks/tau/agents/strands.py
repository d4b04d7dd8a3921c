import json

import strands
from strands.models import Model

from agentfsm.integrations.strands import Guard
from benchmarks.tau.agents import answered, called, said
from benchmarks.tau.trial import scripted_reply

TITLE = "Strands Agents"


def as_openai(role, block):
    if use := block.get("toolUse"):
        return called(use["toolUseId"], use["name"], use["input"])
    if result := block.get("toolResult"):
        return answered(result["toolUseId"], "".join(part["text"] for part in result["content"]))
    return said(role, block["text"])


class Scripted(Model):
    async def stream(self, messages, *args, **kwargs):
        reply = scripted_reply([as_openai(each["role"], block) for each in messages for block in each["content"]])
        yield {"messageStart": {"role": "assistant"}}
        for call in reply.calls:
            yield {"contentBlockStart": {"start": {"toolUse": {"toolUseId": call.id, "name": call.name}}}}
            yield {"contentBlockDelta": {"delta": {"toolUse": {"input": json.dumps(call.arguments)}}}}
            yield {"contentBlockStop": {}}
        if not reply.calls:
            yield {"contentBlockDelta": {"delta": {"text": reply.text}}}
            yield {"contentBlockStop": {}}
        yield {"messageStop": {"stopReason": "tool_use" if reply.calls else "end_turn"}}

    def get_config(self):
        return {}

    def update_config(self, **config):
        raise NotImplementedError

    def structured_output(self, *args, **kwargs):
        raise NotImplementedError


def build(functions, declarations):
    return [strands.tool(function) for function in functions], declarations


class Chat:
    """An agent holds one conversation. The scripted model needs all of it, so none is trimmed."""

    def __init__(self, built):
        tools, declarations = built
        self._agent = strands.Agent(
            Scripted(),
            tools=tools,
            plugins=[] if declarations is None else [Guard(**declarations)],
            conversation_manager=strands.agent.NullConversationManager(),
            callback_handler=None,
        )

    async def turn(self, prompt):
        await self._agent.invoke_async(prompt)

    async def save(self):
        return list(self._agent.messages)

    async def restore(self, saved):
        self._agent.messages = saved
