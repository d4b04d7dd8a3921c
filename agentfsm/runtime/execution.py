"""One attempt at a run: what is open in it, and what each stop does. Methods are called inside the gate."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextvars import Context
from functools import partial
from math import inf
from typing import TYPE_CHECKING, Any

from agentfsm.machine.effects import Effect
from agentfsm.machine.engine import Machine
from agentfsm.machine.records import Outcome
from agentfsm.machine.run import RunMachine, RunState
from agentfsm.machine.step import StepKind
from agentfsm.runtime.clock import Timer
from agentfsm.runtime.ending import Ending
from agentfsm.runtime.environment import ENVIRONMENT, OBSERVERS
from agentfsm.runtime.gate import Gate, Signal
from agentfsm.runtime.hosts import THREAD, Host, OwnLoop
from agentfsm.runtime.journal import Journal, Observer
from agentfsm.runtime.keeper import Keeper
from agentfsm.runtime.limits import Budget, Meter
from agentfsm.runtime.refusal import Drain
from agentfsm.runtime.step import Step
from agentfsm.runtime.work import Work
from agentfsm.store.protocol import Store

if TYPE_CHECKING:
    from agentfsm.runtime.agent import Agent
    from agentfsm.runtime.run import Run

_MODEL, _WRITE = StepKind.MODEL, StepKind.WRITE
NO_VALUE: Any = object()


class Execution:
    # Most runs never change these, so they cost a run nothing.
    agent: Agent | None = None
    host: Host = THREAD
    context: Context | None = None
    began_at = 0.0
    deadline_timer: Timer | None = None
    own_loop: OwnLoop | None = None
    phases: Machine | None = None
    phase_machines: tuple[Machine, ...] = ()
    """Its own and its ancestors', so that no child run gets round a phase."""
    budget: Budget | None = None
    budgeted: tuple[Execution, ...] = ()
    uncounted: Exception | None = None
    """After a dropped stream it fails the next step, since the agent may be on its way out with an error of its own."""
    children: tuple[Execution, ...] = ()
    writes = 0
    """How many are open, here and in its children."""
    rounds = 0
    """How many model calls the agent has begun, which leaves out those inside writes."""
    drain: Drain | None = None
    ending: Ending | None = None
    inherited_stop = False
    stop_for: Callable[[BaseException], str | None] | None = None
    """Set by an integration: the trigger that an error of its framework stands for, if the agent lets it escape."""
    stop_value: Any = NO_VALUE
    stopped_by: Work | None = None
    limit: str | None = None
    cause: Any = None
    error: BaseException | None = None
    cleanups: tuple[Callable[[], Any], ...] = ()
    stragglers: tuple[Work, ...] = ()
    uncertain: tuple[Effect, ...] = ()
    hints: tuple[str, ...] = ()
    _outcome: Outcome | None = None
    # Only a root has these.
    steps_called = 0
    step_prefix: str
    keeper: Keeper | None = None
    questions: tuple[Step, ...] = ()

    def __init__(
        self,
        run: Run,
        run_id: str,
        caller: Work | None,
        *,
        seconds: float,
        max_turns: float,
        grace: float,
        store: Store | None,
        conversation: str | None,
    ) -> None:
        self.run = run
        self.id = run_id
        self.caller = caller
        self.seconds = seconds
        parent = None if caller is None else caller.execution
        self.parent: Execution | None = parent
        self.meter = Meter()
        self.steps: list[Step] = []
        self.open: dict[Step, None] = {}
        self.ended = Signal()
        if parent is None:
            environment = ENVIRONMENT.get()
            self.root: Execution = self
            self.line: tuple[Execution, ...] = (self,)
            self.clock = environment.clock
            self.store = environment.store if store is None else store
            self.conversation = conversation
            self.grace = grace
            self.gate = Gate()
            self.journal = Journal(self.clock.now())
            self.observers: tuple[Observer, ...] = (*OBSERVERS, *environment.observers)
            self.step_prefix = f"{run_id}:"
        else:
            self.root, self.line = parent.root, (self, *parent.line)
            self.clock, self.store, self.conversation = parent.clock, parent.store, parent.conversation
            self.grace, self.gate, self.journal = parent.grace, parent.gate, parent.journal
            self.observers, self.phase_machines = parent.observers, parent.phase_machines
            self.budgeted = parent.budgeted
        self.machine: RunMachine = RunMachine(
            max_turns=max_turns, clock=self.clock.now, parent=parent.machine if parent else None
        )

    def fire(self, trigger: str) -> bool:
        return self.journal.note(self, self.machine.attempt(trigger))

    # Ending steps

    def step_closed(self, step: Step) -> None:
        if not step.admitted:
            return
        del self.open[step]
        kind, root = step.spec.kind, self.root
        if step.parent.nested:
            step.parent.nested.pop(step, None)
        if kind is _WRITE:
            for execution in self.line:
                execution.writes -= 1
        elif kind is _MODEL and root.keeper is not None and step.machine.state == "succeeded":
            root.keeper.ledger.model_returned(step)
        self.journal.note(self, self.machine.end_step(model=kind is _MODEL))
        if root.questions:
            root.retime()
        if self.machine.stop_reason is not None:
            for execution in self.line:
                execution.advance()

    def child_closed(self, child: Execution) -> None:
        if child not in self.children:
            return
        self.children = tuple(each for each in self.children if each is not child)
        if child.caller is not None and child.caller.nested and child.agent is not None:
            child.caller.nested.pop(child.agent, None)
        if child.uncertain:
            self.fire("uncertain_effect")
            self.end_lookup(known=False)
        self.journal.note(self, self.machine.end_step(model=False))
        self.advance()

    def all_open(self) -> Iterator[Step]:
        yield from self.open
        for child in self.children:
            yield from child.all_open()

    def retime(self) -> None:
        """A run doesn't work while all that it has open waits for an answer."""
        leaves = [step.machine.state == "awaiting_input" for step in self.all_open() if not step.delegates]
        self.meter.set_working(not leaves or not all(leaves), self.clock.now())
        for child in self.children:
            child.retime()

    # Writes

    def keep(self) -> Keeper:
        root = self.root
        if root.keeper is None:
            root.keeper = Keeper(root)
        return root.keeper

    def renew_lease(self) -> None:
        self.keep().flush_soon()

    def credit(self, work: Work, *, seen: bool) -> None:
        """The writes that were made inside `work` are seen only as far as its own result is."""
        if work.wrote:
            keys, work.wrote = work.wrote, None
            self.keep().ledger.pass_up(keys, work.parent if seen else None)

    def set_uncertain(self, effect: Effect, uncertain: bool) -> None:
        for execution in self.line:
            if uncertain or execution.uncertain:
                others = (each for each in execution.uncertain if each.idempotency_key != effect.idempotency_key)
                execution.uncertain = (*others, effect) if uncertain else tuple(others)
                execution.machine.unknown = len(execution.uncertain)

    def end_lookup(self, *, known: bool) -> None:
        edge = self.machine.end_lookup(known=known)
        self.machine.unknown = len(self.uncertain)
        if self.journal.note(self, edge) and not known:
            self.halt()

    # Stopping

    def stop_gracefully(self, trigger: str, limit: str | None = None) -> bool:
        self.notice_deadline()
        if not self.fire(trigger):
            return False
        self.limit = limit
        callers = [(step, step.caller_host, step.caller_task) for step in self.all_open()]
        agents = [child.agent for child in self.children if child.agent is not None]
        self.drain = Drain(self, [*callers, *((agent, agent.caller_host, agent.caller_task) for agent in agents)])
        for step in list(self.open):
            step.drain()
        for child in self.children:
            child.inherit_stop()
        self.advance()
        return True

    def cancel(self, cause: Any = None, resumable: bool = False) -> None:
        self.notice_deadline()
        if self.fire("cancel"):
            self.cause = cause
            self.machine.final = not resumable
            self.halt()

    def fail(self, error: BaseException) -> None:
        self.notice_deadline()
        if self.fire("fail"):
            self.error = error
            self.halt()

    def stop_hard(self, trigger: str) -> None:
        if self.fire(trigger):
            self.halt()

    def notice_deadline(self) -> None:
        """The clock decides, however late the timer is."""
        now = self.clock.now()
        for execution in reversed(self.line):
            if now >= execution.machine.deadline:
                execution.stop_hard("deadline")

    def inherit_stop(self) -> None:
        parent = self.parent
        assert parent is not None
        reason = parent.machine.stop_reason
        self.inherited_stop = self.inherited_stop or not self.ending
        if reason == "deadline":
            self.stop_hard(reason)
        elif reason is not None and parent.machine.state == "draining":
            self.stop_gracefully(reason, parent.limit)
        else:
            self.cancel(parent.cause)

    def halt(self) -> None:
        """The run has entered `stopping` or `closing`."""
        if self.ending is None and self.agent is not None:
            self.ending = Ending(self)
            self.ending.tell_steps()
        self.advance()

    def advance(self) -> None:
        """Takes each row towards the end that can be taken now."""
        if self.ending is not None:
            return self.ending.advance()
        drain, machine, agent = self.drain, self.machine, self.agent
        if drain is None or agent is None:
            return None
        if not agent.active:
            for step in [step for step in self.open if step.pump is not None or (step.running and not step.host)]:
                step.orphan()
        if machine.models or machine.tools:
            return None
        if not agent.active or drain.overdue:
            self.stop_hard("drained")
        elif not drain.timed:
            drain.timed = True
            self.call_at(self.clock.now() + self.grace, self._drain_overdue)
        return None

    def _drain_overdue(self) -> None:
        assert self.drain is not None
        self.drain.overdue = True
        self.advance()

    # The outcome

    def outcome(self) -> Outcome:
        if self._outcome is None:
            machine, keeper, ending = self.machine, self.keeper, self.ending
            assert machine.stop_reason is not None and ending is not None
            self._outcome = Outcome(
                run_id=self.id,
                state=RunState(machine.state),
                stop_reason=machine.stop_reason,
                limit=self.limit if machine.stop_reason == "budget" else None,
                phase=self.run.phase,
                steps=tuple([step.record() for step in self.steps]),
                uncertain=self.uncertain,
                still_running=tuple([work.name for work in self.stragglers if work.running]),
                turns=machine.turns,
                usage=self.meter.usage,
                seconds=ending.ended_at - self.began_at,
                resumable=keeper is not None and keeper.resumable,
                stored=keeper is None or keeper.stored,
                hints=self.hints,
                cause=self.cause,
                error=self.error,
            )
        return self._outcome

    def revise_outcome(self) -> None:
        for execution in self.line:
            execution._outcome = None

    # Time and loops

    def call_at(self, when: float, action: Callable[[], object]) -> Timer:
        return self.clock.call_at(when, partial(self.gate.post, action))

    async def pause(self, host: Host, seconds: float, *, until_stop: bool = False) -> None:
        """Called outside the gate."""
        until = self.clock.now() + seconds
        while self.clock.now() < until:
            over = Signal()
            with self.gate:
                if until_stop and self.machine.stop_reason is not None:
                    return
                if until_stop:
                    self.gate.next_change().then(over.set)
            timer = self.clock.call_at(until, over.set)
            try:
                await host.wait(over)
            finally:
                timer.cancel()

    def loop(self) -> Host:
        """Where async code runs that sync code has reached."""
        return self.host if self.host.is_loop else self.spare_loop()

    def spare_loop(self) -> Host:
        if self.ended.done:  # Nobody is left to release it.
            return OwnLoop(for_one_task=True)
        if self.own_loop is None:
            self.own_loop = OwnLoop()
        return self.own_loop

    def start_clock(self) -> None:
        now = self.began_at = self.meter.working_since = self.clock.now()
        outer = inf if self.parent is None else self.parent.machine.deadline
        self.machine.deadline = min(now + self.seconds, outer)
        if self.machine.deadline < outer:
            self.deadline_timer = self.call_at(self.machine.deadline, self.notice_deadline)
