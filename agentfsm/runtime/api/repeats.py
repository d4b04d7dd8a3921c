"""Notices an agent that gets the same result from the same tool call again and again, for `Budget(repeats=)`.

Reading a value may call the user's code, so that is done in the caller's task, outside the run's lock.
"""

import json
from collections.abc import Awaitable, Callable
from typing import Any

from agentfsm.runtime.base.core import AttemptCore
from agentfsm.runtime.base.task import DetachedTask
from agentfsm.runtime.lifecycle.agent import Agent
from agentfsm.runtime.steps.arguments import Parameters
from agentfsm.runtime.steps.spec import Spec
from agentfsm.runtime.steps.tool_call import TOOL_CALL
from agentfsm.runtime.writes.readable import Unreadable, canonical, digest, equal_to_nothing, target_digest


def counts_repeats(caller: DetachedTask) -> bool:
    """Only an agent's own calls count: the steps inside a tool would break every streak of that tool."""
    budgets = (attempt.budget for attempt in caller.attempt.budgeted)
    return isinstance(caller, Agent) and any(budget and budget.repeats for budget in budgets)


def identify(spec: Spec, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    try:
        arguments = Parameters(spec.function, spec.name).bind(args, kwargs)
    except TypeError:  # The call itself will raise it.
        return _digest(spec.name, args, kwargs)
    return _digest(spec.name, arguments.chosen, target_digest(arguments.objects))


async def counted(step: Callable[[], Awaitable[Any]], call: str, attempt: AttemptCore) -> Any:
    """An error is a result too."""
    try:
        result = await step()
    except Exception as error:
        _note(attempt, _digest(call, "raised", type(error), str(error)))
        raise
    _note(attempt, _digest(call, "returned", _without_call_id(result)))
    return result


def _without_call_id(result: Any) -> str:
    """A framework may wrap a tool's result with the model's id for the call, which differs each time."""
    served = TOOL_CALL.get()
    try:
        text = json.dumps(canonical(result), sort_keys=True)
    except Unreadable:
        return equal_to_nothing()
    return text.replace(json.dumps(served.id), "") if served and served.id else text


def _note(attempt: AttemptCore, exchange: str) -> None:
    with attempt.lock:
        streak = attempt.meter.extend_streak(exchange)
        for each in attempt.budgeted:
            each.meter.note_streak(streak)


def _digest(*values: Any) -> str:
    try:
        return digest(*values)
    except Unreadable:
        return equal_to_nothing()
