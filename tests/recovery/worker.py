"""A process that runs or resumes a small refund agent, and prints how that ended. Its argument is JSON options.

`die_at` and `pause_at` name the point at which it sends itself SIGKILL or SIGSTOP. At `fill_at` its disk is full.
"""

import asyncio
import json
import os
import resource
import signal
import sys
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass
from decimal import Decimal
from http.client import HTTPConnection
from types import SimpleNamespace

import agentfsm as fsm
from agentfsm.store.sqlite import SqliteStore

DEFAULTS = {"id": "job", "resume": False, "lookup": True, "sync": False, "conversation": None}
options = SimpleNamespace(**DEFAULTS | dict.fromkeys(["die_at", "pause_at", "fill_at"]) | json.loads(sys.argv[1]))


def reach(point):
    if point == options.die_at:
        os.kill(os.getpid(), signal.SIGKILL)
    if point == options.pause_at:
        options.pause_at = None
        with store._writer.lock:  # A process that is paused inside a transaction would stop all the others too.
            signal.raise_signal(signal.SIGSTOP)
    if point == options.fill_at:
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))


class Store(SqliteStore):
    @contextmanager
    def transaction(self, **kind):
        with super().transaction(**kind) as tx:
            yield tx
            intent = kind.get("durable") and tx.unresolved()
            if intent:
                reach("inside the intent's commit")
        if intent:
            reach("after the intent")


def request(method, path, body=None, **headers):
    with closing(HTTPConnection(options.url.removeprefix("http://"))) as connection:
        connection.request(method, path, body and json.dumps(body), headers)
        reply = connection.getresponse()
        return reply.status, json.load(reply)


@dataclass
class Refund:
    id: str
    amount: Decimal


def as_refund(data):
    return Refund(data["id"], Decimal(data["cents"]) / 100)


def find_refund(effect):
    reach("during the lookup")
    status, data = request("GET", f"/refunds?key={effect.idempotency_key}")
    return fsm.Applied(as_refund(data)) if status == 200 else fsm.NotApplied() if status == 404 else None


def send(order_id: str) -> Refund:
    reach("before sending")
    key = {"Idempotency-Key": fsm.current_step().idempotency_key}
    _, data = request("POST", "/refunds", {"order_id": order_id, "cents": 1999}, **key)
    reach("before the result is stored")
    return as_refund(data)


async def send_async(order_id: str) -> Refund:
    return await asyncio.to_thread(send, order_id)


def find_order():
    return request("GET", "/orders/42")


async def find_order_async():
    return await asyncio.to_thread(find_order)


as_write = fsm.write(name="refund", reconcile=find_refund if options.lookup else None)


def sync_agent():
    if (refund := run.restored_as(Refund)) is None:
        fsm.model(time.sleep)(0)
        reach("before the read")
        fsm.read(find_order)()
        reach("before the intent")
        refund = as_write(send)("42")
        reach("before the checkpoint")
        run.checkpoint_sync(refund)
    reach("after the checkpoint")
    return refund


async def async_agent():
    if (refund := run.restored_as(Refund)) is None:
        await fsm.model(asyncio.sleep)(0)
        reach("before the read")
        await fsm.read(find_order_async)()
        reach("before the intent")
        refund = await as_write(send_async)("42")
        reach("before the checkpoint")
        await run.checkpoint(refund)
    reach("after the checkpoint")
    return refund


store = Store(options.store)
run = answer = error = None
try:
    if options.resume:
        run = fsm.Run.resume(options.id, store=store)
    else:
        run = fsm.Run(id=options.id, store=store, conversation=options.conversation)
    answer = run.execute_sync(sync_agent if options.sync else async_agent)
except Exception as raised:
    error = raised
outcome = run and run.outcome
ending = {name: getattr(outcome, name, None) for name in ("state", "stop_reason", "stored", "resumable", "turns")}
print(json.dumps({**ending, "answer": repr(answer), "error": type(error).__name__, "message": str(error)}), flush=True)
os._exit(0)  # A cancelled read may still be waiting on a thread.
