from langchain_core.messages import AIMessage
from langchain_core.tools import tool as as_tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition


def build(turns, tool):
    async def model(state):
        turn = len(state["messages"]) // 2 + 1
        calls = [{"name": "tool", "args": {"number": turn}, "id": str(turn)}] if turn < turns else []
        return {"messages": [AIMessage("" if calls else "done", tool_calls=calls)]}

    graph = StateGraph(MessagesState).add_node(model)
    graph.add_node("tools", ToolNode([as_tool("tool", description="A tool.")(tool)]))
    graph.add_edge(START, "model").add_conditional_edges("model", tools_condition).add_edge("tools", "model")
    compiled = graph.compile()
    return lambda: compiled.ainvoke({"messages": [("user", "go")]}, {"recursion_limit": 2 * turns + 1})
