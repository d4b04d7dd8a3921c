"""Stands before the SDK's runner, which alone sees a run's session, its choice of model and its cancel."""

from __future__ import annotations

import asyncio
import copy
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from agents import Agent, MaxTurnsExceeded, RunConfig, RunResult, RunResultStreaming, RunState, UserError
from agents.run import AgentRunner, get_default_agent_runner, set_default_agent_runner

from agentfsm.extension import RunControl, active_run, running_backend
from agentfsm.integrations.openai_agents.agent import STANDS_FOR, Guard, Guarded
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
        call = _RunnerCall(agent, input, options)
        try:
            with call.current():
                result = await self._runner.run(agent, input, **options)
            call.turns.saved()
            return result
        finally:
            await call.turns.mend()

    def run_sync(self, starting_agent: Agent[Any], input: Any, **options: Any) -> RunResult:
        run_sync = self._runner.run_sync if _guarded(starting_agent) is None else super().run_sync
        return run_sync(starting_agent, input, **options)

    def run_streamed(self, starting_agent: Agent[Any], input: Any, **options: Any) -> RunResultStreaming:
        if (agent := _guarded(starting_agent)) is None:
            return self._runner.run_streamed(starting_agent, input, **options)
        call = _RunnerCall(agent, input, options)
        with call.current():
            result = self._runner.run_streamed(agent, input, **options)
        call.follow(result)
        return result


def _guarded(agent: Agent[Any]) -> Any:
    if isinstance(agent, Guarded):
        return agent
    if active_run() is None:
        return None
    outer = _GUARD.get()
    return vars(agent).get(STANDS_FOR) if outer is None else outer.agent(agent)


def _stop_for(error: BaseException) -> str | None:
    return "max_turns" if isinstance(error, MaxTurnsExceeded) else None


class _RunnerCall:
    _cut_short = False

    def __init__(self, agent: Guarded, input: Any, options: dict[str, Any]) -> None:
        self._guard = agent._guard
        self._run = self._guard.policy.run()
        if isinstance(input, RunState) and not isinstance(input._current_agent, Guarded | None):
            raise UserError("This RunState has the agent without its guard. Load it with the one that guard returned.")
        control = RunControl(self._run)
        control.translate_errors(_stop_for)
        if running_backend() is None:
            raise UserError(_READ_INSIDE)
        self._loop = asyncio.get_running_loop()
        self._outermost = _GUARD.get() is None
        self.turns = Turns(control.grace, options.get("session"))
        options["run_config"] = self._configured(options.get("run_config"))
        if options.get("session") is not None:
            self._run.on_dispose(self._mend_session)

    def _configured(self, given: RunConfig | dict[str, Any] | None) -> RunConfig:
        config = copy.copy(given) if isinstance(given, RunConfig) else RunConfig(**given or {})
        ours = not isinstance(given, RunConfig) and "model_provider" not in (given or {})
        close = partial(self._run.on_dispose, config.model_provider.aclose) if ours else None
        config.model = self._guard.models.guarded(config.model)
        config.model_provider = GuardedProvider(config.model_provider, self._guard.models, close)
        return config

    async def _mend_session(self) -> None:
        """For an agent that would not unwind. Its loop is another than this one if it was run by `run_sync`."""
        if self._loop.is_running():
            await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(self.turns.mend(), self._loop))

    @contextmanager
    def current(self) -> Iterator[None]:
        guard, turns = _GUARD.set(self._guard), TURNS.set(self.turns)
        try:
            yield
        finally:
            _GUARD.reset(guard)
            TURNS.reset(turns)

    def follow(self, result: RunResultStreaming) -> None:
        """A streamed run goes on in a task of the SDK's."""
        task, own_cancel, own_events = result.run_loop_task, result.cancel, result.stream_events
        assert task is not None
        self.turns.streamed = result

        def cancel(mode: Any = "immediate") -> None:
            consumer = asyncio.current_task(self._loop)
            # The SDK calls this too, when the consumer is cancelled.
            if mode == "immediate" and self._outermost and not task.done() and not (consumer and consumer.cancelling()):
                self._run.cancel()
            own_cancel(mode)

        async def stream_events() -> AsyncIterator[Any]:
            if self._cut_short:
                raise UserError(_READ_INSIDE)
            try:
                async with aclosing(own_events()) as events:  # type: ignore[type-var]
                    async for event in events:
                        yield event
            finally:
                await self.turns.mend()

        async def stop_stream() -> None:
            if not task.done():
                self._cut_short = True
                own_cancel()
                await asyncio.wait([task])

        self._run.on_dispose(stop_stream)
        vars(result).update(cancel=cancel, stream_events=stream_events)
