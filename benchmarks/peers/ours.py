import agentfsm as fsm


@fsm.model
async def scripted(turn, turns):
    return {"tool": turn} if turn < turns else {"text": "done"}


def build(turns, tool):
    step = fsm.read(tool)

    async def agent():
        messages = []
        for turn in range(1, turns + 1):
            messages.append(reply := await scripted(turn, turns))
            if "tool" in reply:
                messages.append(await step(reply["tool"]))

    return lambda: fsm.Run(max_turns=turns).execute(agent)
