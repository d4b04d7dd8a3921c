"""What the benchmarks share."""

import gc
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from statistics import median

Work = Callable[[], Awaitable[object]]


async def cpu_seconds(work: Work, at_least: float = 0.1) -> float:
    """CPU time of the whole process for one call, averaged over as many as fit in `at_least` seconds."""
    gc.collect()
    calls, began = 0, time.process_time()
    while (spent := time.process_time() - began) < at_least:
        await work()
        calls += 1
    return spent / calls


async def compare(contenders: Mapping[str, Work], rounds: int = 7) -> dict[str, float]:
    """The median CPU time of each. They take turns, so that a busy moment of the machine is shared."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, work in contenders.items():
            times[name].append(await cpu_seconds(work))
    return {name: median(each) for name, each in times.items()}


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    lines = [header, ["---"] * len(header), *rows]
    print("\n".join(f"| {' | '.join(map(str, line))} |" for line in lines), end="\n\n", flush=True)
