"""The ledger's decision: what becomes of a call, given the earlier writes in its scope.

While all goes well, every write is sent. A write that gave no answer holds its scope until it is settled. A write that
happened, but whose result the agent may have lost, is told to the next call in its scope instead of sending that call.

Order comes from a conversation's `Timeline`. A clock decides only what has lapsed.
"""

from collections.abc import Callable, Sequence
from enum import StrEnum
from typing import Any, NamedTuple

from attrs import frozen

from agentfsm.machine.effects import UNRESOLVED, Effect
from agentfsm.machine.step import EffectStatus

LAPSE = 24 * 3600.0
"""Seconds after which a settled write stops mattering to runs that begin then. An uncertain one never does."""

FOR_EVER = 1e10
"""The seconds of `once=True`: over three hundred years, and still a number that JSON can hold."""

LATEST = 5
"""How many writes an `AlreadyApplied` describes, and how many sends a timeline remembers for it."""


class Send(NamedTuple):
    sequence: int
    tool_name: str
    subject: Any


@frozen
class Timeline:
    """Numbers the sends and the completed runs of a conversation. A run without a conversation has its own."""

    id: str
    sequence: int = 0
    sends: tuple[Send, ...] = ()
    """The latest few."""

    @staticmethod
    def id_of(conversation: str | None, run_id: str) -> str:
        return f"run:{run_id}" if conversation is None else f"conversation:{conversation}"

    def after_send(self, tool_name: str, subject: Any) -> Timeline:
        sends = (*self.sends[1 - LATEST :], Send(self.sequence + 1, tool_name, subject))
        return Timeline(self.id, self.sequence + 1, sends)

    def after_completion(self) -> Timeline:
        return Timeline(self.id, self.sequence + 1, self.sends)

    def sent_after(self, effect: Effect) -> list[Send]:
        return [send for send in self.sends if send.sequence > effect.sequence]


class Reader(NamedTuple):
    """A root run, as the ledger sees it. A resume is the same reader as the run's first attempt."""

    run_id: str
    began: int
    """Its conversation's sequence when it first began."""
    began_at: float

    @staticmethod
    def beginning_at(now: float) -> Reader:
        """Any run that has yet to begin."""
        return Reader("", 2**62, now)


def is_lost(effect: Effect, reader: Reader) -> bool:
    """Whether a new attempt of this run may lack the result of a write that has happened."""
    return effect.status is EffectStatus.CONFIRMED and reader.run_id not in effect.kept_by and _is_news(effect, reader)


def has_reusable_key(effect: Effect, reader: Reader) -> bool:
    return effect.status is EffectStatus.NOT_APPLIED and _is_news(effect, reader)


def _is_news(effect: Effect, reader: Reader) -> bool:
    if effect.cleared is not None and effect.cleared <= reader.began:
        return False
    return effect.run_id == reader.run_id or reader.began_at - effect.updated_at < LAPSE


def bars_another(effect: Effect, now: float) -> bool:
    """Whether it is the one write that `once` allows."""
    return effect.status is EffectStatus.CONFIRMED and bool(effect.once) and now - effect.updated_at < effect.once


def is_needed(effect: Effect, readers: Sequence[Reader], now: float) -> bool:
    """Whether a store must keep the entry, for these runs or for one that begins later in its conversation."""
    if effect.status in UNRESOLVED or bars_another(effect, now):
        return True
    if effect.conversation is not None:
        readers = (*readers, Reader.beginning_at(now))
    return any(is_lost(effect, reader) or has_reusable_key(effect, reader) for reader in readers)


class Action(StrEnum):
    WAIT = "wait"
    RECONCILE = "reconcile"
    REPLAY = "replay"
    TELL = "tell"
    SEND = "send"


class Earlier(NamedTuple):
    """An earlier write in the scope, with what is true of it for the new call."""

    effect: Effect
    lost: bool = False
    same: bool = False
    fresh: bool = False


class Rule(NamedTuple):
    earlier: str
    consequence: str
    action: Action
    matches: Callable[[Earlier], bool]


RULES = (
    Rule(
        "in flight, unless its caller is in this attempt and still waiting",
        "waits, then checks again",
        Action.WAIT,
        lambda earlier: earlier.effect.status is EffectStatus.IN_FLIGHT,
    ),
    Rule(
        "uncertain",
        "has it reconciled first, or the run stops",
        Action.RECONCILE,
        lambda earlier: earlier.effect.status is EffectStatus.UNCERTAIN,
    ),
    Rule(
        "lost, the call is the same, and the write is fresh",
        "gets its result, once, as `replayed`",
        Action.REPLAY,
        lambda earlier: earlier.lost and earlier.same and earlier.fresh,
    ),
    Rule("lost", "gets `AlreadyApplied`", Action.TELL, lambda earlier: earlier.lost),
)


def decide(earlier_writes: Sequence[Earlier]) -> tuple[Action, Earlier | None]:
    """The first rule that any of the writes matches, and the first write that matches it."""
    for rule in RULES if earlier_writes else ():
        for earlier in earlier_writes:
            if rule.matches(earlier):
                return rule.action, earlier
    return Action.SEND, None


def rules_as_markdown() -> str:
    rows = [(rule.earlier, rule.consequence) for rule in RULES]
    rows = [("An earlier write is", "The new call"), ("---", "---"), *rows, ("anything else, or none", "is sent")]
    return "".join(f"| {earlier} | {consequence} |\n" for earlier, consequence in rows)
