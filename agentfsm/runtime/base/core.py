"""The part of an attempt that every layer needs: its machine, its lock and journal, and the triggers that stop it.

Methods are called under the run's lock, unless they are async. A run and its children share that lock.

Who wins a race: the run's table decides, and the first reason wins. Each stop reads the clock before it fires, so a
deadline that has passed comes first, however late its timer is.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from math import inf
from typing import Any, Protocol

from agentfsm.concurrency.backends import Backend
from agentfsm.concurrency.clock import SYSTEM_CLOCK, Clock, Timer
from agentfsm.concurrency.lock import RunLock, Signal
from agentfsm.machine.definition import Actor
from agentfsm.machine.effects import Effect
from agentfsm.machine.run import Event, RunMachine
from agentfsm.machine.text import printable
from agentfsm.runtime.base.journal import Journal, Listener, log
from agentfsm.runtime.base.limits import Budget, Meter, ThreadChoice
from agentfsm.runtime.base.phases import Phases
from agentfsm.runtime.base.places import Places
from agentfsm.store.protocol import Spending

_RUNTIME = Actor.RUNTIME
_SIGNAL_POLL = 0.01
"""Seconds between looks at a run's `signal`. Asking is all that the four kinds of event have in common."""


class Straggler(Protocol):
    name: str

    @property
    def running(self) -> bool: ...

    @property
    def holds_up(self) -> object: ...


class AttemptCore(ABC):
    """Its abstract methods are all that the lower layers ask of the lifecycle."""

    # Past thirty attributes Python gives each instance a dictionary of its own, which is large and slower to read.
    __slots__ = (
        *("__dict__", "clock", "ended", "grace", "id", "journal", "lock", "machine", "meter", "observers", "parent"),
        *("places", "root", "run", "self_and_ancestors"),
    )

    # Most runs never change these, so they are class attributes that cost a run nothing.
    budget: Budget | None = None
    budgeted: tuple[AttemptCore, ...] = ()
    """This run and those around it, as far as they have budgets."""
    phases: Phases | None = None
    all_phases: tuple[Phases, ...] = ()
    """Its own phases and its ancestors', so that no child run gets round a phase."""
    unwinding: Signal | None = None
    """It exists once the run has stopped hard or its agent has returned, and is set when the agent may be unwound."""
    limit: str | None = None
    cause: Any = None
    error: BaseException | None = None
    uncertain: tuple[Effect, ...] = ()
    stragglers: tuple[Straggler, ...] = ()
    hints: tuple[str, ...] = ()
    began_at = 0.0
    _signalled: tuple[AttemptCore, ...] = ()
    """This run and those around it, as far as they have a `signal`, the outermost first."""
    _deadline_timer: Timer | None = None
    # Only a root's are used.
    steps_called = 0
    _attempt_number = 1

    def __init__(
        self,
        run: Any,
        run_id: str,
        parent: AttemptCore | None,
        *,
        clock: Clock,
        observers: tuple[Listener, ...],
        max_turns: float,
        grace: float,
        budget: Budget | None,
        thread: ThreadChoice,
    ) -> None:
        self.run = run
        """The public `Run`."""
        self.id = run_id
        self.parent = parent
        self.root: AttemptCore = self if parent is None else parent.root
        self.self_and_ancestors: tuple[AttemptCore, ...] = (self, *(parent.self_and_ancestors if parent else ()))
        self.clock = clock
        self.observers = observers
        self.grace = grace
        self.lock: RunLock = RunLock() if parent is None else parent.lock
        self.journal: Journal = Journal(self.lock, clock.now()) if parent is None else parent.journal
        self.places: Places = Places(thread, parent.places if parent else None)
        self.meter = Meter()
        if parent is not None:
            self.budgeted, self.all_phases, self._signalled = parent.budgeted, parent.all_phases, parent._signalled
        if budget is not None:
            self.budget, self.budgeted = budget, (self, *self.budgeted)
        self.ended = Signal()
        self.machine: RunMachine = RunMachine(
            max_turns=max_turns,
            clock=clock.now,
            parent=parent.machine if parent else None,
            limit_reached=self.budget_reached if self.budgeted else None,
        )

    @abstractmethod
    def on_drain(self) -> None:
        """The run has entered `draining`."""

    @abstractmethod
    def on_halt(self) -> None:
        """The run has entered `stopping` or `closing`."""

    @abstractmethod
    def advance(self) -> None:
        """Something has ended in a run that has stopped, so the next row towards the run's end may be open."""

    @abstractmethod
    def renew_lease(self) -> None:
        """A step is waiting for the lease."""

    @abstractmethod
    def revise_outcome(self) -> None:
        """Something has changed that an outcome shows, perhaps after the end."""

    def listen_to(self, signal: Event) -> None:
        self.machine.set_facts(signal=signal)
        self._signalled += (self,)

    def keep_to(self, phases: Phases) -> None:
        self.phases, self.all_phases = phases, (phases, *self.all_phases)

    @property
    def has_unsaved_move(self) -> bool:
        return any(phases.position.has_unsaved_move for phases in self.all_phases)

    def fire(self, trigger: str, by: Actor = _RUNTIME) -> bool:
        return self.journal.note(self, self.machine.attempt(trigger, None, by))

    def observe(self, observer: Listener) -> None:
        self.observers += (observer,)

    def next_step_number(self) -> int:
        self.steps_called += 1
        return self.steps_called

    def step_id(self, number: int) -> str:
        return f"{self.id}:{number}" if self._attempt_number == 1 else f"{self.id}:{self._attempt_number}.{number}"

    # Spending

    def budget_reached(self, tool: bool) -> tuple[AttemptCore, str] | None:
        """The outermost run whose budget has no room for one more step, with the name of that limit."""
        for attempt in reversed(self.budgeted):
            if attempt.budget and (limit := attempt.budget.reached(attempt.meter, self.clock.now(), tool=tool)):
                return attempt, limit
        return None

    def spending(self) -> Spending:
        meter = self.meter
        return Spending(
            turns=self.machine.turns,
            steps=self.steps_called,
            tool_calls=meter.tool_calls,
            seconds=meter.worked(self.clock.now()),
            tokens=meter.tokens,
            cost=meter.cost,
            usage=meter.usage,
        )

    def go_on_from(self, spent: Spending, attempt_number: int) -> None:
        self.meter.restore(spent)
        self.machine.set_facts(turns=spent.turns)
        self._attempt_number = attempt_number

    # Stopping

    def stop_gracefully(self, trigger: str, limit: str | None = None) -> None:
        self.notice_deadline()
        if self.fire(trigger, Actor.CALLER if trigger == "stop" else _RUNTIME):
            self.limit = limit
            self.on_drain()

    def meet_limit(self, limit: str | None) -> None:
        """The run goes on for its closing answer, if it has that left. `limit` is `None` for `max_turns`."""
        if self.fire("meet_limit"):
            self.limit = limit

    def stop_at_limit(self, limit: str | None) -> None:
        self.stop_gracefully("budget" if limit else "max_turns", limit)

    def cancel(self, cause: Any = None, resumable: bool = False) -> None:
        self.notice_deadline()
        self._cancel(cause, resumable)

    def _cancel(self, cause: Any, resumable: bool) -> None:
        if self.fire("cancel", Actor.CALLER):
            self.cause = cause
            self.machine.set_facts(final=not resumable)
            self.on_halt()

    def fail(self, error: BaseException) -> None:
        self.notice_deadline()
        if self.journal.note(self, self.machine.attempt("fail", None, _RUNTIME), error=type(error)):
            self.error = error
            self.on_halt()

    def stop_for(self, error: BaseException) -> None:
        """Stops for an error that the agent can't go on after. Ctrl-C is a cancel, and `execute` raises it."""
        if isinstance(error, KeyboardInterrupt):
            self.error = error
            self.cancel(error, resumable=True)
        else:
            self.fail(error)

    def stop_hard(self, trigger: str, by: Actor = _RUNTIME) -> None:
        if self.fire(trigger, by):
            self.on_halt()

    def keep_error(self, error: BaseException) -> None:
        """For an error that is no failure, as one that the stop has provoked. The outcome has the first."""
        self.error = self.error or error

    def notice_deadline(self) -> None:
        """And a `signal` that has been set."""
        now = self.clock.now()
        if now >= self.machine.deadline:  # No ancestor's deadline is earlier.
            for attempt in reversed(self.self_and_ancestors):
                if now >= attempt.machine.deadline:
                    attempt.stop_hard("deadline")
        for attempt in self._signalled:
            if (signal := attempt.machine.signal) is not None and signal.is_set():
                attempt._cancel(signal, resumable=False)

    # What the outcome will say

    def set_uncertain(self, effect: Effect, uncertain: bool) -> None:
        if uncertain or self.uncertain:
            others = (each for each in self.uncertain if each.idempotency_key != effect.idempotency_key)
            self.uncertain = (*others, effect) if uncertain else tuple(others)
            self.machine.set_facts(unknown=len(self.uncertain))
        if self.parent is not None:
            self.parent.set_uncertain(effect, uncertain)

    def end_lookup(self, *, known: bool) -> None:
        edge = self.machine.end_lookup(known=known)
        self.machine.set_facts(unknown=len(self.uncertain))
        if self.journal.note(self, edge) and not known:
            self.on_halt()

    def add_straggler(self, task: Straggler) -> None:
        self.stragglers += (task,)
        if self.parent is not None:
            self.parent.add_straggler(task)

    def still_running(self) -> tuple[str, ...]:
        """What would not stop, less what is only waiting for one of those in its own task or thread."""
        running = [task for task in self.stragglers if task.running]
        held_up = {task.holds_up for task in running}
        return tuple([task.name for task in running if task not in held_up])

    def add_hint(self, hint: str) -> None:
        if hint not in self.hints:
            self.hints += (hint,)
            self.revise_outcome()
        if self.parent is not None:
            self.parent.add_hint(hint)

    def warn(self, message: str) -> None:
        fields = {"run_id": self.id, "tool_name": None, "stop_reason": self.machine.stop_reason, "effect_status": None}
        log.warning("%s", printable(f"run {self.id}: {message}"), extra=fields)

    def report(self, message: str) -> None:
        """For something that the agent may never hear of: it goes into the outcome and into a warning."""
        if message not in self.hints:
            self.warn(message)
            self.add_hint(message)

    # Time

    def start_clock(self, seconds: float) -> None:
        now = self.began_at = self.clock.now()
        self.meter.set_working(True, now)
        outer = inf if self.parent is None else self.parent.machine.deadline
        self.machine.set_facts(deadline=min(now + seconds, outer))
        self._deadline_timer = self.call_at(now + seconds, self.notice_deadline)
        if self.machine.signal is not None:
            self._poll_signal_soon()

    def _poll_signal_soon(self) -> None:
        """In real time, since whoever sets the signal knows of no virtual clock."""
        SYSTEM_CLOCK.call_at(SYSTEM_CLOCK.now() + _SIGNAL_POLL, partial(self.lock.post, self._poll_signal))

    def _poll_signal(self) -> None:
        if self.unwinding is None:
            self.notice_deadline()
            self._poll_signal_soon()

    def stop_clock(self) -> None:
        if self._deadline_timer is not None:
            self._deadline_timer.cancel()

    def call_at(self, when: float, action: Callable[[], object]) -> Timer:
        """The action runs under the lock."""
        return self.clock.call_at(when, partial(self.lock.post, action))

    async def pause(self, backend: Backend, seconds: float, *, until_stop: bool = False) -> None:
        until = self.clock.now() + seconds
        while self.clock.now() < until:
            over = Signal()
            if until_stop:
                with self.lock:
                    if self.machine.stop_reason is not None:
                        return
                    self.lock.next_change().then(over.set)
            timer = self.clock.call_at(until, over.set)
            try:
                await backend.wait(over)
            finally:
                timer.cancel()
