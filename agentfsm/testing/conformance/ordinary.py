"""Until something goes wrong, guarding changes nothing."""

import asyncio
from typing import Any

import pytest

import agentfsm as fsm
from agentfsm.testing.conformance.chat import (
    Chat,
    outcome_of,
    plain_only,
    steps,
)
from agentfsm.testing.conformance.shop import FIND, REFUND, Shop
from agentfsm.testing.loopback import Call, Payments, ScriptedModel
from agentfsm.testing.loopback.script import ShortReply


def _call(name: str, id: str, **arguments: Any) -> Call:
    return Call(name, arguments, id)


DAYS: dict[str, list[list[ShortReply]]] = {
    "repeats on purpose": [
        [[_call("find_order", "a", order_id="42"), _call("notify", "b")], _call("notify", "c"), "Sent twice."],
        [_call("refund", "d", order_id="42", cents=5), _call("refund", "e", order_id="42", cents=5), "Refunded."],
        [_call("notify", "f"), "Sent again."],
    ],
    "a ValueError": [
        [_call("pay_out", "a", order_id="42", cents=9000), _call("pay_out", "b", order_id="42", cents=5), "Paid."]
    ],
    "a decline": [
        [_call("pay_out", "a", order_id="42", cents=5), _call("pay_out", "b", order_id="42", cents=5), "Paid."]
    ],
}
"""The model's script for each turn of a conversation."""


class OrdinaryDay:
    async def test_model_calls_and_tools_become_steps(self, chat: Chat, payments: Payments) -> None:
        chat.build([FIND, REFUND, "Refunded."])
        run = chat.run()
        assert await chat.say(run) == "Refunded."
        assert [step.kind for step in outcome_of(run).steps] == ["model", "read", "model", "write", "model"]
        assert {step.status for step in outcome_of(run).steps} == {"succeeded"}
        assert (outcome_of(run).turns, outcome_of(run).usage) == (3, fsm.Usage(30, 15))
        assert payments.keys == [steps(outcome_of(run), "refund")[0].idempotency_key]
        (_, order), (_, refund) = await chat.next_turn()
        assert "1999" in order and "re_1" in refund

    async def test_outside_a_run_the_error_shows_the_missing_line(self, chat: Chat, model: ScriptedModel) -> None:
        chat.build([REFUND, "Refunded."])
        with pytest.raises(Exception, match=r"fsm\.Run\(\)\.execute"):
            await chat.turn_of(chat.agent)
        assert model.requests == []

    async def test_a_decorated_tool_is_not_wrapped_again(self, chat: Chat, payments: Payments) -> None:
        tools = chat.shop.tools
        tools["refund"] = fsm.write(tools["refund"], reconcile=chat.shop.lookup)
        tools["find_order"] = fsm.read(tools["find_order"])
        chat.build([FIND, REFUND, "Refunded."], reads=())
        payments.fail_next("lose_reply")
        run = chat.run()
        assert await chat.say(run) == "Refunded."
        assert [step.kind for step in outcome_of(run).steps if step.kind != "model"] == ["read", "write"]
        assert len(payments.refunds) == 1 and "re_1" in chat.results()[-1][1]

    async def test_an_undeclared_tool_is_a_write_and_the_outcome_says_how_to_declare_it(
        self, chat: Chat, payments: Payments
    ) -> None:
        chat.build([FIND], reads=())
        payments.fail_next("hang", on="order")
        outcome = await chat.cancelled_when(lambda: payments.held.count, error=fsm.EffectUncertain)
        assert 0 < str(outcome).index('writes={"find_order"') < str(outcome).index('reads={"find_order"}')

    @pytest.mark.parametrize("day", DAYS)
    async def test_guarding_changes_nothing(self, chat: Chat, model: ScriptedModel, day: str) -> None:
        """The model is sent the same requests, the service gets the same refunds, and the caller the same answers."""

        async def lived(guarded: bool) -> list[Any]:
            with Payments() as payments:
                chat.shop, before, seen = Shop(payments, sync=chat.sync, keys=False), len(model.requests), list[Any]()
                if guarded:
                    chat.build(())
                else:
                    chat.agent = chat.new_agent(chat.needs("alone"))
                payments.fail_next("decline", times=day == "a decline")
                for script in DAYS[day]:
                    model.play(script)
                    (answer,) = await asyncio.gather(
                        chat.say() if guarded else chat.turn_of(chat.agent), return_exceptions=True
                    )
                    if isinstance(answer, BaseException):
                        seen.append(type(answer))
                        break
                    seen.append(answer)
                requests = [(request.history, request.tools) for request in model.requests[before:]]
                return [seen, payments.refunds, chat.shop.notified, requests]

        assert await lived(guarded=False) == await lived(guarded=True)

    @plain_only
    async def test_a_misspelt_write_is_an_error_before_anything_is_sent(self, chat: Chat, payments: Payments) -> None:
        with pytest.raises(Exception, match=r"'refunds'.*refund\b"):
            chat.build([REFUND, "Refunded."], writes={"refunds": {"approve": True}})
            await chat.say()
        assert payments.keys == []

    @plain_only
    async def test_a_name_that_is_like_no_tools_is_reported(self, chat: Chat, caplog: pytest.LogCaptureFixture) -> None:
        try:
            chat.build(["Hello."], writes={"pay_back"})
            await chat.say()
        except ValueError as error:
            assert "pay_back" in str(error)
        else:
            assert ["pay_back" in each.message for each in caplog.records if each.name == "agentfsm"] == [True]

    async def test_inside_unguarded_it_needs_no_run(self, chat: Chat, payments: Payments) -> None:
        chat.shop = Shop(payments, sync=chat.sync, keys=False)
        chat.build([FIND, REFUND, "Refunded."], writes={"refund": {"approve": True}})
        with fsm.unguarded():
            assert await chat.turn_of(chat.agent) == "Refunded."
        assert len(payments.refunds) == 1

    @plain_only
    @pytest.mark.parametrize("options", [{}, {"subject": lambda self: self.name}], ids=["no subject", "self"])
    async def test_two_agents_at_once_each_write_to_their_own_object(self, chat: Chat, options: Any) -> None:
        accounts, agents = [_Account("Ann"), _Account("Bob")], []
        for account in accounts:
            chat.shop.tools = {"credit": account.credit}
            chat.build(
                lambda history: history[-1].text if history[-1].role == "tool" else Call("credit"),
                (),
                writes={"credit": options},
            )
            agents.append(chat.agent)

        async def both() -> Any:
            return await asyncio.gather(*map(chat.turn_of, agents))

        ann, bob = await chat.run().execute(both)
        assert "Ann" in ann and "Bob" in bob and [account.credits for account in accounts] == [1, 1]


class _Account:
    def __init__(self, name: str) -> None:
        self.name, self.credits = name, 0

    def credit(self) -> str:
        """Credits the account."""
        self.credits += 1
        return f"credited {self.name}"
