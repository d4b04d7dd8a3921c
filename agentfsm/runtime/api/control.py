"""What a host may know of a run, and do to it, beyond what the run's user may. It is all safe from any thread."""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from functools import partial
from math import inf
from typing import Any, cast

from agentfsm.concurrency.backends import Backend
from agentfsm.machine.questions import Question
from agentfsm.machine.run import RunState
from agentfsm.runtime.api.run import Run
from agentfsm.runtime.lifecycle.agent import TriggerFor
from agentfsm.store.protocol import Store, Transaction


class RunControl:
    def __init__(self, run: Run) -> None:
        self._attempt = run._attempt

    @property
    def parent(self) -> Run | None:
        parent = self._attempt.parent
        return None if parent is None else cast(Run, parent.run)

    @property
    def root(self) -> Run:
        return cast(Run, self._attempt.root.run)

    @property
    def agent_name(self) -> str:
        agent = self._attempt.agent
        return "" if agent is None else agent.name

    @property
    def grace(self) -> float:
        return self._attempt.grace

    @property
    def store(self) -> Store:
        return self._attempt.store

    @property
    def stop_reason(self) -> str | None:
        return self._attempt.machine.stop_reason

    @property
    def lock(self) -> AbstractContextManager[None]:
        """The lock that observers are called under. Nothing about the run changes inside, so never wait there."""
        return self._attempt.lock

    def post(self, action: Callable[[], object]) -> None:
        """Runs `action` under the lock: at once, or from an observer as soon as the current row has been taken."""
        self._attempt.lock.post(action)

    # For integrations

    @property
    def model_triggers(self) -> tuple[str, ...]:
        """Each trigger that the model may fire in some phase. Pass a call of one to `run.choose`."""
        phases = self._attempt.phases
        return () if phases is None else phases.definition.model_triggers

    def note_tools(self, names: Collection[str]) -> None:
        """Says which tools the agent has, so that the outcome can report a name in the phases that it lacks."""
        with self._attempt.lock:
            for phases in self._attempt.all_phases:
                phases.note_tools(names)

    @property
    def earlier_questions(self) -> Sequence[Question]:
        """For a resume that has started: the questions that it will be given the answers to, if it asks them again."""
        session = self._attempt.root.session
        return () if session is None else session.earlier_questions

    def translate_errors(self, trigger_for: TriggerFor) -> None:
        """If the agent raises an error for which this returns a stop's trigger, the run ends with that reason."""
        if (agent := self._attempt.agent) is not None:
            agent.translate_errors(trigger_for)

    def loop_for(self, caller: Backend) -> Backend:
        """Where to run async code for a caller, which may be sync."""
        with self._attempt.lock:
            return self._attempt.places.loop_for(caller)

    def threads(self) -> Backend:
        """Where to run the user's sync code. These threads serve no other run."""
        with self._attempt.lock:
            return self._attempt.places.threads()

    def keep_history(self, messages: list[Any] | None) -> None:
        """Makes this list the outcome's `history`."""
        with self._attempt.lock:
            self._attempt.keep_history(messages)

    def keep_arguments(self, digest: str) -> None:
        """Before the start: has this digest of the agent's arguments stored with the run, as its `arguments`."""
        self._attempt.ledger().session.keep_arguments(digest)

    def store_answer(self, keep: Callable[[Transaction, Any], None]) -> None:
        """If the run completes, `keep` is given its answer inside the commit that stores its end."""
        attempt = self._attempt

        def with_ending(tx: Transaction) -> None:
            if attempt.machine.state is RunState.COMPLETED:
                keep(tx, attempt.answer())

        attempt.ledger().session.add_to_ending(with_ending)

    # For test tools

    def fail(self, error: BaseException) -> None:
        self.post(partial(self._attempt.fail, error))

    def reach_deadline(self) -> None:
        """Moves the deadline to now."""
        with self._attempt.lock:
            self._attempt.machine.set_facts(deadline=self._attempt.clock.now())
            self._attempt.notice_deadline()

    def hold_lease(self) -> None:
        """For a virtual clock that is about to jump: a lease is renewed in real time."""
        with self._attempt.lock:
            self._attempt.machine.set_facts(lease_until=inf)

    def crash(self) -> None:
        """Ends the run as a dead process would: with no lookup, compensation or cleanup."""
        with self._attempt.lock:
            attempts = [self._attempt]
            for attempt in attempts:
                attempt.cleanups.forget()
                attempts += attempt.children
            self._attempt.stop_hard("owner_lost")
            self._attempt.abandon()
