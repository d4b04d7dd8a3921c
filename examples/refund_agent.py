"""A support agent that gives refunds, and six things that can happen to it.

    python -m examples.refund_agent
    agentfsm run examples/refund_agent.py:agent "Refund order 42"

The payment service is a small HTTP server that starts with this file, and so is the model, which is scripted.
For a real one, set OPENAI_MODEL, with OPENAI_API_KEY or OPENAI_BASE_URL or both.
"""

import asyncio
import json
import os
import re
import shutil
import textwrap

import httpx
import openai

import agentfsm as fsm
from examples.loopback import Call, Message, Payments, ScriptedModel

# The services


def script(history: list[Message]) -> Call | str:
    """A model that looks the order up, refunds it, and says so. If a tool fails, it tries that tool again."""
    request = next(message.text for message in history if message.role == "user")
    if not (order_id := re.search(r"\d+", request)):
        return "Which order would you like refunded?"
    results = [json.loads(message.text) for message in history if message.role == "tool"]
    match [result for result in results if "error" not in result]:
        case []:
            return Call("find_order", {"order_id": order_id[0]})
        case [order]:
            return Call("refund", {"order_id": order["id"], "cents": order["cents"]})
        case [*_, refund]:
            return f"I have refunded ${refund['cents'] / 100:.2f} for order {refund['order_id']}."


MODEL = os.environ.get("OPENAI_MODEL") or "scripted"
if MODEL == "scripted":
    no_proxy = openai.DefaultAsyncHttpxClient(trust_env=False)
    client = openai.AsyncOpenAI(base_url=ScriptedModel(script).openai_url, api_key="none", http_client=no_proxy)
else:
    client = openai.AsyncOpenAI(api_key=os.environ.get("OPENAI_API_KEY", "none"))

service = Payments(orders={str(number): 1999 for number in range(1, 100)})
payments = httpx.AsyncClient(base_url=service.url, timeout=None, trust_env=False)


# The agent: an ordinary loop. All that it knows of agentfsm is `model`, `read` and `write`.

ask = fsm.model(client.chat.completions.create, name="model", timeout=60)


@fsm.read(timeout=5, retries=2)
async def find_order(order_id: str) -> dict:
    """Look up an order and what was paid for it."""
    return (await payments.get(f"/orders/{order_id}")).json()


async def find_refund(effect: fsm.Effect) -> fsm.Applied | fsm.NotApplied | None:
    """Called when a refund gives no answer. If this can't tell either, the run stops rather than guess."""
    reply = await payments.get("/refunds", params={"key": effect.idempotency_key})
    if reply.status_code == 200:
        return fsm.Applied(reply.json())
    return fsm.NotApplied() if reply.status_code == 404 else None


@fsm.write(timeout=10, subject=lambda order_id: f"order {order_id}", reconcile=find_refund)
async def refund(order_id: str, cents: int) -> dict:
    """Give the customer money back."""
    key = {"Idempotency-Key": fsm.current_step().idempotency_key}
    reply = await payments.post("/refunds", json={"order_id": order_id, "cents": cents}, headers=key)
    if reply.status_code in (400, 402, 404):
        raise fsm.NotApplied(reply.json()["error"]["message"])
    return reply.raise_for_status().json()


def schema(tool, **types: str) -> dict:
    parameters = {"type": "object", "properties": {k: {"type": v} for k, v in types.items()}, "required": [*types]}
    return {
        "type": "function",
        "function": {"name": tool.__name__, "description": tool.__doc__, "parameters": parameters},
    }


TOOLS = {"find_order": find_order, "refund": refund}
SCHEMAS = [schema(find_order, order_id="string"), schema(refund, order_id="string", cents="integer")]


async def agent(request: str) -> str:
    messages = [
        {"role": "system", "content": "You refund orders in full. Look the order up first. Answer in one sentence."},
        {"role": "user", "content": request},
    ]
    while True:
        reply = (await ask(model=MODEL, messages=messages, tools=SCHEMAS)).choices[0].message
        if not reply.tool_calls:
            return reply.content
        messages.append(reply)
        for call in reply.tool_calls:
            try:
                result = await TOOLS[call.function.name](**json.loads(call.function.arguments))
            except Exception as error:  # Safe: a refund that may have happened never arrives here.
                result = {"error": str(error)}
            messages.append({"role": "tool", "tool_call_id": call.id, "content": json.dumps(result)})


# The scenes


async def all_goes_well():
    """All goes well"""
    await chat(fsm.Run(), "Refund order 42")


async def stop_during_a_read():
    """The order lookup hangs, and the user presses Stop"""
    run = fsm.Run()
    service.fail_next("hang", on="order")
    service.held.then(run.cancel, service.held.count + 1)
    await chat(run, "Refund order 43")


async def out_of_time():
    """The order lookup hangs, and the run has a deadline of one second"""
    service.fail_next("hang", on="order")
    await chat(fsm.Run(deadline=1), "Refund order 44")


async def out_of_turns():
    """The model keeps asking for an order that doesn't exist, with three turns"""
    await chat(fsm.Run(max_turns=3), "Refund order 999")


async def stop_during_a_write():
    """The user presses Stop while a refund is on its way, and may yet land"""
    run = fsm.Run(grace=1)
    service.fail_next("hang_before_landing")
    service.held.then(run.cancel, service.held.count + 1)
    await chat(run, "Refund order 45")


async def lost_reply():
    """The refund lands, its reply is lost, and the user says to try again"""
    service.fail_next("lose_reply")
    service.fail_next("error_before_landing", on="lookup")  # Or the first run would find the refund by itself.
    await chat(fsm.Run(conversation="chat-7"), "Refund order 46")
    await chat(fsm.Run(conversation="chat-7"), "That didn't work. Try again: refund order 46")


SCENES = [all_goes_well, stop_during_a_read, out_of_time, out_of_turns, stop_during_a_write, lost_reply]


async def chat(run: fsm.Run, request: str) -> None:
    say("User", request)
    try:
        say("Agent", await run.execute(agent, request))
        say("Outcome", run.outcome)
    except fsm.RunStopped as stopped:
        say("Outcome", stopped.outcome)
    except openai.APIError as error:
        raise SystemExit(f"The model {MODEL} at {client.base_url} failed: {error}") from None


def say(speaker: str, text: object) -> None:
    width = max(shutil.get_terminal_size((120, 24)).columns - 14, 20)
    lines = [part for line in str(text).splitlines() for part in textwrap.wrap(line, width, subsequent_indent="  ")]
    print(f"   {speaker:<10}" + f"\n{'':13}".join(lines))


async def main() -> None:
    print(f"A refund agent on the openai client, with a local payment service. The model is {MODEL}.")
    for number, scene in enumerate(SCENES, 1):
        print(f"\n{number}. {scene.__doc__}")
        requests, refunds = len(service.keys), len(service.refunds)
        await scene()
        say("Payments", f"refunds asked for: {len(service.keys) - requests}, paid: {len(service.refunds) - refunds}")


if __name__ == "__main__":
    asyncio.run(main())
