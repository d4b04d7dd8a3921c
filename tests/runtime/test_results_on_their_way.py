"""A step times out while a write's result is on its way up through it. The retry must not send that write again."""

from contextvars import ContextVar
from itertools import count

import anyio
import pytest

import agentfsm as fsm
from agentfsm.extension import async_backend
from agentfsm.runtime.lifecycle import execution
from agentfsm.runtime.steps import calls
from agentfsm.testing import VirtualClock
from tests.runtime.kit import Flag, eventually, together, until

TRY = ContextVar("try")


class Scene:
    """The first try at a step is timed out once it is `held`, and its code goes on only after the retry."""

    def __init__(self, store):
        self.store, self.landed = store, []
        self.held, self.release = Flag(), Flag()

    async def hold_the_first_time(self):
        if not self.held.done:
            self.held.set()
            await async_backend().outlast(self.release)

    def write(self, *, slow=False):
        async def refund():
            self.landed.append(True)
            if slow:
                await self.hold_the_first_time()
            return "refunded"

        return fsm.write(refund)

    async def play(self, work, *, retry_waits=False):
        results = []

        @fsm.read(timeout=3)
        async def step():
            return await work()

        async def agent():
            with pytest.raises(fsm.StepTimedOut):
                await step()
            await together(retry, let_go)

        async def retry():
            results.append(await step())

        async def let_go():
            with anyio.move_on_after(0.2 if retry_waits else 20):
                await eventually(lambda: results)
            self.release.set()

        async def time_out():
            await self.held.wait()
            clock.advance(3)

        with VirtualClock() as clock:
            await together(lambda: fsm.Run(store=self.store, grace=60).execute(agent), time_out)
        assert (self.landed, results) == ([True], ["refunded"])


@pytest.fixture
def scene(store):
    return Scene(store)


def held_before(monkeypatch, module, name, scene):
    """As when a busy machine is slow to wake the caller."""
    original = getattr(module, name)

    async def late(*args):
        await scene.hold_the_first_time()
        return await original(*args)

    monkeypatch.setattr(module, name, late)


async def test_the_write_has_closed_and_its_caller_has_yet_to_wake(scene, monkeypatch):
    held_before(monkeypatch, calls, "collect", scene)
    await scene.play(scene.write())


async def test_a_child_run_has_ended_and_its_caller_has_yet_to_wake(scene, monkeypatch):
    refund = scene.write()
    held_before(monkeypatch, execution, "result_of", scene)
    await scene.play(lambda: fsm.Run().execute(refund))


async def test_a_child_run_has_made_the_write_and_is_slow_to_end(scene):
    refund = scene.write()

    async def child():
        result = await refund()
        await scene.hold_the_first_time()
        return result

    await scene.play(lambda: fsm.Run().execute(child))


async def test_a_child_run_has_the_write_in_flight(scene):
    refund, tries = scene.write(slow=True), count()

    async def work():
        TRY.set(next(tries))  # Otherwise the retry would be held back as the first call's twin.
        return await fsm.Run().execute(refund)

    await scene.play(work, retry_waits=True)


async def test_a_child_run_is_slow_to_end_after_its_caller_has_cancelled_it_and_gone_on(scene):
    refund = scene.write()

    async def child():
        await refund()
        await scene.hold_the_first_time()

    async def first_try(scope):
        with scope:
            await fsm.Run().execute(child)

    async def agent():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(first_try, scope := anyio.CancelScope())
            await scene.held.wait()
            scope.cancel()
            await until(fsm.current_run(), lambda record: record.trigger == "cancel")
            try:
                return await refund()
            finally:
                scene.release.set()

    assert await fsm.Run(store=scene.store, grace=60).execute(agent) == "refunded"
    assert scene.landed == [True]
