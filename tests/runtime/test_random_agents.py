"""The contract holds for agents that nobody designed. `python -m benchmarks soak` plays many more of them."""

import logging

from agentfsm.machine.run import ENDS
from tests.runtime.chaos.crowd import Crowd


async def test_random_agents_keep_the_contract_and_leak_nothing(store, anyio_backend, caplog):
    caplog.set_level(logging.ERROR, "agentfsm")
    first = 1000 * (2 * (anyio_backend == "trio") + store.keeps_runs)
    crowd = Crowd(at_once=20, grace=0.15, store=store if store.keeps_runs else None)
    await crowd.play(range(first, first + 150))
    assert not crowd.breaches
    assert not caplog.records
    assert len(crowd.endings.keys() & set(ENDS)) >= 4
