"""The agents of these tests. Each is told where its payment service is, so that tests can share workers."""

import asyncio
import os
import signal
from dataclasses import dataclass
from decimal import Decimal

import httpx

import agentfsm as fsm

client = httpx.AsyncClient(timeout=None, verify=False, trust_env=False, headers={"Connection": "close"})


@dataclass
class Job:
    url: str
    order_id: str = "42"
    lookup: bool = True
    freeze: bool = False
    """A worker that may stops itself just before the write."""
    approve: bool = False
    then: str = "return"


@dataclass
class Refund:
    id: str
    amount: Decimal


REFUND = Refund("re_1", Decimal("19.99"))
"""The first that a service makes."""


def as_refund(reply):
    return Refund(reply.json()["id"], Decimal(reply.json()["cents"]) / 100)


@fsm.model
async def think():
    """A scripted model."""


@fsm.read
async def find_order(job):
    return (await client.get(f"{job.url}/orders/{job.order_id}")).json()


async def find_refund(effect):
    reply = await client.get(f"{effect.subject[0]}/refunds", params={"key": effect.idempotency_key})
    return {200: lambda: fsm.Applied(as_refund(reply)), 404: fsm.NotApplied}.get(reply.status_code, lambda: None)()


async def refund(url: str, order_id: str, cents: int) -> Refund:
    key = {"Idempotency-Key": fsm.current_step().idempotency_key}
    return as_refund(await client.post(f"{url}/refunds", json={"order_id": order_id, "cents": cents}, headers=key))


async def refunder(job: Job) -> Refund:
    write = fsm.write(
        refund,
        subject=lambda url, order_id: [url, order_id],
        reconcile=find_refund if job.lookup else None,
        approve=job.approve,
    )
    await think()
    order = await find_order(job)
    if job.freeze and os.environ.pop("MAY_FREEZE", None):
        signal.raise_signal(signal.SIGSTOP)
    made = await write(job.url, job.order_id, order["cents"])
    match job.then:
        case "write again":
            await write(job.url, f"{job.order_id}b", 1)
        case "raise":
            raise KeyError("no such customer")
        case "loop":
            while True:
                await think()
        case "stop":
            fsm.current_run().stop({"note": "enough"})
        case "return no data":
            return asyncio.get_running_loop()
        case "return too much":
            return "x" * 3_000_000
    return made


async def by_command(url: str, lookup: bool = True):
    return (await refunder(Job(url, lookup=lookup))).id
