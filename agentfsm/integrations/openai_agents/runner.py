"""Stands before the SDK's runner, which alone sees a run's session, its choice of model and its cancel."""

import asyncio
import copy
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from agents import Agent, RunConfig, RunResult, RunResultStreaming, UserError
from agents.run import AgentRunner, get_default_agent_runner, set_default_agent_runner

from agentfsm.extension import active_run, is_unguarded, running_backend
from agentfsm.integrations.core.seams import setting
from agentfsm.integrations.openai_agents import private
from agentfsm.integrations.openai_agents.agent import Guard, Guarded, stand_in_for
from agentfsm.integrations.openai_agents.model import GuardedProvider
from agentfsm.integrations.openai_agents.turns import TURNS, Turns

_READ_INSIDE = "A streamed run must be started and read inside the async function that is given to run.execute."

_GUARD: ContextVar[Guard | None] = ContextVar("agentfsm.guard", default=None)


def install_runner() -> None:
    if not isinstance(runner := get_default_agent_runner(), _Runner):
        set_default_agent_runner(_Runner(runner))


class _Runner(AgentRunner):
    """An agent that is not guarded passes straight through, unless a guarded one has called it."""

    def __init__(self, runner: AgentRunner) -> None:
        self._runner = runner

    async def run(self, starting_agent: Agent[Any], input: Any, **options: Any) -> RunResult:
        if (agent := _guarded(starting_agent)) is None:
            return await self._runner.run(starting_agent, input, **options)
        call = _RunnerCall(starting_agent, agent, input, options)
        try:
            with call.current():
                result = await self._runner.run(agent, input, **options)
            call.turns.returned()
            call.hand_back(result)
            return result
        finally:
            await call.turns.mend()

    def run_sync(self, starting_agent: Agent[Any], input: Any, **options: Any) -> RunResult:
        run_sync = self._runner.run_sync if _guarded(starting_agent) is None else super().run_sync
        return run_sync(starting_agent, input, **options)

    def run_streamed(self, starting_agent: Agent[Any], input: Any, **options: Any) -> RunResultStreaming:
        if (agent := _guarded(starting_agent)) is None:
            return self._runner.run_streamed(starting_agent, input, **options)
        call = _RunnerCall(starting_agent, agent, input, options)
        with call.current():
            result = self._runner.run_streamed(agent, input, **options)
        call.follow(result)
        return result


def _guarded(agent: Agent[Any]) -> Any:
    if is_unguarded():
        return None
    if isinstance(agent, Guarded):
        return agent
    if active_run() is None:
        return None
    outer = _GUARD.get()
    return stand_in_for(agent) if outer is None else outer.agent(agent)


class _RunnerCall:
    def __init__(self, given: Agent[Any], agent: Guarded, input: Any, options: dict[str, Any]) -> None:
        self._given, self._agent, self._guard = given, agent, agent._guard
        self._outermost = _GUARD.get() is None
        self.turns = Turns(self._guard.policy, options.get("session"), nested=not self._outermost)
        if not isinstance(private.agent_of(input), Guarded | None):
            raise UserError("This RunState has the agent without its guard. Load it with the one that guard returned.")
        if running_backend() is None:
            raise UserError(_READ_INSIDE)
        self._run, self._loop = self.turns.run, asyncio.get_running_loop()
        self._was_left_unread = False
        options["run_config"] = self._configured(options.get("run_config"))
        self._run.on_dispose(self._mend)

    def hand_back(self, result: RunResult | RunResultStreaming) -> None:
        """`last_agent` becomes the one that the user knows. A run that has paused keeps the copy, for its state."""
        last: Any = result.last_agent
        if not result.interruptions and hasattr(last, "_guard"):
            private.set_agent(result, self._given if last is self._agent else last._guard.hand_back(last))

    def _configured(self, given: RunConfig | dict[str, Any] | None) -> RunConfig:
        config = copy.copy(given) if isinstance(given, RunConfig) else RunConfig(**given or {})
        ours = not isinstance(given, RunConfig) and "model_provider" not in (given or {})
        close = partial(self._run.on_dispose, config.model_provider.aclose) if ours else None
        config.model = self._guard.models.guarded(config.model)
        config.model_provider = GuardedProvider(config.model_provider, self._guard.models, close)
        return config

    async def _mend(self) -> None:
        """For an agent that would not unwind. Its loop is another than this one if it was run by `run_sync`."""
        if self._loop.is_running() and not self.turns.ended_by_itself:
            await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(self.turns.mend(), self._loop))

    @contextmanager
    def current(self) -> Iterator[None]:
        with setting(_GUARD, self._guard), setting(TURNS, self.turns):
            yield

    def follow(self, result: RunResultStreaming) -> None:
        """A streamed run goes on in a task of the SDK's."""
        task, own_cancel, own_events = result.run_loop_task, result.cancel, result.stream_events
        assert task is not None
        self.turns.streams_as(result)

        def cancel(mode: Any = "immediate") -> None:
            consumer = asyncio.current_task(self._loop)
            # The SDK calls this too, when the consumer is cancelled.
            if mode == "immediate" and self._outermost and not task.done() and not (consumer and consumer.cancelling()):
                self._run.cancel()
            own_cancel(mode)

        async def stream_events() -> AsyncIterator[Any]:
            if self._was_left_unread:
                raise UserError(_READ_INSIDE)
            try:
                async with aclosing(own_events()) as events:  # type: ignore[type-var]
                    async for event in events:
                        yield event
                if self.turns.ended_by_itself:
                    self.hand_back(result)
            finally:
                await self.turns.mend()

        async def stop_stream() -> None:
            if not task.done():
                self._was_left_unread = True
                own_cancel()
                await asyncio.wait([task])

        self._run.on_dispose(stop_stream)
        vars(result).update(cancel=cancel, stream_events=stream_events)
