"""A run that has ended keeps nothing of the user's alive."""

import gc
import weakref
from contextlib import suppress

import anyio
import pytest

import agentfsm as fsm


class Customer:
    def __init__(self):
        self.itself = self


async def is_collected(reference):
    """A thread or task of the run may still be on its way out."""
    with anyio.move_on_after(5):
        while reference() is not None:
            gc.collect()
            await anyio.sleep(0.01)
    return reference() is None


@pytest.mark.parametrize("where", ["the agent", "a step with its own task"])
async def test_a_run_that_failed_is_collected(where):
    async def broken():
        raise ValueError

    run = fsm.Run()
    with suppress(ValueError):
        await run.execute(broken if where == "the agent" else fsm.read(broken, timeout=60))
    assert run.state == "failed"
    reference = weakref.ref(run)
    del run
    assert await is_collected(reference)


async def test_what_a_write_and_its_subject_were_made_for_is_collected():
    async def serve(customer):
        @fsm.write(subject=lambda order: [id(customer), order])
        async def refund(order):
            return id(customer)

        await fsm.Run().execute(refund, 42)
        return weakref.ref(customer)

    assert await is_collected(await serve(Customer()))


def test_a_list_in_a_writes_closure_is_let_go_once_nobody_else_has_it():
    def tool_for(customers):
        return fsm.write(lambda: len(customers))

    reference = weakref.ref(customer := Customer())
    tool_for([customer])
    del customer
    gc.collect()
    tool_for([])
    gc.collect()
    assert reference() is None


async def test_a_run_forgets_what_would_make_a_twin_of_each_write_that_has_closed():
    @fsm.write
    async def note(number):
        return number

    async def agent():
        for number in range(3):
            await note(number)

    await (run := fsm.Run()).execute(agent)
    assert run._attempt.ledger()._calls == {}
