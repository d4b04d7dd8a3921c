"""Many runs of the property test's random agents: stops from anywhere, hangs, lost replies and failing cleanups.

`python -m benchmarks soak [RUNS [AT_ONCE [asyncio|trio]]]` exits with 1 if a run broke the contract.
"""

import gc
import logging
import resource
import sys
import time
from collections.abc import Iterator
from itertools import count

import anyio

from benchmarks.measure import table
from tests.runtime.chaos.crowd import Crowd
from tests.runtime.chaos.episode import BREACHES

GRACE = 5.0
SAMPLES = 10


class Soak:
    def __init__(self, runs: int, at_once: int) -> None:
        self.runs, self.crowd = runs, Crowd(at_once=at_once, grace=GRACE, depth=1, threaded=0.1)
        self.memory: list[tuple[str, str, str]] = []
        self.worst_lag = 0.0

    def sample(self) -> None:
        """With no collection, which would stall the runs."""
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2 ** (20 if sys.platform == "darwin" else 10)
        self.memory.append((f"{self.crowd.endings.total():,}", f"{peak:.0f}", f"{sys.getallocatedblocks():,}"))
        print(f"{self.memory[-1][0]} runs have ended.", file=sys.stderr)

    def seeds(self) -> Iterator[int]:
        for seed in count():
            ended = self.crowd.endings.total()
            if ended >= len(self.memory) * self.runs / SAMPLES:
                self.sample()
            if ended >= self.runs:
                return
            yield seed

    async def watch_the_loop(self) -> None:
        while True:
            due = time.monotonic() + 0.1
            await anyio.sleep(0.1)
            self.worst_lag = max(self.worst_lag, time.monotonic() - due)

    async def play(self) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self.watch_the_loop)
            await self.crowd.play(self.seeds())
            tasks.cancel_scope.cancel()


def run(runs: int = 100_000, at_once: int = 1000, backend: str = "asyncio") -> None:
    logging.getLogger("agentfsm").setLevel(logging.ERROR)  # Failing cleanups are part of the plan.
    soak, began = Soak(runs, at_once), time.monotonic()
    anyio.run(soak.play, backend=backend)
    crowd, seconds = soak.crowd, time.monotonic() - began
    gc.collect()
    soak.sample()
    print(f"{crowd.endings.total():,} runs, {at_once:,} at a time, on {backend}, in {seconds:.0f} s.\n")
    table(["ending", "runs"], [(state, f"{n:,}") for state, n in crowd.endings.most_common()])
    table(
        ["check", "found"],
        [
            *((kind, len(crowd.breaches.get(kind, ()))) for kind in BREACHES),
            (f"worst overrun of a grace of {GRACE:g} s", f"{max(0.0, crowd.worst_overrun):.2f} s"),
            ("worst delay of any timer on the event loop", f"{soak.worst_lag:.2f} s"),
        ],
    )
    table(["runs ended", "peak memory, MiB", "blocks that Python holds"], soak.memory)
    if crowd.breaches:
        sys.exit("\n".join(f"{kind}: {found!r}" for kind, each in crowd.breaches.items() for found in each[:10]))


def main() -> None:
    run(*(int(word) if word.isdigit() else word for word in sys.argv[1:]))
