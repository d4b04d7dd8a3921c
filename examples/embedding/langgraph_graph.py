"""A refund's reply is lost, and the model would ask again: `python -m examples.embedding.langgraph_graph`."""

import asyncio

import httpx
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import tools_condition

import agentfsm as fsm
from agentfsm.integrations.langchain import Guard
from examples.loopback import Call, Payments, ScriptedModel

REFUND = Call("refund", {"order_id": "42", "cents": 500})


async def main(scripted: ScriptedModel, payments: Payments) -> None:
    def refund(order_id: str, cents: int) -> str:
        """Refunds an order."""
        return httpx.post(f"{payments.url}/refunds", json={"order_id": order_id, "cents": cents}).text

    guard = Guard()
    model = guard.model(ChatOpenAI(model="scripted", base_url=scripted.openai_url, api_key="none").bind_tools([refund]))

    async def ask(state: MessagesState) -> MessagesState:
        return {"messages": [await model.ainvoke(state["messages"])]}

    builder = StateGraph(MessagesState).add_node("model", ask).add_node("tools", guard.tool_node([refund]))
    builder.add_edge(START, "model").add_conditional_edges("model", tools_condition).add_edge("tools", "model")
    graph = builder.compile(checkpointer=InMemorySaver())

    config = {"configurable": {"thread_id": "chat-7"}}
    payments.fail_next("lose_reply")
    try:
        await fsm.Run(conversation="chat-7").execute(graph.ainvoke, {"messages": "Refund order 42."}, config)
    except fsm.RunStopped as stopped:
        print(stopped.outcome)
    print("The thread ends with:", (await graph.aget_state(config)).values["messages"][-1].text)
    print("Refunds made:", len(payments.refunds))


if __name__ == "__main__":
    with ScriptedModel([REFUND, REFUND, "Refunded."]) as scripted, Payments() as payments:
        asyncio.run(main(scripted, payments))
