"""What an attempt knows of the earlier writes in one scope, indexed so that their number costs a call nothing.

Invariants:
- Each entry in the store is read once, but for the unresolved ones, which are read again at each check.
- For the writes that this attempt holds or has confirmed, this view is ahead of the store, and the store is ignored.
- A confirmed write is in `_lost` for as long as some call of this attempt could lack its result.

Methods are called under the run's lock.
"""

from collections.abc import Callable, Iterable, Iterator
from enum import Enum, auto
from itertools import islice
from typing import Any, NamedTuple

from attrs import define

from agentfsm.machine.effects import UNRESOLVED, Effect
from agentfsm.machine.ledger import Earlier, Reader, Timeline, bars_another, has_reusable_key, is_lost
from agentfsm.machine.step import EffectStatus
from agentfsm.runtime.writes.identity import Identity

NO_RESULT = sentinel("NO_RESULT")


class Loss(Enum):
    """How a result was lost, which says for which calls it is."""

    ALTOGETHER = auto()
    BY_A_FRAMEWORK = auto()
    """Only for calls through an integration."""
    PERHAPS = auto()
    """Its caller on another thread may have given up. It is told, and never replayed."""


@define(eq=False)
class Lost:
    effect: Effect
    how: Loss = Loss.ALTOGETHER
    result: Any = NO_RESULT
    """The very object, if this attempt has had it."""


class Asker(NamedTuple):
    """A call, as the view needs to know it."""

    identity: Identity
    through_integration: bool
    answered: Callable[[Effect], bool] | None
    takes_a_value: bool
    """A stored result can stand for what it returns, which a stream's can't."""
    around: frozenset[str | None]
    """The keys of the writes that it is nested in."""


class ScopeView:
    def __init__(self, reader: Reader, timeline_id: str, *, once: bool) -> None:
        self._reader, self._timeline_id, self._once = reader, timeline_id, once
        self._read_up_to = 0
        self._own: set[str] = set()
        self._sent: set[str] = set()
        self._confirmed: set[str] = set()
        self._unresolved: dict[str, Effect] = {}
        self._unattended: dict[str, tuple[Effect, bool]] = {}
        """This attempt's writes in flight whose callers may not be waiting, and whether each holds the whole scope."""
        self._ruled_out: dict[str, Effect] = {}
        """By the digest of their arguments."""
        self._lost: dict[str, dict[str, Lost]] = {}
        """By the digest of their arguments, and then by key."""
        self._untold: dict[str, Lost] = {}
        """Those of the lost that stop any call, and not only one with their arguments."""
        self._for_the_same_call: set[str] = set()
        """The keys of those that have answered a call with their arguments on another object, and await their own."""
        self._barring: Lost | None = None
        self.known: set[str] = set()
        """The lost writes that the agent has been told of, or has in its history."""
        self.asked_again: set[str] = set()

    # Reading the store

    def unread(self) -> tuple[dict[str, int], list[str]]:
        """The bounds for `effects_in`, and the keys of the entries to read again."""
        if self._once:  # Its entries come from many timelines, so their places can't be compared.
            return {"sent_after": 0, "cleared_after": 0}, list(self._unresolved)
        return {"sent_after": self._read_up_to, "cleared_after": self._reader.began}, list(self._unresolved)

    def absorb(self, effects: Iterable[Effect], now: float) -> None:
        for effect in effects:
            self._read_up_to = max(self._read_up_to, effect.sequence)
            if effect.idempotency_key not in self._own:
                self.note(effect, now)

    def note(self, effect: Effect, now: float, result: Any = NO_RESULT, *, awaited: bool = False) -> None:
        """An entry's latest status. `awaited` says that its result is on the way to its own caller."""
        key = effect.idempotency_key
        self._own.discard(key)
        self._unattended.pop(key, None)
        self._unresolved.pop(key, None)
        for digest in (effect.digest, effect.digest_after or ""):
            if digest in self._ruled_out and self._ruled_out[digest].idempotency_key == key:
                del self._ruled_out[digest]
        if effect.status is EffectStatus.COMPENSATED:
            self._forget_undone(effect)
        elif key in self._confirmed:
            return
        elif effect.status in UNRESOLVED:
            self._unresolved[key] = effect
        elif has_reusable_key(effect, self._reader):
            self._ruled_out[effect.digest] = self._ruled_out[effect.digest_after or effect.digest] = effect
        elif effect.status is EffectStatus.CONFIRMED:
            self._confirmed.add(key)
            if bars_another(effect, now):
                self._barring = Lost(effect, result=result)
            elif not awaited and self.is_ours(effect) and is_lost(effect, self._reader):
                self.lose(Lost(effect, result=result))

    def forget(self, key: str) -> None:
        """The store has dropped an entry that was unresolved, so it has been settled and matters to no run."""
        self._unresolved.pop(key, None)

    def _forget_undone(self, effect: Effect) -> None:
        self.remove(effect)
        if self._barring is not None and self._barring.effect.idempotency_key == effect.idempotency_key:
            self._barring = None

    # This attempt's own writes

    def hold(self, effect: Effect, *, to_send: bool) -> None:
        key = effect.idempotency_key
        self.note(effect, 0.0)
        self._unresolved.pop(key, None)
        self._own.add(key)
        if to_send:
            self._sent.add(key)
            self._read_up_to = max(self._read_up_to, effect.sequence)
        if self._once or not to_send:
            self.leave_unattended(effect)

    def leave_unattended(self, effect: Effect, *, whole_scope: bool = True) -> None:
        if whole_scope or effect.idempotency_key not in self._unattended:
            self._unattended[effect.idempotency_key] = effect, whole_scope

    def lose(self, lost: Lost, *, whole_scope: bool = True) -> None:
        key = lost.effect.idempotency_key
        self._lost.setdefault(lost.effect.digest, {})[key] = lost
        self.known.discard(key)
        self._for_the_same_call.discard(key)
        if whole_scope:
            self._untold[key] = lost

    def remove(self, effect: Effect) -> None:
        """It is no longer lost for this attempt."""
        self.asked_again.add(effect.idempotency_key)
        self._untold.pop(effect.idempotency_key, None)
        same_arguments = self._lost.get(effect.digest, {})
        if same_arguments.pop(effect.idempotency_key, None) and not same_arguments:
            del self._lost[effect.digest]

    def acknowledge(self, told: Iterable[Lost]) -> None:
        """From now on each of these stops only a call with its own arguments."""
        for lost in told:
            if self._untold.get(lost.effect.idempotency_key) is lost:
                del self._untold[lost.effect.idempotency_key]

    def keep_for_the_same_call(self, effect: Effect) -> None:
        self._for_the_same_call.add(effect.idempotency_key)

    # What a call meets

    def earlier_writes(self, asker: Asker, timeline: Timeline, now: float) -> list[Earlier]:
        """For each of the ledger's rules, the first write that matches it, if any does."""
        digest = asker.identity.digest
        unresolved = [effect for effect, whole in self._unattended.values() if whole or effect.digest == digest]
        unresolved += self._unresolved.values()
        earlier = [Earlier(effect) for effect in unresolved if effect.idempotency_key not in asker.around]
        if self._barring is not None and bars_another(self._barring.effect, now):
            same = self.is_ours(self._barring.effect) and self._can_replay(self._barring, asker)
            return [*earlier, Earlier(self._barring.effect, lost=True, same=same, fresh=True)]
        if self._lost:
            exact = (self._judged(lost, asker, timeline) for lost in self._with_arguments_of(asker))
            earlier += islice((each for each in exact if each.same and each.fresh), 1)
            for some in (self._with_arguments_of(asker), self._lost_for(asker, self._untold)):
                earlier += [Earlier(lost.effect, lost=True) for lost in islice(some, 1)]
        return earlier

    def _with_arguments_of(self, asker: Asker) -> Iterator[Lost]:
        return self._lost_for(asker, self._lost.get(asker.identity.digest, {}))

    def _lost_for(self, asker: Asker, candidates: dict[str, Lost]) -> Iterator[Lost]:
        for key, lost in candidates.items():
            if asker.answered is not None and asker.answered(lost.effect):
                self.known.add(key)
                self.asked_again.add(key)
            elif key in self._for_the_same_call and not asker.identity.is_same(lost.effect):
                continue
            elif asker.through_integration or lost.how is not Loss.BY_A_FRAMEWORK:
                yield lost

    def _judged(self, lost: Lost, asker: Asker, timeline: Timeline) -> Earlier:
        effect, run_id = lost.effect, self._reader.run_id
        # A resume is assumed to take the same path, so what followed its own writes will follow them again.
        resumed = run_id in effect.given_to or (effect.run_id == run_id and effect.idempotency_key not in self._sent)
        return Earlier(effect, True, self._can_replay(lost, asker), resumed or not timeline.sent_after(effect))

    def _can_replay(self, lost: Lost, asker: Asker) -> bool:
        effect = lost.effect
        has_result = lost.result is not NO_RESULT or effect.result is not None
        # Format 1 recorded neither function nor target. A resume takes the same path, so its own writes need neither.
        migrated_own = not effect.function and effect.run_id == self._reader.run_id
        same = asker.identity.is_same(effect) or (migrated_own and effect.digest == asker.identity.digest)
        return has_result and asker.takes_a_value and lost.how is not Loss.PERHAPS and same

    def is_ours(self, effect: Effect) -> bool:
        """Whether it was made in this conversation or this run. Only under `once` can it have been made elsewhere."""
        return Timeline.id_of(effect.conversation, effect.run_id) == self._timeline_id

    def find(self, effect: Effect) -> Lost:
        """The lost write that `earlier_writes` has given this effect for."""
        if self.is_barred_by(effect):
            assert self._barring is not None
            return self._barring
        return self._lost[effect.digest][effect.idempotency_key]

    def is_barred_by(self, effect: Effect) -> bool:
        return self._barring is not None and self._barring.effect is effect

    def untold_for(self, asker: Asker) -> list[Lost]:
        return list(self._lost_for(asker, self._untold))

    def reusable_key(self, asker: Asker) -> str | None:
        effect = self._ruled_out.get(asker.identity.digest)
        return effect.idempotency_key if effect is not None and asker.identity.may_settle(effect) else None
