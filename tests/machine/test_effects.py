"""An entry's table, and the ledger's decision for every kind of earlier write and every pair of them."""

import itertools
from pathlib import Path

import pytest

from agentfsm.machine.definition import Actor
from agentfsm.machine.effects import EFFECT, VOID, Effect, EffectTrigger, NotApplied, move
from agentfsm.machine.ledger import LAPSE, Action, Earlier, Reader, decide, is_lost, is_needed, rules_as_markdown
from agentfsm.machine.step import EffectStatus


def entry(status="confirmed", **fields):
    return Effect(idempotency_key="key", tool_name="refund", status=EffectStatus(status), **fields)


def next_status(status, trigger, *, latest, reusable):
    unresolved = status in ("in_flight", "uncertain")
    return {
        "confirm": (unresolved or status == "not_applied") and "confirmed",
        "decline": unresolved and latest and "not_applied",
        "rule_out": unresolved and latest and "not_applied",
        "doubt": status == "in_flight" and latest and "uncertain",
        "compensate": ((unresolved and latest) or status == "confirmed") and "compensated",
        "take": status == "uncertain" and "in_flight",
        "reuse_key": status == "not_applied" and reusable and "in_flight",
    }[trigger]


@pytest.mark.parametrize("trigger", EffectTrigger)
def test_each_trigger_on_each_status_under_all_facts(trigger):
    assert set(EFFECT.triggers) == set(EffectTrigger)
    for status, latest, reusable in itertools.product(EFFECT.states, (False, True), (False, True)):
        moved = move(entry(status, cleared=None if reusable else VOID), trigger, 1.0, latest_holder=latest)
        assert (moved.status if moved else False) == next_status(status, trigger, latest=latest, reusable=reusable)


@pytest.mark.parametrize("trigger", EffectTrigger)
def test_a_reviewer_only_confirms_or_declines_and_the_agent_does_nothing(trigger):
    assert bool(move(entry("uncertain"), trigger, 1.0, by=Actor.REVIEWER)) == (trigger in ("confirm", "decline"))
    assert move(entry("uncertain"), trigger, 1.0, by=Actor.AGENT) is None


@pytest.mark.parametrize(
    ("trigger", "reused", "reusable"), [("rule_out", False, True), ("rule_out", True, False), ("decline", False, False)]
)
def test_only_a_lookup_frees_a_key_and_only_once(trigger, reused, reusable):
    ruled_out = move(entry("in_flight", key_reused=reused), EffectTrigger(trigger), 1.0)
    assert bool(move(ruled_out, EffectTrigger.REUSE_KEY, 2.0)) == reusable


READER = Reader("me", began=5, began_at=10 * LAPSE)


@pytest.mark.parametrize(
    ("fields", "lost"),
    [
        ({}, True),
        ({"cleared": 5}, False),
        ({"cleared": 6}, True),
        ({"kept_by": ("me",)}, False),
        ({"kept_by": ("other",)}, True),
        ({"updated_at": 9 * LAPSE}, False),
        ({"updated_at": 9 * LAPSE + 1}, True),
        ({"updated_at": 0, "run_id": "me"}, True),
        *(({"status": status}, False) for status in EFFECT.states if status != "confirmed"),
    ],
)
def test_what_is_lost_for_a_run(fields, lost):
    assert is_lost(entry(**{"updated_at": 10 * LAPSE, **fields}), READER) == lost


@pytest.mark.parametrize(
    ("fields", "readers", "needed"),
    [
        ({"status": "uncertain", "updated_at": 0}, [], True),
        ({}, [], False),
        ({}, [READER], True),
        ({"conversation": "chat"}, [], True),
        ({"conversation": "chat", "cleared": 9}, [], False),
        ({"conversation": "chat", "status": "not_applied"}, [], True),
        ({"status": "not_applied", "cleared": VOID}, [READER], False),
        ({"once": 2.0, "cleared": 1}, [], True),
        ({"once": 1.0, "cleared": 1}, [], False),
    ],
)
def test_what_a_store_must_keep(fields, readers, needed):
    assert is_needed(entry(**{"updated_at": 10 * LAPSE, **fields}), readers, 10 * LAPSE + 1) == needed


EVERY_EARLIER = [
    Earlier(entry(status), *facts)
    for status in EFFECT.states
    for facts in itertools.product((False, status == "confirmed"), (False, True), (False, True))
]


def expected(earlier):
    if earlier.lost:
        return "replay" if earlier.same and earlier.fresh else "tell"
    return {"in_flight": "wait", "uncertain": "reconcile"}.get(earlier.effect.status, "send")


def test_an_empty_scope_is_a_new_write():
    assert decide([]) == ("send", None)


def test_of_two_earlier_writes_the_more_cautious_rule_wins_and_then_the_first():
    caution = ["wait", "reconcile", "replay", "tell", "send"]
    assert {expected(earlier) for earlier in EVERY_EARLIER} == set(caution) == set(Action)
    for first, second in itertools.product(EVERY_EARLIER, repeat=2):
        action = min(expected(first), expected(second), key=caution.index)
        reason = None if action == "send" else first if action == expected(first) else second
        assert decide([first, second]) == (action, reason)


def test_the_manual_shows_the_rules_that_the_code_has():
    assert rules_as_markdown() in (Path(__file__).parents[2] / "docs" / "effects.md").read_text()


def test_an_effect_shows_no_result():
    assert "4242" not in repr(entry(result='{"card":"4242"}', details={"card": "4242"}))


def test_not_applied_has_words_for_a_model():
    assert "not applied" in str(NotApplied())
    assert str(NotApplied("The card was declined.")) == "The card was declined."
