"""What one attempt knows of its writes, which the store can't: which of them its agent has seen.

Methods are called inside the gate.
"""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING, Any, NamedTuple

from agentfsm.machine.effects import Call, Effect
from agentfsm.machine.step import EffectStatus
from agentfsm.runtime.targets import Likeness, Targets

if TYPE_CHECKING:
    from agentfsm.runtime.execution import Execution
    from agentfsm.runtime.step import Step
    from agentfsm.runtime.work import Work
    from agentfsm.runtime.write import Write


class _Sighting(NamedTuple):
    after: int
    """Steps with a higher number were called after it."""
    by: Write


class Ledger:
    def __init__(self, root: Execution) -> None:
        self._root = root
        self.calls: dict[Step, None] = {}
        """The writes that are open, the oldest first."""
        self.holders: dict[str, Write] = {}
        """By key, until the caller has got the result or never will."""
        self.results: dict[str, Any] = {}
        """The very objects, for a replay within this attempt."""
        self.targets: dict[str, Targets] = {}
        """The objects that each write was made on, which its digest leaves out."""
        self._seen: dict[str, _Sighting] = {}
        self._told: dict[str, _Sighting] = {}
        self._received: dict[str, None] = {}
        self._final: list[str] = []

    def view(self, write: Write, effects: list[Effect], knows_until: float) -> Call:
        """The call as the decision needs to know it."""
        seen, siblings = set(), set()
        by_likeness = defaultdict[Likeness, set[str]](set)
        answered = write.tool_call and write.tool_call.answered
        for effect in effects:
            key = effect.idempotency_key
            sighting, holder = self._seen.get(key), self.holders.get(key)
            if write.targets is not None and effect.digest == write.digest and key in self.targets:
                by_likeness[self.targets[key].likeness(write.targets)].add(key)
            if sighting is not None:
                siblings.add(key)
                if sighting.after < write.number and not write.repeats(sighting.by):
                    seen.add(key)
            elif holder is not None:
                if holder.same_turn(write) and not holder.reconciling and not holder.left:
                    siblings.add(key)
            elif answered and effect.status is EffectStatus.CONFIRMED and answered(effect):
                seen.add(key)
        return Call(
            digest=write.digest,
            run_id=self._root.id,
            knows_until=knows_until,
            seen=seen,
            siblings=siblings,
            elsewhere=by_likeness[Likeness.DIFFERENT],
            perhaps_elsewhere=by_likeness[Likeness.UNSURE],
        )

    def let_go(self, write: Write) -> None:
        if write.key is not None and self.holders.get(write.key) is write:
            del self.holders[write.key]

    def received(self, key: str, write: Write) -> None:
        """A caller that was still waiting has got the result."""
        self._received[key] = None
        # A threaded caller can't tell that its framework has left, but the model call that follows shows it.
        if write.round == write.execution.rounds:
            self._seen[key] = _Sighting(self._root.steps_called, write)
        self.pass_up([key], write.parent)

    def told(self, key: str, write: Write) -> None:
        """A caller has got `AlreadyApplied`, which counts once the model has answered to it."""
        self._told.setdefault(key, _Sighting(self._root.steps_called, write))

    def model_returned(self, model: Step) -> None:
        for key, (after, write) in list(self._told.items()):
            if model.number > after and model.execution in write.execution.line:
                del self._told[key]
                self._received[key] = None
                self._seen[key] = _Sighting(self._root.steps_called, write)

    def pass_up(self, keys: list[str], receiver: Work | None) -> None:
        """The results of these writes have reached `receiver`, or were lost with the result of a step around them."""
        if receiver is None:
            for key in keys:
                self._seen.pop(key, None)
                self._received.pop(key, None)
        elif receiver is self._root.agent:
            self._final += keys
        elif receiver.wrote is None:
            receiver.wrote = keys
        else:
            receiver.wrote += keys

    def take_past(self) -> list[str]:
        """The keys that no call of this attempt, present or future, needs to read again."""
        oldest = next(iter(self.calls), None)
        past: list[str] = []
        later: list[str] = []
        for key in self._final:
            if (sighting := self._seen.get(key)) is not None:
                by = sighting.by
                repeatable = by.call_id is not None and by.round == by.execution.rounds
                (later if repeatable or (oldest and oldest.number <= sighting.after) else past).append(key)
        self._final = later
        return past

    def take_received(self) -> list[str]:
        """The keys that a checkpoint or the run's completion shows later attempts to have seen."""
        keys, self._received = list(self._received), {}
        return keys
