"""In each framework, an approval that is given during a pause goes to the same call of a new agent."""

from importlib import import_module

import pytest

import agentfsm as fsm
from agentfsm.testing.conformance.chat import Chat
from examples.loopback import Call
from tests.integrations.test_conformance import ADAPTERS


@pytest.mark.parametrize("adapter", ADAPTERS)
async def test_the_approved_call_goes_out_once(adapter, model, payments):
    agent_class, store = import_module(f"tests.integrations.adapters.{adapter}").Agent, fsm.open_store(":memory:")
    script, writes = [Call("refund", {"order_id": "42", "cents": 500}), "Done."], {"refund": {"approve": True}}
    async with Chat(agent_class, False, model, payments) as chat:
        chat.build(script, writes=writes)
        paused = await chat.stopped(chat.run(store=store, pause_after=0), fsm.RunPaused)
        assert fsm.answer(paused.questions[0].id, True, store=store) and payments.keys == []
        chat.build(script, writes=writes)
        assert await chat.say(fsm.Run.resume(paused.run_id, store=store, pause_after=0)) == "Done."
    assert [refund["cents"] for refund in payments.refunds] == [500]
