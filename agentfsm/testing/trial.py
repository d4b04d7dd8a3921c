"""One pass through a user's scenario, with at most one fault."""

from collections.abc import Callable
from functools import partial
from typing import Any

import attrs

from agentfsm import Observer, Question, Run, RunStopped, StepError
from agentfsm.extension import ENVIRONMENT, Backend, RunControl, StepView, async_backend, drive, sync_backend
from agentfsm.machine.effects import NotApplied
from agentfsm.machine.records import Outcome, Record
from agentfsm.store.memory import MemoryStore
from agentfsm.store.protocol import Store
from agentfsm.testing.clock import VirtualClock
from agentfsm.testing.fakes import LostReply
from agentfsm.testing.faults import Fault, Injector, wait_until
from agentfsm.testing.witness import Witness


def _approve(question: Question) -> bool:
    if not question.approval:
        raise TypeError(f"{question.name} awaits an answer. Give stop_everywhere answer=lambda question: ...")
    return True


class _Respondent(Observer):
    """Stands for the person who answers steps that await input."""

    def __init__(self, answer: Callable[[Question], object]) -> None:
        self._answer = answer

    def recorded(self, record: Record, step: StepView | None) -> None:
        if step is not None and record.trigger == "ask":
            control = RunControl(step.run)
            control.post(partial(self._reply, control.root))

    def _reply(self, root: Run) -> None:
        try:
            for question in root.waiting:
                root.answer(question.step_id, self._answer(question))
        except Exception as error:
            RunControl(root).fail(error)


class Trial:
    """What a scenario is given. `fault` is `None` in the first trial, which finds the steps."""

    def __init__(
        self,
        fault: Fault | None,
        limits: dict[str, Any],
        conversation: str | None,
        answer: Callable[[Question], object] | None,
    ) -> None:
        self.fault = fault
        self.answer: Any = None
        """What the last `execute` would have returned, or `None` if it would have raised."""
        self.outcomes: list[Outcome] = []
        """One for each `execute`."""
        self.attempts: list[Outcome] = []
        """The same, and before a resume's outcome that of the attempt which crashed."""
        self.store: Store = MemoryStore(keeps_runs=True)
        self._limits, self._conversation = limits, conversation
        self._clock, self._witness = VirtualClock(), Witness()
        self._injector = Injector(fault, self._clock, self._witness)
        self._respondent = _Respondent(answer or _approve)

    async def execute(self, agent: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Outcome:
        """Runs the agent, resumes it if the fault was a crash, checks the contract, and returns the outcome.

        It raises an error of the agent's only if the fault doesn't explain that error.
        """
        return await self._execute(agent, args, kwargs, async_backend())

    def execute_sync(self, agent: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Outcome:
        return drive(self._execute(agent, args, kwargs, sync_backend()))

    async def _execute(self, agent: Callable[..., Any], args: Any, kwargs: Any, backend: Backend) -> Outcome:
        run = self._make(lambda: Run(conversation=self._conversation, **self._limits))
        error = await self._attempt(run, agent, args, kwargs, backend)
        if survivor := self._injector.survivor:
            self.store, self._injector.survivor = survivor, None
            run = self._make(lambda: Run.resume(run.id, store=survivor, **self._limits))
            error = await self._attempt(run, agent, args, kwargs, backend)
        outcome = run.outcome
        assert outcome is not None
        self.outcomes.append(outcome)
        self._witness.judge(outcome)
        if self._witness.breaches:
            raise AssertionError(" ".join(dict.fromkeys(self._witness.breaches)))
        for each in (*self._witness.bugs, error):
            if each is not None and not (self._injector.struck and _follows_from_a_fault(each)):
                raise each
        return outcome

    def _make(self, make: Callable[[], Run]) -> Run:
        outer = ENVIRONMENT.get()
        observers = (*outer.observers, self._witness, self._injector, self._respondent)
        token = ENVIRONMENT.set(attrs.evolve(outer, clock=self._clock, store=self.store, observers=observers))
        try:
            return make()
        finally:
            ENVIRONMENT.reset(token)

    async def _attempt(
        self, run: Run, agent: Callable[..., Any], args: Any, kwargs: Any, backend: Backend
    ) -> Exception | None:
        self.answer = failure = None
        try:
            call = partial(agent, *args, **kwargs)
            self.answer = await run.execute(call) if backend.is_loop else run.execute_sync(call)
        except Exception as error:
            failure = None if isinstance(error, RunStopped) and error.outcome.run_id == run.id else error
        # What the fault made the run abandon is about to end, unless the user's code holds on.
        await wait_until(lambda: not (run.outcome and run.outcome.still_running), backend)
        self.attempts += [run.outcome] if run.outcome else []
        return failure


def _follows_from_a_fault(error: BaseException) -> bool:
    related = [error]
    for each in related:
        causes = (each.__cause__, each.__context__, *(each.exceptions if isinstance(each, BaseExceptionGroup) else ()))
        related += [cause for cause in causes if cause is not None and cause not in related]
    return any(isinstance(each, LostReply | StepError | NotApplied | RunStopped) for each in related)
