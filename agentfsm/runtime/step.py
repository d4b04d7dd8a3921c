"""A step: one model call or tool call, and the rows that it takes. Methods are called inside the gate."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar, copy_context
from functools import partial
from math import inf
from typing import TYPE_CHECKING, Any

from attrs import define, evolve, field

from agentfsm.machine.effects import Effect
from agentfsm.machine.records import StepRecord, Usage
from agentfsm.machine.step import OPEN_STATUSES, StepKind, StepMachine, StepStatus
from agentfsm.providers import as_usage, reply_usage
from agentfsm.runtime.errors import StepError, StepTimedOut, ToolNotAllowed, UncountedUsage
from agentfsm.runtime.gate import Signal
from agentfsm.runtime.hosts import Host
from agentfsm.runtime.journal import tell, warn
from agentfsm.runtime.limits import UNKNOWN_USAGE
from agentfsm.runtime.pump import Pump, is_stream
from agentfsm.runtime.spec import Spec
from agentfsm.runtime.work import Work

if TYPE_CHECKING:
    from agentfsm.runtime.execution import Execution

_MODEL = StepKind.MODEL


@define(eq=False)
class ToolCall:
    """What an integration knows about the model's call that it is serving. It sets `TOOL_CALL` around the tool."""

    caller: Work
    """Only steps that this work calls belong to the tool call."""
    id: str | None = None
    answered: Callable[[Effect], bool] | None = None
    """Whether the history has this confirmed write's result. It is called on any thread."""
    not_applied: tuple[type[BaseException], ...] = ()
    """The framework's exceptions for control flow."""
    steps: list[Step] = field(factory=list)
    left: bool = False
    """The model has been told what became of it, so it starts no step and is given no result."""


TOOL_CALL: ContextVar[ToolCall | None] = ContextVar("agentfsm.tool_call", default=None)


class Step(Work):
    parent: Work
    execution: Execution
    admitted = False
    """The run has counted it as open."""
    closed = False
    left = False
    """Its caller no longer waits."""
    raises: BaseException | None = None
    """What its caller gets if it has not succeeded. With `None`, that is a refusal."""
    tool_call: ToolCall | None = None
    pump: Pump | None = None
    pieces: list[str] | None = None
    """The text that it has streamed."""
    usage: Usage | None = None
    round = 0
    """How many model calls its run had begun when it was admitted."""
    started_at = ended_at = 0.0
    question: Any = None
    answer: Any = None
    answered: Signal | None = None

    def __init__(self, spec: Spec, parent: Work, args: tuple[Any, ...], kwargs: dict[str, Any], host: Host) -> None:
        execution = self.execution = parent.execution
        self.parent = parent
        self.name = spec.name
        self.spec = spec
        self.machine = StepMachine(spec.kind, execution.machine)
        self.number = 0
        self.call: Any = partial(spec.function, *args, **kwargs)
        """The function and its arguments, until the step closes."""
        self.caller_host = host
        self.caller_task = host.current_task()
        self.reply = Signal()
        """Set when there is something for the caller."""
        tool_call = TOOL_CALL.get()
        if tool_call is not None and tool_call.caller is parent:
            self.tool_call = tool_call
            tool_call.steps.append(self)

    @property
    def id(self) -> str:
        return f"{self.execution.root.step_prefix}{self.number}"

    @property
    def kind(self) -> StepKind:
        return self.spec.kind

    @property
    def status(self) -> StepStatus:
        return StepStatus(self.machine.state)

    @property
    def started(self) -> bool:
        return self.machine.started

    @property
    def run(self) -> Any:
        return self.execution.run

    @property
    def outer(self) -> Step | None:
        return next((work for work in self.parent.lineage() if isinstance(work, Step)), None)

    @property
    def tool_call_id(self) -> str | None:
        return None if self.tool_call is None else self.tool_call.id

    @property
    def named_arguments(self) -> dict[str, Any]:
        parameters = self.spec.parameters
        return parameters.chosen(parameters.bind(self.call.args, self.call.keywords))

    def writes_inside(self) -> list[Step]:
        return [s for s in self.execution.steps if s is not self and s.kind is StepKind.WRITE and self in s.lineage()]

    @property
    def delegates(self) -> bool:
        """It has a step or a child run open."""
        return any(isinstance(work, Step) or work.execution is not self.execution for work in self.nested or ())

    def fire(self, trigger: str) -> bool:
        return self.execution.journal.note(self.execution, self.machine.attempt(trigger), self)

    # Starting

    def objection(self) -> Exception | None:
        """An ordinary reason not to start."""
        spec, execution = self.spec, self.execution
        if spec.needs and spec.needs > (left := self.outer_deadline() - execution.machine.clock()):
            message = f"{self.name} was not started: it needs {spec.needs:g} s, and {max(left, 0):.3g} s are left."
            return StepTimedOut(message, "needs")
        if spec.kind is not _MODEL:
            for phases in execution.phase_machines:
                allowed = phases.definition.tools.get(phases.state)
                if allowed is not None and self.name not in allowed:
                    tools = ", ".join(allowed) or "no tools"
                    return ToolNotAllowed(f"{self.name} was not called: the phase {phases.state!r} allows {tools}.")
        return None

    @property
    def needs_a_loop(self) -> bool:
        """New steps wait for it, and it can't go on while its loop is blocked."""
        return False

    def would_block(self) -> StepError:
        return StepError(f"{self.name} was not started: a write is not settled yet. Call it again in a moment.")

    def outer_deadline(self) -> float:
        return self.parent.deadline

    def dispatch(self) -> None:
        execution, call = self.execution, self.call
        for observer in execution.observers:
            call = partial(observer.wrap(self, call.func), *call.args, **call.keywords)
        self.launch(self.caller_host, call)

    def begin(self, host: Host, call: Callable[[], Any]) -> bool:
        execution, spec = self.execution, self.spec
        if (spec.needs or execution.phase_machines) and (objection := self.objection()):
            self.skip(objection)
        if self.tool_call is not None and self.tool_call.left:
            self.skip()
        if not self.fire("start"):
            execution.notice_deadline()
            if self.machine.state == "pending":  # Only the lease is in the way.
                execution.root.renew_lease()
                execution.gate.next_change().then(partial(self.launch, host, call, copy_context()))
            return False
        now = self.started_at = execution.machine.clock()
        self.deadline = min(now + spec.timeout, self.outer_deadline())
        if spec.timeout != inf or spec.first_chunk != inf:
            self.watch(now + spec.first_chunk, "first_chunk")
        if execution.root.questions:
            execution.root.retime()
        return True

    def watch(self, when: float = inf, limit: str = "timeout") -> None:
        """Arms the earlier of this limit and the step's timeout. Past the run's deadline, the run's timer acts."""
        timeout_at = self.started_at + self.spec.timeout
        if timeout_at <= when:
            when, limit = timeout_at, "timeout"
        self.arm(when if when < self.execution.machine.deadline else inf, limit)

    def hand_over(self, awaitable: Any) -> None:
        self.spec.awaits = True
        self.reply.set()

    def outlives_call(self, value: Any) -> bool:
        return is_stream(value, self.spec.kind)

    async def serve(self, value: Any, host: Host) -> Any:
        self.pump = self.pump or Pump(self, value)
        return await self.pump.serve(host)

    def keep_text(self, text: str) -> None:
        self.pieces = self.pieces or []
        self.pieces.append(text)
        tell(self.execution.observers, "streamed", self, text)

    def heard(self, text: str) -> None:
        """A chunk of a stream that its function reads by itself."""
        if self.running and not self.interrupted:
            self.watch(self.execution.machine.clock() + self.spec.idle, "idle")
            if text:
                self.keep_text(text)

    # Waiting for an answer

    def ask(self, question: Any) -> Signal:
        """The signal is set by an answer, and by whatever rules one out."""
        answered = Signal()
        self.question, self.answer = question, None
        if self.fire("ask"):
            self.answered = answered
            self.execution.root.questions += (self,)
            self.execution.root.retime()
        else:
            answered.set()
        return answered

    def take_answer(self, value: Any) -> bool:
        if self.interrupted or not self.fire("answer"):
            return False
        self.answer = (value,)
        self._close_question()
        return True

    def _close_question(self) -> None:
        if self.answered is not None:
            root = self.execution.root
            root.questions = tuple(step for step in root.questions if step is not self)
            root.retime()
            answered, self.answered = self.answered, None
            answered.set()

    # Stopping

    def skip(self, error: BaseException | None = None) -> None:
        """Closes a step whose function has not been called."""
        if not self.machine.started and (self.fire("skip") or self.fire("cancel")):
            self.raises = error
            self.close()

    def drain(self) -> None:
        """The run has stopped gracefully."""
        if not self.machine.started:
            self.skip()
        elif self.machine.state == "awaiting_input":
            self.interrupt(patience=self.execution.grace / 2)

    def halt(self) -> None:
        """The run has stopped hard."""
        self.skip()
        self.interrupt()
        if not self.caller_host.is_loop:  # No cancel can reach this caller.
            self.reply.set()

    def orphan(self) -> None:
        self.left = True
        self.execution.credit(self, seen=False)
        self.skip()
        self.carry_on_alone()

    def carry_on_alone(self) -> None:
        self.interrupt(patience=inf if self.execution.ending else self.time_to_unwind())

    def give_up(self) -> None:
        """Closes the step, at whatever stage it is."""
        self.abandon()

    def interrupt(self, why: str = "cancel", patience: float = inf) -> None:
        super().interrupt(why, patience)
        self._close_question()
        if self.pump is not None:
            self.pump.wake()

    # Ending

    def conclude(self) -> None:
        error = self.error
        if self.interrupted == "time_out":
            self.fire("time_out")
            seconds = getattr(self.spec, self.limit)
            self.raises = StepTimedOut(f"{self.name} timed out: its {self.limit} limit is {seconds:g} s.", self.limit)
        elif error is None and not self.abandoned:
            _ = self.fire("succeed") or self.fire("cancel")
        elif self.interrupted or self.refused or not isinstance(error, Exception):
            self.fire("cancel")
            self.raises = None if self.interrupted or self.execution.machine.stop_reason else error
        else:
            _ = self.fire("fail") or self.fire("cancel")
            self.raises = error
        self.close()

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        self.call = self.caller_task = None
        self.ended_at = self.execution.machine.clock()
        if self.answered is not None:
            self._close_question()
        if self.wrote and self.machine.state != "succeeded":
            self.execution.credit(self, seen=False)
        if self.spec.kind is _MODEL and self.machine.started:
            self._count_usage()
        self.reply.set()
        self.execution.step_closed(self)

    def read_usage(self, value: Any, default: Callable[[Any], Usage | None]) -> Usage | None:
        try:
            return default(value) if self.spec.usage is None else as_usage(self.spec.usage(value))
        except Exception as error:
            warn(self.execution, "reading a model's usage failed with %s.", type(error).__name__)
            return None

    def _count_usage(self) -> None:
        succeeded = self.machine.state == "succeeded"
        if succeeded and self.pump is None:
            self.usage = self.read_usage(self.result, reply_usage)
        usage = self.usage or UNKNOWN_USAGE
        dropped = self.pump is not None and self.pump.dropped  # Any other call that was cut short may go uncounted.
        for execution in self.execution.budgeted:
            assert execution.budget is not None
            try:
                if execution.budget.price and usage.cost is None and usage.total_tokens is not None:
                    usage = self.usage = evolve(usage, cost=execution.budget.price(usage))
            except Exception as error:
                execution.fail(error)
            if (succeeded or dropped) and (mend := execution.budget.cannot_count(usage)):
                execution.uncounted = UncountedUsage(f"The budget can't count what {self.name} used in {mend}.")
                if succeeded:
                    execution.fail(execution.uncounted)
        for execution in self.execution.line:
            execution.meter.add(usage)

    def delivered(self) -> None:
        """Its caller has got its result or its error."""
        if self.raises is not None:
            self.parent.passed_on = self.raises
        elif self.wrote:
            self.execution.credit(self, seen=True)

    def record(self) -> StepRecord:
        machine, pump = self.machine, self.pump
        return StepRecord(
            id=self.id,
            name=self.name,
            kind=self.spec.kind,
            status=StepStatus(machine.state),
            effect_status=machine.effect_status,
            idempotency_key=self.key,
            seconds=self.ended_at - self.started_at if machine.started and machine.state not in OPEN_STATUSES else 0.0,
            usage=self.usage,
            replayed=machine.last_trigger == "replay",
            late=self.abandoned and not self.running,
            incomplete=not pump.complete if pump else bool(self.pieces) and machine.state != "succeeded",
            result=self.result,
            error=self.error if isinstance(self.error, Exception) else self.raises,
            text="".join(self.pieces or ()) if pump or self.pieces else None,
        )
