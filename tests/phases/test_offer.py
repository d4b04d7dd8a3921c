"""What the model is offered, the triggers that it fires, and the limits of a phase."""

from enum import Enum
from functools import partial

import anyio
import attrs
import pytest

import agentfsm as fsm
from agentfsm import Row
from agentfsm.extension import RunControl
from agentfsm.testing import VirtualClock
from tests.phases.shop import CHAT, SUPPORT, find_user, moves, told
from tests.runtime.kit import Flag, hold, running, think, together, until


async def test_the_offer_follows_the_phase():
    async def agent():
        run = fsm.current_run()
        first = run.offer
        await find_user("a")
        return first, run.offer, await fsm.Run().execute(lambda: fsm.current_run().offer)

    first, second, childs = await fsm.Run(phases=SUPPORT).execute(agent)
    assert first == fsm.Offer(tools=("find_user",), instructions="Find out who it is.")
    assert second == fsm.Offer(tools=("echo", "refund", "note"), triggers={"escalate": "They ask for a person."})
    assert childs == fsm.Offer(tools=second.tools)
    assert fsm.Run().offer == fsm.Offer()


async def test_the_model_fires_its_own_triggers_and_no_others(store):
    run = fsm.Run(phases=SUPPORT, store=store)

    async def agent():
        said = [await told(run.choose, "escalate")]
        await find_user("a")
        with pytest.raises(fsm.TransitionRefused, match="fired by the model"):
            run.fire("escalate")
        return said + [await told(run.choose, trigger) for trigger in ("take_over", "refunded", "no", "escalate")]

    *refusals, answer = await run.execute(agent)
    assert {type(refusal) for refusal in refusals} == {fsm.ToolNotAllowed}
    assert (answer, await moves(run)) == ("The phase is now human.", ["verified", "escalate"])


async def test_the_models_trigger_waits_for_an_open_write(shop, store):
    run, shop.slow = fsm.Run(phases=SUPPORT, phase="serve", store=store), True

    async def escalate():
        await shop.landed.wait()
        return await told(run.choose, "escalate")

    async with running(run, together, partial(shop.refund, "1"), escalate) as ending:
        await shop.landed.wait()
        await anyio.sleep(0.02)
        shop.release.set()
    assert (run.phase, type(ending.value[1])) == ("paid", fsm.ToolNotAllowed)


@pytest.mark.parametrize("reads_the_offer", [False, True])
async def test_turns_are_counted_across_a_conversations_runs(store, reads_the_offer):
    @fsm.model
    async def ask():
        return fsm.current_run().phase

    async def turn():
        offer = reads_the_offer and fsm.current_run().offer
        return await ask(), offer and offer.instructions

    seen = [await fsm.Run(phases=CHAT, conversation="chat", store=store).execute(turn) for _ in range(5)]
    assert [phase for phase, _ in seen] == ["verify"] * 4 + ["human"]
    assert not seen[-1][1]


async def test_the_last_turns_tools_still_run():
    async def agent():
        for _ in range(4):
            await think()
        await find_user("a")
        await think()

    run = fsm.Run(phases=SUPPORT)
    await run.execute(agent)
    assert run.phase == "serve"


TIMED = attrs.evolve(CHAT, rows=[*CHAT.rows, Row("expire", "serve", "verify", after=600)])


async def test_a_time_limit_fires_while_the_run_waits(store, release):
    with VirtualClock() as clock:
        run, started = fsm.Run(phases=TIMED, store=store, deadline=None), Flag()

    async def agent():
        await find_user("a")
        await fsm.read(hold.__wrapped__, name="echo")(started, release)

    async with running(run, agent):
        await started.wait()
        clock.advance(590)
        assert run.phase == "serve"
        clock.advance(10)
        await until(run, lambda record: record.trigger == "expire")
        release.set()
    assert run.phase == "verify"


async def test_a_time_limit_passes_between_runs_too(store):
    table = attrs.evolve(CHAT, rows=[*CHAT.rows, Row("expire", "serve", "verify", after=0.05)])
    await fsm.Run(phases=table, conversation="chat", store=store).execute(find_user, "a")
    await anyio.sleep(0.06)
    run = fsm.Run(phases=table, conversation="chat", store=store)
    assert await run.execute(lambda: run.phase) == "verify"


def test_a_name_that_the_agent_does_not_have_is_reported_with_the_nearest():
    def agent():
        RunControl(fsm.current_run()).note_tools(["find_user", "echo"])
        RunControl(fsm.current_run()).note_tools(["refunds", "note"])

    run = fsm.Run(phases=SUPPORT)
    run.execute_sync(agent)
    assert run.outcome.hints == ("The phases name the tool 'refund', which the agent lacks. Did you mean 'refunds'?",)


def test_a_phase_is_equal_to_its_enum_member_after_a_resume_too(durable):
    door = Enum("Door", "OPEN SHUT")
    table = fsm.Definition(states=door, initial="OPEN", final="SHUT", rows=[Row("shut", "OPEN", "SHUT")])
    run = fsm.Run(phases=table, store=durable)
    assert (run.phase, run.fire("shut")) == tuple(door)
    with pytest.raises(ZeroDivisionError):
        run.execute_sync(lambda: 1 / 0)
    assert run.outcome.phase == fsm.Run.resume(run.id, store=durable, phases=table).phase == door.SHUT


def test_a_run_starts_only_in_a_phase_that_there_is():
    with pytest.raises(ValueError, match=r"no phase 'serv'\. Did you mean 'serve'"):
        fsm.Run(phases=SUPPORT, phase="serv")
    with pytest.raises(ValueError, match="phases="):
        fsm.Run(phase="serve")
