"""Python evaluates an annotation only when it is asked to, so users' functions name types that may never exist."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import agentfsm as fsm
from agentfsm.integrations.openai import Tools
from tests.runtime.kit import stopped, think

if TYPE_CHECKING:
    from shop import Client, Order


def order_of(order: Order) -> Order:
    return order


def look_up(effect: fsm.Effect[Order]) -> Client: ...


def is_known(facts: Order) -> bool:
    return True


async def test_steps_options_guards_and_agents_may_name_types_that_only_a_type_checker_has():
    sent = []

    @fsm.write(subject=order_of, details=order_of, reconcile=look_up)
    async def refund(order: Order, client: Client | None = None) -> Order:
        sent.append(order)
        return order

    async def agent(order: Order) -> Order:
        return await refund(await fsm.read(thread="caller")(order_async)(order))

    async def order_async(order: Order) -> Order:
        return order

    rows = [fsm.Row("paid", "open", "closed", on="refund", guards="is_known")]
    phases = fsm.Definition(states=["open", "closed"], initial="open", final="closed", guards=[is_known], rows=rows)
    async with fsm.Supervisor() as supervisor:
        run = supervisor.start(fsm.Run(phases=phases, budget=fsm.Budget(repeats=3)), agent, "42")
        assert await supervisor.result(run) == "42"
    assert (sent, run.phase) == (["42"], "closed")


@fsm.write
async def pay(prices: frozendict[str, int], client: Client | None = None) -> Receipt:
    return Receipt(sum(prices.values()))


@dataclass
class Receipt:
    cents: int


async def test_a_replayed_result_has_its_declared_class_whatever_the_other_annotations_name(store):
    async def agent():
        await think()
        return await think(await pay(frozendict(tea=3, cake=4)))

    await stopped(fsm.Run(conversation="chat", store=store, max_turns=1), agent)
    run = fsm.Run(conversation="chat", store=store)
    assert await run.execute(agent) == Receipt(7)
    assert [step.replayed for step in run.outcome.steps] == [False, True, False]


async def test_a_loops_tool_gets_the_arguments_that_can_be_checked_converted():
    def bill(receipt: Receipt, order: Order, client: Client.Pool[int] = None):
        return repr((receipt, order, client))

    function = {"name": "bill", "arguments": '{"receipt": {"cents": 5}, "order": 1, "client": 2}'}
    reply = {"role": "assistant", "tool_calls": [{"id": "a", "type": "function", "function": function}]}
    history = []
    await fsm.Run().execute(Tools([bill]).run, reply, history)
    assert history[-1]["content"] == "(Receipt(cents=5), 1, 2)"
