"""What the benchmarks share."""

import gc
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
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


async def compare[Name](contenders: Mapping[Name, Work], rounds: int = 7) -> dict[Name, float]:
    """The median CPU time of each. They take turns, so that a busy moment of the machine is shared."""
    times: dict[Name, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, work in contenders.items():
            times[name].append(await cpu_seconds(work))
    return {name: median(each) for name, each in times.items()}


def compare_sync[Name](contenders: Mapping[Name, Callable[[], object]], rounds: int = 7) -> dict[Name, float]:
    """With no event loop running, as in a sync program. Nothing here waits, so one `send` runs `compare` to its end."""

    def as_work(function: Callable[[], object]) -> Work:
        async def work() -> None:
            function()

        return work

    try:
        compare({name: as_work(function) for name, function in contenders.items()}, rounds).send(None)
    except StopIteration as finished:
        return finished.value
    raise AssertionError("A sync function can't wait for a loop.")


def seconds(work: Callable[[], object]) -> float:
    """Elapsed."""
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


@contextmanager
def folder_on_disk() -> Iterator[Path]:
    """Not in /tmp, which may be in memory, where a wait for the disk costs nothing."""
    with tempfile.TemporaryDirectory(dir=Path.home()) as folder:
        yield Path(folder)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    lines = [header, ["---"] * len(header), *rows]
    print("\n".join(f"| {' | '.join(map(str, line))} |" for line in lines), end="\n\n", flush=True)
