"""What the Temporal host refuses before it reaches a server. The rest is in tests/scale."""

import threading
from dataclasses import dataclass
from functools import partial

import pytest
from pydantic import BaseModel

from agentfsm.integrations.temporal import TemporalAgent
from agentfsm.integrations.temporal.typed import TypedAgent
from agentfsm.store.memory import MemoryStore


@dataclass
class Order:
    id: str
    cents: int = 0


class Customer(BaseModel):
    name: str


async def agent(order: Order, cents: int = 0, tags: "frozenset[str]" = frozenset(), *others: Customer) -> str: ...


def test_arguments_are_rebuilt_from_their_annotations():
    typed, args = TypedAgent(agent), (Order("é", 1), 2, frozenset("abcdefgh"), Customer(name="x"))
    assert typed.bind(typed.encode(args)).args == args
    assert TypedAgent(partial(agent, Order("1"))).bind([5]).args == (Order("1"), 5)


@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        ((), TypeError, "missing a required argument: 'order'"),
        (("42",), TypeError, "argument order of agent can't be read"),
        ((Order("1"), "19"), TypeError, "Argument 2 of agent is not of the type"),
        ((Order("1", "19"),), TypeError, "Argument 1 of agent is not of the type"),
        ((threading.Lock(),), TypeError, "lock has no JSON form"),
        ((Order("x" * 1_000_000),), ValueError, "the limit is 1,000,000"),
    ],
)
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_arguments_that_would_not_arrive_as_they_are_start_nothing(args, error, message, anyio_backend):
    with pytest.raises(error, match=message):
        await TemporalAgent(agent, task_queue="q").start(None, *args)


def test_an_answer_of_another_type_is_not_forced_into_the_declared_one():
    assert TypedAgent(agent).answer('{"note": 1}') == {"note": 1}
    assert TypedAgent(agent).answer("null") is None


def test_a_bad_setup_is_refused_where_it_is_written():
    def unreadable(order: "Absent"): ...  # noqa: F821

    with pytest.raises(TypeError, match="'Absent' is not defined"):
        TemporalAgent(unreadable, task_queue="q")
    with pytest.raises(ValueError, match="deadline must be zero or more"):
        TemporalAgent(agent, task_queue="q", deadline=-1)
    with pytest.raises(TypeError, match="store is not a limit"):
        TemporalAgent(agent, task_queue="q", store=MemoryStore())
    with pytest.raises(ValueError, match="open_store"):
        TemporalAgent(agent, task_queue="q").worker(None, None)
