"""The side of whoever called `execute`, which waits for the end and then returns or raises. It holds no lock."""

from functools import partial
from typing import Any

from agentfsm.concurrency.backends import Backend, drive, sync_backend
from agentfsm.concurrency.loops import CallerThread
from agentfsm.machine.run import RunState
from agentfsm.machine.step import StepKind, StepStatus
from agentfsm.runtime.base.errors import STOPPED_IN, RunStopped
from agentfsm.runtime.lifecycle.attempt import Attempt
from agentfsm.runtime.steps.refusal import refuse


async def await_result(attempt: Attempt, backend: Backend) -> Any:
    """The caller's own cancel stops the run, and goes on once the run has ended."""
    try:
        await backend.wait(attempt.ended)
    except BaseException as error:
        attempt.lock.post(partial(_leave, attempt, error))
        if not isinstance(error, GeneratorExit):
            await backend.outlast(attempt.ended)
        raise
    finally:
        attempt.places.caller_is_back()
    return await result_of(attempt, backend)


def execute_on_this_thread(attempt: Attempt, call: partial[Any]) -> Any:
    thread, earlier_agent = CallerThread(), attempt.agent
    try:
        attempt.start(call, thread)
        thread.serve_until(attempt.ended)
    except BaseException as error:  # Ctrl-C, or whatever else a signal handler raises.
        if attempt.agent is not earlier_agent:
            attempt.lock.post(partial(_leave, attempt, error))
            thread.serve_until(attempt.ended)
        raise
    finally:
        attempt.places.caller_is_back()
        _hand_off_loop(attempt, thread)
    return drive(result_of(attempt, sync_backend()))


def _leave(attempt: Attempt, cause: BaseException) -> None:
    """Whoever has cancelled the caller may try again without waiting for this run's end."""
    if attempt.agent is not None:
        attempt.agent.mark_left()
    attempt.cancel(cause, resumable=True)


def _hand_off_loop(attempt: Attempt, thread: CallerThread) -> None:
    """What is left on the agent's loop ends on another thread, so that a task that won't can't hold the caller."""
    if (loop := thread.own_loop) is not None:
        with attempt.lock:
            if attempt.machine.state is RunState.COMPLETED and (left := loop.foreign_tasks()):
                attempt.report(f"The agent left {left} of its tasks running, and they are cancelled with its loop.")
            loop.serve_in(attempt.places.pool()).release()


async def result_of(attempt: Attempt, backend: Backend) -> Any:
    """What `execute` gives for a run that has ended."""
    with attempt.lock:  # Taking the lock waits for the run's observers to have been told.
        state, parent, agent = attempt.machine.state, attempt.parent, attempt.agent
    if parent is not None and attempt.caller is not None and agent is not None:
        if parent.unwinding or (attempt.inherited_stop and not agent.finished):
            _pass_on_receipts(attempt, delivered=False)
            await refuse(attempt.caller, parent.steps, backend)
        _pass_on_receipts(attempt, delivered=agent.finished or state is RunState.COMPLETED)
        if parent.steps.drain is not None:
            parent.steps.drain.received(agent)
        if attempt.inherited_stop:
            return agent.result
    if isinstance(attempt.error, KeyboardInterrupt):
        raise attempt.error
    if state is RunState.COMPLETED:
        return attempt.answer()
    if state in (RunState.MAX_TURNS, RunState.OVER_BUDGET) and attempt.machine.limit_met and agent and agent.finished:
        return agent.result
    if state is RunState.OVER_BUDGET and attempt.budget is not None and attempt.budget.on_limit == "stop":
        models = (step for step in reversed(attempt.steps.all) if step.spec.kind is StepKind.MODEL)
        return next((step.result for step in models if step.error is None and step.result is not None), None)
    if state is RunState.FAILED and attempt.machine.stop_reason == "fail" and attempt.error is not None:
        raise attempt.error
    with attempt.lock:
        outcome = attempt.outcome()
    doubts = (step.error for step in outcome.steps if step.status is StepStatus.EFFECT_UNCERTAIN and step.error)
    cause = outcome.cause if state is RunState.CANCELLED and isinstance(outcome.cause, BaseException) else None
    raise STOPPED_IN.get(state, RunStopped)(outcome) from cause or attempt.error or next(doubts, None)


def _pass_on_receipts(attempt: Attempt, *, delivered: bool) -> None:
    """The writes that were made in a child run reach its caller only as far as the child's own result does."""
    if (agent := attempt.agent) is not None and agent.receipts:
        with attempt.lock:
            agent.mark_delivered() if delivered else agent.mark_undelivered()
