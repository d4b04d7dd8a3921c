"""A conversation with the agent under test."""

import asyncio
import threading
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Protocol, Self

import pytest

import agentfsm as fsm
from agentfsm.testing.clock import VirtualClock
from agentfsm.testing.conformance.shop import READS, Shop, until
from agentfsm.testing.loopback import Payments, ScriptedModel
from agentfsm.testing.loopback.script import Script

GRACE = 1.0

plain_only = pytest.mark.parametrize("stream", [False], ids=["plain"])
streamed_only = pytest.mark.parametrize("stream", [True], ids=["streamed"])


class Agent(Protocol):
    """An agent in your framework, which keeps the history of one conversation.

    If its class has `sync = True`, then `turn` and all the tools are plain functions. `needs_unique_ids = True`
    says that the framework itself fails if the model reuses a call's id. A test that needs one of these class
    attributes is skipped without it:

    - `alone(model, tools, stream=)` makes the same agent with no guard.
    - `guards_inner_agents = True` says that such an agent takes steps when a guarded tool calls it.
    - `redacting(model, tools, redact, stream=, **declarations)` makes one whose framework awaits `redact(text)` for
      each result, in a hook, and shows the model what that returns.
    - `go_on_from(self, history)` replaces its history with that of an outcome.
    - `offers = True` says that it gives each model call the run's offer.
    """

    def __init__(
        self, model: ScriptedModel, tools: Sequence[Callable[..., Any]], /, *, stream: bool, **declarations: Any
    ) -> None:
        """Its client must not retry. `declarations` are `reads`, `writes`, `model` and `not_applied`."""

    def turn(self, prompt: str) -> Any:
        """Takes the next turn, and gives the answer's text."""

    async def aclose(self) -> None: ...


class Chat:
    agent: Any

    def __init__(self, agent_class: type[Agent], stream: bool, model: ScriptedModel, payments: Payments) -> None:
        self.sync: bool = getattr(agent_class, "sync", False)
        self.shop = Shop(payments, sync=self.sync)
        self.stream = stream
        self.model = model
        self.id = uuid.uuid4().hex
        self._agent_class = agent_class
        self._agents: list[Agent] = []
        self._tasks = asyncio.all_tasks()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        """The provider has accepted every request, and no task is left."""
        self.shop.released.set()
        for agent in self._agents:
            await agent.aclose()
        assert self.model.rejected == []
        with suppress(TimeoutError):
            await until(lambda: not self._tasks_left())
        assert self._tasks_left() == []

    def _tasks_left(self) -> list[str]:
        names = [getattr(task.get_coro(), "__qualname__", "") for task in asyncio.all_tasks() - self._tasks]
        return [name for name in names if "anyio" not in name.lower() and "TestRunner" not in name]

    def needs(self, feature: str) -> Any:
        return getattr(self._agent_class, feature, None) or pytest.skip(f"The agent's class has no {feature}.")

    def new_agent(self, make: Callable[..., Agent], *args: Any, **options: Any) -> Any:
        self._agents.append(make(self.model, list(self.shop.tools.values()), *args, stream=self.stream, **options))
        return self._agents[-1]

    def build(self, script: Script, reads: Any = READS, **declarations: Any) -> None:
        """A new agent, with no history. The conversation stays the same."""
        self.model.play(script)
        self.agent = self.new_agent(self._agent_class, reads=reads, **declarations)

    def run(self, **limits: Any) -> fsm.Run:
        return fsm.Run(conversation=self.id, **{"grace": GRACE, **limits})

    async def turn_of(self, agent: Agent, prompt: str = "Refund order 42.") -> Any:
        """In the run that is current, if there is one."""
        return await (asyncio.to_thread(agent.turn, prompt) if self.sync else agent.turn(prompt))

    async def say(self, run: fsm.Run | None = None, prompt: Any = "Refund order 42.") -> Any:
        return await (run or self.run()).execute(self.agent.turn, prompt)

    async def stopped(self, run: fsm.Run, error: type[fsm.RunStopped] = fsm.RunCancelled) -> fsm.Outcome:
        with pytest.raises(error) as stopped:
            await self.say(run)
        return stopped.value.outcome

    async def cancelled_when(
        self,
        condition: Callable[[], object],
        run: fsm.Run | None = None,
        error: type[fsm.RunStopped] = fsm.RunCancelled,
        **how: Any,
    ) -> fsm.Outcome:
        run = run or self.run()
        stopping = asyncio.create_task(self.stopped(run, error))
        await until(lambda: stopping.done() or condition())
        run.cancel(**how)
        return await stopping

    async def outlasted(self, stop: Callable[[fsm.Run, VirtualClock], object], error: type[fsm.RunStopped]) -> fsm.Run:
        """Stops a run whose tool won't stop, and hurries through the grace that the tool is given."""
        with VirtualClock() as clock:
            run = self.run(deadline=100, grace=100)
            stopping = asyncio.create_task(self.stopped(run, error))
        await until(lambda: stopping.done() or self.shop.entered.is_set())
        stop(run, clock)
        for seconds in (30, 25, 23, 22):  # The agent and its cleanups need real time between the stages of a stop.
            if not (await asyncio.wait([stopping], timeout=0.1))[0]:
                clock.advance(seconds)
        await stopping
        return run

    async def say_again_after_giving_up(self) -> Any:
        """In one run: a turn that its caller cancels while a request is held, and then another."""

        async def impatient() -> Any:
            turn = asyncio.create_task(self.agent.turn("Refund order 42."))
            await self.shop.payments.held.reached()
            turn.cancel()
            await asyncio.wait([turn])
            return await self.agent.turn("Never mind.")

        return await self.run().execute(impatient)

    def results(self) -> list[tuple[str, str]]:
        """What the model was last shown, as (tool, result) in the order of the calls."""
        history, results = self.model.requests[-1].history, []
        for at, message in enumerate(history):
            for call in message.calls:
                results.append((call.name, next(each.text for each in history[at:] if each.call_id == call.id)))
        return results

    async def next_turn(self) -> list[tuple[str, str]]:
        """The results as the next turn shows them, which the provider must accept."""
        self.model.play(["Hello again."])
        assert await self.say(prompt="Are you there?") == "Hello again."
        prompts = [message.text for message in self.model.requests[-1].history if message.role == "user"]
        assert "".join(prompts).count("Refund order 42.") == 1
        return self.results()


class Progress(fsm.Observer):
    """What a run has got to."""

    def __init__(self, run: fsm.Run) -> None:
        self.text = threading.Event()
        self.succeeded: list[str | None] = []
        run.observe(self)

    def streamed(self, step: Any, text: str) -> None:
        self.text.set()

    def recorded(self, record: fsm.Record, step: Any) -> None:
        if record.dest == "succeeded":
            self.succeeded.append(record.tool_name)


def outcome_of(run: fsm.Run) -> fsm.Outcome:
    assert run.outcome is not None
    return run.outcome


def kinds(run: fsm.Run) -> list[str]:
    return [step.kind for step in outcome_of(run).steps]


def steps(outcome: fsm.Outcome, name: str) -> list[fsm.StepRecord]:
    return [step for step in outcome.steps if step.name == name]


def status(outcome: fsm.Outcome, name: str) -> str:
    (step,) = steps(outcome, name)
    return step.status
