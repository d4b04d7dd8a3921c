"""How long a store keeps a position, and the verdict that one waits for."""

import time
from functools import partial

import attrs
import pytest

import agentfsm as fsm
from agentfsm.machine.ledger import LAPSE
from agentfsm.machine.position import Move, OpenWrite, Position
from agentfsm.store.memory import MemoryStore
from agentfsm.store.pruning import prune
from tests.phases.shop import CHAT, SUPPORT, find_user, told
from tests.runtime.kit import stopped


@pytest.fixture(params=["memory", "sqlite", pytest.param("postgres", marks=pytest.mark.scale)])
def keeper(request, tmp_path):
    if request.param == "memory":
        yield MemoryStore(keeps_runs=True)
    else:
        place = tmp_path / "runs.db" if request.param == "sqlite" else request.getfixturevalue("postgres_url")
        with fsm.open_store(place) as store:
            yield store


def kept(store, *timelines):
    with store.transaction(write=False) as tx:
        return [timeline for timeline in timelines if tx.positions(timeline)]


def test_a_position_comes_back_as_it_was_stored(keeper):
    trail = (Move("a", "go", "é\0", "pay", ("refund",)), Move("a", "go", "b"))
    position = Position(phase="é\0", entered_at=1.5, open_writes=(OpenWrite("k", "pay"),), counted=("j",), trail=trail)
    with keeper.transaction() as tx:
        tx.put_position("run:1", "support", attrs.evolve(position, turns=1))
        tx.put_position("run:1", "support", position)
    with keeper.transaction(write=False) as tx:
        assert tx.positions("run:1") == {"support": position}


async def test_prune_keeps_only_the_positions_of_conversations_that_have_not_finished(shop, keeper):
    await fsm.Run(id="job", phases=SUPPORT, store=keeper).execute(find_user, "a")
    await fsm.Run(phases=CHAT, conversation="going", store=keeper).execute(find_user, "a")
    await fsm.Run(phases=CHAT, conversation="finished", store=keeper).execute(shop.serve)
    timelines = ["run:job", "conversation:going", "conversation:finished"]
    prune(keeper, time.time() - 60)
    assert kept(keeper, *timelines) == timelines
    prune(keeper, time.time() + 60)
    assert kept(keeper, *timelines) == ["conversation:going"]


async def test_nor_does_the_default_store_keep_more(shop):
    store = MemoryStore()
    await fsm.Run(id="job", phases=SUPPORT, store=store).execute(find_user, "a")
    await fsm.Run(phases=CHAT, conversation="finished", store=store).execute(shop.serve)
    assert kept(store, "run:job", "conversation:finished") == []


async def test_a_verdict_outlasts_a_prune_until_the_phase_has_followed_it(shop, keeper):
    new_run, shop.can_look_up = partial(fsm.Run, phases=CHAT, conversation="chat", store=keeper), False
    shop.bank.lose_next_reply()
    (doubt,) = (await stopped(new_run(), shop.serve, "1")).uncertain
    fsm.resolve(doubt.idempotency_key, fsm.Applied("receipt"), store=keeper, by="reviewer")
    with keeper.transaction() as tx:
        tx.put_effect(attrs.evolve(tx.effect(doubt.idempotency_key), updated_at=tx.now - 2 * LAPSE))
    assert prune(keeper, time.time() + 60).runs == 1
    assert isinstance(await new_run().execute(told, shop.refund, "2"), fsm.ToolNotAllowed)
