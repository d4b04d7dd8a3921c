"""How a caller waits for its step, and takes what came of it."""

from __future__ import annotations

from typing import Any

from agentfsm.runtime.hosts import Host
from agentfsm.runtime.refusal import refuse
from agentfsm.runtime.step import Step


async def await_reply(step: Step, host: Host) -> None:
    try:
        await host.wait_for_task(step.reply)
    except BaseException:
        step.execution.gate.post(step.orphan)
        raise


async def collect(step: Step, host: Host) -> Any:
    """The step's result, its error, or a refusal. After a hard stop a result is in the outcome only."""
    execution, succeeded = step.execution, step.machine.state == "succeeded"
    left = step.tool_call is not None and step.tool_call.left
    if execution.ending or step.parent.interrupted or left or not (succeeded or step.raises is not None):
        with execution.gate:
            execution.credit(step, seen=False)
        await refuse(step.parent, host)
    if step.wrote or step.key or not succeeded:
        with execution.gate:
            step.delivered()
    if execution.drain is not None:
        execution.drain.received(step)
    if step.raises is not None:
        raise step.raises
    return step.result
