from burr.core import ApplicationBuilder, GraphBuilder, Result, action, default, when


def build(turns, tool):
    @action(reads=["turn"], writes=["turn", "messages", "done"])
    async def model(state):
        turn = state["turn"] + 1
        reply = {"tool": turn} if turn < turns else {"text": "done"}
        return state.update(turn=turn, done=turn == turns).append(messages=reply)

    @action(reads=["turn"], writes=["messages"])
    async def tools(state):
        return state.append(messages=await tool(state["turn"]))

    graph = (
        GraphBuilder()
        .with_actions(model=model, tools=tools, end=Result("turn"))
        .with_transitions(("model", "end", when(done=True)), ("model", "tools", default), ("tools", "model"))
        .build()
    )

    async def run():
        builder = ApplicationBuilder().with_graph(graph).with_state(turn=0, messages=[]).with_entrypoint("model")
        await builder.build().arun(halt_after=["end"])

    return run
