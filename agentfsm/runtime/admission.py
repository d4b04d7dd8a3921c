"""Whether a step or a child run may start, must wait, or is skipped. Functions are called inside the gate."""

from __future__ import annotations

from agentfsm.machine.run import turns_left
from agentfsm.machine.step import StepKind
from agentfsm.runtime.execution import Execution
from agentfsm.runtime.gate import Signal
from agentfsm.runtime.hosts import Host
from agentfsm.runtime.step import Step
from agentfsm.runtime.work import Errand, Work

_MODEL, _WRITE = StepKind.MODEL, StepKind.WRITE


def ask_to_start(step: Step) -> Signal | None:
    execution = step.execution
    step.number = execution.root.steps_called = execution.root.steps_called + 1
    if not execution.ended.done:
        execution.steps.append(step)
    if step.spec.kind is _WRITE:
        execution.keep().ledger.calls[step] = None
    return admit(step)


def admit(step: Step) -> Signal | None:
    """Opens the step or skips it. If it must wait instead, this returns when to ask again."""
    execution, spec, caller = step.execution, step.spec, step.parent
    machine, model = execution.machine, spec.kind is _MODEL
    if step.closed or caller.interrupted:
        step.skip()
        return None
    if (spec.needs or execution.phase_machines) and machine.stop_reason is None and (objection := step.objection()):
        execution.notice_deadline()
        step.skip(None if machine.stop_reason else objection)
        return None
    for each in execution.budgeted:
        if each.uncounted is not None:
            each.fail(each.uncounted)
    trigger = "start_model" if model else "start_tool"
    if (execution.budgeted and _limit_reached(execution, model)) or not execution.fire(trigger):
        if (change := _obstacle(caller, step.caller_host, model)) is None:
            step.skip()
        elif step.caller_host.blocks_a_loop and any(each.needs_a_loop for each in execution.all_open()):
            step.skip(step.would_block())
            return None
        return change
    step.admitted = True
    execution.open[step] = None
    if caller is not execution.agent:
        caller.nested = caller.nested or {}
        caller.nested[step] = None
    if not model:
        for each in execution.line:
            each.meter.tool_calls += 1
            each.writes += spec.kind is _WRITE
    elif caller is execution.agent or not any(work.absorbs for work in caller.lineage()):
        execution.rounds += 1
    step.round = execution.rounds
    return None


def admit_child(child: Execution, host: Host) -> Signal | None:
    """A child run counts as one open tool."""
    caller = child.caller
    assert caller is not None and child.agent is not None
    execution = caller.execution
    if not caller.interrupted and execution.fire("start_tool"):
        execution.children += (child,)
        caller.nested = caller.nested or {}
        caller.nested[child.agent] = None
        return None
    change = None if caller.interrupted else _obstacle(caller, host, None)
    if change is None:
        child.inherit_stop()
    return change


def _obstacle(caller: Work, host: Host, model: bool | None) -> Signal | None:
    """Acts on what has refused a start. If it may pass, this returns when to ask again."""
    execution = caller.execution
    execution.notice_deadline()
    if execution.machine.stop_reason is not None:
        return None
    if execution.machine.state == "reconciling":
        waits_for_itself = any(isinstance(work, Errand) for work in caller.lineage())
        return None if waits_for_itself else execution.gate.next_change()
    reached = None if model is None else _limit_reached(execution, model)
    if reached is None:
        execution.root.renew_lease()
        return execution.gate.next_change()
    limited, limit = reached
    # Steps that were admitted within the limit get to start.
    if not host.blocks_a_loop and any(step.machine.state == "pending" for step in limited.all_open()):
        return execution.gate.next_change()
    limited.stop_gracefully("budget" if limit else "max_turns", limit)
    return None


def _limit_reached(run: Execution, model: bool) -> tuple[Execution, str | None] | None:
    """The outermost run that has no room for the step, with its budget's limit if it is not `max_turns`."""
    for execution in reversed(run.line):
        if model and not turns_left(execution.machine):
            return execution, None
        budget = execution.budget
        if budget is not None and (limit := budget.reached(execution.meter, run.clock.now(), tool=not model)):
            return execution, limit
    return None
