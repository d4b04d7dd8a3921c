"""Agents for the command to run. Their tools call the payment service at $PAYMENTS."""

import asyncio
import json
import os
import subprocess
import sys
import threading
import time
from contextlib import closing, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import Annotated

import anyio

import agentfsm as fsm
from agentfsm.integrations.openai import Tools

NOT_A_FUNCTION = 7
FLOW = fsm.Definition(
    name="flow",
    states=["triage", "paying", "done"],
    initial="triage",
    final="done",
    rows=[fsm.Row("approve", "triage", "paying"), fsm.Row("close", "paying", "done")],
)


def request(method, path, body=None, **headers):
    with closing(HTTPConnection(os.environ["PAYMENTS"].removeprefix("http://"))) as connection:
        connection.request(method, path, body and json.dumps(body), headers)
        return json.load(connection.getresponse())


@fsm.model
def think():
    return "a thought"


@fsm.read
def find_order():
    return request("GET", "/orders/42")


@fsm.read
async def wait_for_ever(swallow=False):
    threading.Thread(target=request, args=("GET", "/orders/42"), daemon=True).start()  # It tells the test.
    while swallow:
        with suppress(BaseException):
            await anyio.sleep(3600)
    await anyio.sleep(3600)


def pay(order):
    key = {"Idempotency-Key": fsm.current_step().idempotency_key}
    return request("POST", "/refunds", {"order_id": order, "cents": 100}, **key)


def refund(order="42"):
    think()
    return fsm.write(pay, subject=lambda order: order)(order)["id"]


def find_refund(effect):
    found = request("GET", f"/refunds?key={effect.idempotency_key}")
    return fsm.Applied(found) if "id" in found else fsm.NotApplied()


def find_refund_if_up(effect):
    if not Path("service is up").exists():
        raise ConnectionError
    return find_refund(effect)


def refund_with_a_lookup(order="42"):
    think()
    options = {"subject": lambda order: order, "details": lambda: {"cents": 100}, "reconcile": find_refund_if_up}
    return fsm.write(pay, **options)(order)["id"]


def refund_idempotently():
    return fsm.write(pay, idempotent=True)("42")["id"]


def refund_if_approved():
    think()
    try:
        return fsm.write(pay, approve=True)("42")["id"]
    except fsm.NotApproved:
        return "declined"


@fsm.model
def scripted(messages):
    call = {"id": "c1", "type": "function", "function": {"name": "pay", "arguments": '{"order": "42"}'}}
    return {"role": "assistant", **({"content": messages[-1]["content"]} if messages else {"tool_calls": [call]})}


def refund_in_a_loop():
    run, tools = fsm.current_run(), Tools([fsm.write(pay, subject=lambda order: order, approve=True)])
    messages = run.restored or []
    tools.run_pending_sync(messages)
    while True:
        messages.append(reply := scripted(messages))
        run.checkpoint_sync(messages)
        if not tools.run_sync(reply, messages):
            return reply["content"]


def refund_in_a_phase():
    if fsm.current_run().phase == "triage":
        fsm.current_run().fire("approve")
    return refund()


def ask():
    return fsm.read(lambda: fsm.current_step().wait_for_answer_sync("Which order?"), name="ask")()


async def echo(text):
    think()
    return text


def typed(count: int, ratio: "float", flag: bool | None, path: Path, *rest):
    return repr((count, ratio, flag, path.name, rest))


def annotated(a: Annotated[int, "a, b"], b: "int | None", c: Annotated[float, ""] | None, d: Annotated[str, int]):
    return repr((a, b, c, d))


def encode(text):
    return text.encode()


def fail_in_a_group():
    try:
        fsm.read(lambda: 1 / 0)()
    except ZeroDivisionError as error:
        raise ExceptionGroup("tools", [error]) from error


def noisy():
    print("from the agent")
    subprocess.run([sys.executable, "-c", "print('from its child')"], check=True)
    return {"total": 3}


def fail():
    think()
    raise ValueError("no \x1b[31mluck")


def loop():
    while True:
        think()
        find_order()


async def wait():
    think()
    await wait_for_ever()


async def swallow_cancels():
    think()
    await wait_for_ever(swallow=True)


def block_a_thread():
    think()
    return find_order()["id"]


@fsm.read
def hold():
    threading.Thread(target=request, args=("GET", "/orders/42"), daemon=True).start()
    threading.Event().wait()


def hold_a_thread():
    hold()


async def block_the_loop():
    request("GET", "/orders/42")


async def block_an_executor():
    await asyncio.to_thread(request, "GET", "/orders/42")


def leave_a_thread():
    threading.Thread(target=time.sleep, args=(3600,), daemon=False).start()
    return "done"


def generator():
    yield
