"""A refund's reply is lost, and the model would ask again: `python -m examples.embedding.openai_agents_sdk`."""

import asyncio

import httpx
from agents import Agent, OpenAIResponsesModel, Runner, SQLiteSession, function_tool, set_tracing_disabled
from openai import AsyncOpenAI

import agentfsm as fsm
from agentfsm.integrations import openai_agents
from examples.loopback import Call, Payments, ScriptedModel

REFUND = Call("refund", {"order_id": "42", "cents": 500})


async def main(scripted: ScriptedModel, payments: Payments) -> None:
    @function_tool
    def refund(order_id: str, cents: int) -> str:
        """Refunds an order."""
        return httpx.post(f"{payments.url}/refunds", json={"order_id": order_id, "cents": cents}).text

    model = OpenAIResponsesModel("scripted", AsyncOpenAI(base_url=scripted.openai_url, api_key="none"))
    agent = Agent("Support", model=model, tools=[refund])
    agent = openai_agents.guard(agent)

    session = SQLiteSession("chat-7")
    payments.fail_next("lose_reply")
    try:
        await fsm.Run(conversation="chat-7").execute(Runner.run, agent, "Refund order 42.", session=session)
    except fsm.RunStopped as stopped:
        print(stopped.outcome)
    print("The session ends with:", (await session.get_items())[-1]["output"])
    print("Refunds made:", len(payments.refunds))


if __name__ == "__main__":
    set_tracing_disabled(True)
    with ScriptedModel([REFUND, REFUND, "Refunded."]) as scripted, Payments() as payments:
        asyncio.run(main(scripted, payments))
