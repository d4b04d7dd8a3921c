"""A run's own phases: what they allow and offer, and each move, whoever or whatever fires it.

Invariants:
- A move is made and journalled at once, and is stored by the run's next commit. No step starts before that commit.
- A write's move is in the commit of its result. If its run can't store that, the write stays open in the stored
  position, and the next run that finds it confirmed makes the move.
- While a write is open, no move is made that could lead to a phase which allows it again. `check` relies on this.

Who wins a race between two runs of a conversation: the first to commit. The other's move is dropped.

Methods are called under the run's lock, unless they are async. So are the user's guards.
"""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from agentfsm.concurrency.backends import Backend
from agentfsm.concurrency.clock import Timer
from agentfsm.machine.definition import Actor, Definition, Row
from agentfsm.machine.effects import UNRESOLVED, Effect
from agentfsm.machine.engine import Edge, Machine, TransitionRefused
from agentfsm.machine.facts import Facts
from agentfsm.machine.offer import Offer
from agentfsm.machine.position import Move, OpenWrite, Position, Replay, waits_for
from agentfsm.machine.run import WORKING
from agentfsm.machine.step import EffectStatus
from agentfsm.machine.validation import nearest
from agentfsm.runtime.base.errors import ToolNotAllowed
from agentfsm.runtime.base.position import Change, Edit, OpenEffects
from agentfsm.runtime.base.stored_phases import PhasedRun, StoredPhases
from agentfsm.store.protocol import Store

_MOST_REFUSALS = 16
"""How many refused writes a move remembers."""


class Phases(StoredPhases):
    _timer: Timer | None = None
    _tools_seen: set[str] | None = None

    def __init__(
        self, attempt: PhasedRun, definition: Definition, start: str | None, store: Store, conversation: str | None
    ) -> None:
        super().__init__(attempt, definition, start, store, conversation)
        self._machine = Machine(definition)
        self._refused: list[str] = []
        """The writes that were refused since the last move."""
        self._sending: set[str] = set()
        """The keys of the open writes that this attempt has in flight."""
        self._deferred: list[tuple[str, Any]] = []
        """The reads that have succeeded while a write was open, with their results."""

    # Ending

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

    # What they allow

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
            self._timer = attempt.call_at(attempt.clock.now() + min(waits), self._on_the_clock)

    def _on_the_clock(self) -> None:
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

    # What other runs and people have done

    def _committed(self, effects: OpenEffects) -> None:
        """Another run, or a person, may have settled an open write or moved the phase."""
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
