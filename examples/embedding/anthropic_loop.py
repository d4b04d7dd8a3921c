"""A sync loop whose refund loses its reply, which a lookup finds: `python -m examples.embedding.anthropic_loop`."""

import httpx
from anthropic import Anthropic

import agentfsm as fsm
from agentfsm.integrations.anthropic import Tools
from examples.loopback import Call, Payments, ScriptedModel


def main(scripted: ScriptedModel, payments: Payments) -> None:
    def refund(order_id: str, cents: int) -> str:
        key = {"Idempotency-Key": fsm.current_step().idempotency_key}
        reply = httpx.post(f"{payments.url}/refunds", json={"order_id": order_id, "cents": cents}, headers=key)
        return reply.json()["id"]

    def find_refund(effect: fsm.Effect) -> fsm.Applied | None:
        reply = httpx.get(f"{payments.url}/refunds", params={"key": effect.idempotency_key})
        return fsm.Applied(reply.json()["id"]) if reply.is_success else None

    ask = fsm.model(Anthropic(base_url=scripted.url, api_key="none").messages.create)
    tools = Tools([refund], writes={"refund": {"reconcile": find_refund}})

    def turn(messages: list) -> str:
        while True:
            reply = ask(model="scripted", messages=messages, max_tokens=1000)
            messages.append({"role": "assistant", "content": reply.content})
            if not tools.run_sync(reply, messages):
                return reply.content[0].text

    payments.fail_next("lose_reply")
    print(fsm.Run().execute_sync(turn, [{"role": "user", "content": "Refund order 42."}]))
    print("Refunds made:", len(payments.refunds))


def script(history):
    last = history[-1]
    return f"Your refund is {last.text}." if last.role == "tool" else Call("refund", {"order_id": "42", "cents": 500})


if __name__ == "__main__":
    with ScriptedModel(script) as scripted, Payments() as payments:
        main(scripted, payments)
