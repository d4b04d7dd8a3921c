"""What only some frameworks have. Each test is skipped unless the agent's class has what it needs."""

import asyncio
import itertools
from typing import Any

import pytest

import agentfsm as fsm
from agentfsm.testing.conformance.chat import (
    Chat,
    Progress,
    plain_only,
    streamed_only,
)
from agentfsm.testing.conformance.shop import FIND, READS, REFUND
from agentfsm.testing.loopback import Call, Payments, Reply, ScriptedModel
from agentfsm.testing.loopback.script import Script

ASK_BILLING = Call("ask_billing")


class Features:
    @plain_only
    @pytest.mark.parametrize("when", ["in the tool", "in the hook"])
    async def test_a_stop_withholds_a_result_that_a_hook_has_yet_to_redact(
        self, chat: Chat, payments: Payments, when: str
    ) -> None:
        run = chat.run(grace=20)

        async def redact(text: str) -> str:
            if when == "in the hook" and run.outcome is None:
                run.cancel()
                await asyncio.Event().wait()
            return text.replace("re_1", "[secret]")

        chat.agent = chat.new_agent(chat.needs("redacting"), redact, reads=READS)
        chat.model.play([REFUND])
        if when == "in the tool":
            payments.landed.then(run.cancel)
        outcome = await chat.stopped(run)
        ((_, result),) = await chat.next_turn()
        assert "re_1" not in result + repr(outcome.history) and ("finished" in result or "[secret]" in result)

    @plain_only
    async def test_an_agent_that_a_tool_calls_takes_steps(self, chat: Chat, payments: Payments) -> None:
        _delegate(chat, [ASK_BILLING, REFUND, FIND])
        payments.fail_next("hang", on="order")
        outcome = await chat.cancelled_when(lambda: payments.held.count)
        assert [step.kind for step in outcome.steps] == ["model", "read", "model", "write", "model", "read"]
        ((_, result),) = await chat.next_turn()
        assert "refund was applied" in result
        chat.model.play([ASK_BILLING, REFUND, "Refunded.", "Refunded."])
        assert await chat.say(prompt="Try again.") == "Refunded." and len(payments.refunds) == 1

    @plain_only
    async def test_max_turns_counts_those_of_an_agent_that_a_tool_calls(self, chat: Chat, model: ScriptedModel) -> None:
        _delegate(chat, itertools.chain([ASK_BILLING], itertools.repeat(FIND)))
        await chat.stopped(chat.run(max_turns=3), fsm.MaxTurnsExceeded)
        assert len(model.requests) == 3

    async def test_the_outcome_has_the_true_history(self, chat: Chat, payments: Payments) -> None:
        chat.needs("go_on_from")
        chat.build([Call("check_stock"), [REFUND, FIND]])
        payments.fail_next("hang", on="order")
        progress = Progress(run := chat.run())
        outcome = await chat.cancelled_when(lambda: payments.held.count and "refund" in progress.succeeded, run)
        chat.agent.go_on_from(outcome.history)
        results = dict(await chat.next_turn())
        assert "7 in stock" in results["check_stock"] and "re_1" in results["refund"]
        assert "interrupted" in results["find_order"]

    @streamed_only
    @pytest.mark.parametrize("kept", ["by the agent", "in the outcome"])
    async def test_text_that_was_streamed_stays_in_the_history_as_cut_off(self, chat: Chat, kept: str) -> None:
        chat.needs("go_on_from")
        chat.build([Reply("One moment.", stall="text")])
        outcome = await chat.cancelled_when(Progress(run := chat.run()).text.is_set, run)
        if kept == "in the outcome":
            chat.agent.go_on_from(outcome.history)
        await chat.next_turn()
        said = [message.text for message in chat.model.requests[-1].history if message.role == "assistant"]
        assert said == ["One [This reply was cut off.]"]


def _delegate(chat: Chat, script: Script) -> None:
    """Gives the agent a tool that calls another agent, which has no guard."""
    chat.needs("guards_inner_agents")

    def ask_billing() -> Any:
        """Asks another agent."""
        return chat.new_agent(chat.needs("alone")).turn("Please refund.")

    async def ask_billing_async() -> Any:
        """Asks another agent."""
        return await ask_billing()

    ask_billing_async.__name__ = "ask_billing"
    chat.shop.tools["ask_billing"] = ask_billing if chat.sync else ask_billing_async
    chat.build(script, reads={*READS, "ask_billing"})
