"""A table, and tools whose effects are counted where they land."""

import attrs

import agentfsm as fsm
from agentfsm import Row
from agentfsm.testing import FakeService
from tests.runtime.kit import Flag

SUPPORT = fsm.Definition(
    name="support",
    states=["verify", "serve", "paid", "human"],
    initial="verify",
    final=["paid", "human"],
    tools={"verify": ["find_user"], "serve": ["echo", "refund", "note"], "paid": ["note"]},
    instructions={"verify": "Find out who it is."},
    guards={"found": lambda facts: facts.result is not None},
    rows=[
        Row("verified", "verify", "serve", on="find_user", guards="found"),
        Row("give_up", "verify", "human", after_turns=4),
        Row("refunded", "serve", "paid", on="refund", guards="found"),
        Row("escalate", "serve", "human", by="model", description="They ask for a person."),
        Row("start_over", "serve", "verify"),
        Row("take_over", "serve", "human", by="caller"),
    ],
)
CHAT = attrs.evolve(SUPPORT, lasts="conversation")


@fsm.read
async def find_user(name):
    return name


class Shop:
    """With `slow`, a refund that has landed keeps its reply until `release` is set."""

    def __init__(self):
        self.bank, self.landed, self.release = FakeService(), Flag(), Flag()
        self.slow, self.can_look_up = False, True

        def lookup(effect):
            return self.bank.lookup(effect) if self.can_look_up else None

        @fsm.write(subject=lambda order: order, reconcile=lookup)
        async def refund(order):
            if order == "unknown":
                raise fsm.NotApplied("There is no such order.")
            receipt = self.bank.apply(order, key=fsm.current_step().idempotency_key)
            self.landed.set()
            if self.slow:
                await self.release.wait()
            return receipt

        @fsm.write
        async def note(text):
            return self.bank.apply(f"{text} in {fsm.current_run().phase}")

        self.refund, self.note = refund, note

    async def serve(self, order="42"):
        await find_user("someone")
        return await self.refund(order)


async def told(call, *args):
    """What a model would be given: the result, or the error."""
    try:
        return await call(*args)
    except (fsm.StepError, fsm.NotApplied) as error:
        return error


async def moves(run):
    return [record.trigger async for record in run.events() if record.machine == "phase"]
