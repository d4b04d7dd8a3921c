"""The caller's side of a step, written once for sync and async callers. It runs outside the run's lock."""

from collections.abc import Coroutine, Generator
from functools import partial
from typing import Any

from agentfsm.concurrency.backends import Backend, async_backend
from agentfsm.runtime.base.errors import RunStopped
from agentfsm.runtime.steps.refusal import await_reply, collect
from agentfsm.runtime.steps.register import StepRegister
from agentfsm.runtime.steps.step import Step
from agentfsm.runtime.steps.streams import stand_in


async def perform(step: Step, register: StepRegister, tries: int = 0) -> Any:
    lock, call, backend = register.attempt.lock, step.call, step.caller_backend
    while True:
        try:
            with lock:
                change = register.ask_to_start(step)
            while change is not None:
                await backend.wait(change)
                with lock:
                    change = register.admit(step)
            if not step.closed:
                await step.carry_out()
                if not step.reply.done:
                    await backend.wait(step.reply)
                for phases in step.attempt.all_phases:
                    await phases.wait_until_stored(backend)
        except BaseException:
            lock.post(step.orphan)
            raise
        if not step.closed and step.running and not step.interrupted:
            if step.source is not None:
                return stand_in(step, step.source, register)
            return Pending(_await_returned(step, call, register, tries))
        if tries >= step.spec.retries or not _worth_retrying(step):
            return await collect(step, register, backend)
        step, tries = await _next_try(step, call, register, backend, tries), tries + 1


def _worth_retrying(step: Step) -> bool:
    """A read that has begun a write is never retried, since the retry would begin that write again."""
    failed = isinstance(step.raises, Exception) and not isinstance(step.raises, RunStopped)
    return failed and step.machine.started and not step.began_write


async def _next_try(step: Step, call: partial[Any], register: StepRegister, backend: Backend, tries: int) -> Step:
    """Each retry of a read is a step of its own."""
    await step.attempt.pause(backend, 0.05 * 2 ** min(tries, 4), until_stop=True)
    return Step(step.spec, register, step.parent, call, backend)


async def _await_returned(step: Step, call: partial[Any], register: StepRegister, tries: int) -> Any:
    """A sync function has returned an awaitable, and the step goes on now that its caller awaits it."""
    backend = async_backend()
    with step.attempt.lock:
        awaitable, is_parked = step.result, step.running and not step.interrupted
        if is_parked:
            step.expect_reply()
    if is_parked:
        await step.go_on(backend, lambda: awaitable)
    await await_reply(step, backend)
    if step.source is not None and not step.closed:
        return stand_in(step, step.source, register)
    if tries >= step.spec.retries or not _worth_retrying(step):
        return await collect(step, register, backend)
    return await perform(await _next_try(step, call, register, backend, tries), register, tries + 1)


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
