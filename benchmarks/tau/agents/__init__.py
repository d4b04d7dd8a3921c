"""The same agent in each system, with a scripted model in this process.

Each module has TITLE, `build(functions, declarations)`, where the declarations are `None` for the agent alone, and
`Chat(agent)`. A chat keeps one conversation's history as that system advises, and has `turn(prompt)`. A crash loses
the turn: `restore` goes back to what `save` gave before it.
"""

import json
import os

os.environ.update(OPENAI_AGENTS_DISABLE_TRACING="1", LANGSMITH_TRACING="false")


class ListChat:
    """For a history that is a list."""

    def __init__(self, agent):
        self.agent, self.history = agent, []

    async def save(self):
        return list(self.history)

    async def restore(self, saved):
        self.history = saved


def said(role, text):
    return {"role": role, "content": text}


def called(id, name, arguments):
    return {"type": "function_call", "call_id": id, "name": name, "arguments": json.dumps(arguments)}


def answered(id, text):
    return {"type": "function_call_output", "call_id": id, "output": text}
