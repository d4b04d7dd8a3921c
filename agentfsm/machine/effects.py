"""A write's entry in the ledger, and the table that its status moves by.

Invariants:
- An entry's status changes only in `move`.
- An entry is in flight from before its write is sent until its holder gives a verdict or goes silent.

Who wins a race: the latest holder. There are two exceptions, because they report what has really landed: a
confirmation is accepted from an old holder too, and so is the undoing of a confirmed write.
"""

from enum import StrEnum
from typing import Any, NamedTuple

from attrs import evolve, field, frozen

from agentfsm.machine.definition import Actor, Definition, Row
from agentfsm.machine.engine import Machine
from agentfsm.machine.step import EffectStatus

UNRESOLVED = (EffectStatus.IN_FLIGHT, EffectStatus.UNCERTAIN)

VOID = 0
"""The value of `cleared` for an entry that matters to no run, as its write didn't happen and its key is spent."""

_MOST_LOOKUPS = 10


class Lookup(NamedTuple):
    """One call of a write's lookup."""

    at: float
    answer: str
    """In words, such as "said applied", "could not tell" or "failed with OSError"."""


def _internal(default: Any = None) -> Any:
    return field(default=default, repr=False)


@frozen(kw_only=True)
class Effect:
    """One write, under one idempotency key. Times are Unix time on the store's clock."""

    idempotency_key: str
    tool_name: str
    subject: Any = field(default=None, hash=False)
    """What the write's `subject=` returned, as plain JSON data."""
    details: Any = field(default=None, hash=False, repr=False)
    """What the write's `details=` returned just before it was sent, as plain JSON data."""
    status: EffectStatus = EffectStatus.IN_FLIGHT
    error: str | None = _internal()
    """The name of the type of the error that it ended with."""
    lookups: tuple[Lookup, ...] = _internal(())
    """The latest few, the oldest first."""
    run_id: str = _internal("")
    """The root run that last sent it."""
    step_id: str = _internal("")
    call_id: str | None = _internal()
    """The model's id for the call, if an integration knew it. It is no key, since models reuse ids."""
    call_mark: str | None = _internal()
    """What an integration finds the call by in a history."""
    conversation: str | None = _internal()
    scope: str = _internal("")
    """A digest of its conversation (else its root run), tool and subject. With `once`, of the last two alone."""
    function: str = _internal("")
    """A digest that tells its function from another of the same name. Empty if format 1 stored the entry."""
    lookup_function: str = _internal("")
    """The same for the lookup that it was declared with. Empty if it had none."""
    digest: str = _internal("")
    """A digest of its arguments."""
    digest_after: str | None = _internal()
    """The same after an unanswered call, if the call changed them, as by putting its key into a dict."""
    target: str = _internal("")
    """A digest of the readable data in its `self`, its context objects and its closure. Empty if it has none."""
    once: float = _internal(0.0)
    """For how many seconds after its confirmation no other write may be made in its scope."""
    holder: str | None = _internal()
    """While it is in flight: the root run that is sending or reconciling it."""
    version: int = _internal(0)
    """Counts its holders, so that an old holder's verdict can't overwrite a newer one's."""
    key_reused: bool = _internal(False)
    sequence: int = _internal(1)
    """Its place on its conversation's timeline."""
    cleared: int | None = _internal()
    """The place on that timeline at which a run that knew of it completed. It is lost for runs that began earlier."""
    given_to: tuple[str, ...] = _internal(())
    """The other runs that it was replayed to."""
    kept_by: tuple[str, ...] = _internal(())
    """The runs that have made a checkpoint since they got its result."""
    sent_at: float = _internal(0.0)
    """When the key was first used."""
    updated_at: float = _internal(0.0)
    """When its status last changed."""
    result: str | None = _internal()
    """JSON text, or `None` if there is no stored value."""

    @property
    def title(self) -> str:
        return self.tool_name if self.subject is None else f"{self.tool_name} for {self.subject}"

    def lookups_with(self, lookup: Lookup) -> tuple[Lookup, ...]:
        return (*self.lookups, lookup)[-_MOST_LOOKUPS:]


@frozen
class Applied:
    """The verdict that a write happened, with the result that it would have returned."""

    result: Any = None


class NotApplied(Exception):
    """A write did not happen and no longer can. A lookup returns this, a write raises it, and the agent gets it."""

    def __str__(self) -> str:
        return super().__str__() or "The write was not applied. It is safe to call it again."


Verdict = Applied | NotApplied


class EffectTrigger(StrEnum):
    CONFIRM = "confirm"
    DECLINE = "decline"
    """The write, or a reviewer, says that nothing was applied, or it was never sent."""
    RULE_OUT = "rule_out"
    """A lookup says that nothing was applied."""
    DOUBT = "doubt"
    COMPENSATE = "compensate"
    TAKE = "take"
    REUSE_KEY = "reuse_key"


def latest_holder(effect: EffectMachine) -> bool:
    """Nobody has taken the entry, or settled it, since the one who gives this verdict took it."""
    return effect.latest_holder


def key_reusable(effect: EffectMachine) -> bool:
    """A lookup has ruled the write out, and its key has been used for one send only."""
    return effect.key_reusable


_RUNTIME, _ANYONE = Actor.RUNTIME, (Actor.RUNTIME, Actor.REVIEWER)

EFFECT = Definition(
    name="effect",
    states=("in_flight", "uncertain", "confirmed", "not_applied", "compensated"),
    initial="in_flight",
    final=("confirmed", "not_applied", "compensated"),
    groups={"unresolved": UNRESOLVED},
    guards=[latest_holder, key_reusable],
    rows=[
        Row("confirm", UNRESOLVED, "confirmed", by=_ANYONE, path="normal"),
        Row("confirm", "not_applied", "confirmed", by=_RUNTIME),
        Row("decline", UNRESOLVED, "not_applied", guards="latest_holder", by=_ANYONE),
        Row("rule_out", UNRESOLVED, "not_applied", guards="latest_holder", by=_RUNTIME),
        Row("doubt", "in_flight", "uncertain", guards="latest_holder", by=_RUNTIME, path="stop"),
        Row("take", "uncertain", "in_flight", by=_RUNTIME),
        Row("reuse_key", "not_applied", "in_flight", guards="key_reusable", by=_RUNTIME),
        Row("compensate", UNRESOLVED, "compensated", guards="latest_holder", by=_RUNTIME),
        Row("compensate", "confirmed", "compensated", by=_RUNTIME),
    ],
)


class EffectMachine(Machine):
    """`EFFECT` with its facts."""

    __slots__ = ("key_reusable", "latest_holder")
    state: EffectStatus
    state_type = EffectStatus

    def __init__(self, effect: Effect, *, latest_holder: bool) -> None:
        Machine.__init__(self, EFFECT, effect.status)
        self.latest_holder = latest_holder
        self.key_reusable = effect.cleared is None


def move(
    effect: Effect,
    trigger: EffectTrigger,
    now: float,
    *,
    latest_holder: bool = True,
    by: Actor = Actor.RUNTIME,
    **changes: Any,
) -> Effect | None:
    """The entry after the trigger's row, with these other changes. `None` if the table refuses the trigger."""
    machine = EffectMachine(effect, latest_holder=latest_holder)
    if machine.attempt(trigger, by=by) is None:
        return None
    if trigger is EffectTrigger.RULE_OUT:
        void = changes.get("key_reused", effect.key_reused)
    else:
        void = trigger is EffectTrigger.DECLINE or trigger is EffectTrigger.COMPENSATE
    changes.setdefault("holder", None)
    return evolve(effect, status=machine.state, cleared=VOID if void else None, updated_at=now, **changes)


@frozen(eq=False)
class Finding:
    """A holder's verdict on the entry that it took, on its way to the store."""

    taken: Effect
    trigger: EffectTrigger
    changes: dict[str, Any] = field(factory=dict)

    def applied_to(self, stored: Effect, now: float) -> Effect | None:
        # A claim whose commit has failed has the version that the next holder gets, but not that holder's step.
        latest = (stored.version, stored.step_id) == (self.taken.version, self.taken.step_id)
        version = stored.version if latest else stored.version + 1
        return move(stored, self.trigger, now, latest_holder=latest, version=version, **self.changes)
