import agentfsm as fsm


def reply_to(turn, turns):
    return {"tool": turn} if turn < turns else {"text": "done"}


@fsm.model
async def scripted(turn, turns):
    return reply_to(turn, turns)


def build(turns, tool):
    step = fsm.read(tool)

    async def agent():
        messages = []
        for turn in range(1, turns + 1):
            messages.append(reply := await scripted(turn, turns))
            if "tool" in reply:
                messages.append(await step(reply["tool"]))

    return lambda: fsm.Run(max_turns=turns).execute(agent)


def build_sync(turns, tool, thread=None):
    ask, step = fsm.model(reply_to), fsm.read(tool)

    def agent():
        messages = []
        for turn in range(1, turns + 1):
            messages.append(reply := ask(turn, turns))
            if "tool" in reply:
                messages.append(step(reply["tool"]))

    return lambda: fsm.Run(max_turns=turns, thread=thread).execute_sync(agent)
