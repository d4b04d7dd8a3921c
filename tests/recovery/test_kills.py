"""kill -9 at each point around a write, and then a resume. Refunds are counted at the service."""

import itertools
import signal

import agentfsm as fsm
from tests.recovery.shop import ANSWER, all_at_once

# For each point: how many refunds have landed by then, and whether the store can know that.
POINTS = {
    "before the intent": (0, True),
    "inside the intent's commit": (0, True),
    "after the intent": (0, False),
    "before sending": (0, False),
    "while the request is on its way": (0, False),
    "as it lands": (1, False),
    "before the result is stored": (1, False),
    "before the checkpoint": (1, True),
    "after the checkpoint": (1, True),
}


def crash(shop, point, **options):
    payments = shop.payments
    if point == "while the request is on its way":
        payments.fail_next("hang")
    elif point == "as it lands":
        payments.fail_next("hang_after_landing")
    worker = shop.start(die_at=point, **options)
    payments.held.then(worker.kill)
    assert worker.wait(60) == -signal.SIGKILL


def check_point(shop, point, lookup, sync):
    landed, known = POINTS[point]
    crash(shop, point, lookup=lookup, sync=sync)
    assert len(shop.payments.refunds) == landed

    ending = shop.start(resume=True, lookup=lookup, sync=sync).ending()

    if not (known or lookup):
        assert (ending.state, ending.resumable) == ("effect_uncertain", True)
        assert len(shop.payments.refunds) == landed
        [effect] = fsm.uncertain(shop.store)
        verdict = fsm.Applied({"id": "re_1", "amount": "19.99"}) if landed else fsm.NotApplied()
        fsm.resolve(effect.idempotency_key, verdict, shop.store)
        ending = shop.start(resume=True, lookup=lookup, sync=sync).ending()
    assert (ending.state, ending.answer) == ("completed", ANSWER)
    [refund], (*ruled_out, effect) = shop.payments.refunds, shop.stored("effects_of")
    assert len(ruled_out) == (not (known or lookup or landed))  # Only a lookup's verdict has a key used again.
    assert (effect.idempotency_key, effect.status) == (refund["key"], "confirmed")
    assert set(shop.payments.keys) - {each.idempotency_key for each in ruled_out} == {refund["key"]}
    journal = shop.stored("journal")
    assert "owner_lost" in [record.trigger for record in journal]
    if known:  # Also if its result had been stored, and its records had not.
        assert [record.dest for record in journal if record.step_id == effect.step_id] == ["running", "succeeded"]


def check_kill_during_the_lookup(shop):
    shop.payments.fail_next("lose_reply")
    crash(shop, "during the lookup")
    assert shop.start(resume=True).ending().answer == ANSWER
    assert len(shop.payments.keys) == 1


def check_next_run_of_the_conversation(shop, point):
    crash(shop, point, conversation="chat")
    assert shop.start(id="next", conversation="chat").ending().answer == ANSWER
    assert len(shop.payments.refunds) == 1


def check_request_that_lands_after_the_resume(shop):
    shop.payments.fail_next("hang_before_landing")
    crash(shop, "while the service holds the request")
    assert shop.start(resume=True).ending().state == "effect_uncertain"
    shop.payments.release()
    shop.payments.landed.wait()
    assert shop.start(resume=True).ending().answer == ANSWER
    assert len(shop.payments.keys) == 1


def test_a_kill_at_any_point_leaves_exactly_one_refund(tmp_path):
    sync = itertools.cycle([False, True, True, False])
    cases = [(point, lookup, next(sync)) for point in POINTS for lookup in (True, False)]
    all_at_once(tmp_path, check_point, cases)


def test_a_kill_is_safe_whatever_comes_after_it(tmp_path):
    cases = [
        (check_kill_during_the_lookup,),
        (check_request_that_lands_after_the_resume,),
        *((check_next_run_of_the_conversation, p) for p in ("before sending", "as it lands", "before the checkpoint")),
    ]
    all_at_once(tmp_path, lambda shop, check, *args: check(shop, *args), cases)
