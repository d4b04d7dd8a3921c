"""What a run's phase offers the model, in Strands' terms."""

from __future__ import annotations

from typing import Any

from strands.middleware import InvokeModelContext
from strands.tools import PythonAgentTool

from agentfsm import Run, ToolNotAllowed
from agentfsm.extension import RunControl
from agentfsm.integrations.core import Invocation, Result
from agentfsm.integrations.strands.steps import result_event


def offered(context: InvokeModelContext, invocation: Invocation) -> InvokeModelContext:
    tools, offer = context.agent.tool_registry.registry, invocation.run.offer
    RunControl(invocation.run).note_tools(tools)

    def allows(name: str) -> bool:
        if name not in tools:  # The tool for a structured answer, which is no step.
            return True
        return offer.allows(name, write=invocation.policy.is_write(name, getattr(tools[name], "__wrapped__", None)))

    specs = [spec for spec in context.tool_specs if allows(spec["name"])]
    specs += (_spec(name, description) for name, description in offer.triggers.items())
    prompt: Any = context.system_prompt
    if offer.instructions:
        prompt = [*([{"text": prompt}] if isinstance(prompt, str) else prompt or ()), {"text": offer.instructions}]
    return context.replace(tool_specs=specs, system_prompt=prompt)


class Trigger(PythonAgentTool):
    def __init__(self, run: Run, name: str) -> None:
        async def choose(use: Any, /, **_: Any) -> Any:
            try:
                result = Result(await run.choose(name))
            except ToolNotAllowed as refusal:
                result = Result.of_error(refusal)
            return result_event(use["toolUseId"], result).tool_result

        super().__init__(name, _spec(name, name), choose)


def _spec(name: str, description: str) -> Any:
    return {"name": name, "description": description, "inputSchema": {"json": {"type": "object", "properties": {}}}}
