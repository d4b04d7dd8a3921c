"""Each model call is offered what its phase allows. These are skipped unless the agent's class has `offers`."""

import pytest

import agentfsm as fsm
from agentfsm.testing.conformance.chat import Chat, kinds, plain_only
from agentfsm.testing.conformance.shop import FIND, REFUND
from agentfsm.testing.loopback import Call, Payments, Request, ScriptedModel

ESCALATE = Call("escalate")

SUPPORT = fsm.Definition(
    name="support",
    states=["verify", "serve", "paid", "human"],
    initial="verify",
    final=["paid", "human"],
    tools={"verify": ["find_order", "check_stock"], "serve": ["refund"], "human": []},
    instructions={"verify": "Find the order first.", "human": "Say that a person will call."},
    rows=[
        fsm.Row("found", "verify", "serve", on="find_order"),
        fsm.Row("refunded", "serve", "paid", on="refund"),
        fsm.Row("escalate", "serve", "human", by="model", description="The customer asks for a person."),
    ],
)


class Offers:
    @pytest.fixture
    def phased(self, chat: Chat) -> fsm.Run:
        chat.needs("offers")
        return chat.run(phases=SUPPORT)

    async def test_each_phase_has_its_own_offer(self, chat: Chat, model: ScriptedModel, phased: fsm.Run) -> None:
        chat.build([Call("check_stock"), FIND, REFUND, "Refunded."])
        assert await chat.say(phased) == "Refunded." and phased.phase == "paid"
        first, second, serving, paid = model.requests
        assert sorted(first.tools) == ["check_stock", "find_order"] and serving.tools == ["refund", "escalate"]
        assert "find_order" in paid.tools and not {"refund", "notify", "escalate"} & set(paid.tools)
        assert [_system(request).count("Find the order first.") for request in model.requests] == [1, 1, 0, 0]
        assert (first.body["tools"], _system(first)) == (second.body["tools"], _system(second))
        assert "The customer asks for a person." in str(serving.body["tools"])

    async def test_a_closing_answer_is_offered_no_tools(self, chat: Chat, model: ScriptedModel) -> None:
        chat.needs("offers")
        chat.build([FIND, FIND, "It has shipped."])
        run = chat.run(budget=fsm.Budget(repeats=2), closing_answer=True)
        assert await chat.say(run) == "It has shipped." and run.state == "over_budget"
        assert model.requests[-1].tools == [] and "reached its limit" in _system(model.requests[-1])

    async def test_the_model_fires_a_trigger(self, chat: Chat, model: ScriptedModel, phased: fsm.Run) -> None:
        chat.build([FIND, ESCALATE, "A person will call."])
        await chat.say(phased)
        assert phased.phase == "human" and kinds(phased) == ["model", "read", "model", "model"]
        assert model.requests[-1].tools == [] and "a person will call" in _system(model.requests[-1])
        assert "human" in dict(chat.results())["escalate"]

    @plain_only
    async def test_what_is_not_on_offer_is_refused(self, chat: Chat, payments: Payments, phased: fsm.Run) -> None:
        chat.build([[REFUND, ESCALATE], "Sorry."])
        assert await chat.say(phased) == "Sorry." and phased.phase == "verify" and payments.keys == []
        assert ["verify" in result for _, result in chat.results()] == [True, True]

    @plain_only
    async def test_a_stop_beside_a_trigger_tells_that_it_fired(self, chat: Chat, payments: Payments) -> None:
        chat.needs("offers")
        table = fsm.Definition(
            name="desk",
            states=["open", "busy", "shut"],
            initial="open",
            final="shut",
            rows=[fsm.Row("escalate", "open", "busy", by="model"), fsm.Row("close", "busy", "shut")],
        )
        chat.build([[ESCALATE, FIND]])
        payments.fail_next("hang", on="order")
        run = chat.run(phases=table)
        await chat.cancelled_when(lambda: payments.held.count and run.phase == "busy", run)
        assert "never started" not in dict(await chat.next_turn())["escalate"]


def _system(request: Request) -> str:
    return "".join(message.text for message in request.history if message.role == "system")
