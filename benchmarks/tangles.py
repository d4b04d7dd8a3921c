"""Random agents whose steps time out around other steps and child runs, and are then tried again."""

import logging
import sys
from contextlib import nullcontext

import anyio

import agentfsm as fsm
from benchmarks.measure import folder_on_disk, table
from tests.runtime.chaos.crowd import Crowd
from tests.runtime.chaos.episode import BREACHES

SETUPS = [(backend, store) for store in ("in memory", "SQLite") for backend in ("asyncio", "trio")]


def play(backend: str, store: str, seeds: range) -> Crowd:
    with folder_on_disk() as folder, fsm.open_store(folder / "runs.db") if store == "SQLite" else nullcontext() as kept:
        crowd = Crowd(at_once=30, grace=0.3, store=kept, tangled=True)
        anyio.run(crowd.play, seeds, backend=backend)
    for kind, found in crowd.breaches.items():
        print(f"{backend}, {store}: {kind}: {found[:5]}", file=sys.stderr)
    return crowd


def main() -> None:
    run(*map(int, sys.argv[1:]))


def run(plans: int = 4000, first: int = 0) -> None:
    """Each setup plays this many plans, with seeds from `first` on."""
    logging.getLogger("agentfsm").setLevel(logging.ERROR)  # Failing cleanups are part of the plan.
    crowds = [play(*setup, range(first + n * plans, first + (n + 1) * plans)) for n, setup in enumerate(SETUPS)]
    print(f"{sum(crowd.endings.total() for crowd in crowds):,} runs.\n")
    table(["check", "found"], [(kind, sum(len(crowd.breaches[kind]) for crowd in crowds)) for kind in BREACHES])
    sys.exit(any(any(crowd.breaches.values()) for crowd in crowds))
