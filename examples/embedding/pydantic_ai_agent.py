"""A refund's reply is lost, and the model would ask again: `python -m examples.embedding.pydantic_ai_agent`."""

import asyncio

import httpx
from pydantic_ai import Agent, ToolReturnPart, capture_run_messages
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

import agentfsm as fsm
from agentfsm.integrations.pydantic_ai import Guard
from examples.loopback import Call, Payments, ScriptedModel

REFUND = Call("refund", {"order_id": "42", "cents": 500})


async def main(scripted: ScriptedModel, payments: Payments) -> None:
    def refund(order_id: str, cents: int) -> str:
        """Refunds an order."""
        return httpx.post(f"{payments.url}/refunds", json={"order_id": order_id, "cents": cents}).text

    model = OpenAIChatModel("scripted", provider=OpenAIProvider(base_url=scripted.openai_url, api_key="none"))
    agent = Agent(model, tools=[refund], capabilities=[Guard()])

    payments.fail_next("lose_reply")
    with capture_run_messages() as history:
        try:
            await fsm.Run(conversation="chat-7").execute(agent.run, "Refund order 42.")
        except fsm.RunStopped as stopped:
            print(stopped.outcome)
    print("The history ends with:", *[part.content for part in history[-1].parts if isinstance(part, ToolReturnPart)])
    print("Refunds made:", len(payments.refunds))


if __name__ == "__main__":
    with ScriptedModel([REFUND, REFUND, "Refunded."]) as scripted, Payments() as payments:
        asyncio.run(main(scripted, payments))
