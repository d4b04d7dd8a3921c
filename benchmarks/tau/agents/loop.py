import json
from functools import partial

import agentfsm as fsm
from agentfsm.integrations.openai import Tools
from benchmarks.tau.agents import ListChat, said
from benchmarks.tau.trial import scripted_reply

TITLE = "A plain loop"


async def ask(messages):
    reply = scripted_reply(messages)
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": json.dumps(call.arguments)}}
        for call in reply.calls
    ]
    return {**said("assistant", reply.text), "tool_calls": calls}


async def run_tools(functions, reply, messages):
    for call in reply["tool_calls"]:
        try:
            result = await functions[call["function"]["name"]](**json.loads(call["function"]["arguments"]))
        except Exception as error:
            result = f"Error: {error}"
        messages.append({**said("tool", result), "tool_call_id": call["id"]})
    return reply["tool_calls"]


def build(functions, declarations):
    if declarations is None:
        return ask, partial(run_tools, {function.__name__: function for function in functions})
    return fsm.model(ask), Tools(functions, **declarations).run


class Chat(ListChat):
    async def turn(self, prompt):
        ask, run_tools = self.agent
        self.history.append(said("user", prompt))
        while True:
            self.history.append(reply := await ask(self.history))
            if not await run_tools(reply, self.history):
                return
