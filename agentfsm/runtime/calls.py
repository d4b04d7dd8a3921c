"""The caller's side of a step, written once for sync and async callers."""

from __future__ import annotations

from collections.abc import Coroutine, Generator
from typing import Any

from agentfsm.machine.step import StepKind
from agentfsm.runtime.admission import admit, ask_to_start
from agentfsm.runtime.errors import NoActiveRun, RunStopped
from agentfsm.runtime.hosts import Host, async_host
from agentfsm.runtime.spec import Spec
from agentfsm.runtime.step import Step
from agentfsm.runtime.streams import stand_in
from agentfsm.runtime.waiting import await_reply, collect
from agentfsm.runtime.work import Work, current_work
from agentfsm.runtime.write import Write

_WRITE = StepKind.WRITE


def caller_of(name: str) -> Work:
    caller = current_work()
    if caller is None:
        raise NoActiveRun(
            f"{name} was called outside a run. Call the agent as `await fsm.Run().execute(agent, ...)`, and give a "
            "thread of your own the run's context, as `asyncio.to_thread` does."
        )
    return caller


async def perform(
    spec: Spec, caller: Work, args: tuple[Any, ...], kwargs: dict[str, Any], host: Host, tries: int = 0
) -> Any:
    execution = caller.execution
    while True:
        step = (Write if spec.kind is _WRITE else Step)(spec, caller, args, kwargs, host)
        with execution.gate:
            change = ask_to_start(step)
        try:
            while change is not None:
                await host.wait(change)
                with execution.gate:
                    change = admit(step)
            if not step.closed:
                step.dispatch()
                await host.wait_for_task(step.reply)
        except BaseException:
            execution.gate.post(step.orphan)
            raise
        if step.running and not step.interrupted and not step.closed:
            return _unfinished(step, args, kwargs, tries)
        if not _worth_retrying(step, tries):
            return await collect(step, host)
        tries += 1
        await _back_off(step, host, tries)


def _worth_retrying(step: Step, tries: int) -> bool:
    if tries >= step.spec.retries or step.began_write or not step.machine.started:
        return False
    return isinstance(step.raises, Exception) and not isinstance(step.raises, RunStopped)


async def _back_off(step: Step, host: Host, tries: int) -> None:
    if step.execution.machine.stop_reason is None:
        await step.execution.pause(host, 0.05 * 2 ** min(tries - 1, 4), until_stop=True)


def _unfinished(step: Step, args: tuple[Any, ...], kwargs: dict[str, Any], tries: int) -> Any:
    if step.pump is not None:
        return stand_in(step, step.pump)
    return Pending(_await_returned(step, args, kwargs, tries))


async def _await_returned(step: Step, args: tuple[Any, ...], kwargs: dict[str, Any], tries: int) -> Any:
    """A sync function has returned an awaitable, and the step goes on now that it is awaited."""
    host = async_host()
    with step.execution.gate:
        if not step.closed:
            step.reply, awaitable = type(step.reply)(), step.result
            step.caller_host, step.caller_task = host, host.current_task()
            step.launch(host, lambda: awaitable)
    await await_reply(step, host)
    if step.pump is not None and not step.closed:
        return stand_in(step, step.pump)
    if not _worth_retrying(step, tries):
        return await collect(step, host)
    await _back_off(step, host, tries + 1)
    return await perform(step.spec, step.parent, args, kwargs, host, tries + 1)


class Pending(Coroutine[Any, Any, Any]):
    """A call that is yet to be awaited or entered: a sync function doesn't show which of the two its result needs."""

    def __init__(self, coroutine: Coroutine[Any, Any, Any]) -> None:
        self._coroutine = coroutine

    def __await__(self) -> Generator[Any, Any, Any]:
        return self._coroutine.__await__()

    def send(self, value: Any) -> Any:
        return self._coroutine.send(value)

    def throw(self, *error: Any) -> Any:
        return self._coroutine.throw(*error)

    def close(self) -> None:
        self._coroutine.close()

    async def __aenter__(self) -> Any:
        self._manager = await self._coroutine
        return await self._manager.__aenter__()

    async def __aexit__(self, *error: Any) -> Any:
        return await self._manager.__aexit__(*error)
