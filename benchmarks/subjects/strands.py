import json

import strands
from strands.middleware import ExecuteToolStage, InvokeModelStage
from strands.models import Model

from agentfsm.integrations.strands import Guard
from tests.integrations.adapters.strands import Agent as Guarded

TITLE = "Strands Agents"
PACKAGES = ("strands-agents",)
BEST = "the agent's own messages, stopped by cancelling its task. It has no timeout for a tool."


class Alone(Guarded):
    def __init__(self, model, tools, /, *, tool_timeout=None):
        super().__init__(model, tools, stream=False, guarded=False)

    def cancel(self, task):
        task.cancel()  # Its own `cancel` waits for a tool that is running.


class Scripted(Model):
    def __init__(self, turns):
        self._turns = turns

    def update_config(self, **config):
        pass

    def get_config(self):
        return {}

    def structured_output(self, *args, **kwargs):
        raise NotImplementedError

    async def stream(self, messages, *args, **kwargs):
        turn = len(messages) // 2 + 1
        calls = turn < self._turns
        start = {"toolUse": {"name": "tool", "toolUseId": f"call_{turn}"}} if calls else {}
        delta = {"toolUse": {"input": json.dumps({"number": turn})}} if calls else {"text": "done"}
        yield {"messageStart": {"role": "assistant"}}
        yield {"contentBlockStart": {"start": start}}
        yield {"contentBlockDelta": {"delta": delta}}
        yield {"contentBlockStop": {}}
        yield {"messageStop": {"stopReason": "tool_use" if calls else "end_turn"}}


def scripted(turns, **declarations):
    return _as_run(_agent(turns, [Guard(**declarations)] if declarations else []))


def with_empty_hooks(turns):
    agent = _agent(turns, [])
    for stage in (InvokeModelStage, ExecuteToolStage):
        agent.add_middleware(stage, lambda context, next_fn: next_fn(context))
    return _as_run(agent)


def _agent(turns, plugins):
    @strands.tool
    async def tool(number: int) -> int:
        """Returns its argument."""
        return number

    return strands.Agent(Scripted(turns), tools=[tool], plugins=plugins, callback_handler=None)


def _as_run(agent):
    async def run():
        agent.messages = []
        return await agent.invoke_async("go")

    return run
