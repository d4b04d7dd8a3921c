"""An attempt's steps: which are open, which await an answer, and whether a new one may start, must wait or is skipped.

Invariant: the run's machine counts as open exactly the steps in `open`, and one tool for each child in `children`.

Methods are called under the run's lock.
"""

from collections.abc import Iterator
from typing import Protocol

from agentfsm.concurrency.backends import Backend
from agentfsm.concurrency.lock import Signal
from agentfsm.machine.definition import Actor
from agentfsm.machine.run import RunState, turns_left
from agentfsm.machine.step import StepKind, StepStatus
from agentfsm.runtime.base.core import AttemptCore
from agentfsm.runtime.base.errors import LimitMet
from agentfsm.runtime.base.task import DetachedTask, Errand
from agentfsm.runtime.steps.drain import Drain, Waiter
from agentfsm.runtime.steps.step import Step
from agentfsm.runtime.steps.view import StepView

_MODEL, _WRITE, _AGENT = StepKind.MODEL, StepKind.WRITE, Actor.AGENT
_MOST_LATE_WRITES = 100
"""How many writes that are called after the end an outcome lists. A stray task may call them for ever."""


class TurnWatcher(Protocol):
    def model_began(self, model: Step) -> None: ...

    def model_returned(self, model: Step) -> None: ...


class StepRegister:
    children: tuple[StepRegister, ...] = ()
    """Those of the child runs that are open."""
    writes = 0
    """How many writes are open, here and in the children."""
    drain: Drain | None = None
    _uncounted: Exception | None = None
    """It fails the next step, not the dropped stream that caused it: the agent may be leaving with its own error."""
    _late_writes = 0
    _views: dict[Step, StepView] | None = None
    # Only a root's are used.
    questions: tuple[Step, ...] = ()
    _turn_watcher: TurnWatcher | None = None

    def __init__(self, attempt: AttemptCore, parent: StepRegister | None) -> None:
        self.attempt = attempt
        self.root: StepRegister = self if parent is None else parent.root
        self.self_and_ancestors: tuple[StepRegister, ...] = (self, *(parent.self_and_ancestors if parent else ()))
        self.all: list[Step] = []
        self.open: dict[Step, None] = {}

    def watch_turns(self, watcher: TurnWatcher) -> None:
        self._turn_watcher = watcher

    def all_open(self) -> Iterator[Step]:
        yield from self.open
        for child in self.children:
            yield from child.all_open()

    def view_of(self, step: Step) -> StepView:
        if self._views is None:
            self._views = {}
        return self._views.get(step) or self._views.setdefault(step, StepView(step, self.all))

    # Admission

    def ask_to_start(self, step: Step) -> Signal | None:
        step.take_number()
        if not self.attempt.ended.done:
            self.all.append(step)
        elif step.spec.kind is _WRITE and self._late_writes < _MOST_LATE_WRITES:
            self._late_writes += 1
            self.all.append(step)
            self.attempt.revise_outcome()
        if self.attempt.all_phases:
            step.meet_phases()
        return self.admit(step)

    def admit(self, step: Step) -> Signal | None:
        """Opens the step or skips it. If it must wait instead, this returns when to ask again."""
        attempt, caller, model = self.attempt, step.parent, step.spec.kind is _MODEL
        if step.closed or caller.interrupted:
            step.skip()
            return None
        if attempt.all_phases and attempt.has_unsaved_move and attempt.machine.stop_reason is None:
            return attempt.lock.next_change()
        # A step that could not start anyway uses up no turn and no tool call.
        if step.machine.preconditions and attempt.machine.stop_reason is None and (objection := step.objection()):
            attempt.notice_deadline()
            step.skip(None if attempt.machine.stop_reason else objection)
            return None
        if attempt.budgeted:
            for each in self.self_and_ancestors:
                each._fail_if_uncounted()
        if not attempt.fire("start_model" if model else "start_tool", _AGENT) and not self._start_closing_call(step):
            return self._hold_back(step)
        self.open[step] = None
        caller.adopt(step)
        if not model:
            for each in self.self_and_ancestors:
                each._count_tool(step)
            return None
        for phases in attempt.all_phases:
            phases.count_turn()
        if self.root._turn_watcher is not None:
            self.root._turn_watcher.model_began(step)
        return None

    def _count_tool(self, step: Step) -> None:
        self.attempt.meter.count_tool_call()
        self.writes += step.spec.kind is _WRITE

    def _fail_if_uncounted(self) -> None:
        if self._uncounted is not None:
            self.attempt.fail(self._uncounted)

    def _hold_back(self, step: Step) -> Signal | None:
        change = self.obstacle(step.parent, step.caller_backend, model=step.spec.kind is _MODEL)
        if change is None:
            step.skip(self.limit_refusal(step.name))
        elif step.caller_backend.blocks_a_loop and any(each.needs_a_loop for each in self.all_open()):
            step.skip(step.would_block())
        return None if step.closed else change

    def obstacle(self, caller: DetachedTask, backend: Backend, *, model: bool) -> Signal | None:
        """Acts on the guard that has refused a start. If the refusal may pass, this returns when to ask again."""
        attempt = self.attempt
        attempt.notice_deadline()
        if attempt.machine.stop_reason is not None:
            return None
        if attempt.machine.state is RunState.RECONCILING:
            waits_for_itself = any(isinstance(task, Errand) and task.parent is None for task in caller.lineage())
            return None if waits_for_itself else attempt.lock.next_change()
        limited, limit = self._limit_reached(model=model)
        if limited is None or (model and self._may_close(caller)):
            attempt.renew_lease()
            return attempt.lock.next_change()
        limited.attempt.meet_limit(limit)
        if limited.owes_closing_answer:
            return None
        # Steps that were admitted within the limit get to start.
        if not backend.blocks_a_loop and any(step.machine.state is StepStatus.PENDING for step in limited.all_open()):
            return attempt.lock.next_change()
        limited.attempt.stop_at_limit(limit)
        return None

    def _limit_reached(self, *, model: bool) -> tuple[StepRegister | None, str | None]:
        """The outermost run that has no room for the step, with its budget's limit unless that is `max_turns`."""
        over_budget, limit = self.attempt.budget_reached(not model) or (None, None)
        for each in reversed(self.self_and_ancestors):
            if each is self and self.attempt.machine.limit_met:
                return self, self.attempt.limit
            if model and not turns_left(each.attempt.machine):
                return each, None
            if each.attempt is over_budget:
                return each, limit
        return None, None

    # The closing answer

    @property
    def owes_closing_answer(self) -> bool:
        machine = self.attempt.machine
        return machine.limit_met and machine.closing_call_left and machine.stop_reason is None

    def next_call_is_closing(self) -> bool:
        return self.attempt.machine.closing_call_left and self._limit_reached(model=True)[0] is self

    def _may_close(self, caller: DetachedTask) -> bool:
        """Only the agent's own model call can give its answer, and not one that a tool makes."""
        return not isinstance(caller, Step) and self.next_call_is_closing()

    def _start_closing_call(self, step: Step) -> bool:
        if step.spec.kind is not _MODEL or not self._may_close(step.parent):
            return False
        self.attempt.meet_limit(self._limit_reached(model=True)[1])
        return self.attempt.fire("start_closing_call", _AGENT)

    def limit_refusal(self, name: str) -> LimitMet | None:
        """For a step or a child run that was not admitted: an ordinary error, if a closing answer is to follow."""
        if self.attempt.machine.stop_reason is not None or not any(
            each.owes_closing_answer for each in self.self_and_ancestors
        ):
            return None
        return LimitMet(f"{name} was not called: the run has reached its limit. Answer with what you have.")

    # Children

    def add_child(self, child: StepRegister) -> None:
        self.children += (child,)

    def remove_child(self, child: StepRegister) -> None:
        self.children = tuple(each for each in self.children if each is not child)

    # Endings

    def step_closed(self, step: Step) -> None:
        attempt, kind = self.attempt, step.spec.kind
        if kind is _WRITE and step.raises is None and not step.left and step.machine.state is StepStatus.SKIPPED:
            self._report_if_stray(step)
        if step not in self.open:
            return
        if kind is _MODEL and step.machine.started:
            self._charge(step)
        del self.open[step]
        step.parent.disown(step)
        if kind is _WRITE:
            for each in self.self_and_ancestors:
                each._uncount_write()
        attempt.journal.note(attempt, attempt.machine.end_step(model=kind is _MODEL))
        self.retime()
        if attempt.machine.stop_reason is not None:
            for each in self.self_and_ancestors:
                each.attempt.advance()

    def _uncount_write(self) -> None:
        self.writes -= 1

    def _report_if_stray(self, write: Step) -> None:
        """Nobody awaits a write that was started in the background, so nobody would see its refusal."""
        if self.attempt.machine.stop_reason == "finish" or self.attempt.ended.done:
            self.attempt.report(f"{write.name} was not sent, as its run had ended. Await it before the agent returns.")

    def _charge(self, model: Step) -> None:
        succeeded = model.machine.state is StepStatus.SUCCEEDED
        for attempt, error in model.output.charge():
            if succeeded:
                attempt.fail(error)
            elif (
                model.source is not None and model.source.dropped
            ):  # Any other call that was cut short may go uncounted.
                next(each for each in self.self_and_ancestors if each.attempt is attempt)._note_uncounted(error)
        if succeeded and self.root._turn_watcher is not None:
            self.root._turn_watcher.model_returned(model)

    def _note_uncounted(self, error: Exception) -> None:
        self._uncounted = error

    def begin_draining(self, child_waiters: list[Waiter]) -> None:
        waiters = [Waiter(step, step.caller_backend, step.caller_task) for step in self.all_open()]
        self.drain = Drain(self.attempt, self.all_open, waiters + child_waiters)
        for step in list(self.open):
            step.drain()

    # Questions

    def question_changed(self, step: Step, *, is_open: bool) -> None:
        if self.root is not self:
            return self.root.question_changed(step, is_open=is_open)
        self.questions = (*self.questions, step) if is_open else tuple(s for s in self.questions if s is not step)
        return self._set_working()

    def retime(self) -> None:
        if self.root.questions:
            self.root._set_working()

    def _set_working(self) -> None:
        """A budget's time stands still while all that a run has open waits for an answer."""
        waiting = [step.machine.state is StepStatus.AWAITING_INPUT for step in self.all_open() if not step.delegates]
        self.attempt.meter.set_working(not waiting or not all(waiting), self.attempt.clock.now())
        for child in self.children:
            child._set_working()
