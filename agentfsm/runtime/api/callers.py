"""Which run the calling code is part of, and the two ways to change that: `unguarded` and `bound_to`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

from agentfsm.concurrency.interrupts import interruptible
from agentfsm.runtime.base.errors import NoActiveRun
from agentfsm.runtime.base.functions import function_name, is_async, yields
from agentfsm.runtime.base.task import CURRENT, DetachedTask, Unguarded, current_task
from agentfsm.runtime.lifecycle.attempt import Attempt
from agentfsm.runtime.lifecycle.strays import note_stray_call


def caller_of(name: str) -> DetachedTask:
    caller = current_task()
    if caller is None:
        raise outside_a_run(name)
    return caller


def outside_a_run(name: str) -> NoActiveRun:
    return NoActiveRun(
        f"{name} was called outside a run. Call the agent as `await fsm.Run().execute(agent, ...)`, and wrap what a "
        "thread of your own calls in `run.bind`. In a unit test or a script, call it inside `with fsm.unguarded():`."
    )


def stray_step(name: str) -> NoActiveRun:
    note_stray_call(name)
    return outside_a_run(name)


def is_unguarded() -> bool:
    """Whether the calling code is inside `with fsm.unguarded()`, where a guard must be a plain call."""
    return isinstance(CURRENT.get(), Unguarded)


@contextmanager
def acting_as(task: DetachedTask | Unguarded) -> Iterator[None]:
    token = CURRENT.set(task)
    try:
        yield
    finally:
        CURRENT.reset(token)


@contextmanager
def unguarded() -> Iterator[None]:
    """In this block, steps and guards are plain calls. A `Run` that is executed in it still guards its agent."""
    with acting_as(Unguarded("")):
        yield


def bound_to(attempt: Attempt, function: Callable[..., Any]) -> Callable[..., Any]:
    if not callable(function) or yields(function):
        raise TypeError(f"Give bind a function that does its work and returns, not {function!r}.")
    binder = current_task()

    def task() -> DetachedTask:
        """A step that binds a function stays its caller. So does the code that calls it, if that is in the run."""
        for each in (current_task(), binder):
            if each is not None and attempt in each.attempt.self_and_ancestors:
                return each
        if attempt.agent is None:
            raise NoActiveRun(f"{function_name(function)} is bound to run {attempt.id}, which has not been started.")
        return attempt.agent

    @interruptible
    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        with acting_as(task()):
            return await function(*args, **kwargs)

    @interruptible
    def plain(*args: Any, **kwargs: Any) -> Any:
        with acting_as(task()):
            return function(*args, **kwargs)

    return wraps(function)(coroutine if is_async(function) else plain)
