"""One attempt at a run: it starts the agent, passes each stop on to its steps and children, and gives the outcome.

Methods are called under the run's lock, unless they are async or say otherwise.
"""

from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from typing import Any, cast

from agentfsm.concurrency.backends import THREAD, Backend
from agentfsm.concurrency.clock import Timer
from agentfsm.machine.definition import Actor
from agentfsm.machine.records import Outcome
from agentfsm.machine.run import RunState
from agentfsm.runtime.base.core import AttemptCore
from agentfsm.runtime.base.environment import ENVIRONMENT, OBSERVERS
from agentfsm.runtime.base.journal import tell
from agentfsm.runtime.base.limits import Budget, ThreadChoice
from agentfsm.runtime.base.task import DetachedTask
from agentfsm.runtime.lifecycle import strays
from agentfsm.runtime.lifecycle.agent import Agent
from agentfsm.runtime.lifecycle.cleanups import Cleanups
from agentfsm.runtime.lifecycle.shutdown import Shutdown
from agentfsm.runtime.persistence.session import StoreSession
from agentfsm.runtime.steps.questions import Questions
from agentfsm.runtime.steps.register import StepRegister
from agentfsm.runtime.steps.step import Step
from agentfsm.runtime.writes.ledger import Ledger
from agentfsm.store.protocol import Store

NO_VALUE = sentinel("NO_VALUE")


def attempt_of(task: DetachedTask) -> Attempt:
    return cast(Attempt, task.attempt)


class Attempt(AttemptCore):
    parent: Attempt | None
    root: Attempt
    agent: Agent | None = None
    inherited_stop = False
    """A child that was stopped by its parent's stop, and not by one of its own."""
    _shutdown: Shutdown | None = None
    _drain_timer: Timer | None = None
    _stop_value: Any = NO_VALUE
    _stopped_by: Step | None = None
    _ended_at = 0.0
    _history: list[Any] | None = None
    _outcome: Outcome | None = None
    # Only a root's are used.
    _ledger: Ledger | None = None
    _listening_since: int | None = None

    def __init__(
        self,
        run: Any,
        run_id: str,
        caller: DetachedTask | None,
        *,
        seconds: float,
        max_turns: float,
        grace: float,
        pause_after: float,
        budget: Budget | None,
        thread: ThreadChoice,
        store: Store | None,
        conversation: str | None,
    ) -> None:
        """A child has its parent's clock, observers, grace, store and conversation, whatever is given here."""
        parent = None if caller is None else attempt_of(caller)
        if parent is None:
            environment = ENVIRONMENT.get()
            clock, observers = environment.clock, (*OBSERVERS, *environment.observers)
            store = environment.store if store is None else store
        else:
            clock, observers, grace = parent.clock, parent.observers, parent.grace
            store, conversation = parent.store, parent.conversation
        super().__init__(
            *(run, run_id, parent),
            clock=clock,
            observers=observers,
            max_turns=max_turns,
            grace=grace,
            budget=budget,
            thread=thread,
        )
        self.caller = caller
        self.seconds = seconds
        self._pause_after = pause_after
        self.store: Store = store
        self.conversation: str | None = conversation
        self.steps: StepRegister = StepRegister(self, parent.steps if parent else None)
        self.cleanups = Cleanups(self)

    @property
    def children(self) -> list[Attempt]:
        return [cast(Attempt, child.attempt) for child in self.steps.children]

    # The store

    def ledger(self) -> Ledger:
        """The root's. It is made on first use, since a run with no write and no store never needs one."""
        if self.root is not self:
            return self.root.ledger()
        if self._ledger is None:
            with self.lock:
                if self._ledger is None:
                    session = StoreSession(self, self.store, self.conversation)
                    questions = Questions(self, session, self.steps.all_open, self._pause_after)
                    self._ledger = Ledger(self, session, questions)
                    self.steps.watch_turns(self._ledger)
        return self._ledger

    @property
    def session(self) -> StoreSession | None:
        return None if self._ledger is None else self._ledger.session

    def renew_lease(self) -> None:
        self.ledger().session.flush_soon()

    # Starting

    def start(self, call: partial[Any], caller: Backend) -> None:
        """Called outside the lock, in the caller's task. It returns at once, and the run ends by itself."""
        with self.lock:
            if self.agent is not None:
                raise RuntimeError(
                    f"Run {self.id} has already been executed. Make a new Run, or continue with Run.resume."
                )
            self.agent = Agent(self, self.caller, call, context := copy_context(), caller)
            self.places.called_from(caller)
            self.cleanups.run_in(context)
            self.start_clock(self.seconds)
            if self.phases is not None:
                self.phases.attach(self.ledger().session)
            if self.observers:
                context.run(tell, self.observers, "run_started", self.run)
            if self.parent is None:
                self._listening_since = strays.begin_listening()
            if self.parent is None and (self.store.keeps_runs or self.conversation is not None):
                self.ledger().session.open(self._open_phases)
            else:
                self._open_phases()
            if self.machine.state is RunState.STOPPING:  # It was cancelled before its start.
                self.on_halt()
            self.advance()

    def _open_phases(self) -> None:
        if self.phases is None:
            self._launch()
        else:
            self.phases.open(self.ledger().session.restored, self._launch)

    def _launch(self) -> None:
        is_wanted = self.agent is not None and self.machine.stop_reason is None
        if is_wanted and (self.parent is None or self.parent._admit_child(self)):
            cast(Agent, self.agent).start()

    # Children

    def _admit_child(self, child: Attempt) -> bool:
        """A child run counts as one open tool. One that must wait is launched again when it may be worth it."""
        caller, agent = child.caller, child.agent
        assert caller is not None and agent is not None
        if not caller.interrupted and self.fire("start_tool", Actor.AGENT):
            self.steps.add_child(child.steps)
            caller.adopt(agent)
            return True
        waits = THREAD if child.places.caller.is_loop else child.places.caller
        if not caller.interrupted and (change := self.steps.obstacle(caller, waits, model=False)):
            change.then(partial(self.lock.post, child._launch))
        elif not caller.interrupted and (refusal := self.steps.limit_refusal(agent.name)):
            child.fail(refusal)
        else:
            child._inherit_stop()
        return False

    def _child_closed(self, child: Attempt) -> None:
        if child.steps not in self.steps.children:
            return
        if child.caller is not None and child.agent is not None:
            child.caller.disown(child.agent)
        unsettled = {effect.idempotency_key for effect in self.uncertain}  # A later call may have settled some.
        if any(effect.idempotency_key in unsettled for effect in child.uncertain):
            self.fire("uncertain_effect")
            self.end_lookup(known=False)
        # Not sooner: the doubt may begin this run's shutdown, which must still find the child open.
        self.steps.remove_child(child.steps)
        self.journal.note(self, self.machine.end_step(model=False))
        self.advance()

    def stop_children(self) -> None:
        for child in self.children:
            child._inherit_stop()

    def _inherit_stop(self) -> None:
        parent = self.parent
        assert parent is not None
        reason = parent.machine.stop_reason
        self.inherited_stop = self.inherited_stop or not self.unwinding
        if reason == "deadline":
            self.stop_hard(reason)
        elif reason is not None and parent.machine.state is RunState.DRAINING:
            self.stop_gracefully(reason, parent.limit)
        else:
            self.cancel(parent.cause)

    def abandon_children(self) -> None:
        for child in self.children:
            child.abandon()
            self._child_closed(child)

    # Stopping

    def stop(self, value: Any, by: Step | None) -> None:
        if self.machine.stop_reason is None:
            self._stop_value, self._stopped_by = value, by
            self.stop_gracefully("stop")

    def answer(self) -> Any:
        """What `execute` returns for a run that has completed."""
        if self._stop_value is not NO_VALUE:
            return self._stop_value
        source = self._stopped_by or self.agent
        return None if source is None else source.result

    def on_drain(self) -> None:
        self.steps.begin_draining([child.agent.waiter() for child in self.children if child.agent is not None])
        self.stop_children()
        self.advance()

    def on_halt(self) -> None:
        if self._shutdown is None and self.agent is not None:
            self._shutdown = shutdown = Shutdown(self, self.steps, self.agent, self.cleanups)
            self.unwinding = shutdown.unwinding
            shutdown.attempt("close" if self.machine.state is RunState.CLOSING else "stop")

    def abandon(self) -> None:
        """Gives up at once on whatever a stopping run is still waiting for."""
        if self._shutdown is not None:
            self._shutdown.attempt("abandon")

    def advance(self) -> None:
        if self._shutdown is not None:
            self._shutdown.attempt("advance")
        elif self.steps.drain is not None and self.agent is not None:
            self._advance_drain(self.agent)

    def _advance_drain(self, agent: Agent) -> None:
        """Once no step is open, the agent has `grace` to return."""
        if not agent.active:  # Nobody is left to read a stream, or to await what a sync step has returned.
            for step in [step for step in self.steps.open if step.source or not step.backend]:
                step.orphan()
        if self.machine.models or self.machine.tools:
            return
        if not agent.active:
            self.stop_hard("drained")
        elif self._drain_timer is None:
            self._drain_timer = self.call_at(self.clock.now() + self.grace, partial(self.stop_hard, "drained"))

    # Ending

    def settle(self, then: Callable[[], None]) -> None:
        for step in self.steps.all:
            step.skip()  # One may still wait to be admitted, as its caller has yet to wake.
        if self.machine.state is RunState.STOPPING:
            self.fire("quiesced")
        self.fire("settle")
        if self.phases is not None:
            self.phases.close(completed=self.machine.state is RunState.COMPLETED)
        if self._ledger is None:
            then()
        else:
            self._ledger.session.close(self._ledger.known(), then)

    def end(self) -> None:
        self._ended_at = self.clock.now()
        self.stop_clock()
        if self._drain_timer is not None:
            self._drain_timer.cancel()
        self.places.release()
        if self._listening_since is not None:
            for hint in strays.stop_listening(self._listening_since):
                self.add_hint(hint)
            self._warn_if_no_turn_was_counted()
        self.ended.set()
        if self.observers:
            tell(self.observers, "run_ended", self.run)
        self.lock.changed()
        if self.parent is not None:
            self.parent._child_closed(self)

    def _warn_if_no_turn_was_counted(self) -> None:
        had_its_chance = self.machine.stop_reason in ("finish", "stop", "deadline", "budget")
        if not self.machine.turns and self.meter.tool_calls and had_its_chance:
            self.warn("tools ran but no model step did, so max_turns counted nothing. Wrap it in fsm.model.")

    def keep_history(self, messages: list[Any] | None) -> None:
        self._history = messages
        self.revise_outcome()

    def outcome(self) -> Outcome:
        if self._outcome is None:
            machine, session = self.machine, self.session
            resumable = session is not None and session.resumable
            assert machine.stop_reason is not None
            self._outcome = Outcome(
                run_id=self.id,
                state=RunState(machine.state),
                stop_reason=machine.stop_reason,
                limit=self.limit if machine.stop_reason == "budget" else None,
                phase=None if self.phases is None else self.phases.phase,
                steps=tuple([step.record() for step in self.steps.all]),
                uncertain=self.uncertain,
                not_asked_again=() if self._ledger is None else self._ledger.not_asked_again(),
                questions=self.ledger().questions.unanswered if resumable else (),
                still_running=self.still_running(),
                turns=machine.turns,
                usage=self.meter.usage,
                seconds=self._ended_at - self.began_at,
                resumable=resumable,
                resumes_from=None if session is None else session.resumes_from,
                stored=session is None or session.stored,
                hints=self.hints,
                history=self._history,
                cause=self.cause,
                error=self.error,
            )
        return self._outcome

    def revise_outcome(self) -> None:
        self._outcome = None
        if self.parent is not None:
            self.parent.revise_outcome()
