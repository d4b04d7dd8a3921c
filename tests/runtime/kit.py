"""What the runtime's tests share."""

import time
from contextlib import asynccontextmanager

import anyio
import pytest

import agentfsm as fsm
from agentfsm.extension import THREAD, Signal, async_backend, drive

SLACK = 1.0
"""What a loaded machine may add to a bound."""


class Flag(Signal):
    """An event for tasks and threads alike."""

    async def wait(self):
        await async_backend().wait(self)

    def block(self):
        drive(THREAD.wait(self))


@fsm.model
async def think(reply="thought"):
    return reply


@fsm.read
async def echo(value=None):
    return value


@fsm.read
async def hang(started=None):
    if started:
        started.set()
    await anyio.sleep_forever()


@fsm.read
async def hold(started, release, value=None):
    started.set()
    await release.wait()
    return value


async def stubborn(release):
    """Swallows every cancel until it is released."""
    while not release.done:
        try:
            await release.wait()
        except anyio.get_cancelled_exc_class():
            continue


async def together(*calls):
    """Runs the calls as sibling tasks, and returns their results."""
    results = [None] * len(calls)

    async def one(index, call):
        results[index] = await call()

    async with anyio.create_task_group() as group:
        for index, call in enumerate(calls):
            group.start_soon(one, index, call)
    return results


class Ending:
    value = error = None


@asynccontextmanager
async def running(run, agent, *args):
    """Executes the agent beside the block. What `execute` gave is known after it."""
    ending = Ending()

    async def execute():
        try:
            ending.value = await run.execute(agent, *args)
        except Exception as error:
            ending.error = error

    async with anyio.create_task_group() as group:
        group.start_soon(execute)
        yield ending


async def stopped(run, agent, *args, by=fsm.RunStopped):
    with pytest.raises(by) as caught:
        await run.execute(agent, *args)
    return caught.value.outcome


async def until(run, test):
    async for record in run.events():
        if test(record):
            return record
    raise AssertionError(f"It never happened: {run.outcome}")


async def eventually(test):
    """For what no event tells, such as a late result."""
    with anyio.fail_after(20):
        while not test():
            await anyio.sleep(0.002)


def statuses(outcome):
    return [(step.name, step.status) for step in outcome.steps]


class Stopwatch:
    def __init__(self):
        self._began = time.monotonic()

    def within(self, seconds):
        return time.monotonic() - self._began < seconds + SLACK
