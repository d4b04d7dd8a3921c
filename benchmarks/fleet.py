"""1,000 runs on three Temporal workers that are killed at random, counted at a payment service that ignores keys.

It starts its own PostgreSQL and Temporal dev server. The agent and the worker are those of examples/two_workers.
"""

import asyncio
import random
import sys
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from statistics import median, quantiles

from temporalio.client import Client

import agentfsm as fsm
from agentfsm.integrations.temporal import RemoteRun
from benchmarks.measure import table
from examples.loopback import Payments
from examples.two_workers.agent import Refund, refunds
from examples.two_workers.processes import Workers
from tests.servers import Postgres, Temporal

WORKERS = 3
AT_ONCE = 100
SERVICE_LATENCY = 0.2
"""Seconds from a refund's landing to its reply, so that many kills fall between the two."""
BETWEEN_KILLS = (1, 5)
LOST_AFTER = 300


async def load(client: Client, service: Payments, workers: Workers, runs: int, *, killing: bool) -> list[object]:
    slots, kills = asyncio.Semaphore(AT_ONCE), 0
    orders = [f"{'killed' if killing else 'calm'}-{number}" for number in range(runs)]

    async def one(order_id: str) -> tuple[Refund, fsm.Outcome]:
        async with slots, asyncio.timeout(LOST_AFTER):
            run = await refunds.start(client, order_id)
            answer = await run.result()
        return answer, await run.wait()

    began, lookups, chance = time.perf_counter(), service.calls["lookup"], random.Random(0)
    work = asyncio.gather(*map(one, orders), return_exceptions=True)
    ended: list[float] = []
    work.add_done_callback(lambda _: ended.append(time.perf_counter()))
    while not (await asyncio.wait([work], timeout=chance.uniform(*BETWEEN_KILLS)))[0]:
        if killing:
            victim, kills = chance.choice(workers.alive), kills + 1
            victim.kill()
            await victim.wait()
            await workers.start()

    paid = Counter(refund["order_id"] for refund in service.refunds)
    order_of = {refund["id"]: refund["order_id"] for refund in service.refunds}
    right = [
        result[1]
        for order_id, result in zip(orders, await work, strict=True)
        if isinstance(result, tuple) and order_of.get(result[0].id) == order_id
    ]
    resumed = sum(any("." in step.id for step in outcome.steps) for outcome in right)  # Later attempts number so.
    duplicates = sum(max(0, paid[order_id] - 1) for order_id in orders)
    speed = f"{runs / (ended[0] - began):.1f}"
    return [runs, kills, resumed, service.calls["lookup"] - lookups, speed, duplicates, runs - len(right)]


async def cancel_latency(
    client: Client, service: Payments, cancel: Callable[[RemoteRun[Refund]], Awaitable[None]], samples: int
) -> list[str]:
    """From the call until the service sees a hanging read's connection close, and until the client has the outcome."""
    reached, settled = [], []
    for _ in range(samples):
        held, hung_up = service.held.count + 1, service.hung_up.count + 1
        service.fail_next("hang", on="order")
        run = await refunds.start(client, "cancelled")
        await service.held.reached(held)
        await asyncio.sleep(random.uniform(0.05, 0.25))  # Out of step with any heartbeat or poll.
        began = time.perf_counter()
        service.hung_up.then(lambda began=began: reached.append(time.perf_counter() - began), hung_up)
        await cancel(run)
        assert (await run.wait()).state == "cancelled"
        settled.append(time.perf_counter() - began)
        await service.hung_up.reached(hung_up)
    figures = (median(reached), quantiles(reached, n=20, method="inclusive")[-1], max(reached), median(settled))
    return [f"{1000 * seconds:.0f} ms" for seconds in figures]


async def measure(url: str, address: str, runs: int, cancels: int) -> bool:
    client = await Client.connect(address)
    with Payments(latency=SERVICE_LATENCY) as service, fsm.open_store(url) as store:
        async with Workers(AGENTFSM_STORE=url, TEMPORAL_ADDRESS=address, PAYMENTS_URL=service.url) as workers:
            await asyncio.gather(*(workers.start() for _ in range(WORKERS)))
            ways = {
                "by id, through PostgreSQL": lambda run: asyncio.to_thread(fsm.cancel, run.id, store=store),
                "through Temporal": RemoteRun.cancel,
            }
            rows = [[name, *await cancel_latency(client, service, way, cancels)] for name, way in ways.items()]
            table([f"{cancels} cancels, one at a time", "to the step: median", "p95", "worst", "to the outcome"], rows)
            loads = [await load(client, service, workers, runs, killing=killing) for killing in (False, True)]
    table(["runs", "kill -9", "runs resumed", "writes looked up", "runs/s", "duplicates", "lost runs"], loads)
    return all(row[-2:] == [0, 0] for row in loads)


def main(runs: int = 1000, cancels: int = 50) -> None:
    with Postgres() as postgres, Temporal() as temporal:
        if not asyncio.run(measure(postgres.new_database(), temporal.address, runs, cancels)):
            sys.exit("A refund was repeated or a run was lost.")
