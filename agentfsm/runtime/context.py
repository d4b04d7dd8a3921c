"""What code inside a run can ask about itself."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from agentfsm.runtime.agent import Agent
from agentfsm.runtime.calls import caller_of
from agentfsm.runtime.errors import NoActiveRun
from agentfsm.runtime.hosts import Host, async_host, drive, sync_host
from agentfsm.runtime.refusal import refuse
from agentfsm.runtime.step import Step
from agentfsm.runtime.work import Work

if TYPE_CHECKING:
    from agentfsm.runtime.run import Run


class CurrentStep:
    """A step, as its own function sees it."""

    def __init__(self, work: Work) -> None:
        self._work = work

    @property
    def id(self) -> str:
        return self._step("id").id

    @property
    def name(self) -> str:
        return self._work.name

    @property
    def idempotency_key(self) -> str:
        """The key to send with a write. It is the same each time that this write is sent."""
        for work in self._work.lineage():
            if work.key is not None:
                return work.key
        raise AttributeError(f"{self.name} is not a write, so it has no idempotency key. Decorate it with fsm.write.")

    @property
    def remaining(self) -> float:
        """Seconds until its time is up, which may be infinite."""
        execution = self._work.execution
        return max(0.0, min(self._work.deadline, execution.machine.deadline) - execution.clock.now())

    @property
    def stopping(self) -> bool:
        """It should end as soon as it safely can. Code on a thread has no other way to learn that."""
        return bool(self._work.interrupted or self._work.execution.ending)

    async def wait_for_answer(self, question: Any = None) -> Any:
        """Awaits `run.answer(step.id, value)`, as a tool does that the client executes."""
        return await self._answer(question, async_host())

    def wait_for_answer_sync(self, question: Any = None) -> Any:
        return drive(self._answer(question, sync_host()))

    async def _answer(self, question: Any, host: Host) -> Any:
        step = self._step("wait_for_answer")
        with step.execution.gate:
            answered = step.ask(question)
        try:
            await host.wait(answered)
        except BaseException:  # The function may go on without an answer.
            with step.execution.gate:
                step.take_answer(None)
            raise
        if step.answer is None:
            await refuse(step, host)
        return step.answer[0]

    def _step(self, wanted: str) -> Step:
        if not isinstance(self._work, Step):
            raise AttributeError(f"{wanted} belongs to a step, and {self.name} was called by the runtime.")
        return self._work


def current_run() -> Run:
    return caller_of("current_run()").execution.run


def current_step() -> CurrentStep:
    work = caller_of("current_step()")
    if isinstance(work, Agent):
        raise NoActiveRun("current_step() was called outside a step. Call it in a model, read or write.")
    return CurrentStep(work)
