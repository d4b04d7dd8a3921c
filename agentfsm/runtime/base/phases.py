"""A run's own phases: what they allow and offer, and each move, whoever or whatever fires it.

Invariants:
- A move is made and journalled at once, and is stored by the run's next commit. No step starts before that commit.
- A write's move is in the commit of its result. If its run can't store that, the write stays open in the stored
  position, and the next run that finds it confirmed makes the move.
- While a write is open, no move is made that could lead to a phase which allows it again. `check` relies on this.

Who wins a race between two runs of a conversation: the first to commit. The other's move is dropped.

Methods are called under the run's lock, unless they are async. So are the user's guards.
"""

from __future__ import annotations

import hashlib
import json
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

from attrs import evolve

from agentfsm.concurrency.backends import Backend
from agentfsm.concurrency.clock import Clock, Timer
from agentfsm.concurrency.lock import RunLock, Signal
from agentfsm.machine.definition import Actor, Definition, Row
from agentfsm.machine.effects import UNRESOLVED, Effect
from agentfsm.machine.engine import Edge, Machine, TransitionRefused
from agentfsm.machine.facts import Facts
from agentfsm.machine.ledger import Timeline
from agentfsm.machine.offer import Offer
from agentfsm.machine.position import Move, OpenWrite, Position, Replay, waits_for
from agentfsm.machine.run import WORKING
from agentfsm.machine.step import EffectStatus
from agentfsm.machine.validation import nearest
from agentfsm.runtime.base.errors import ToolNotAllowed
from agentfsm.runtime.base.journal import Journal, JournalledRun
from agentfsm.runtime.base.position import Change, Edit, OpenEffects, Place, Session, TrackedPosition
from agentfsm.store.operations import NotResumable
from agentfsm.store.protocol import Store

_MOST_REFUSALS = 16
"""How many refused writes a move remembers."""


class PhasedRun(JournalledRun, Protocol):
    """The attempt whose phases these are."""

    lock: RunLock
    clock: Clock
    journal: Journal
    ended: Signal
    unwinding: Signal | None

    @property
    def root(self) -> PhasedRun: ...

    def notice_deadline(self) -> None: ...

    def call_at(self, when: float, action: Callable[[], object]) -> Timer: ...

    def fail(self, error: BaseException) -> None: ...

    def keep_error(self, error: BaseException) -> None: ...

    def report(self, message: str) -> None: ...

    def revise_outcome(self) -> None: ...


class Phases:
    _timer: Timer | None = None
    _resuming = False
    _store_error: Exception | None = None
    _tools_seen: set[str] | None = None

    def __init__(
        self, attempt: PhasedRun, definition: Definition, start: str | None, store: Store, conversation: str | None
    ) -> None:
        self.definition = definition
        self._attempt, self._start = attempt, start
        self._machine = Machine(definition)
        self._is_shared = definition.lasts == "conversation" and conversation is not None
        place = Place(Timeline.id_of(conversation if self._is_shared else None, attempt.id), definition.name)
        is_stored = self._is_shared or (store.keeps_runs and attempt.root is attempt)
        first = Position(phase=str(definition.initial), entered_at=time.time())
        self.position = TrackedPosition(first, place if is_stored else None, store, attempt.lock, self._catch_up)
        self.position.change(self._begin)
        self._trail_name = _trail_name(attempt.id, None)
        self._replay = Replay()
        self._refused: list[str] = []
        """The writes that were refused since the last move."""
        self._sending: set[str] = set()
        """The keys of the open writes that this attempt has in flight."""
        self._deferred: list[tuple[str, Any]] = []
        """The reads that have succeeded while a write was open, with their results."""

    @property
    def phase(self) -> str:
        if self._is_shared and self.position.session is None:
            self.position.look()
            self._check_phase()
        phase = self.position.current.phase
        return self.definition.state_named(phase) if phase in self.definition.states else phase

    def _now(self) -> float:
        session = self.position.session
        return time.time() if session is None else session.store_time()

    # Beginning and ending

    def _begin(self, stored: Position) -> Position:
        if self._resuming:
            return stored
        if stored.finished or not self._is_shared:
            return Position(phase=self._start or str(self.definition.initial), entered_at=self._now())
        return stored if self._start is None else stored.started_in(self._start, self._now())

    def resume(self, last_known: str | None) -> None:
        """`last_known` is the phase in the run's own row, which is all that a run stored in format 1 has."""
        self._resuming = True
        self.position.look(Position(phase=last_known or str(self.definition.initial), entered_at=time.time()))
        self._check_phase()

    def _check_phase(self) -> None:
        if (phase := self.position.current.phase) not in self.definition.states:
            raise NotResumable(
                f"The store has the phase {phase!r}, which {self.definition.name!r} doesn't have. "
                "Put it back in the table, or start a new run with phase=."
            )

    @property
    def _has_a_past(self) -> bool:
        """Whether the store may know more of its position than the run does."""
        return self._is_shared or self._resuming

    def attach(self, session: Session) -> None:
        """The run is starting."""
        self.position.attach(session)
        if not self._has_a_past:
            self.position.change(partial(evolve, entered_at=self._now()))

    def open(self, checkpoint: str | None, then: Callable[[], None]) -> None:
        """Calls `then` once the stored position is known, and has caught up with the writes settled meanwhile."""

        def opened() -> None:
            if self._resuming and self.position.current.trail_of == self._trail_name:
                self._replay = Replay(self.position.current.trail)
            self._ring()
            then()

        self._trail_name = _trail_name(self._attempt.id, checkpoint)
        if self._has_a_past or self.position.has_unsaved_move:
            self._commit().then(opened)
        else:
            opened()

    def checkpointed(self, text: str) -> None:
        old, new, ahead = self._trail_name, _trail_name(self._attempt.id, text), self._replay.ahead
        if new != old:
            self._trail_name, self._replay = new, Replay(ahead)
            self.position.change(lambda position: position.after_checkpoint(old, new, ahead))

    def note_tools(self, names: Iterable[str]) -> None:
        """A run may have several agents, so a tool is missing only if none of them has had it by the end."""
        self._tools_seen = {*(self._tools_seen or ()), *names}

    def close(self, *, completed: bool) -> None:
        self._arm()
        if completed and self._is_shared:
            self.position.change(lambda position: position.after_completion(self.definition.final))
        if (seen := self._tools_seen) is not None:
            for tool in (tool for tool in self.definition.tool_names if tool not in seen):
                self._attempt.report(f"The phases name the tool {tool!r}, which the agent lacks.{nearest(tool, seen)}")

    # What it allows

    def objection(self, tool: str, *, write: bool, sending: bool) -> ToolNotAllowed | None:
        """Until a write is `sending`, it may yet be replayed, or be judged in the phase that follows an open write."""
        position = self.position.current
        if write and position.open_writes and not sending:
            return None
        phases = (position.phase, *(() if sending else self._replay.phases))
        allowed = any(self.definition.allows(phase, tool, write=write) for phase in phases)
        return None if allowed else self.refusal(tool, position.phase)

    def refusal(self, tool: str, phase: str) -> ToolNotAllowed:
        listed = self.definition.tools.get(phase)
        allowed = "no writes" if listed is None else ", ".join(listed) or "no tools"
        return ToolNotAllowed(f"{tool} was not called: the phase {phase!r} allows {allowed}.")

    def replayed_refusal(self, write: str) -> ToolNotAllowed | None:
        phase = self._replay.take_refusal(write)
        return None if phase is None else self.refusal(write, phase)

    def note_refusal(self, write: str) -> None:
        self._refused = [*self._refused, write][-_MOST_REFUSALS:]

    def offer(self) -> Offer:
        """For the next model call, so a limit that it will meet counts already. This moves nothing."""
        phase, due = self.phase, self._due(before_a_turn=not self._attempt.machine.models)
        offer = Offer.of(self.definition, phase if due is None else str(due.dest))
        for move in self._replay.ahead:
            offer = offer.widened_by(Offer.of(self.definition, move.source))
        return offer

    # Moves by hand

    async def fire(self, trigger: str, facts: Any, by: Actor, backend: Backend) -> str:
        """Returns the new phase once it is stored. A model's trigger waits for the writes that the run has open."""
        attempt = self._attempt
        if by is Actor.MODEL and not backend.blocks_a_loop:
            await self._wait_while(lambda: bool(self._sending), backend)
        if self._has_a_past:  # Another run may have moved it.
            with attempt.lock:
                fresh = self._commit()
            await self._wait_for(fresh, backend)
        while True:
            with attempt.lock:
                attempt.notice_deadline()
                if (state := attempt.machine.state) not in WORKING:
                    raise TransitionRefused(f"{trigger!r} is refused: the run is {state}.", ("working",))
                if by is not Actor.CALLER and (replayed := self._replay.next_by_hand(trigger)):
                    self._come_to(replayed)
                    return self.definition.state_named(replayed.dest)
                self.apply_limits()
                edge = self._chosen(trigger, facts, by)
                change, self._replay = self._move(edge, by_caller=by is Actor.CALLER), Replay()
                stored = self._commit()
            await self._wait_for(stored, backend)
            if change.took_effect:
                return self.definition.state_named(str(edge.dest))

    def _chosen(self, trigger: str, facts: Any, by: Actor) -> Edge:
        self._machine.restore(source := self.position.current.phase)
        edge = self._machine.edge(source, self._machine.fire(trigger, facts, by=by))
        for write in self.position.current.open_writes if edge.dest != source else ():
            if self.definition.may_come_to_allow(str(edge.dest), write.tool):
                raise TransitionRefused(
                    f"{trigger!r} is refused: {write.tool} is still open, and could be allowed again after "
                    f"{str(edge.dest)!r}. Fire it once that write is settled."
                )
        return edge

    def _come_to(self, move: Move) -> None:
        self._replay.come_to(move)
        self._refused = []

    def _move(self, edge: Edge, tool: str | None = None, *, by_caller: bool = False) -> Change:
        move, now, known = self._as_move(edge, tool), self._now(), self.position.current.open_writes
        trail = None if by_caller else self._trail_name
        return self._change(lambda position: position.after_move(move, now, trail, known), edge)

    def _as_move(self, edge: Edge, tool: str | None) -> Move:
        refused, self._refused = tuple(self._refused), []
        return Move(str(edge.source), str(edge.row.trigger), str(edge.dest), tool, refused)

    def _change(self, edit: Edit, edge: Edge | None) -> Change:
        change = self.position.change(edit, is_a_move=edge is not None)
        self._attempt.journal.note(self._attempt, edge)
        self._attempt.revise_outcome()
        self._arm()
        return change

    # Limits

    def _first_of(self, phase: str, rows: list[Row], result: Any = None) -> Edge | None:
        self._machine.restore(phase)
        return self._machine.take_first(rows, Facts(result=result))

    def _due(self, *, before_a_turn: bool) -> Edge | None:
        position = self.position.current
        turns, seconds = position.turns if before_a_turn else 0, self._now() - position.entered_at
        rows = [row for row in self.definition.timed_rows(position.phase) if row.is_due(turns, seconds)]
        return self._first_of(position.phase, rows) if rows and not position.open_writes else None

    def apply_limits(self, *, before_a_turn: bool = False) -> None:
        with self._failing_the_run():
            if self._attempt.machine.state in WORKING and (edge := self._due(before_a_turn=before_a_turn)):
                self._move(edge)
                self._commit()

    def count_turn(self) -> None:
        phase = self.position.current.phase
        if any(row.after_turns for row in self.definition.timed_rows(phase)):
            self.position.change(partial(Position.after_turn, phase=phase))

    def _arm(self) -> None:
        """Sets the timer for the phase's next limit in seconds, if the run is still going."""
        attempt, position = self._attempt, self.position.current
        if self._timer is not None:
            self._timer.cancel()
        lasted = self._now() - position.entered_at
        limits = (row.after for row in self.definition.timed_rows(position.phase) if row.after)
        waits = [limit - lasted for limit in limits if limit > lasted]
        if waits and self.position.session is not None and attempt.machine.stop_reason is None:
            self._timer = attempt.call_at(attempt.clock.now() + min(waits), self._ring)

    def _ring(self) -> None:
        self.apply_limits()
        self._arm()

    # Tools that succeed

    def read_succeeded(self, tool: str, result: Any) -> None:
        if tool not in self.definition.firing_tools:
            return
        replayed = self._replay.next_on(tool)
        if replayed is None and self.position.current.open_writes:
            self._deferred.append((tool, result))
            return
        with self._failing_the_run():
            phase = self.position.current.phase if replayed is None else replayed.source
            edge = self._first_of(phase, self.definition.rows_on(phase, tool), result)
            if edge is not None and replayed is not None:
                self._come_to(replayed)
            elif edge is not None:
                self._move(edge, tool)
                self._commit()

    def write_intended(self, key: str, tool: str, phase: str) -> None:
        """Its intent is being stored, in a transaction that has found the run in `phase`."""
        if self.definition.rows_on(phase, tool):
            self._sending.add(key)
            self.position.change(partial(Position.after_intent, write=OpenWrite(key, tool)))

    def write_withdrawn(self, key: str) -> None:
        """It has not happened, and no longer can."""
        self._sending.discard(key)
        if waits_for([self.position.current], key):
            self.position.change(partial(Position.without_write, key=key))
            self._after_the_hold()

    def write_settled(self, effect: Effect, result: Any) -> None:
        """It has its verdict, or is left uncertain. The commit that stores that will store its move."""
        key, tool = effect.idempotency_key, effect.tool_name
        self._sending.discard(key)
        if effect.status is EffectStatus.CONFIRMED:
            self._write_succeeded(key, tool, result)
        elif effect.status not in UNRESOLVED:
            self.write_withdrawn(key)

    def write_recalled(self, effect: Effect, result: Any) -> None:
        """A call has been given the result of an earlier write, or has been told of it."""
        if effect.tool_name in self.definition.firing_tools:
            if replayed := self._replay.next_on(effect.tool_name):
                self._come_to(replayed)
            self._write_succeeded(effect.idempotency_key, effect.tool_name, result)
            self._commit()

    def _write_succeeded(self, key: str, tool: str, result: Any) -> None:
        position, now, trail = self.position.current, self._now(), self._trail_name
        if (tool in self.definition.firing_tools or waits_for([position], key)) and key not in position.counted:
            with self._failing_the_run():
                edge = self._first_of(position.phase, self.definition.rows_on(position.phase, tool), result)
                move = None if edge is None else self._as_move(edge, tool)
                self._change(lambda stored: stored.after_write(key, position.phase, move, now, trail), edge)
                self._after_the_hold()

    def _after_the_hold(self) -> None:
        deferred, self._deferred = self._deferred, []
        for tool, result in deferred:
            self.read_succeeded(tool, result)

    @contextmanager
    def _failing_the_run(self) -> Iterator[None]:
        """For a move that nobody has called for, so that a guard's error has nowhere to go but the run's end."""
        try:
            yield
        except Exception as error:
            self._attempt.fail(error)
            self._attempt.keep_error(error)

    # The store

    def _catch_up(self, effects: OpenEffects) -> None:
        """Follows each commit. Another run, or a person, may have settled an open write or moved the phase."""
        with self._failing_the_run():
            self._check_phase()
            if self.position.current.trail_of != self._trail_name:
                self._replay = Replay()
            for key, effect in effects.items():
                if effect is not None and effect.status not in UNRESOLVED and key not in self._sending:
                    self.write_settled(effect, json.loads(effect.result or "null", object_hook=Facts))
                elif effect is None:  # Its intent was never stored.
                    self.write_withdrawn(key)
            if self.position.has_unsaved_move:
                self._commit()
            self._arm()
        self._attempt.lock.changed()

    def _commit(self) -> Signal:
        """The signal is set under the lock. A new run's moves before its start wait for its first commit instead."""
        attempt, done = self._attempt, Signal()

        def committed(error: Exception | None) -> None:
            if error is not None:
                self._store_error = error
                attempt.root.fail(error)
            done.set()
            attempt.lock.changed()

        if (self._has_a_past or self.position.session is not None) and not attempt.root.ended.done:
            self.position.commit(committed)
        else:
            done.set()
        return done

    async def _wait_for(self, commit: Signal, backend: Backend) -> None:
        await self._wait_while(lambda: not commit.done, backend)
        if self._store_error is not None:
            raise self._store_error

    async def wait_until_stored(self, backend: Backend) -> None:
        await self._wait_while(lambda: self.position.has_unsaved_move, backend)

    async def _wait_while(self, holds: Callable[[], bool], backend: Backend) -> None:
        """A hard stop ends the wait. The run's last commit then stores what is left."""
        while True:
            with self._attempt.lock:
                if not holds() or self._attempt.unwinding:
                    return
                change = self._attempt.lock.next_change()
            await backend.wait(change)


def _trail_name(run_id: str, checkpoint: str | None) -> str:
    return hashlib.sha256(json.dumps([run_id, checkpoint]).encode()).hexdigest()[:16]
