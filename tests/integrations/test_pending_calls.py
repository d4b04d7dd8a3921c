"""A call that awaits an answer is left pending by a pause, and is the first thing that a resume does."""

import pytest

import agentfsm as fsm
from agentfsm.integrations.core import MAY_HAVE_HAPPENED
from examples.loopback import Call
from tests.integrations.adapters import anthropic_messages, openai_chat, openai_responses


@pytest.fixture(params=[openai_chat, openai_responses, anthropic_messages], ids=lambda module: module.__name__[28:])
async def shop(request, model):
    calls = []

    def note(name):
        calls.append(name)
        return f"{name} done"

    async def look():
        return note("look")

    async def refund(cents: int):
        return note(f"refund {cents}")

    model.play([[Call("look"), Call("refund", {"cents": 500})], "Refunded."])
    agent = request.param.Agent(
        model, [look, refund], stream=False, reads={"look"}, writes={"refund": {"approve": True}}
    )
    agent.calls, agent.store = calls, fsm.open_store(":memory:")
    yield agent
    await agent.aclose()
    assert model.rejected == []


async def go_on(agent):
    await agent.tools.run_pending(agent.messages)
    return (await agent.reply())[1]


class ShutsDown(fsm.Observer):
    def recorded(self, record, step):
        if record.trigger == "ask":
            step.run.cancel(resumable=True)


@pytest.mark.parametrize("stop", ["pause", "shutdown"])
async def test_a_resume_runs_the_approved_call_without_asking_the_model_for_it(shop, model, stop):
    run = fsm.Run(id="job", store=shop.store, pause_after=0 if stop == "pause" else None)
    if stop == "shutdown":
        run.observe(ShutsDown())
    with pytest.raises(fsm.RunStopped):
        await run.execute(shop.turn, "Refund it")
    assert ("never started" in str(shop.messages)) == (stop == "shutdown")
    fsm.answer(run.outcome.questions[0].id, True, store=shop.store)

    assert await fsm.Run.resume("job", store=shop.store).execute(go_on, shop) == "Refunded."
    assert (shop.calls, len(model.requests)) == (["look", "refund 500"], 2)
    assert [m.text for m in model.requests[-1].history if m.role == "tool"] == ["look done", "refund 500 done"]


async def test_another_run_makes_the_history_whole_and_sends_nothing(shop, model):
    with pytest.raises(fsm.RunPaused):
        await fsm.Run(store=shop.store, pause_after=0).execute(shop.turn, "Refund it")
    await fsm.Run(store=shop.store).execute(go_on, shop)
    assert (shop.calls, model.requests[-1].history[-1].text) == (["look"], MAY_HAVE_HAPPENED.text)
