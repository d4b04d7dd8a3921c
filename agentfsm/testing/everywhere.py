"""`stop_everywhere`: every fault, at every moment of every step."""

from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextvars import copy_context
from functools import partial
from inspect import isawaitable
from textwrap import indent
from typing import Any, Literal, Unpack

import anyio

from agentfsm import Outcome, Question, Run
from agentfsm.extension import Limits, drive, in_thread, is_async
from agentfsm.machine.text import printable
from agentfsm.testing.faults import Fault
from agentfsm.testing.trial import Trial

Scenario = Callable[[Trial], Awaitable[object] | None]


class TrialFailed(AssertionError):
    """A scenario failed. Its own error is the cause, and `trial.fault` says what struck where."""

    def __init__(self, trial: Trial, problem: object) -> None:
        lines = [printable(f"With {trial.fault or 'no fault'}:"), indent(str(problem), "  ")]
        for number, attempt in enumerate(trial.attempts, 1):
            lines += [indent(printable(line), "  ") for line in _account(number, attempt, trial)]
        if trial.fault:
            lines.append(f"Rerun it alone with stop_everywhere(..., only={str(trial.fault)!r}).")
        super().__init__("\n".join(lines))
        self.trial = trial


def _account(number: int, attempt: Outcome, trial: Trial) -> Iterator[str]:
    """Every step in its order, where an outcome's own text has only a tally."""
    crashed = trial.fault is not None and trial.fault.kind == "crash" and attempt.stop_reason == "owner_lost"
    phase = "" if attempt.phase is None else f", in the phase {attempt.phase}"
    yield f"Attempt {number}: {'crashed' if crashed else attempt.state}{phase}"
    for step in attempt.steps:
        error = "" if step.error is None else f" ({type(step.error).__name__})"
        yield f"  {step.name} {'replayed' if step.replayed else step.status}{error}"
    yield from () if crashed else (f"  {hint}" for hint in attempt.hints)


def stop_everywhere(
    scenario: Scenario,
    *,
    only: str | None = None,
    backend: Literal["asyncio", "trio"] = "asyncio",
    answer: Callable[[Question], object] | None = None,
    conversation: str | None = None,
    **limits: Unpack[Limits],
) -> list[Trial]:
    """Calls `scenario(trial)` once with no fault, and then once for each fault at each step, checkpoint and move.

    The scenario, async or sync, sets up a fresh world, calls `trial.execute` or `trial.execute_sync`, and asserts.
    The first failure raises `TrialFailed`. `answer` replies to steps that await input; without it, every write is
    approved. `conversation` and the limits are those of `Run`.
    """
    __tracebackhide__ = True
    Run(conversation=conversation, **limits)  # Bad limits are no fault of the scenario.
    new_trial = partial(Trial, limits={**limits}, conversation=conversation, answer=answer)
    result: Future[list[Trial]] = Future()

    async def trials() -> None:
        try:
            result.set_result(await _trials(scenario, new_trial, only))
        except BaseException as error:
            result.set_exception(error)

    def serve() -> None:
        try:
            anyio.run(trials, backend=backend) if is_async(scenario) else drive(trials())
        except BaseException as error:
            if not result.done():
                result.set_exception(error)

    # On a daemon thread, since code that swallows its cancels would keep the loop from ever closing.
    in_thread(partial(copy_context().run, serve))
    return result.result()


async def _trials(scenario: Scenario, new_trial: Callable[[Fault | None], Trial], only: str | None) -> list[Trial]:
    __tracebackhide__ = True
    first = await _try(scenario, new_trial(None))
    steps = first._injector.steps
    if not steps:
        raise ValueError(
            "The scenario ran no step. Call trial.execute(agent, ...) in it, with an agent whose calls are wrapped in "
            "fsm.model, fsm.read or fsm.write."
        )
    every = [*Fault.all_at(steps), *Fault.all_after(first._injector.commits)]
    faults = [fault for fault in every if only in (None, str(fault))]
    if not faults:
        raise ValueError(f"There is no fault {only!r}. Name one like 'crash during {steps[0]}'. The steps are {steps}.")
    return [first, *[await _try(scenario, new_trial(fault)) for fault in faults]]


async def _try(scenario: Scenario, trial: Trial) -> Trial:
    __tracebackhide__ = True
    try:
        pending: Any = scenario(trial)
        if isawaitable(pending):
            if not is_async(scenario):
                getattr(pending, "close", lambda: None)()
                raise TypeError("This scenario returns something to await. Define it with `async def`.")
            await pending
    except BaseException as error:
        if not isinstance(error, Exception) and type(error).__name__ != "Failed":  # pytest.fail and pytest.raises
            raise
        raise TrialFailed(
            trial, "\n".join([f"{type(error).__name__}: {error}".removesuffix(": "), *getattr(error, "__notes__", ())])
        ) from error
    if trial.fault and not trial._injector.struck:
        raise TrialFailed(trial, "That step never came. The scenario must take the same steps each time, from scratch.")
    return trial
