"""A loop with a time limit around each call, and nothing else."""

import anyio


async def scripted(turn, turns):
    await anyio.lowlevel.checkpoint()
    return {"tool": turn} if turn < turns else {"text": "done"}


def build(turns, tool):
    async def run():
        messages = []
        for turn in range(1, turns + 1):
            with anyio.fail_after(600):
                messages.append(reply := await scripted(turn, turns))
            if "tool" in reply:
                with anyio.fail_after(600):
                    await anyio.lowlevel.checkpoint()
                    messages.append(await tool(reply["tool"]))

    return run
