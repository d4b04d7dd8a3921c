"""Plays the chat with a scripted model: `python -m examples.support_chat [plain_loop | pydantic_ai | langchain]`."""

import asyncio
import sys
from functools import partial

from openai import AsyncOpenAI

import agentfsm as fsm
from agentfsm.testing import FakeService
from examples.loopback import Call, ScriptedModel
from examples.support_chat.agents import AGENTS
from examples.support_chat.shop import tools
from examples.support_chat.table import SUPPORT

REFUND = Call("refund", {"order_id": "42"})
CHAT = {
    "I'd like a refund.": [REFUND, "What is your email address?"],  # The model tries it too early.
    "customer@example.com": [Call("find_customer", {"email": "customer@example.com"}), "Thank you. Which order?"],
    "Order 42.": [Call("find_order", {"order_id": "42"}), "That is $19.99. Please press Confirm."],
    "(Confirm)": [[REFUND, Call("refund", {"order_id": "43"})], "Your refund is on its way."],  # And then two at once.
}


async def main(agent: str) -> None:
    bank = FakeService()
    new_run = partial(fsm.Run, phases=SUPPORT, conversation="chat-7")
    with ScriptedModel([reply for replies in CHAT.values() for reply in replies]) as model:
        async with AsyncOpenAI(base_url=model.openai_url, api_key="none") as client:
            answer = AGENTS[agent](client, tools(bank))
            for message in CHAT:
                run = new_run()
                if message == "(Confirm)":  # A button, which the model can't press.
                    run.fire("confirmed")
                phase, first = run.phase, len(model.requests)
                reply = await run.execute(answer, message)
                print(f"Customer: {message}\n  In {phase}, the model is offered {model.requests[first].tools}.")
                for step in run.outcome.steps:
                    if step.kind != "model":
                        print(f"  {step.error or f'{step.name} {step.status}.'}")
                print(f"Agent: {reply}")
    print(f"It ends in {run.phase}. Refunds made: {len(bank.applied)}")


if __name__ == "__main__":
    name = sys.argv[1] if sys.argv[1:] else "plain_loop"
    asyncio.run(main(name)) if name in AGENTS else sys.exit(f"The agents are {', '.join(AGENTS)}.")
