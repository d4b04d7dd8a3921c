"""A refund's reply is lost, and the model would ask again: `python -m examples.embedding.langchain_agent`."""

import asyncio

import httpx
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver

import agentfsm as fsm
from agentfsm.integrations.langchain import Guard
from examples.loopback import Call, Payments, ScriptedModel

REFUND = Call("refund", {"order_id": "42", "cents": 500})


async def main(scripted: ScriptedModel, payments: Payments) -> None:
    def refund(order_id: str, cents: int) -> str:
        """Refunds an order."""
        return httpx.post(f"{payments.url}/refunds", json={"order_id": order_id, "cents": cents}).text

    model = ChatOpenAI(model="scripted", base_url=scripted.openai_url, api_key="none")
    agent = create_agent(model, [refund], middleware=[Guard()], checkpointer=InMemorySaver())

    config = {"configurable": {"thread_id": "chat-7"}}
    payments.fail_next("lose_reply")
    try:
        await fsm.Run(conversation="chat-7").execute(agent.ainvoke, {"messages": "Refund order 42."}, config)
    except fsm.RunStopped as stopped:
        print(stopped.outcome)
    print("The thread ends with:", (await agent.aget_state(config)).values["messages"][-1].text)
    print("Refunds made:", len(payments.refunds))


if __name__ == "__main__":
    with ScriptedModel([REFUND, REFUND, "Refunded."]) as scripted, Payments() as payments:
        asyncio.run(main(scripted, payments))
