"""A write's result in its stored form, and what a later call is told of it. This runs outside the run's lock."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from agentfsm.machine.codec import dumps, from_data
from agentfsm.machine.effects import Effect
from agentfsm.machine.ledger import LATEST, Send
from agentfsm.runtime.base.errors import AlreadyApplied
from agentfsm.runtime.writes.identity import Identity
from agentfsm.runtime.writes.scope import NO_RESULT, Lost

_MASKED = '"**********"'
"""How pydantic writes a secret."""
_MOST_SHOWN = 2000
"""Characters of results in one `AlreadyApplied`."""


def stored_form(result: Any) -> str | None:
    with suppress(Exception):
        return dumps(result)
    return None


def replayable_form(result: Any, declared: Any) -> str | None:
    """`None` if its declared type would make something else of it, as when a union's members have the same fields."""
    text = stored_form(result)
    if text is None or declared is Any or (declared is type(result) and declared in (dict, list, str, int)):
        return text
    with suppress(Exception):
        restored = _restored(text, declared)
        alike = type(restored) is type(result) and stored_form(restored) == text and _MASKED not in text
        if alike or restored == result or restored == json.loads(text):
            return text
    return None


def result_of(lost: Lost, declared: Any) -> Any:
    return _restored(lost.effect.result, declared) if lost.result is NO_RESULT else lost.result


def _restored(text: str | None, declared: Any) -> Any:
    if text is None or (data := json.loads(text)) is None:
        return None
    with suppress(ValueError):  # A reviewer's result, or an old one, may not fit the declared type.
        return from_data(data, declared)
    return data


def already_applied(
    nearest: Lost,
    call: Identity,
    declared: Any,
    *,
    others: Sequence[Lost] = (),
    sent_since: Sequence[Send] = (),
    on_acknowledge: Callable[[], None] | None = None,
) -> AlreadyApplied:
    if others and nearest.effect.digest != call.digest:
        nearest = others[-1]
    effects = [nearest.effect, *(lost.effect for lost in others if lost is not nearest)]
    shown = sorted([effects[0], *effects[1:][1 - LATEST :]], key=lambda effect: effect.sequence)
    sentences = ["This call was not sent.", *(_describe(effect, call, _MOST_SHOWN // len(shown)) for effect in shown)]
    if len(effects) > len(shown):
        sentences.append(f"So have {len(effects) - len(shown)} more calls before those.")
    described = {effect.sequence for effect in shown}
    if later := [send for send in sent_since if send.sequence not in described]:
        titles = (name if subject is None else f"{name} for {subject}" for _, name, subject in later)
        sentences.append(f"Sent after that: {', '.join(titles)}.")
    once = nearest.effect.once
    sentences.append("It can't be made again." if once else "Call again only if a further one is wanted.")
    result = result_of(nearest, declared) if call.is_same(nearest.effect) else None
    return AlreadyApplied(nearest.effect, result, " ".join(sentences), tuple(shown), on_acknowledge)


def applied_elsewhere(effect: Effect) -> AlreadyApplied:
    """For a `once` write of another conversation, of which nothing but its subject may reach this one."""
    bare = Effect(idempotency_key="", tool_name=effect.tool_name, subject=effect.subject, status=effect.status)
    return AlreadyApplied(bare, None, f"This call was not sent. {effect.title} has already been applied, elsewhere.")


def _describe(effect: Effect, call: Identity, most: int) -> str:
    """A result is shown only to a call on the same objects, since another's may be another customer's."""
    how = "" if effect.digest == call.digest else ", with other arguments,"
    is_shown = effect.result not in (None, "null") and call.acts_on_the_same(effect)
    did = f"It returned {str(effect.result)[:most]}" if is_shown else "Its result is not available"
    return f"An earlier call of {effect.title}{how} has already been applied. {did}."
