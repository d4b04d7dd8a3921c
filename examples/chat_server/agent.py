"""An ordinary streaming loop on the openai client. It knows nothing of HTTP or of the Stop button."""

from collections.abc import Awaitable, Callable

import httpx
import openai
from ag_ui.core import RunAgentInput

import agentfsm as fsm
from agentfsm.integrations.openai import Tools
from examples.chat_server import services

no_proxy = openai.DefaultAsyncHttpxClient(trust_env=False)
client = openai.AsyncOpenAI(base_url=services.model.openai_url, api_key="none", http_client=no_proxy)
payments = httpx.AsyncClient(base_url=services.payments.url, timeout=None, trust_env=False)

ask = fsm.model(client.chat.completions.stream, name="model", timeout=60)


@fsm.read(timeout=5)
async def find_order(order_id: str) -> dict:
    return (await payments.get(f"/orders/{order_id}")).json()


# With reconcile=find_refund the run would look for itself. Here a button does, so that you see the doubt.
@fsm.write(timeout=20, subject=lambda order_id: f"order {order_id}", approve=lambda cents: cents > 100_00)
async def refund(order_id: str, cents: int) -> dict:
    key = {"Idempotency-Key": fsm.current_step().idempotency_key}
    reply = await payments.post("/refunds", json={"order_id": order_id, "cents": cents}, headers=key)
    return reply.raise_for_status().json()


async def find_refund(effect: fsm.Effect) -> fsm.Applied | fsm.NotApplied | None:
    reply = await payments.get("/refunds", params={"key": effect.idempotency_key})
    return {200: fsm.Applied(reply.json()), 404: fsm.NotApplied()}.get(reply.status_code)


tools = Tools([find_order, refund])


async def agent(request: RunAgentInput, read_thread: Callable[[], Awaitable[dict]]) -> None:
    # The history is the server's own. A page on a slow link may not have seen the last refund yet.
    names = {"role": "role", "content": "content", "toolCalls": "tool_calls", "toolCallId": "tool_call_id"}
    history = [message for run in (await read_thread())["runs"] for message in run["messages"]]
    messages = [{names[name]: value for name, value in message.items() if name in names} for message in history]
    await tools.run_pending(messages)  # After a pause, this is the refund that has waited for its approval.
    while True:
        async with ask(model="scripted", messages=messages, stream_options={"include_usage": True}) as stream:
            async for _ in stream:  # The endpoint gets each piece of text as it is read here.
                pass
            reply = await stream.get_final_completion()
        messages.append(reply.choices[0].message)
        if not await tools.run(reply, messages):
            return
