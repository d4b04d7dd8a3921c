"""Rows with `on=`, and the writes that they hold."""

from functools import partial

import anyio
import attrs
import pytest

import agentfsm as fsm
from agentfsm import Row
from agentfsm.machine.position import OpenWrite
from tests.phases.shop import CHAT, SUPPORT, find_user, moves, told
from tests.runtime.kit import echo, running, stopped, think, together


async def test_a_tools_success_moves_the_phase_before_its_caller_goes_on(shop, store):
    run = fsm.Run(phases=SUPPORT, store=store)

    async def agent():
        seen = []
        for call, argument in [(find_user, None), (find_user, "a"), (shop.refund, "unknown"), (shop.refund, "42")]:
            await told(call, argument)
            seen.append(run.phase)
        return seen

    assert await run.execute(agent) == ["verify", "serve", "serve", "paid"]
    assert (await moves(run), run.outcome.phase) == (["verified", "refunded"], "paid")


def test_sync_tools_move_it_too(store):
    paid = []
    find, refund = fsm.read(str, name="find_user"), fsm.write(lambda order: paid.append(order) or 1, name="refund")
    run = fsm.Run(phases=SUPPORT, store=store)
    with pytest.raises(fsm.ToolNotAllowed, match="'paid' allows note"):
        run.execute_sync(lambda: [find("a"), refund("1"), refund("2")])
    assert paid == ["1"]


async def test_writes_in_parallel_are_judged_in_the_phase_that_follows(shop, store):
    async def agent():
        calls = [(shop.refund, "1"), (shop.refund, "2"), (shop.note, "noted")]
        return await together(*(partial(told, *call) for call in calls))

    results = await fsm.Run(phases=SUPPORT, phase="serve", store=store).execute(agent)
    assert [type(result) for result in results].count(fsm.ToolNotAllowed) == 1
    assert len({"1", "2"} & set(shop.bank.applied)) == 1


async def test_a_held_write_may_be_one_that_only_the_next_phase_allows(shop, store):
    table, shop.slow = attrs.evolve(SUPPORT, tools={**SUPPORT.tools, "serve": ["refund"]}), True

    async def later():
        await shop.landed.wait()
        await together(partial(shop.note, "noted"), let_go)

    async def let_go():
        await anyio.sleep(0.02)
        shop.release.set()

    await fsm.Run(phases=table, phase="serve", store=store).execute(together, partial(shop.refund, "1"), later)
    assert shop.bank.applied == ["1", "noted in paid"]


async def test_a_write_that_was_not_applied_lets_the_next_one_go(shop, store):
    run = fsm.Run(phases=SUPPORT, phase="serve", store=store)
    await run.execute(together, partial(told, shop.refund, "unknown"), partial(shop.refund, "2"))
    assert (shop.bank.applied, run.phase) == (["2"], "paid")


async def test_a_write_inside_it_is_not_held(shop, store):
    @fsm.write
    async def refund():
        return await shop.note("noted")

    run = fsm.Run(phases=SUPPORT, phase="serve", store=store)
    await run.execute(refund)
    assert (shop.bank.applied, run.phase) == (["noted in serve"], "paid")


async def test_a_lost_reply_moves_the_phase_once_it_is_looked_up(shop, store):
    async def agent():
        shop.bank.lose_next_reply()
        await shop.serve("1")
        return await told(shop.refund, "2")

    assert isinstance(await fsm.Run(phases=SUPPORT, store=store).execute(agent), fsm.ToolNotAllowed)
    assert shop.bank.applied == ["1"]


@pytest.mark.parametrize(
    ("verdict", "phase", "applied"), [(fsm.Applied("receipt"), "paid", ["1"]), (fsm.NotApplied(), "paid", ["1", "2"])]
)
async def test_an_uncertain_write_holds_the_others_until_a_person_settles_it(shop, durable, verdict, phase, applied):
    new_run = partial(fsm.Run, phases=CHAT, conversation="chat", store=durable)
    shop.can_look_up = False
    shop.bank.lose_next_reply()
    (doubt,) = (await stopped(new_run(), shop.serve, "1")).uncertain
    held = await stopped(new_run(), shop.refund, "2")
    assert (held.state, [effect.subject for effect in held.uncertain]) == ("effect_uncertain", ["1"])

    fsm.resolve(doubt.idempotency_key, verdict, store=durable, by="reviewer")
    run = new_run()
    await run.execute(told, shop.refund, "2")
    assert (run.phase, shop.bank.applied) == (phase, applied)


async def test_two_live_runs_of_a_conversation_make_one_refund(shop, store):
    new_run, shop.slow = partial(fsm.Run, phases=CHAT, conversation="chat", store=store), True
    first, second = new_run(), new_run()

    async def rival():
        await shop.landed.wait()
        return await told(shop.refund, "2")

    async with running(first, shop.serve, "1"):
        await shop.landed.wait()
        async with running(second, rival) as ending:
            await anyio.sleep(0.05)
            shop.release.set()
    assert (shop.bank.applied, type(ending.value)) == (["1"], fsm.ToolNotAllowed)


@pytest.mark.parametrize("order", [{"order": "42"}, {"order": "42", "reason": "again"}], ids=["replayed", "told"])
async def test_a_lost_result_moves_the_phases_of_the_run_that_is_given_it(shop, store, order):
    @fsm.write(subject=lambda order: order)
    async def refund(order, reason=""):
        return shop.bank.apply(order)

    async def interrupted():
        await refund("42")
        fsm.current_run().cancel()

    new_run = partial(fsm.Run, phases=SUPPORT, phase="serve", conversation="chat", store=store)
    await stopped(new_run(), interrupted)
    run = new_run()
    await run.execute(told, partial(refund, **order))
    assert (run.phase, shop.bank.applied) == ("paid", ["42"])


async def test_only_a_move_that_cannot_allow_it_again_may_overtake_an_open_write(shop, store):
    run, shop.slow = fsm.Run(phases=SUPPORT, store=store), True
    async with running(run, shop.serve):
        await shop.landed.wait()
        with pytest.raises(fsm.TransitionRefused, match="refund is still open"):
            run.fire("start_over")
        assert run.fire("take_over") == "human"
        shop.release.set()
    assert (run.state, run.phase) == ("completed", "human")


async def test_a_guard_that_raises_fails_the_run_and_allows_no_second_write(shop, store):
    table = attrs.evolve(CHAT, guards={"found": lambda facts: facts.result["no such key"]})
    run = fsm.Run(phases=table, phase="serve", conversation="chat", store=store)
    with pytest.raises(KeyError):
        await run.execute(together, partial(shop.refund, "1"), partial(shop.refund, "2"))
    mended = fsm.Run(phases=CHAT, conversation="chat", store=store)
    await mended.execute(told, shop.refund, "3")
    assert (len(shop.bank.applied), mended.phase) == (1, "paid")


async def test_a_child_runs_write_moves_both_tables(shop, store):
    own = fsm.Definition(states=["a", "b"], initial="a", final="b", rows=[Row("done", "a", "b", on="refund")])

    async def agent():
        child = fsm.Run(phases=own)
        await child.execute(shop.serve)
        return child.phase

    run = fsm.Run(phases=SUPPORT, store=store)
    assert (await run.execute(agent), run.phase) == ("b", "paid")


async def test_an_unlisted_end_allows_reads_and_no_write(shop):
    async def agent():
        return await echo("read"), str(await told(shop.note, "noted"))

    said = await fsm.Run(phases=SUPPORT, phase="human").execute(agent)
    assert said == ("read", "note was not called: the phase 'human' allows no writes.")


@pytest.mark.parametrize(
    ("tool", "message"),
    [
        (fsm.write(print, name="refund", on_uncertain="tell"), 'on_uncertain="tell"'),
        (fsm.read(print, name="refund"), "lists refund in writes"),
        (fsm.write(print, name="echo"), "doesn't list echo in writes"),
    ],
)
def test_a_tool_that_is_not_what_the_table_says_fails_the_run(tool, message):
    with pytest.raises(fsm.InvalidDefinition, match=message):
        fsm.Run(phases=attrs.evolve(SUPPORT, writes=["refund", "note"]), phase="serve").execute_sync(tool)


async def test_a_read_that_succeeds_while_a_write_is_open_moves_the_phase_after_that_write(shop, store):
    rows = [Row("refunded", "serve", "paid", on="refund"), Row("seen", ["serve", "paid"], "seen", on="echo")]
    table = fsm.Definition(states=["serve", "paid", "seen"], initial="serve", final="seen", rows=rows)
    shop.slow, run = True, fsm.Run(phases=table, store=store)

    async def look():
        await shop.landed.wait()
        await echo()
        shop.release.set()

    await run.execute(together, partial(shop.refund, "42"), look)
    assert await moves(run) == ["refunded", "seen"]


async def test_an_open_write_whose_intent_was_never_stored_holds_nothing(shop, store):
    async def agent():
        await find_user("someone")
        with store.transaction() as tx:
            position = tx.positions("conversation:chat")["support"]
            tx.put_position("conversation:chat", "support", position.after_intent(OpenWrite("lost", "refund")))
        await shop.refund("42")

    await (run := fsm.Run(phases=CHAT, store=store, conversation="chat")).execute(agent)
    assert run.phase == "paid"


async def test_a_turn_that_a_stop_refuses_reaches_no_limit_of_the_phase():
    async def agent():
        for _ in range(4):
            await think()
        run.stop()
        await think()

    await (run := fsm.Run(phases=SUPPORT)).execute(agent)
    assert run.phase == "verify"
