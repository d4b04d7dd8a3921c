"""A refund's reply is lost, and the model would ask again: `python -m examples.embedding.strands_agent`."""

import asyncio

import httpx
from strands import Agent, tool
from strands.models.openai import OpenAIModel

import agentfsm as fsm
from agentfsm.integrations.strands import Guard
from examples.loopback import Call, Payments, ScriptedModel

REFUND = Call("refund", {"order_id": "42", "cents": 500})


async def main(scripted: ScriptedModel, payments: Payments) -> None:
    @tool
    def refund(order_id: str, cents: int) -> str:
        """Refunds an order."""
        return httpx.post(f"{payments.url}/refunds", json={"order_id": order_id, "cents": cents}).text

    model = OpenAIModel(client_args={"base_url": scripted.openai_url, "api_key": "none"}, model_id="scripted")
    agent = Agent(model, tools=[refund], plugins=[Guard()], callback_handler=None)

    payments.fail_next("lose_reply")
    try:
        await fsm.Run(conversation="chat-7").execute(agent.invoke_async, "Refund order 42.")
    except fsm.RunStopped as stopped:
        print(stopped.outcome)
    print("The history ends with:", agent.messages[-1]["content"][0]["toolResult"]["content"][0]["text"])
    print("Refunds made:", len(payments.refunds))


if __name__ == "__main__":
    with ScriptedModel([REFUND, REFUND, "Refunded."]) as scripted, Payments() as payments:
        asyncio.run(main(scripted, payments))
