"""Phases through crashes, resumes and the runs of a conversation."""

import contextlib
import subprocess
import sys
from functools import partial

import attrs
import pytest

import agentfsm as fsm
from agentfsm import Row
from agentfsm.extension import ToolCall
from agentfsm.store.sql import SqlTransaction
from agentfsm.testing import stop_everywhere
from tests.phases.shop import CHAT, SUPPORT, Shop, find_user, moves, told
from tests.runtime.kit import echo, stopped, think

BY_HAND = fsm.Definition(
    states=["triage", "paying", "done"],
    initial="triage",
    final="done",
    tools={"triage": ["echo"], "paying": ["refund"], "done": []},
    rows=[
        Row("decide", "triage", "paying"),
        Row("paid", "paying", "done"),
        Row("close", ["triage", "paying"], "done", by="caller"),
    ],
)
CRASH = """
import os, sys, agentfsm as fsm
from tests.phases.test_lasting import BY_HAND
run = fsm.Run(id="job", store=fsm.open_store(sys.argv[1]), phases=BY_HAND)
run.execute_sync(lambda: (run.fire("decide"), os._exit(0)))
"""


def interrupt():
    fsm.current_run().cancel(resumable=True)


def test_a_crash_just_after_fire_does_not_undo_the_move(tmp_path):
    subprocess.run([sys.executable, "-c", CRASH, tmp_path / "runs.db"], check=True)
    with fsm.open_store(tmp_path / "runs.db") as store, store.transaction(write=False) as tx:
        assert (tx.run("job").phase, tx.journal("job")[-1].trigger) == ("paying", "decide")


def test_an_agent_that_fires_by_hand_survives_a_stop_anywhere():
    async def scenario(trial):
        shop = Shop()

        async def agent():
            run = fsm.current_run()
            await echo(await think())
            assert isinstance(await told(shop.refund, "42"), fsm.ToolNotAllowed)
            assert run.fire("decide") == "paying"
            await shop.refund("42")
            run.fire("paid")
            await think()

        outcome = await trial.execute(agent)
        assert shop.bank.applied == ["42"] if outcome.state == "completed" else len(shop.bank.applied) <= 1
        assert outcome.state == "completed" or trial.fault.kind != "crash"

    stop_everywhere(scenario, phases=BY_HAND)


async def test_a_resume_replays_moves_and_judges_a_new_write_by_the_latest_phase(shop, durable):
    async def agent(then):
        offered = fsm.current_run().offer.tools
        return offered, await shop.serve("42"), await then()

    async def stop():
        interrupt()

    await stopped(fsm.Run(id="job", store=durable, phases=SUPPORT), agent, stop)
    resumed = fsm.Run.resume("job", store=durable, phases=SUPPORT)
    assert resumed.phase == "paid"
    offered, receipt, second = await resumed.execute(agent, partial(told, shop.refund, "43"))
    assert {"find_user", "refund"} <= set(offered)
    assert (receipt["request"], type(second), shop.bank.applied) == ("42", fsm.ToolNotAllowed, ["42"])
    assert (await moves(resumed), resumed.offer.tools) == ([], ("note",))


async def test_a_model_whose_history_is_ahead_of_the_checkpoint_is_not_refused_again(shop, durable):
    async def model_calls_refund():
        with ToolCall("call").serving():
            return await told(shop.refund, "42")

    async def agent():
        assert isinstance(await model_calls_refund(), fsm.ToolNotAllowed)
        await find_user("a")
        interrupt()

    await stopped(fsm.Run(id="job", store=durable, phases=SUPPORT), agent)
    await fsm.Run.resume("job", store=durable, phases=SUPPORT).execute(model_calls_refund)
    assert shop.bank.applied == ["42"]


async def test_a_replayed_write_does_not_move_the_phase_twice(shop, durable):
    rows = [Row("paid", "first", "second", on="refund"), Row("paid", "second", "done", on="refund")]
    table = fsm.Definition(states=["first", "second", "done"], initial="first", final="done", rows=rows)

    async def agent(stop):
        await shop.refund("42")
        stop()

    await stopped(fsm.Run(id="job", store=durable, phases=table), agent, interrupt)
    resumed = fsm.Run.resume("job", store=durable, phases=table)
    await resumed.execute(agent, lambda: None)
    assert (resumed.phase, shop.bank.applied) == ("second", ["42"])


async def test_moves_before_the_checkpoint_are_not_replayed(durable):
    async def agent():
        run = fsm.current_run()
        run.fire("decide")
        await run.checkpoint({})
        interrupt()

    await stopped(fsm.Run(id="job", store=durable, phases=BY_HAND), agent)
    with pytest.raises(fsm.TransitionRefused, match="'paying'"):
        await fsm.Run.resume("job", store=durable, phases=BY_HAND).execute(agent)


async def test_a_callers_move_ends_the_replay(durable):
    async def agent():
        await echo()
        fsm.current_run().fire("decide")
        interrupt()

    await stopped(fsm.Run(id="job", store=durable, phases=BY_HAND), agent)
    fsm.Run.resume("job", store=durable, phases=BY_HAND).fire("close")
    with pytest.raises(fsm.ToolNotAllowed, match="'done'"):
        await fsm.Run.resume("job", store=durable, phases=BY_HAND).execute(agent)


async def test_a_conversation_goes_on_where_it_left_off_until_a_run_completes_in_an_end(shop, store):
    async def begins_in(then, conversation="chat", **options):
        run, seen = fsm.Run(phases=CHAT, conversation=conversation, store=store, **options), []

        async def agent():
            seen.append(run.phase)
            await then()

        with contextlib.suppress(fsm.RunStopped):
            await run.execute(agent)
        return seen[0]

    async def refund_and_stop():
        await shop.refund("42")
        interrupt()

    assert await begins_in(partial(find_user, "a")) == "verify"
    assert await begins_in(think, conversation="another") == "verify"
    assert await begins_in(refund_and_stop) == "serve"
    assert await begins_in(think) == "paid"
    assert await begins_in(think) == "verify"
    assert await begins_in(think, phase="serve") == "serve"
    assert await begins_in(think) == "serve"


async def test_by_default_each_run_begins_afresh(store):
    new_run = partial(fsm.Run, phases=SUPPORT, conversation="chat", store=store)
    await new_run().execute(find_user, "a")
    with pytest.raises(fsm.ToolNotAllowed, match="'verify'"):
        await new_run().execute(echo)


async def test_the_caller_reads_and_moves_a_conversations_phase_between_runs(store):
    new_run = partial(fsm.Run, phases=CHAT, conversation="chat", store=store)
    await new_run().execute(find_user, "a")
    assert new_run().phase == "serve"
    assert new_run().fire("take_over") == "human"
    assert await new_run().execute(lambda: fsm.current_run().phase) == "human"


async def test_a_stored_phase_that_the_table_has_lost_is_an_error(store):
    await fsm.Run(phases=CHAT, conversation="chat", store=store).execute(find_user, "a")
    other = attrs.evolve(BY_HAND, name=CHAT.name, lasts="conversation")
    with pytest.raises(fsm.NotResumable, match=r"'serve'.*phase="):
        await fsm.Run(phases=other, conversation="chat", store=store).execute(echo)
    await fsm.Run(phases=other, phase="triage", conversation="chat", store=store).execute(echo)


def test_a_run_is_stored_with_its_phase_from_its_first_commit():
    def stored_phase():
        with store.transaction(write=False) as tx:
            return tx.run("job").phase

    store = fsm.open_store(":memory:")
    assert fsm.Run(id="job", store=store, phases=BY_HAND).execute_sync(stored_phase) == "triage"


def test_moves_before_a_checkpoint_that_failed_are_replayed(durable, monkeypatch):
    def fail(*_):
        raise fsm.StoreError("The disk is full.")

    def agent():
        fsm.current_run().fire("decide")
        fsm.current_run().checkpoint_sync({})

    with monkeypatch.context() as patched, pytest.raises(fsm.StoreError):
        patched.setattr(SqlTransaction, "put_checkpoint", fail)
        fsm.Run(id="job", store=durable, phases=BY_HAND).execute_sync(agent)
    (run := fsm.Run.resume("job", store=durable, phases=BY_HAND)).execute_sync(agent)
    assert run.phase == "paying"
