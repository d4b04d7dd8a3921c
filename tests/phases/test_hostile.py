"""Seeded agents that call any tool at any time. What `check` proves of the table must hold of the bank."""

import contextlib
import random
from functools import partial

import anyio
import attrs
import pytest

import agentfsm as fsm
from agentfsm import Row
from agentfsm.testing import Spec, check
from tests.phases.shop import CHAT, Shop, find_user, told
from tests.runtime.kit import think, together

# With no end that a run could complete in, the conversation never begins afresh.
TABLE = attrs.evolve(
    CHAT,
    states=["verify", "serve", "paid", "closed"],
    final="closed",
    rows=[
        Row("verified", "verify", "serve", on="find_user", guards="found"),
        Row("refunded", "serve", "paid", on="refund"),
        Row("start_over", "serve", "verify", by=["agent", "caller", "model"]),
        Row("expire", "serve", "verify", after_turns=2, after=0.01),
        Row("close", "paid", "closed", by="caller"),
    ],
)


def test_the_table_allows_one_refund():
    assert check(Spec(TABLE, at_most={"refund": 1})).complete


async def hostile(rng, shop):
    run = fsm.current_run()

    async def start_over():
        with contextlib.suppress(fsm.TransitionRefused):
            run.fire("start_over")

    async def lose_a_reply():
        shop.bank.lose_next_reply()

    async def stop():
        run.cancel(resumable=True)

    refunds = [partial(shop.refund, order) for order in ("1", "2", "3", "unknown")]
    calls = [*refunds, *[partial(find_user, "a")] * 3, partial(run.choose, "start_over"), start_over, lose_a_reply]

    async def after_a_while(call, ticks):
        for _ in range(ticks):
            await anyio.lowlevel.checkpoint()
        await told(call)

    for _ in range(4):
        await think()
        chosen = rng.sample(calls, 4) + [stop] * (rng.random() < 0.1)
        await together(*(partial(after_a_while, call, rng.randrange(6)) for call in chosen))


async def test_runs_of_one_conversation_make_at_most_one_refund_between_them(store):
    refunded = 0
    for seed in range(12):
        shop, rng = Shop(), random.Random(seed)

        async def one_run(shop=shop, rng=rng, conversation=f"chat {seed}"):
            with contextlib.suppress(fsm.RunStopped):
                await fsm.Run(phases=TABLE, conversation=conversation, store=store).execute(hostile, rng, shop)

        await together(one_run, one_run, one_run)
        await one_run()
        phase = fsm.Run(phases=TABLE, conversation=f"chat {seed}", store=store).phase
        assert (len(shop.bank.applied), seed) == (phase == "paid", seed)
        refunded += len(shop.bank.applied)
    assert refunded > 6


@pytest.mark.scale
async def test_and_so_do_they_on_postgresql(postgres_url):
    with fsm.open_store(postgres_url) as store:
        await test_runs_of_one_conversation_make_at_most_one_refund_between_them(store)
