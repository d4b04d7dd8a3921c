"""A hand-written loop is cancelled in a slow tool, and then goes on: `python -m examples.embedding.openai_loop`."""

import asyncio

from openai import AsyncOpenAI

import agentfsm as fsm
from agentfsm.integrations.openai import Tools
from examples.loopback import Call, ScriptedModel


async def check_stock(item: str) -> str:
    return f"7 of {item} in stock"


async def search(query: str) -> str:
    await asyncio.sleep(0.1)
    fsm.current_run().cancel()  # As when the user presses Stop.
    await asyncio.sleep(60)
    return "3 reviews"


async def main(scripted: ScriptedModel) -> None:
    ask = fsm.model(AsyncOpenAI(base_url=scripted.openai_url, api_key="none").chat.completions.create)
    tools = Tools([check_stock, search], reads={"check_stock", "search"})
    messages = []

    async def turn(prompt: str) -> str:
        messages.append({"role": "user", "content": prompt})
        while True:
            reply = await ask(model="scripted", messages=messages)
            messages.append(reply.choices[0].message)
            if not await tools.run(reply, messages):
                return reply.choices[0].message.content

    try:
        await fsm.Run(conversation="chat-7").execute(turn, "Is the kettle any good?")
    except fsm.RunCancelled:
        print(*(message["content"] for message in messages[-2:]), sep="\n")
    print(await fsm.Run(conversation="chat-7").execute(turn, "Never mind the reviews."))


if __name__ == "__main__":
    calls = [Call("check_stock", {"item": "kettle"}), Call("search", {"query": "kettle reviews"})]
    with ScriptedModel([calls, "We have 7."]) as scripted:
        asyncio.run(main(scripted))
