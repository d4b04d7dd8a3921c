"""A hand-built graph. Its reducer only appends, which asks more of a mended history than `add_messages` does."""

import operator
from typing import Annotated, TypedDict

from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

from tests.integrations.adapters import langchain


class State(TypedDict):
    messages: Annotated[list, operator.add]


class Agent(langchain.Agent):
    redacting = None

    def build(self, chat, tools, guard):
        model, node = chat.bind_tools(tools), guard.tool_node(tools) if guard else ToolNode(tools)
        model = guard.model(model) if guard else model

        async def ask(state):
            return {"messages": [await model.ainvoke(state["messages"])]}

        graph = StateGraph(State).add_node("model", ask).add_node("tools", node)
        graph.add_edge(START, "model").add_conditional_edges("model", tools_condition).add_edge("tools", "model")
        return graph.compile(checkpointer=InMemorySaver())
