"""The agent as a piece of work, and what its caller gets from `execute`."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from types import AsyncGeneratorType
from typing import Any

from agentfsm.machine.run import GRACEFUL_STOPS
from agentfsm.machine.step import StepKind
from agentfsm.runtime.admission import admit_child
from agentfsm.runtime.errors import STOPPED_IN, Refused, RunStopped
from agentfsm.runtime.execution import NO_VALUE, Execution
from agentfsm.runtime.hosts import THREAD, Host
from agentfsm.runtime.journal import tell
from agentfsm.runtime.refusal import refuse
from agentfsm.runtime.spec import function_name, is_async
from agentfsm.runtime.work import Work


class Agent(Work):
    concluded = False
    finished = False
    """It has returned, and no stop has cut its work short."""

    def __init__(self, execution: Execution, call: partial[Any], host: Host) -> None:
        super().__init__(execution, execution.caller, function_name(call))
        self._call: Any = call
        self.caller_host = host
        self.caller_task = host.current_task()

    @property
    def active(self) -> bool:
        """It runs, or may yet be called."""
        return not self.concluded and (self.running or self.execution.machine.stop_reason is None)

    def start(self) -> None:
        """Returns at once. The run ends by itself, and sets `ended`."""
        execution = self.execution
        with execution.gate:
            if execution.agent is not None:
                raise RuntimeError(
                    f"Run {execution.id} has already been executed. Make a new Run, or continue with Run.resume."
                )
            execution.agent, execution.host, execution.context = self, self.caller_host, copy_context()
            execution.start_clock()
            self.deadline = min(execution.machine.deadline, (self.parent or self).deadline)
            if execution.observers:
                execution.context.run(tell, execution.observers, "run_started", execution.run)
            if execution.parent is None and (execution.store.keeps_runs or execution.conversation is not None):
                execution.keep().open(self._proceed)
            else:
                self._proceed()
            if execution.machine.state == "stopping":  # It was cancelled before its start.
                execution.halt()
            execution.advance()

    def _proceed(self) -> None:
        execution = self.execution
        if execution.machine.stop_reason is not None or execution.context is None:
            return
        if execution.parent is not None and (change := admit_child(execution, self.caller_host)):
            change.then(partial(execution.gate.post, self._proceed))
        elif execution.machine.stop_reason is None:
            call, self._call = self._call, None
            self.launch(execution.loop() if is_async(call) else THREAD, call, execution.context.copy())

    def begin(self, host: Host, call: Callable[[], Any]) -> bool:
        self.execution.notice_deadline()
        return self.execution.machine.stop_reason is None

    def orphan(self) -> None:
        self.execution.cancel(resumable=True)

    def conclude(self) -> None:
        execution, error = self.execution, self.error
        self.concluded = True
        if type(self.result) is AsyncGeneratorType:
            error = TypeError(f"{self.name} yields, and so would run after its run. Execute a function that reads it.")
        if error is None and not self.abandoned:
            execution.notice_deadline()
            self.finished = not self.refused and not execution.ending
            execution.stop_hard("finish")
        elif error is None or execution.ending or (self.refused and execution.machine.stop_reason is not None):
            if isinstance(error, Exception):  # The stop has provoked it.
                execution.error = execution.error or error
        elif execution.stop_for is not None and (trigger := execution.stop_for(error)):
            self._stop_as(trigger, error)
        elif isinstance(error, Exception | KeyboardInterrupt | SystemExit | Refused | BaseExceptionGroup):
            execution.fail(error)
        else:  # Its event loop is shutting down.
            execution.cancel(error, resumable=True)
        execution.advance()

    def _stop_as(self, trigger: str, error: BaseException) -> None:
        execution = self.execution
        execution.error = error
        if trigger in GRACEFUL_STOPS:
            execution.stop_gracefully(trigger)
        elif trigger == "cancel":
            execution.cancel(error)
        else:
            execution.stop_hard(trigger)

    async def outcome(self) -> Any:
        """Waits for the end, then returns or raises as `execute` does."""
        execution, host = self.execution, self.caller_host
        try:
            await host.wait(execution.ended)
        except BaseException as error:
            execution.gate.post(partial(execution.cancel, error, True))
            if not isinstance(error, GeneratorExit):
                await host.outlast(execution.ended)
            self._credit(seen=False)
            raise
        with execution.gate:  # So that its observers have been told.
            state, parent = execution.machine.state, execution.parent
        if parent is not None and self.parent is not None:
            if parent.ending or (execution.inherited_stop and not self.finished):
                self._credit(seen=False)
                await refuse(self.parent, host)
            self._credit(seen=self.finished or state == "completed")
            if parent.drain is not None:
                parent.drain.received(self)
            if execution.inherited_stop:
                return self.result
        if state == "completed":
            return self.answer()
        if state == "over_budget" and execution.budget is not None and execution.budget.on_limit == "stop":
            outputs = (s.result for s in reversed(execution.steps) if s.spec.kind is StepKind.MODEL and s.error is None)
            return next((output for output in outputs if output is not None), None)
        if state == "failed" and execution.machine.stop_reason == "fail" and execution.error is not None:
            raise execution.error
        with execution.gate:
            outcome = execution.outcome()
        doubts = (step.error for step in outcome.steps if step.status == "effect_uncertain" and step.error)
        raise STOPPED_IN.get(state, RunStopped)(outcome) from execution.error or next(doubts, None)

    def _credit(self, *, seen: bool) -> None:
        if self.wrote:
            with self.execution.gate:
                self.execution.credit(self, seen=seen)

    def answer(self) -> Any:
        execution = self.execution
        if execution.stop_value is not NO_VALUE:
            return execution.stop_value
        return (execution.stopped_by or self).result
