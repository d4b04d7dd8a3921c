"""A refund's reply is lost, and the model would ask again: `python -m examples.embedding.google_adk_agent`."""

import asyncio

import httpx
from google.adk.agents import LlmAgent
from google.adk.apps import App
from google.adk.models import Gemini
from google.adk.runners import InMemoryRunner
from google.genai import Client

import agentfsm as fsm
from agentfsm.integrations import google_adk
from examples.loopback import Call, Payments, ScriptedModel

REFUND = Call("refund", {"order_id": "42", "cents": 500})


async def main(scripted: ScriptedModel, payments: Payments) -> None:
    def refund(order_id: str, cents: int) -> str:
        """Refunds an order."""
        return httpx.post(f"{payments.url}/refunds", json={"order_id": order_id, "cents": cents}).text

    client = Client(vertexai=False, api_key="none", http_options={"base_url": scripted.url})
    agent = LlmAgent(name="support", model=Gemini(model="gemini-scripted", client=client), tools=[refund])
    runner = InMemoryRunner(app=App(name="shop", root_agent=agent, plugins=[google_adk.Guard()]))

    chat = {"user_id": "customer", "session_id": "chat-7"}
    payments.fail_next("lose_reply")
    try:
        await fsm.Run(conversation="chat-7").execute(runner.run_debug, "Refund order 42.", quiet=True, **chat)
    except fsm.RunStopped as stopped:
        print(stopped.outcome)
    session = await runner.session_service.get_session(app_name="shop", **chat)
    print("The session ends with:", session.events[-1].get_function_responses()[0].response)
    print("Refunds made:", len(payments.refunds))
    await client.aio.aclose()


if __name__ == "__main__":
    with ScriptedModel([REFUND, REFUND, "Refunded."]) as scripted, Payments() as payments:
        asyncio.run(main(scripted, payments))
