"""A scripted model asks for a refund again, through the real client. The service would pay each request."""

from contextlib import suppress

import httpx
import openai
import pytest

import agentfsm as fsm
from agentfsm.integrations.openai import Tools
from examples.loopback import Call, ScriptedModel

FIRST = Call("refund", {"order": "42", "reason": "broken"}, "call_1")
AGAIN = {
    "under a new call id": Call("refund", {"reason": "broken", "order": "42"}, "call_2"),
    "in other words": Call("refund", {"order": "42", "reason": "it arrived in pieces"}, "call_2"),
}


@pytest.fixture
def turn(shop):
    """One run of a conversation, in which the model makes these calls in turn. Returns what it is told of each."""
    service = shop.enter_context(httpx.Client(base_url=shop.payments.url, verify=False, trust_env=False))
    model = shop.enter_context(ScriptedModel())
    client = shop.enter_context(openai.OpenAI(base_url=model.openai_url, api_key="none"))
    ask = fsm.model(client.chat.completions.create)

    def find_refund(effect):
        return fsm.Applied(service.get("/refunds", params={"key": effect.idempotency_key}).raise_for_status().json())

    @fsm.write(subject=lambda order: order, reconcile=find_refund)
    def refund(order: str, reason: str):
        key = {"Idempotency-Key": fsm.current_step().idempotency_key}
        return service.post("/refunds", json={"order_id": order, "cents": 100}, headers=key).json()

    def turn(*calls, resume=False):
        messages = [{"role": "user", "content": "Refund it."}]

        def agent():
            while (reply := ask(model="scripted", messages=messages).choices[0].message).tool_calls:
                messages.append(reply.model_dump(exclude_none=True))
                Tools([refund]).run_sync(reply, messages)

        model.play([*calls, "Done."])
        with fsm.open_store(shop.path) as store, suppress(fsm.EffectUncertain):  # As another process would.
            run = fsm.Run.resume(runs[-1], store=store) if resume else fsm.Run(store=store, conversation="chat")
            runs.append(run.id)
            run.execute_sync(agent)
        return [message["content"] for message in messages if message["role"] == "tool"]

    runs = []
    return turn


@pytest.mark.parametrize("resume", [False, True], ids=["in the next run", "in the same run, resumed"])
@pytest.mark.parametrize("how", AGAIN)
def test_after_a_lost_reply_it_is_told_of_the_first_refund(shop, turn, how, resume):
    shop.payments.fail_next("lose_reply")
    shop.payments.fail_next("error_before_landing", on="lookup")
    turn(FIRST, AGAIN[how])
    assert len(fsm.uncertain(shop.store)) == 1

    [told] = turn(AGAIN[how], resume=resume)

    assert "re_1" in told and ("not sent" in told) == (how == "in other words")
    assert len(shop.payments.keys) == 1


def test_one_call_id_in_two_turns_for_different_calls_runs_both(shop, turn):
    turn(FIRST, Call("refund", {"order": "43", "reason": "broken"}, FIRST.id))
    assert [refund["order_id"] for refund in shop.payments.refunds] == ["42", "43"]
