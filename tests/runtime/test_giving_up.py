import asyncio
from contextlib import asynccontextmanager, suppress

import anyio
import pytest

import agentfsm as fsm


@pytest.mark.parametrize("turns", range(10))
def test_a_write_that_is_entered_is_not_repeated_whenever_its_caller_gives_up(turns):
    landed = []

    @fsm.write
    @asynccontextmanager
    async def pay():
        await asyncio.sleep(0)
        landed.append("paid")
        yield

    async def enter():
        with suppress(fsm.AlreadyApplied):
            async with pay():
                pass

    def cancel_after(turns, scope):
        asyncio.get_running_loop().call_soon(cancel_after, turns - 1, scope) if turns else scope.cancel()

    async def agent():
        with anyio.CancelScope() as scope:
            cancel_after(turns, scope)
            return await enter()
        return await enter()

    with fsm.open_store(":memory:") as store, suppress(fsm.EffectUncertain):
        asyncio.run(fsm.Run(store=store).execute(agent))
    assert len(landed) <= 1
