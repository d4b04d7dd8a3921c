"""A conversation with one of the agents in `adapters/`."""

import asyncio
import uuid

import pytest

import agentfsm as fsm
from agentfsm.testing import VirtualClock
from tests.integrations.shop import READS, Shop, until

GRACE = 1.0


class Chat:
    """One conversation with one agent."""

    def __init__(self, adapter, stream, model, payments):
        self.sync = getattr(adapter, "sync", False)
        self.shop = Shop(payments, sync=self.sync)
        self.stream = stream
        self.model = model
        self.agent = None
        self.id = uuid.uuid4().hex
        self._adapter = adapter

    async def __aenter__(self):
        self._tasks = asyncio.all_tasks()
        return self

    async def __aexit__(self, *error):
        """The provider has accepted every request, and no task is left."""
        self.shop.released.set()
        await self.agent.aclose()
        assert self.model.rejected == []
        for _ in range(2000):
            names = [task.get_coro().__qualname__ for task in asyncio.all_tasks() - self._tasks]
            if not (left := [name for name in names if "anyio" not in name.lower() and "TestRunner" not in name]):
                break
            await asyncio.sleep(0.005)
        assert left == []

    def build(self, script, reads=READS, **declarations):
        self.model.play(script)
        tools = list(self.shop.tools.values())
        self.agent = self._adapter(self.model, tools, stream=self.stream, reads=reads, **declarations)

    def run(self, **limits):
        return fsm.Run(conversation=self.id, **{"grace": GRACE, **limits})

    async def say(self, run=None, prompt="Refund order 42."):
        return await (run or self.run()).execute(self.agent.turn, prompt)

    async def stopped(self, run, error=fsm.RunCancelled):
        with pytest.raises(error) as stopped:
            await self.say(run)
        return stopped.value.outcome

    async def cancelled_when(self, condition, run=None, error=fsm.RunCancelled, **how):
        run = run or self.run()
        stopping = asyncio.create_task(self.stopped(run, error))
        await until(lambda: stopping.done() or condition())
        run.cancel(**how)
        return await stopping

    async def outlasted(self, stop, error):
        """Stops a run whose tool won't stop, and skips the part of the grace that the tool is given."""
        with VirtualClock() as clock:
            run = self.run(deadline=100, grace=100)
            stopping = asyncio.create_task(self.stopped(run, error))
        await until(lambda: stopping.done() or self.shop.entered.is_set())
        stop(run, clock)
        await until(lambda: run._execution.agent.concluded)
        clock.advance(78)
        await stopping
        return run

    async def say_again_after_giving_up(self):
        """In one run: a turn that its caller cancels while a request is held, and then another."""

        async def impatient():
            turn = asyncio.create_task(self.agent.turn("Refund order 42."))
            await self.shop.payments.held.reached()
            turn.cancel()
            await asyncio.wait([turn])
            return await self.agent.turn("Never mind.")

        return await self.run().execute(impatient)

    def results(self):
        """What the model was last shown, as (tool, result) in the order of the calls."""
        history = self.model.requests[-1].history
        answers = {message.call_id: message.text for message in history if message.role == "tool"}
        return [(call.name, answers[call.id]) for message in history for call in message.calls]

    async def next_turn(self):
        """The results as the next turn shows them, which the provider must accept."""
        self.model.play(["Hello again."])
        assert await self.say(prompt="Are you there?") == "Hello again."
        prompts = [message.text for message in self.model.requests[-1].history if message.role == "user"]
        assert "".join(prompts).count("Refund order 42.") == 1
        return self.results()


def plain_only(test):
    return pytest.mark.parametrize("stream", [False], ids=["plain"])(test)


def kinds(run):
    return [step.kind for step in run.outcome.steps]


def steps(outcome, name):
    return [step for step in outcome.steps if step.name == name]


def status(outcome, name):
    (step,) = steps(outcome, name)
    return step.status
