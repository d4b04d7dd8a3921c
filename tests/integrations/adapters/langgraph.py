"""A hand-built graph. Its reducer only appends, which asks more of a mended history than `add_messages` does."""

import operator
from typing import Annotated, TypedDict

from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.prebuilt import tools_condition

from tests.integrations.adapters import langchain


class State(TypedDict):
    messages: Annotated[list, operator.add]


class Agent(langchain.Agent):
    def build(self, chat, tools, guard):
        model = guard.model(chat.bind_tools(tools))

        async def ask(state):
            return {"messages": [await model.ainvoke(state["messages"])]}

        graph = StateGraph(State).add_node("model", ask).add_node("tools", guard.tool_node(tools))
        graph.add_edge(START, "model").add_conditional_edges("model", tools_condition).add_edge("tools", "model")
        return graph.compile(checkpointer=InMemorySaver())
