"""A write's entry in the ledger, and the one decision that keeps it from being sent twice."""

from __future__ import annotations

from collections.abc import Container, Iterable
from enum import StrEnum
from typing import Any

from attrs import field, frozen

from agentfsm.machine.step import EffectStatus

LAPSE = 24 * 3600.0
"""Seconds after which a settled write stops mattering to runs that begin then. An uncertain one never does."""

UNRESOLVED = (EffectStatus.IN_FLIGHT, EffectStatus.UNCERTAIN)


@frozen(kw_only=True)
class Effect:
    """One write, under one idempotency key. Times are Unix time on the store's clock."""

    idempotency_key: str
    tool_name: str
    subject: Any = field(default=None, hash=False)
    """What the write's `subject=` returned, as plain JSON data."""
    status: EffectStatus = EffectStatus.IN_FLIGHT
    run_id: str = field(default="", repr=False)
    """The root run that last sent it."""
    step_id: str = field(default="", repr=False)
    call_id: str | None = field(default=None, repr=False)
    """The model's id for the call, if an integration knew it. It finds the result in a history, and is no key."""
    conversation: str | None = field(default=None, repr=False)
    scope: str = field(default="", repr=False)
    """A digest of its conversation (else its root run), tool and subject."""
    digest: str = field(default="", repr=False)
    """A digest of its arguments."""
    holder: str | None = field(default=None, repr=False)
    """While it is in flight: the root run that is sending or reconciling it."""
    version: int = field(default=0, repr=False)
    """Counts its holders, so that an old holder's verdict can't overwrite a newer one's."""
    sent_at: float = field(default=0.0, repr=False)
    """When the key was first used."""
    updated_at: float = field(default=0.0, repr=False)
    result: str | None = field(default=None, repr=False)
    """JSON text, or `None` if there is no stored value."""
    seen_by: str | None = field(default=None, repr=False)
    """The token of an attempt that has seen it. This only keeps that attempt's queries short."""
    seen_at: float | None = field(default=None, repr=False)
    """Runs that begin after this time, or resume from a later checkpoint, have seen it."""


@frozen
class Applied:
    """The verdict that a write happened, with the result that it would have returned."""

    result: Any = None


class NotApplied(Exception):
    """A write did not happen and no longer can. A lookup returns this, a write raises it, and the agent gets it."""

    def __str__(self) -> str:
        return super().__str__() or "The write was not applied. It is safe to call it again."


Verdict = Applied | NotApplied


class Action(StrEnum):
    """In order of precedence."""

    WAIT = "wait"
    RECONCILE = "reconcile"
    REPLAY = "replay"
    ALREADY_APPLIED = "already_applied"
    SEND_SAME_KEY = "send_same_key"
    SEND = "send"


@frozen(kw_only=True)
class Call:
    """A call that asks to write."""

    digest: str
    run_id: str | None = None
    """Its root run, whose own writes never lapse for it."""
    knows_until: float
    """Its run's start, or the checkpoint that it has resumed from. Its agent has not moved on from anything later."""
    seen: Container[str] = ()
    """Keys of the writes that this attempt had seen when the call was made."""
    siblings: Container[str] = ()
    """Keys of the writes of the same turn that are in flight, or whose results reach their callers."""
    elsewhere: Container[str] = ()
    """Keys of the writes that were made on another object, as by the same method of another instance."""
    perhaps_elsewhere: Container[str] = ()
    """The same, where that can't be told from a new client for the same service. It is neither sent nor replayed."""


def action_for(call: Call, effect: Effect) -> Action:
    """What one earlier write in the call's scope demands."""
    key = effect.idempotency_key
    identical = effect.digest == call.digest and key not in call.elsewhere
    if effect.status is EffectStatus.UNCERTAIN:
        return Action.RECONCILE
    if key in call.seen or (key in call.siblings and not identical):
        return Action.SEND
    if effect.status is EffectStatus.IN_FLIGHT:
        return Action.WAIT
    lapsed = call.knows_until - effect.updated_at >= LAPSE and effect.run_id != call.run_id
    if effect.status is EffectStatus.COMPENSATED or lapsed:
        return Action.SEND
    if effect.status is EffectStatus.NOT_APPLIED:
        return Action.SEND_SAME_KEY if identical else Action.SEND
    if effect.seen_at is not None and effect.seen_at <= call.knows_until:
        return Action.SEND
    return Action.REPLAY if identical and key not in call.perhaps_elsewhere else Action.ALREADY_APPLIED


_PRECEDENCE = {action: rank for rank, action in enumerate(Action)}


def decide(call: Call, scope: Iterable[Effect]) -> tuple[Action, Effect | None]:
    """What to do with a call, and the earlier write that is the reason (`None` for a new write)."""
    demands = [(action, effect) for effect in scope if (action := action_for(call, effect)) is not Action.SEND]
    if not demands:
        return Action.SEND, None
    return min(demands, key=lambda demand: (_PRECEDENCE[demand[0]], demand[1].sent_at))
