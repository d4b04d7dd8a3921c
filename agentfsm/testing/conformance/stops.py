"""A stop ends the agent in time, and leaves a history that is true."""

import asyncio
import itertools

import pytest

import agentfsm as fsm
from agentfsm.testing.conformance.chat import (
    Chat,
    Progress,
    outcome_of,
    plain_only,
    status,
)
from agentfsm.testing.conformance.shop import FIND, REFUND, until
from agentfsm.testing.loopback import Call, Payments, Reply, ScriptedModel


class Stops:
    async def test_cancel_in_a_slow_read(self, chat: Chat, payments: Payments) -> None:
        chat.build([FIND])
        payments.fail_next("hang", on="order")
        outcome = await chat.cancelled_when(lambda: payments.held.count)
        assert status(outcome, "find_order") == "cancelled"
        if not chat.sync:
            assert outcome.still_running == ()
            await payments.hung_up.reached()
        ((_, result),) = await chat.next_turn()
        assert "interrupted" in result

    async def test_deadline_over_a_blocked_sync_tool(self, chat: Chat) -> None:
        chat.build([Call("blocked")])
        run = await chat.outlasted(lambda run, clock: clock.advance(100), fsm.RunTimedOut)
        assert outcome_of(run).still_running == ("blocked",)
        ((_, result),) = await chat.next_turn()
        assert "interrupted" in result

    async def test_a_tool_that_swallows_the_cancel(self, chat: Chat, model: ScriptedModel) -> None:
        chat.build([Call("stubborn"), REFUND])
        run = await chat.outlasted(lambda run, clock: run.cancel(), fsm.RunCancelled)
        assert outcome_of(run).still_running == ("stubborn",)
        chat.shop.released.set()
        await until(lambda: not outcome_of(run).still_running)
        assert len(model.requests) == 1
        ((_, result),) = await chat.next_turn()
        assert "interrupted" in result

    @plain_only
    async def test_a_cancelled_tool_finishes_its_cleanup(self, chat: Chat) -> None:
        if chat.sync:
            pytest.skip("No cancel reaches a sync tool.")
        cleaned = []

        async def check_stock() -> str:
            """Takes a moment to clean up."""
            try:
                chat.shop.entered.set()
                return await asyncio.sleep(30, "late")
            finally:
                cleaned.append(await asyncio.sleep(0.05, True))

        chat.shop.tools["check_stock"] = check_stock
        chat.build([Call("check_stock")])
        await chat.cancelled_when(chat.shop.entered.is_set, chat.run(grace=20))
        assert cleaned == [True]

    async def test_a_timeout_reaches_the_model_as_a_result(self, chat: Chat, payments: Payments) -> None:
        chat.build([FIND, "It is slow."], reads={"find_order": {"timeout": 0.1}})
        payments.fail_next("hang", on="order")
        assert await chat.say() == "It is slow."
        assert "find_order timed out" in chat.results()[0][1]

    async def test_three_parallel_calls_stopped_with_one_finished_one_running_and_one_not_started(
        self, chat: Chat, payments: Payments
    ) -> None:
        chat.build([[Call("check_stock"), FIND, Call("notify")]], writes={"notify": {"approve": True}})
        payments.fail_next("hang", on="order")
        progress = Progress(run := chat.run())
        await chat.cancelled_when(
            lambda: "check_stock" in progress.succeeded and payments.held.count and run.waiting, run
        )
        results = dict(await chat.next_turn())
        assert "7 in stock" in results["check_stock"]
        assert "interrupted" in results["find_order"]
        assert "never started" in results["notify"] and chat.shop.notified == []

    async def test_a_stalled_reply_is_cut_off_and_its_half_sent_call_never_runs(
        self, chat: Chat, model: ScriptedModel, payments: Payments
    ) -> None:
        chat.build([Reply("One moment.", [REFUND], stall="tool_call")])
        outcome = await chat.cancelled_when(lambda: model.held.count)
        assert outcome.steps[0].status == "cancelled" and outcome.usage.output_tokens is None
        if not chat.sync:
            await model.hung_up.reached()
        assert all("never started" in result for _, result in await chat.next_turn())
        assert payments.keys == []

    async def test_the_models_own_timeout(self, chat: Chat) -> None:
        chat.build([Reply("One moment.", stall="text")], model={"timeout": 0.3})
        with pytest.raises(fsm.StepTimedOut):
            await chat.say()

    async def test_max_turns(self, chat: Chat, model: ScriptedModel) -> None:
        chat.build(itertools.repeat(FIND))
        outcome = await chat.stopped(chat.run(max_turns=2), fsm.MaxTurnsExceeded)
        assert outcome.turns == len(model.requests) == 2
        assert ["1999" in result for _, result in await chat.next_turn()] == [True, True]

    async def test_a_graceful_stop_loses_nothing(self, chat: Chat, model: ScriptedModel, payments: Payments) -> None:
        chat.build([[REFUND, Call("hand_over")]])
        payments.fail_next("hang_after_landing")
        assert await chat.say() == "handed over"
        assert len(model.requests) == 1
        results = dict(await chat.next_turn())
        assert "re_1" in results["refund"] and "a person has it" in results["hand_over"]

    async def test_a_budget_that_refuses_a_call_is_told_as_never_started(self, chat: Chat, payments: Payments) -> None:
        chat.build([FIND, REFUND])
        await chat.stopped(chat.run(budget=fsm.Budget(tool_calls=1)), fsm.BudgetExceeded)
        results = dict(await chat.next_turn())
        assert "1999" in results["find_order"] and "never started" in results["refund"] and payments.keys == []

    async def test_the_hosts_cancel(self, chat: Chat, payments: Payments) -> None:
        chat.build([FIND])
        payments.fail_next("hang", on="order")
        run = chat.run()
        saying = asyncio.create_task(chat.say(run))
        await payments.held.reached()
        saying.cancel()
        with pytest.raises(asyncio.CancelledError):
            await saying
        assert run.state == "cancelled"
        ((_, result),) = await chat.next_turn()
        assert "interrupted" in result
