"""The contract, for every integration. Each file in `adapters/` defines one:

class Agent:
    sync = False    # optional; if true, `turn` and all the tools are plain functions
    def __init__(self, model, tools, /, *, stream, **declarations): ...
    async def turn(self, prompt): ...   # the next turn of one conversation; returns the answer's text
    async def aclose(self): ...
"""

import asyncio
import itertools
from importlib import import_module
from pathlib import Path

import pytest

import agentfsm as fsm
from examples.loopback import Call, Reply
from tests.integrations.conversation import Chat, status, steps
from tests.integrations.shop import FIND, REFUND, until

ADAPTERS = sorted(path.stem for path in (Path(__file__).parent / "adapters").glob("[!_]*.py"))


@pytest.fixture(params=ADAPTERS)
async def chat(request, stream, model, payments):
    adapter = import_module(f"tests.integrations.adapters.{request.param}").Agent
    async with Chat(adapter, stream, model, payments) as chat:
        yield chat


async def test_model_calls_and_tools_become_steps(chat, payments):
    chat.build([FIND, REFUND, "Refunded."])
    run = chat.run()
    assert await chat.say(run) == "Refunded."
    assert [step.kind for step in run.outcome.steps] == ["model", "read", "model", "write", "model"]
    assert {step.status for step in run.outcome.steps} == {"succeeded"}
    assert (run.outcome.turns, run.outcome.usage) == (3, fsm.Usage(30, 15))
    assert payments.keys == [steps(run.outcome, "refund")[0].idempotency_key]
    (_, order), (_, refund) = await chat.next_turn()
    assert "1999" in order and "re_1" in refund


async def test_outside_a_run_the_error_shows_the_missing_line(chat, model):
    chat.build([REFUND, "Refunded."])
    with pytest.raises(Exception, match=r"fsm\.Run\(\)\.execute"):
        await (asyncio.to_thread(chat.agent.turn, "Hello.") if chat.sync else chat.agent.turn("Hello."))
    assert model.requests == []


async def test_a_decorated_tool_is_not_wrapped_again(chat, payments):
    tools = chat.shop.tools
    tools["refund"] = fsm.write(tools["refund"], reconcile=chat.shop.lookup)
    tools["find_order"] = fsm.read(tools["find_order"])
    chat.build([FIND, REFUND, "Refunded."], reads=())
    payments.fail_next("lose_reply")
    run = chat.run()
    assert await chat.say(run) == "Refunded."
    assert [step.kind for step in run.outcome.steps if step.kind != "model"] == ["read", "write"]
    assert len(payments.refunds) == 1 and "re_1" in chat.results()[-1][1]


async def test_an_undeclared_tool_is_a_write_and_the_outcome_says_how_to_declare_it(chat, payments):
    chat.build([FIND], reads=())
    payments.fail_next("hang", on="order")
    outcome = await chat.cancelled_when(lambda: payments.held.count, error=fsm.EffectUncertain)
    assert 'reads={"find_order"}' in str(outcome)


async def test_cancel_in_a_slow_read(chat, payments):
    chat.build([FIND])
    payments.fail_next("hang", on="order")
    outcome = await chat.cancelled_when(lambda: payments.held.count)
    assert status(outcome, "find_order") == "cancelled"
    if not chat.sync:
        assert outcome.still_running == ()
        await payments.hung_up.reached()
    ((_, result),) = await chat.next_turn()
    assert "interrupted" in result


async def test_deadline_over_a_blocked_sync_tool(chat):
    chat.build([Call("blocked")])
    run = await chat.outlasted(lambda run, clock: clock.advance(100), fsm.RunTimedOut)
    assert run.outcome.still_running == ("blocked",)
    ((_, result),) = await chat.next_turn()
    assert "interrupted" in result


async def test_a_tool_that_swallows_the_cancel(chat, model):
    chat.build([Call("stubborn"), REFUND])
    run = await chat.outlasted(lambda run, clock: run.cancel(), fsm.RunCancelled)
    assert run.outcome.still_running == ("stubborn",)
    chat.shop.released.set()
    await until(lambda: not run.outcome.still_running)
    assert len(model.requests) == 1
    ((_, result),) = await chat.next_turn()
    assert "interrupted" in result


async def test_a_timeout_reaches_the_model_as_a_result(chat, payments):
    chat.build([FIND, "It is slow."], reads={"find_order": {"timeout": 0.1}})
    payments.fail_next("hang", on="order")
    assert await chat.say() == "It is slow."
    assert "find_order timed out" in chat.results()[0][1]


async def test_a_write_that_was_not_applied_reaches_the_model_as_a_result(chat, payments):
    chat.build([REFUND, REFUND, "Refunded."], writes={"refund": {"reconcile": chat.shop.lookup}})
    payments.fail_next("lose_request")
    assert await chat.say() == "Refunded."
    (_, first), (_, second) = chat.results()
    assert "was not applied" in first and "re_1" in second
    assert len(payments.refunds) == 1 and payments.keys[0] == payments.keys[1]


async def test_a_lost_reply_with_a_model_that_asks_again(chat, model, payments):
    chat.build(itertools.repeat(REFUND))
    payments.fail_next("lose_reply")
    outcome = await chat.stopped(chat.run(), fsm.EffectUncertain)
    assert [effect.tool_name for effect in outcome.uncertain] == ["refund"] and len(model.requests) == 1
    with pytest.raises(fsm.EffectUncertain):
        await chat.say(prompt="Try again.")
    assert len(payments.refunds) == 1
    (_, first), (_, second) = await chat.next_turn()
    assert "may have happened" in first and "never started" in second


async def test_a_lost_reply_is_found_by_its_lookup(chat, payments):
    subject = lambda order_id: order_id  # noqa: E731
    chat.build([REFUND, "Refunded."], writes={"refund": {"reconcile": chat.shop.lookup, "subject": subject}})
    payments.fail_next("lose_reply")
    assert await chat.say() == "Refunded."
    assert len(payments.refunds) == 1 and "re_1" in chat.results()[0][1]


@pytest.mark.parametrize("then", ["try again", "resume"])
async def test_cancel_in_a_write(chat, payments, then):
    reachable = []
    chat.build([REFUND], writes={"refund": {"reconcile": lambda effect: reachable and chat.shop.lookup(effect)}})
    payments.fail_next("hang_after_landing")
    store = fsm.open_store(":memory:")
    run = chat.run(store=store)
    outcome = await chat.cancelled_when(lambda: payments.held.count, run, fsm.EffectUncertain, resumable=True)
    assert outcome.stop_reason == "cancel"
    reachable.append(True)
    chat.model.play([REFUND, "Refunded."])
    again = fsm.Run.resume(run.id, store=store) if then == "resume" else chat.run(store=store)
    assert await chat.say(again, "Try again.") == "Refunded."
    (_, first), (_, second) = chat.results()
    assert "may have happened" in first and "re_1" in second
    assert len(payments.refunds) == 1


async def test_a_write_that_finishes_after_the_cancel_is_in_the_history_and_so_is_seen(chat, payments):
    chat.build([REFUND])
    run = chat.run(grace=20)
    payments.landed.then(run.cancel)
    assert status(await chat.stopped(run), "refund") == "succeeded"
    chat.model.play([REFUND, "Refunded again."])
    await chat.say(prompt="Refund as much again.")
    (_, first), (_, second) = chat.results()
    assert "re_1" in first and "re_2" in second


async def test_three_parallel_calls_stopped_with_one_finished_one_running_and_one_not_started(chat, payments):
    chat.build([[Call("check_stock"), FIND, Call("notify")]], writes={"notify": {"approve": True}})
    payments.fail_next("hang", on="order")
    run, finished = chat.run(), []

    class Watch(fsm.Observer):
        def recorded(self, record, step):
            finished.extend([record] if (record.tool_name, record.dest) == ("check_stock", "succeeded") else [])

    run.observe(Watch())
    await chat.cancelled_when(lambda: finished and payments.held.count and run.waiting, run)
    results = dict(await chat.next_turn())
    assert "7 in stock" in results["check_stock"]
    assert "interrupted" in results["find_order"]
    assert "never started" in results["notify"] and chat.shop.notified == []


async def test_a_sibling_that_raises_during_a_write(chat, payments):
    """Some frameworks fail the run, and some tell the model. Either way the write runs to its end."""
    chat.build([[REFUND, Call("broken")], "One of them failed."])
    payments.fail_next("hang_after_landing")
    run = chat.run(grace=20)
    saying = asyncio.gather(chat.say(run), return_exceptions=True)
    await until(chat.shop.entered.is_set)
    await asyncio.sleep(0.1)  # Time for the framework to cancel the sibling, if it does.
    payments.release()
    await saying
    assert run.state in ("completed", "failed")
    assert steps(run.outcome, "refund")[0].effect_status == "confirmed" and payments.hung_up.count == 0
    assert "re_1" in dict(await chat.next_turn())["refund"] and len(payments.refunds) == 1


async def test_a_stalled_reply_is_cut_off_and_its_half_sent_call_never_runs(chat, model, payments):
    chat.build([Reply("One moment.", [REFUND], stall="tool_call")])
    outcome = await chat.cancelled_when(lambda: model.held.count)
    assert outcome.steps[0].status == "cancelled" and outcome.usage.output_tokens is None
    if not chat.sync:
        await model.hung_up.reached()
    assert all("never started" in result for _, result in await chat.next_turn())
    assert payments.keys == []


async def test_the_models_own_timeout(chat):
    chat.build([Reply("One moment.", stall="text")], model={"timeout": 0.3})
    with pytest.raises(fsm.StepTimedOut):
        await chat.say()


async def test_max_turns(chat, model):
    chat.build(itertools.repeat(FIND))
    outcome = await chat.stopped(chat.run(max_turns=2), fsm.MaxTurnsExceeded)
    assert outcome.turns == len(model.requests) == 2
    assert ["1999" in result for _, result in await chat.next_turn()] == [True, True]


async def test_a_graceful_stop_loses_nothing(chat, model, payments):
    chat.build([[REFUND, Call("hand_over")]])
    payments.fail_next("hang_after_landing")
    assert await chat.say() == "handed over"
    assert len(model.requests) == 1
    results = dict(await chat.next_turn())
    assert "re_1" in results["refund"] and "a person has it" in results["hand_over"]


async def test_a_budget_that_refuses_a_call_is_told_as_never_started(chat, payments):
    chat.build([FIND, REFUND])
    await chat.stopped(chat.run(budget=fsm.Budget(tool_calls=1)), fsm.BudgetExceeded)
    results = dict(await chat.next_turn())
    assert "1999" in results["find_order"] and "never started" in results["refund"] and payments.keys == []


async def test_the_hosts_cancel(chat, payments):
    chat.build([FIND])
    payments.fail_next("hang", on="order")
    run = chat.run()
    saying = asyncio.create_task(chat.say(run))
    await payments.held.reached()
    saying.cancel()
    with pytest.raises(asyncio.CancelledError):
        await saying
    assert run.state == "cancelled"
    ((_, result),) = await chat.next_turn()
    assert "interrupted" in result
