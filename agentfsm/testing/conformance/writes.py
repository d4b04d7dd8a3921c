"""No write is sent twice, or dropped."""

import asyncio
import itertools
from typing import Any

import pytest

import agentfsm as fsm
from agentfsm.testing.conformance.chat import (
    Chat,
    outcome_of,
    plain_only,
    status,
    steps,
)
from agentfsm.testing.conformance.shop import FIND, REFUND, until
from agentfsm.testing.loopback import Call, Payments, Reply, ScriptedModel
from agentfsm.testing.loopback.payments import Fault

OVER_THE_LIMIT = Call("pay_out", {"order_id": "42", "cents": 9000})


class Writes:
    async def test_a_write_that_was_not_applied_reaches_the_model_as_a_result(
        self, chat: Chat, payments: Payments
    ) -> None:
        chat.build([REFUND, REFUND, "Refunded."], writes={"refund": {"reconcile": chat.shop.lookup}})
        payments.fail_next("lose_request")
        assert await chat.say() == "Refunded."
        (_, first), (_, second) = chat.results()
        assert "was not applied" in first and "re_1" in second
        assert len(payments.refunds) == 1 and payments.keys[0] == payments.keys[1]

    async def test_a_lost_reply_with_a_model_that_asks_again(
        self, chat: Chat, model: ScriptedModel, payments: Payments
    ) -> None:
        chat.build(itertools.repeat(REFUND))
        payments.fail_next("lose_reply")
        outcome = await chat.stopped(chat.run(), fsm.EffectUncertain)
        assert [effect.tool_name for effect in outcome.uncertain] == ["refund"] and len(model.requests) == 1
        with pytest.raises(fsm.EffectUncertain):
            await chat.say(prompt="Try again.")
        assert len(payments.refunds) == 1
        (_, first), (_, second) = await chat.next_turn()
        assert "may have happened" in first and "never started" in second

    async def test_a_lost_reply_is_found_by_its_lookup(self, chat: Chat, payments: Payments) -> None:
        subject = lambda order_id: order_id  # noqa: E731
        chat.build([REFUND, "Refunded."], writes={"refund": {"reconcile": chat.shop.lookup, "subject": subject}})
        payments.fail_next("lose_reply")
        assert await chat.say() == "Refunded."
        assert len(payments.refunds) == 1 and "re_1" in chat.results()[0][1]

    @pytest.mark.parametrize("then", ["try again", "resume"])
    async def test_cancel_in_a_write(self, chat: Chat, payments: Payments, then: str) -> None:
        reachable: list[bool] = []
        chat.build([REFUND], writes={"refund": {"reconcile": lambda effect: reachable and chat.shop.lookup(effect)}})
        payments.fail_next("hang_after_landing")
        store = fsm.open_store(":memory:")
        run = chat.run(store=store)
        outcome = await chat.cancelled_when(lambda: payments.held.count, run, fsm.EffectUncertain, resumable=True)
        assert outcome.stop_reason == "cancel"
        reachable.append(True)
        chat.model.play([REFUND, "Refunded."])
        again = fsm.Run.resume(run.id, store=store) if then == "resume" else chat.run(store=store)
        assert await chat.say(again, "Try again.") == "Refunded."
        (_, first), (_, second) = chat.results()
        assert "may have happened" in first and "re_1" in second
        assert len(payments.refunds) == 1

    async def test_a_write_that_finishes_after_the_cancel_is_in_the_history_and_so_is_seen(
        self, chat: Chat, payments: Payments
    ) -> None:
        chat.build([REFUND])
        run = chat.run(grace=20)
        payments.landed.then(run.cancel)
        assert status(await chat.stopped(run), "refund") == "succeeded"
        chat.model.play([REFUND, "Refunded again."])
        await chat.say(prompt="Refund as much again.")
        (_, first), (_, second) = chat.results()
        assert "re_1" in first and "re_2" in second

    async def test_a_sibling_that_raises_during_a_write(self, chat: Chat, payments: Payments) -> None:
        """Some frameworks fail the run, and some tell the model. Either way the write runs to its end."""
        chat.build([[REFUND, Call("broken")], "One of them failed."])
        payments.fail_next("hang_after_landing")
        run = chat.run(grace=20)
        saying = asyncio.gather(chat.say(run), return_exceptions=True)
        await until(chat.shop.entered.is_set)
        await asyncio.sleep(0.1)  # Time for the framework to cancel the sibling, if it does.
        payments.release()
        await saying
        assert run.state in ("completed", "failed")
        assert steps(outcome_of(run), "refund")[0].effect_status == "confirmed" and payments.hung_up.count == 0
        assert "re_1" in dict(await chat.next_turn())["refund"] and len(payments.refunds) == 1

    @plain_only
    @pytest.mark.parametrize("call", [OVER_THE_LIMIT, REFUND], ids=["ValueError", "402"])
    async def test_a_declared_write_is_not_taken_at_its_word(self, chat: Chat, payments: Payments, call: Call) -> None:
        chat.build([Call("pay_out", call.arguments)], writes={"pay_out"})
        payments.fail_next("decline")
        await chat.stopped(chat.run(), fsm.EffectUncertain)

    @plain_only
    async def test_not_applied_holds_for_all_the_tools(self, chat: Chat) -> None:
        chat.build([OVER_THE_LIMIT, "Sorry."], writes={"pay_out"}, not_applied=ValueError)
        await asyncio.gather(chat.say(run := chat.run()), return_exceptions=True)  # Some frameworks raise the error.
        assert [step.effect_status for step in steps(outcome_of(run), "pay_out")] == ["not_applied"]

    @plain_only
    @pytest.mark.parametrize("fault", ["error_after_landing", "lose_reply"])
    async def test_a_refusal_over_a_failed_request_is_not_believed(
        self, chat: Chat, payments: Payments, fault: Fault
    ) -> None:
        chat.build(itertools.repeat(Call("pay_out", REFUND.arguments)))
        payments.fail_next(fault)
        await chat.stopped(chat.run(), fsm.EffectUncertain)
        assert len(payments.refunds) == 1

    @plain_only
    async def test_arguments_that_do_not_fit_are_never_sent(self, chat: Chat, payments: Payments) -> None:
        chat.build([Call("refund", {"order_id": "42"}), REFUND, "Refunded."], writes={"refund"})
        assert await chat.say() == "Refunded." and len(payments.keys) == 1

    async def test_no_call_runs_after_a_reply_that_was_cut_off(self, chat: Chat, payments: Payments) -> None:
        chat.build([Reply(calls=[REFUND], cut_off=True), "Sorry."])
        await asyncio.gather(chat.say(), return_exceptions=True)  # Some clients raise an error of their own.
        assert payments.keys == []

    @plain_only
    async def test_a_notice_under_a_reused_id_is_no_result(self, chat: Chat, payments: Payments) -> None:
        """The history of the first try is lost. The second, under its id, is held back, and so has a notice."""
        same_id = Call("refund", REFUND.arguments, "call_0")
        chat.build([same_id])
        payments.fail_next("lose_reply")
        (effect,) = (await chat.stopped(chat.run(), fsm.EffectUncertain)).uncertain
        chat.build([same_id])
        await chat.stopped(chat.run(), fsm.EffectUncertain)
        await asyncio.to_thread(fsm.resolve, effect.idempotency_key, fsm.Applied("re_1"))
        chat.model.play([REFUND, "Refunded."])
        assert await chat.say() == "Refunded." and len(payments.refunds) == 1

    @plain_only
    async def test_a_reused_id_does_not_hide_a_result(self, chat: Chat, payments: Payments) -> None:
        chat.build([Call("refund", REFUND.arguments, "same")])
        if getattr(chat.agent, "needs_unique_ids", False):
            pytest.skip("The framework can't go on after an id has been used again.")
        await chat.stopped(chat.run(max_turns=1), fsm.MaxTurnsExceeded)
        chat.model.play([Call("find_order", FIND.arguments, "same")])
        await chat.stopped(chat.run(max_turns=1), fsm.MaxTurnsExceeded)
        chat.model.play([Call("refund", {"order_id": "7", "cents": 500}), "Refunded."])
        await chat.say(prompt="Refund order 7.")
        assert [refund["order_id"] for refund in payments.refunds] == ["42", "7"]

    @plain_only
    async def test_the_same_call_twice_in_one_reply_is_sent_once(self, chat: Chat, payments: Payments) -> None:
        chat.build([[REFUND, REFUND], "Refunded."])
        assert await chat.say() == "Refunded." and len(payments.refunds) == 1
        assert sorted("was not sent" in result for _, result in chat.results()) == [False, True]

    @plain_only
    @pytest.mark.parametrize("trouble", [Reply("Down.", status=400), Reply(stall="before")], ids=["error", "timeout"])
    async def test_an_agent_that_is_tried_again_in_the_run_does_not_repeat_a_write(
        self, chat: Chat, model: ScriptedModel, payments: Payments, trouble: Reply
    ) -> None:
        chat.needs("go_on_from")  # A loop of the user's own holds its history itself.
        if chat.sync and trouble.stall:
            pytest.skip("No caller can give up on a sync agent.")
        chat.build([REFUND, trouble])

        async def with_a_retry() -> Any:
            first = asyncio.create_task(chat.turn_of(chat.agent))
            await until(lambda: first.done() or model.held.count)
            first.cancel()
            await asyncio.gather(first, return_exceptions=True)
            chat.build([REFUND, "Refunded."])
            return await chat.turn_of(chat.agent)

        assert await chat.run().execute(with_a_retry) == "Refunded."
        assert len(payments.refunds) == 1 and "re_1" in dict(chat.results())["refund"]

    @plain_only
    async def test_a_write_that_tells_of_its_doubt_lets_the_run_go_on(self, chat: Chat, payments: Payments) -> None:
        chat.build([REFUND, "I will check."], writes={"refund": {"on_uncertain": "tell", "timeout": 0.3}})
        payments.fail_next("hang_after_landing")
        assert await chat.say() == "I will check." and "may have" in dict(chat.results())["refund"]
