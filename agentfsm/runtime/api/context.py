"""What code inside a run can ask about itself."""

from math import inf
from typing import Any, cast

from agentfsm.concurrency.backends import Backend, async_backend, drive, sync_backend
from agentfsm.runtime.api.callers import caller_of
from agentfsm.runtime.api.run import Run
from agentfsm.runtime.base.errors import NoActiveRun, StepError
from agentfsm.runtime.base.task import CURRENT, DetachedTask, Unguarded
from agentfsm.runtime.lifecycle.agent import Agent
from agentfsm.runtime.lifecycle.attempt import attempt_of
from agentfsm.runtime.steps.refusal import refuse
from agentfsm.runtime.steps.step import Step
from agentfsm.runtime.steps.view import StepView
from agentfsm.runtime.writes.readable import Unreadable, digest, equal_to_nothing


class CurrentStep:
    """A step, as its own function sees it."""

    def __init__(self, task: DetachedTask | Unguarded) -> None:
        self._task = task

    @property
    def id(self) -> str:
        return self._task.key if isinstance(self._task, Unguarded) else self._step("id").id

    @property
    def name(self) -> str:
        return self._task.name

    @property
    def idempotency_key(self) -> str:
        """The key to send with a write. A resend of that write has the same one."""
        for task in [self._task] if isinstance(self._task, Unguarded) else self._task.lineage():
            if task.key is not None:
                return task.key
        raise AttributeError(f"{self.name} is not a write, so it has no idempotency key. Decorate it with fsm.write.")

    @property
    def remaining(self) -> float:
        """Seconds until its time is up, which may be infinite."""
        if isinstance(task := self._task, Unguarded):
            return inf
        attempt = task.attempt
        return max(0.0, min(task.deadline, attempt.machine.deadline) - attempt.clock.now())

    @property
    def stopping(self) -> bool:
        """It should end as soon as it safely can. Sync code gets no cancel, so it can poll this."""
        return not isinstance(task := self._task, Unguarded) and bool(task.interrupted or task.attempt.unwinding)

    async def wait_for_answer(self, question: Any = None) -> Any:
        """Awaits `run.answer(step.id, value)`, as a tool does that the client executes."""
        return await self._answer(question, async_backend())

    def wait_for_answer_sync(self, question: Any = None) -> Any:
        return drive(self._answer(question, sync_backend()))

    async def _answer(self, question: Any, backend: Backend) -> Any:
        step = self._step("wait_for_answer")
        questions, call = attempt_of(step).ledger().questions, _digest_of(step, question)
        with step.attempt.lock:
            answered = questions.ask(step, question, digest=call)
        try:
            await backend.wait(answered)
        except BaseException:  # The function may go on without an answer.
            with step.attempt.lock:
                questions.withdraw(step)
            raise
        if step.answer is None:
            await refuse(step, attempt_of(step).steps, backend)
        if not step.answer.is_given:
            raise StepError(f"{step.name} got no answer: {step.answer.reason}.")
        return step.answer.value

    def _step(self, wanted: str) -> Step:
        if not isinstance(self._task, Step):
            raise AttributeError(f"{wanted} belongs to a step of a run, and {self.name} was not called as one.")
        return self._task


def _digest_of(step: Step, question: Any) -> str:
    """What a resume's call must share with this one to be given its answer."""
    try:
        return digest(step.name, cast(StepView, step.view).named_arguments, question)
    except Unreadable:
        return equal_to_nothing()


def current_run() -> Run:
    return cast(Run, caller_of("current_run()").attempt.run)


def current_step() -> CurrentStep:
    if isinstance(unguarded := CURRENT.get(), Unguarded):
        return CurrentStep(unguarded)
    task = caller_of("current_step()")
    if isinstance(task, Agent):
        raise NoActiveRun("current_step() was called outside a step. Call it in a model, read or write.")
    return CurrentStep(task)
