"""The agent, which workers and clients both import. Only its last line knows of Temporal."""

import asyncio
import os
from dataclasses import dataclass

import httpx

import agentfsm as fsm
from agentfsm.integrations.temporal import TemporalAgent

payments = httpx.AsyncClient(base_url=os.environ.get("PAYMENTS_URL", ""), timeout=None, trust_env=False)


@dataclass
class Refund:
    id: str
    cents: int


def as_refund(reply: httpx.Response) -> Refund:
    data = reply.raise_for_status().json()
    return Refund(data["id"], data["cents"])


@fsm.read(timeout=30, retries=2)
async def find_order(order_id: str) -> dict:
    return (await payments.get(f"/orders/{order_id}")).raise_for_status().json()


@fsm.model(timeout=60)
async def decide(order: dict) -> int:
    """A scripted model, which refunds every order in full."""
    await asyncio.sleep(0.05)
    return order["cents"]


async def find_refund(effect: fsm.Effect) -> fsm.Applied | fsm.NotApplied:
    reply = await payments.get("/refunds", params={"key": effect.idempotency_key})
    return fsm.NotApplied() if reply.status_code == 404 else fsm.Applied(as_refund(reply))


@fsm.write(timeout=30, subject=lambda order_id: order_id, reconcile=find_refund)
async def refund(order_id: str, cents: int) -> Refund:
    key = {"Idempotency-Key": fsm.current_step().idempotency_key}
    return as_refund(await payments.post("/refunds", json={"order_id": order_id, "cents": cents}, headers=key))


async def refund_agent(order_id: str) -> Refund:
    order = await find_order(order_id)
    return await refund(order_id, await decide(order))


refunds = TemporalAgent(refund_agent, task_queue="example-refunds", deadline=300, max_turns=8)
