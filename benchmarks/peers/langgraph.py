from langchain_core.messages import AIMessage
from langchain_core.tools import tool as as_tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition


def scripted(state, turns):
    turn = len(state["messages"]) // 2 + 1
    calls = [{"name": "tool", "args": {"number": turn}, "id": str(turn)}] if turn < turns else []
    return {"messages": [AIMessage("" if calls else "done", tool_calls=calls)]}


def compiled(model, tool):
    graph = StateGraph(MessagesState).add_node("model", model)
    graph.add_node("tools", ToolNode([as_tool("tool", description="A tool.")(tool)]))
    graph.add_edge(START, "model").add_conditional_edges("model", tools_condition).add_edge("tools", "model")
    return graph.compile()


def build(turns, tool):
    async def model(state):
        return scripted(state, turns)

    graph = compiled(model, tool)
    return lambda: graph.ainvoke({"messages": [("user", "go")]}, {"recursion_limit": 2 * turns + 1})


def build_sync(turns, tool):
    graph = compiled(lambda state: scripted(state, turns), tool)
    return lambda: graph.invoke({"messages": [("user", "go")]}, {"recursion_limit": 2 * turns + 1})
