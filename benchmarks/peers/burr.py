from burr.core import ApplicationBuilder, GraphBuilder, Result, action, default, when


def scripted(state, turns):
    turn = state["turn"] + 1
    reply = {"tool": turn} if turn < turns else {"text": "done"}
    return state.update(turn=turn, done=turn == turns).append(messages=reply)


def applications(model, tools):
    model = action(reads=["turn"], writes=["turn", "messages", "done"])(model)
    tools = action(reads=["turn"], writes=["messages"])(tools)
    graph = (
        GraphBuilder()
        .with_actions(model=model, tools=tools, end=Result("turn"))
        .with_transitions(("model", "end", when(done=True)), ("model", "tools", default), ("tools", "model"))
        .build()
    )
    return lambda: (
        ApplicationBuilder().with_graph(graph).with_state(turn=0, messages=[]).with_entrypoint("model").build()
    )


def build(turns, tool):
    async def model(state):
        return scripted(state, turns)

    async def tools(state):
        return state.append(messages=await tool(state["turn"]))

    new = applications(model, tools)
    return lambda: new().arun(halt_after=["end"])


def build_sync(turns, tool):
    def model(state):
        return scripted(state, turns)

    def tools(state):
        return state.append(messages=tool(state["turn"]))

    new = applications(model, tools)
    return lambda: new().run(halt_after=["end"])
