"""What the tests of the two promises share. Like them, it uses public names only."""

import os
from inspect import isawaitable
from types import SimpleNamespace

import agentfsm as fsm

SLACK = 1.0
"""What a loaded machine may add to a bound."""


def _unchanged(function, **options):
    return function


GUARDED = SimpleNamespace(
    model=fsm.model, read=fsm.read, write=fsm.write, run=lambda agent, *args: fsm.Run().execute_sync(agent, *args)
)
ALONE = SimpleNamespace(model=_unchanged, read=_unchanged, write=_unchanged, run=lambda agent, *args: agent(*args))


def for_each_seed(check, default):
    """`AGENTFSM_SEEDS=5000` tries that many seeds, and `AGENTFSM_SEEDS=17:18` that range."""
    for seed in range(*map(int, os.environ.get("AGENTFSM_SEEDS", str(default)).split(":"))):
        try:
            check(seed)
        except BaseException as error:
            error.add_note(f"To repeat it: AGENTFSM_SEEDS={seed}:{seed + 1}")
            raise


async def result_of(value):
    return await value if isawaitable(value) else value


def without_loop(coroutine):
    """Runs a coroutine that never suspends. With `result_of`, it lets one text serve as a sync and an async agent."""
    try:
        coroutine.send(None)
    except StopIteration as end:
        return end.value
    raise AssertionError("A sync agent awaited something.")
