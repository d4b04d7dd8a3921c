"""The ledger's decision, for every kind of earlier write and every pair of them."""

import itertools
from collections import namedtuple

import pytest

from agentfsm.machine.effects import Action, Call, Effect, NotApplied, decide
from agentfsm.machine.step import EffectStatus

DAY = 24 * 3600
KNOWS_UNTIL = 10 * DAY

Earlier = namedtuple("Earlier", "status identical seen sibling age seen_at")
EVERY_EARLIER = [
    Earlier(*values)
    for values in itertools.product(
        ["in_flight", "uncertain", "confirmed", "not_applied", "compensated"],
        *[(False, True)] * 3,
        (DAY - 1, DAY),
        (None, KNOWS_UNTIL, KNOWS_UNTIL + 1),
    )
    # An attempt sees only what has an answer, though another may since have taken that write up again.
    if not (values[2] and values[0] == "in_flight")
]


def expected(earlier):
    parallel = earlier.sibling and not earlier.identical
    lapsed = earlier.age >= DAY
    match earlier.status:
        case "uncertain":
            return "reconcile"
        case "in_flight" if not parallel:
            return "wait"
        case "not_applied" if earlier.identical and not (lapsed or earlier.seen):
            return "send_same_key"
        case "confirmed" if not (parallel or lapsed or earlier.seen or earlier.seen_at == KNOWS_UNTIL):
            return "replay" if earlier.identical else "already_applied"
    return "send"


def decision(*scope, **call):
    """The action, and the place in `scope` of the write that is its reason. Later places were sent earlier."""
    effects = [
        Effect(
            idempotency_key=str(place),
            tool_name="refund",
            status=EffectStatus(earlier.status),
            digest="same" if earlier.identical else "other",
            sent_at=-place,
            updated_at=KNOWS_UNTIL - earlier.age,
            seen_at=earlier.seen_at,
        )
        for place, earlier in enumerate(scope)
    ]
    call = Call(
        digest="same",
        knows_until=KNOWS_UNTIL,
        seen={str(place) for place, earlier in enumerate(scope) if earlier.seen},
        siblings={str(place) for place, earlier in enumerate(scope) if earlier.sibling},
        **call,
    )
    action, reason = decide(call, effects)
    return action, reason and int(reason.idempotency_key)


def test_an_empty_scope_is_a_new_write():
    assert decision() == ("send", None)


@pytest.mark.parametrize("status", sorted({earlier.status for earlier in EVERY_EARLIER}))
def test_each_kind_of_earlier_write(status):
    for earlier in EVERY_EARLIER:
        if earlier.status == status:
            assert decision(earlier) == (expected(earlier), None if expected(earlier) == "send" else 0), earlier


def test_of_two_earlier_writes_the_more_cautious_demand_wins_and_then_the_older():
    caution = ["wait", "reconcile", "replay", "already_applied", "send_same_key", "send"]
    assert {expected(earlier) for earlier in EVERY_EARLIER} == set(caution) == set(Action)
    one_of_each = {expected(earlier): earlier for earlier in EVERY_EARLIER}.values()
    for newer, older in itertools.product(EVERY_EARLIER, one_of_each):
        action = min(expected(newer), expected(older), key=caution.index)
        place = None if action == "send" else 1 if action == expected(older) else 0
        assert decision(newer, older) == (action, place), (newer, older)


def test_a_write_on_another_object_counts_as_one_with_other_arguments():
    for earlier in EVERY_EARLIER:
        assert decision(earlier, elsewhere={"0"}) == decision(earlier._replace(identical=False)), earlier


def test_a_write_that_may_have_been_on_another_object_is_never_replayed():
    for earlier in EVERY_EARLIER:
        assert decision(earlier, perhaps_elsewhere={"0"})[0] == expected(earlier).replace("replay", "already_applied")


def test_a_runs_own_writes_never_lapse_for_it():
    for earlier in EVERY_EARLIER:
        assert decision(earlier, run_id="")[0] == expected(earlier._replace(age=0)), earlier


def test_an_effect_shows_no_result():
    assert "4242" not in repr(Effect(idempotency_key="k", tool_name="refund", result='{"card":"4242"}'))


def test_not_applied_has_words_for_a_model():
    assert "not applied" in str(NotApplied())
    assert str(NotApplied("The card was declined.")) == "The card was declined."
