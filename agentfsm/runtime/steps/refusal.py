"""How a caller takes what came of its step: the result, an error, or a refusal that unwinds it.

A refused caller's unwinding may cancel its siblings, so it is held back until that can do no harm. These functions are
called outside the run's lock, in the caller's own task.
"""

from typing import Any, NoReturn

from agentfsm.concurrency.backends import Backend
from agentfsm.machine.step import StepStatus
from agentfsm.runtime.base.errors import Refused
from agentfsm.runtime.base.task import DetachedTask
from agentfsm.runtime.steps.register import StepRegister
from agentfsm.runtime.steps.step import Step

_PAUSE = 0.02


async def await_reply(step: Step, backend: Backend) -> None:
    try:
        if not step.reply.done:
            await backend.wait_for_task(step.reply)
    except BaseException:
        step.attempt.lock.post(step.orphan)
        raise


async def collect(step: Step, register: StepRegister, backend: Backend) -> Any:
    """The step's result, its error, or a refusal. After a hard stop a result is in the outcome only."""
    attempt, succeeded = step.attempt, step.machine.state is StepStatus.SUCCEEDED
    left = step.tool_call is not None and step.tool_call.left
    if attempt.unwinding or step.parent.interrupted or left or not (succeeded or step.raises is not None):
        with attempt.lock:
            step.mark_undelivered()
        await refuse(step.parent, register, backend)
    if step.receipts or not succeeded:
        with attempt.lock:
            step.mark_delivered()
    if not step.in_callers_task:
        step.share_context()
    if register.drain is not None:
        register.drain.received(step)
    if step.raises is not None:
        raise step.raises
    return step.result


async def refuse(caller: DetachedTask, register: StepRegister, backend: Backend) -> NoReturn:
    attempt = caller.attempt
    with attempt.lock:
        for task in caller.lineage():
            if task.attempt.machine.stop_reason is not None:
                task.mark_refused()
        drains = [each.drain for each in register.self_and_ancestors if each.drain and not each.attempt.unwinding]
        # The agent's unwinding waits for these steps to end, so they must not wait for it.
        in_the_way = any(
            task.absorbs or (isinstance(task, Step) and task.interrupted and task.attempt is attempt)
            for task in caller.lineage()
        )
    if not backend.blocks_a_loop and not in_the_way:
        if drains and not caller.interrupted:
            await drains[-1].hold(backend)
        if attempt.unwinding and not attempt.unwinding.done:
            await backend.wait(attempt.unwinding)
    # Our cancel is on its way to an async caller, and raising as well would make frameworks log an error.
    # The pause also keeps code that swallows every refusal from spinning.
    if (backend.is_loop and (attempt.unwinding or caller.interrupted)) or attempt.ended.done or caller.abandoned:
        await backend.checkpoint()
        await attempt.pause(backend, min(_PAUSE, attempt.grace / 20))
    raise Refused(f"Run {attempt.id} takes no more steps from {caller.name}. Let this exception pass.")
