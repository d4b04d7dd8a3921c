"""A step: one model call or tool call, and the rows that it takes.

Invariants:
- The user's function is called only after the step's `start` row, whose guards read the run's state and the clock.
- A step that was admitted is closed exactly once, and its run counts it as open until then.

Methods are called under the run's lock, unless they are async or say otherwise.
"""

from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from functools import partial
from math import inf
from typing import Any, NamedTuple, Protocol

from agentfsm.concurrency.backends import Backend, Scope
from agentfsm.concurrency.interrupts import hang_up
from agentfsm.concurrency.lock import Signal
from agentfsm.machine.definition import Actor, Definition
from agentfsm.machine.questions import Question
from agentfsm.machine.records import StepRecord
from agentfsm.machine.step import OPEN_STATUSES, StepKind, StepMachine, StepStatus
from agentfsm.machine.validation import InvalidDefinition
from agentfsm.providers import reply_usage
from agentfsm.runtime.base.errors import Refused, StepError, StepTimedOut, ToolNotAllowed
from agentfsm.runtime.base.journal import log, tell
from agentfsm.runtime.base.task import DetachedTask, Interruption, TaskState
from agentfsm.runtime.steps.output import Output
from agentfsm.runtime.steps.source import StreamSource, is_stream
from agentfsm.runtime.steps.spec import Spec
from agentfsm.runtime.steps.tool_call import TOOL_CALL, ServedCall

_MODEL, _WRITE, _RUNTIME = StepKind.MODEL, StepKind.WRITE, Actor.RUNTIME
_SUCCEEDED = StepStatus.SUCCEEDED


class Answer(NamedTuple):
    value: Any
    reason: str | None = None
    is_given: bool = True
    """False if nobody has answered, and the step is only told to wait no longer."""


class Register(Protocol):
    """Where a step's run keeps it."""

    def step_closed(self, step: Step) -> None: ...

    def question_changed(self, step: Step, *, is_open: bool) -> None: ...

    def retime(self) -> None: ...

    def view_of(self, step: Step) -> object: ...


class Step(DetachedTask):
    __slots__ = ("__weakref__", "_register", "call", "caller_backend", "caller_task", "machine", "output", "spec")

    parent: DetachedTask
    number = 0
    closed = False
    left = False
    """Its caller no longer waits."""
    raises: BaseException | None = None
    """What its caller gets if it has not succeeded. With `None`, that is a refusal."""
    tool_call: ServedCall | None = None
    source: StreamSource | None = None
    started_at = ended_at = 0.0
    question: Question | None = None
    answer: Answer | None = None
    _answered: Signal | None = None

    def __init__(
        self, spec: Spec, register: Register, parent: DetachedTask, call: partial[Any], backend: Backend
    ) -> None:
        """Called outside the lock, in the caller's task."""
        attempt = parent.attempt
        DetachedTask.__init__(self, attempt, parent, spec.name)
        self.spec = spec
        self._register = register
        self.machine = StepMachine(spec.kind, attempt.machine, self if spec.needs or attempt.all_phases else None)
        self.output = Output(spec, attempt)
        self.call: Any = call
        """The function and its arguments, until the step closes."""
        self.caller_backend = backend
        self.caller_task = backend.current_task()
        tool_call = TOOL_CALL.get()
        if tool_call is not None and tool_call.caller is parent:
            self.tool_call = tool_call
            tool_call.add_step(self)

    @property
    def id(self) -> str:
        return self.attempt.root.step_id(self.number)

    @property
    def view(self) -> object:
        return self._register.view_of(self)

    @property
    def delegates(self) -> bool:
        """It has a step or a child run open."""
        return any(isinstance(task, Step) or task.attempt is not self.attempt for task in self.nested or ())

    def fire(self, trigger: str, by: Actor = _RUNTIME, error: type | None = None) -> bool:
        attempt = self.attempt
        return attempt.journal.note(attempt, self.machine.attempt(trigger, None, by), self, error)

    # Starting

    def take_number(self) -> None:
        self.number = self.attempt.root.next_step_number()

    def has_time(self) -> bool:
        return not self.spec.needs or self.spec.needs <= self.outer_deadline() - self.attempt.clock.now()

    def phase_allows(self) -> bool:
        return self._phase_objection() is None

    def _phase_objection(self) -> ToolNotAllowed | None:
        kind = self.spec.kind
        for phases in () if kind is _MODEL else self.attempt.all_phases:
            if objection := phases.objection(self.name, write=kind is _WRITE, sending=self.is_being_sent):
                return objection
        return None

    @property
    def is_being_sent(self) -> bool:
        return False

    def meet_phases(self) -> None:
        """Once, before the step is admitted."""
        spec = self.spec
        for phases in self.attempt.all_phases:
            phases.apply_limits(before_a_turn=spec.kind is _MODEL)
            if spec.kind is not _MODEL and (mismatch := _mismatch(phases.definition, spec)):
                self.attempt.fail(InvalidDefinition(f"Machine {phases.definition.name!r} {mismatch}"))
            elif spec.kind is _WRITE and (refusal := phases.replayed_refusal(self.name)):
                self.skip(refusal)

    def objection(self) -> StepError | None:
        """The error for a step that fails one of the two guards after which the run goes on."""
        if not self.has_time():
            left = max(0.0, self.outer_deadline() - self.attempt.clock.now())
            message = f"{self.name} was not started: it needs {self.spec.needs:g} s, and {left:.3g} s are left."
            return StepTimedOut(message, "needs")
        return self._phase_objection()

    @property
    def needs_a_loop(self) -> bool:
        """New steps wait for it, and it can't go on while its event loop is blocked."""
        return False

    def would_block(self) -> StepError:
        return StepError(f"{self.name} was not started: a write is not settled yet. Call it again in a moment.")

    def outer_deadline(self) -> float:
        return self.parent.deadline

    def must_be_left_behind(self) -> bool:
        """Whether its caller may have to go on while it still runs, so that it needs a task or thread of its own."""
        spec = self.spec
        choice = spec.thread or self.attempt.places.choice
        if self.caller_backend.is_loop:
            return choice == "own" or spec.kind is _WRITE or spec.has_a_time_limit
        return choice == "own" if choice else spec.kind is _MODEL or spec.timeout != inf

    def carry_out(self) -> Awaitable[None]:
        """The caller's side of an admitted step, which is called and awaited outside the lock."""
        call, backend = self.call, self.caller_backend
        if call is None:  # A stop has closed it meanwhile.
            return backend.wait(self.reply)
        for observer in self.attempt.observers:
            call = partial(observer.wrap(self.view, call.func), *call.args, **call.keywords)
        if not self.must_be_left_behind():
            self.in_callers_task = True
            return self.run(backend, call)
        self.launch(backend if backend.is_loop else self._own_thread(), call)
        return backend.wait_for_task(self.reply)

    def _own_thread(self) -> Backend:
        with self.attempt.lock:
            return self.attempt.places.threads()

    async def go_on(self, backend: Backend, call: Callable[[], Any]) -> None:
        """Called outside the lock, for a step that was parked: its caller awaits it, or reads its stream."""
        self.caller_backend, self.caller_task = backend, backend.current_task()
        if self.source is not None and self.source.stays_with_consumer:
            return await self.run(backend, call)
        self.in_callers_task = False
        return self.launch(backend if backend.is_loop else self._own_thread(), call)

    def begin(self) -> bool:
        attempt, spec = self.attempt, self.spec
        if self.tool_call is not None and self.tool_call.left:
            self.skip()
        if not self.fire("start"):
            return False
        now = self.started_at = attempt.clock.now()
        self.deadline = min(now + spec.timeout, self.outer_deadline())
        if spec.has_a_time_limit:
            self.watch(spec.first_chunk, "first_chunk")
        self._register.retime()
        return True

    def obstacle(self) -> Signal | None:
        self.attempt.notice_deadline()
        if self.machine.state is StepStatus.PENDING and (objection := self.objection()):
            self.skip(objection)
        if self.machine.state is not StepStatus.PENDING:
            return None
        self.attempt.renew_lease()  # Nothing else can have failed a guard of a step that is still pending.
        return self.attempt.lock.next_change()

    def enter_observers(self) -> ExitStack:
        stack = ExitStack()
        for observer in self.attempt.observers:
            try:
                stack.enter_context(observer.around(self.view))
            except Exception as error:
                log.warning("The observer %s failed with %s.", type(observer).__name__, type(error).__name__)
        return stack

    def watch(self, seconds: float = inf, limit: str = "timeout") -> None:
        """Arms the earlier of this limit and the step's timeout. Past the run's deadline, the run's own timer acts."""
        when, timeout_at = self.attempt.clock.now() + seconds, self.started_at + self.spec.timeout
        if timeout_at <= when:
            when, limit = timeout_at, "timeout"
        self.arm(when if when < self.attempt.machine.deadline else inf, limit)

    def hand_over(self, awaitable: Any) -> None:
        self.spec.returns.saw_awaitable()
        self.reply.set()

    # Streaming

    def outlives_call(self, value: Any) -> bool:
        return is_stream(value, self.spec.kind)

    def serve(self, value: Any, backend: Backend, *, detached: bool) -> Any:
        if self.source is None:
            self.source = StreamSource(
                *(value, self, self.spec, self.output, self.watch, self._keep_text),
                first_chunk_left=self.spec.first_chunk - (self.attempt.clock.now() - self.started_at),
                in_callers_task=not detached,
            )
        return self.source.serve(backend, detached=detached)

    def _keep_text(self, text: str) -> None:
        self.output.add_text(text)
        if self.attempt.observers:
            tell(self.attempt.observers, "streamed", self.view, text)

    def heard(self, text: str) -> None:
        """A chunk of a stream that its function reads by itself."""
        if self.running:
            self.watch(self.spec.idle, "idle")
            if text:
                self._keep_text(text)

    def drop_parked(self) -> None:
        if self.source is None or self.source.stays_with_consumer:
            return super().drop_parked()
        loop = self.attempt.places.loop_for(self.caller_backend)
        return loop.spawn(partial(self._shut_unserved, self.source, loop))

    async def _shut_unserved(self, source: StreamSource, loop: Backend) -> None:
        try:
            await source.shut(Refused(), loop)
        finally:
            self.exit(None, Refused())

    # Waiting for an answer

    @property
    def can_be_paused(self) -> bool:
        """It only waits for other steps, and to stop it now would leave nothing in doubt."""
        return self.delegates and self.spec.kind is not _WRITE

    def ask(self, question: Question) -> Signal:
        """The signal is set by an answer, and by whatever rules one out."""
        answered = Signal()
        self.question, self.answer = question, None
        if not self.interrupted and self.fire("ask"):
            self._answered = answered
            self._register.question_changed(self, is_open=True)
        else:
            answered.set()
        return answered

    def take_answer(self, answer: Answer) -> bool:
        if self.interrupted or not self.fire("answer", Actor.CALLER):
            return False
        self.answer = answer
        self._close_question()
        return True

    def _close_question(self) -> None:
        if self._answered is not None:
            self._register.question_changed(self, is_open=False)
            answered, self._answered = self._answered, None
            answered.set()

    # Stopping

    def skip(self, error: BaseException | None = None) -> None:
        """Closes a step whose function has not been called."""
        if not self.machine.started and self.fire("skip", error=None if error is None else type(error)):
            self.raises = error
            # Code calls the write again as it did before. A model goes by its history, so its refusals aren't replayed.
            if isinstance(error, ToolNotAllowed) and self.spec.kind is _WRITE and self.tool_call is None:
                for phases in self.attempt.all_phases:
                    phases.note_refusal(self.name)
            self.close()

    def drain(self) -> None:
        """The run has stopped gracefully."""
        if not self.machine.started:
            self.skip()
        elif self.machine.state is StepStatus.AWAITING_INPUT:
            self.interrupt(patience=self.attempt.grace / 2)

    def halt(self) -> None:
        """The run has stopped hard."""
        self.skip()
        self.interrupt()
        if not self.caller_backend.is_loop:  # No cancel can reach a sync caller, so it is woken to be refused.
            self.reply.set()

    def mark_left(self) -> None:
        self.left = True
        super().mark_left()

    def orphan(self) -> None:
        self.mark_left()
        if not self.closed:
            self.skip()
            self.carry_on_alone()

    def carry_on_alone(self) -> None:
        self.interrupt(patience=inf if self.attempt.unwinding else self.time_to_unwind())

    def give_up(self) -> None:
        """Closes the step, at whatever stage it is."""
        self.abandon()

    def interrupt(self, why: Interruption = Interruption.CANCEL, patience: float = inf) -> None:
        super().interrupt(why, patience)
        self._close_question()
        if self.source is not None:
            self.source.wake()

    def hang_up(self, scope: Scope) -> None:
        hang_up(scope, Refused, also_asleep=self.spec.kind is not _WRITE)

    # Ending

    def conclude(self) -> None:
        error = self.error
        if self.interrupted is Interruption.TIME_OUT:
            self.fire("time_out")
            self.raises = StepTimedOut(self.timed_out_message(), self.limit)
        elif error is None and self.state is TaskState.ENDED:
            self.fire("succeed")
        elif self.interrupted or self.refused or not isinstance(error, Exception):
            self.fire("cancel")
            self.raises = None if self.interrupted or self.attempt.machine.stop_reason else error
        else:
            self.fire("fail", error=type(error))
            self.raises = error
        self.close()

    def timed_out_message(self) -> str:
        return f"{self.name} timed out: its {self.limit} limit is {getattr(self.spec, self.limit):g} s."

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        self.call = self.caller_task = None
        self.ended_at = self.attempt.clock.now()
        if self._answered is not None:
            self._close_question()
        if self.machine.state is not _SUCCEEDED:
            self.mark_undelivered()
        elif self.spec.kind is _MODEL and self.source is None:
            self.output.read_usage(self.result, reply_usage)
        elif self.spec.kind is StepKind.READ:
            for phases in self.attempt.all_phases:
                phases.read_succeeded(self.name, self.result)
        self.reply.set()
        self._register.step_closed(self)

    def mark_delivered(self) -> None:
        """Its caller has got its result or its error."""
        if self.raises is not None:
            self.parent.got_error(self.raises)
        if self.receipts and self.tool_call is not None:
            self.tool_call.received(self.receipts)
        super().mark_delivered()

    def record(self) -> StepRecord:
        machine, source, pieces = self.machine, self.source, self.output.pieces
        return StepRecord(
            id=self.id,
            name=self.name,
            kind=self.spec.kind,
            status=StepStatus(machine.state),
            effect_status=machine.effect_status,
            idempotency_key=self.key,
            seconds=self.ended_at - self.started_at if machine.started and machine.state not in OPEN_STATUSES else 0.0,
            usage=self.output.usage,
            replayed=machine.last_trigger == "replay",
            late=self.state is TaskState.ENDED_LATE,
            incomplete=not source.complete if source else bool(pieces) and machine.state is not _SUCCEEDED,
            result=self.result,
            error=self.error if isinstance(self.error, Exception) else self.raises,
            text="".join(pieces) if source or pieces else None,
        )


def _mismatch(table: Definition, spec: Spec) -> str | None:
    """How a tool differs from what the table says of it, which its diagram and its proofs rest on."""
    name, writes = spec.name, spec.kind is _WRITE
    if spec.on_uncertain == "tell" and name in table.firing_tools:
        return f'has a row on {name}, whose on_uncertain="tell" never lets it know. Drop one of the two.'
    if not writes and name in table.writes:
        return f"lists {name} in writes, but it is declared a read. Correct one of the two."
    if writes and table.writes and name in table.tool_names and name not in table.writes:
        return f"doesn't list {name} in writes, but it is one. Add it there, or declare it a read."
    return None
