"""The main ratios of `speed`, `paths` and `frameworks`, in about two minutes, for use while changing the code."""

import asyncio

from benchmarks import frameworks, paths, speed
from benchmarks.measure import table

READ = "an async read that returns at once"
WRITE = "an async write, in memory"
WRITES_AT_ONCE = "an async write, in memory, all at once"


def beside(title, figures, scale, unit):
    ours = figures["agentfsm"]
    others = (f"{peer}/{figure / ours:.1f}" for peer, figure in figures.items() if peer != "agentfsm")
    return title, f"{ours * scale:,.1f} {unit}", ", ".join(others)


async def beside_peers():
    pair = ("agentfsm", "LangGraph")
    stops = [{peer: await speed.stop_seconds(peer, 1000) for peer in pair} for _ in range(2)]
    many = await speed.stop_seconds("agentfsm", 10_000)
    return [
        beside("an async turn", await speed.turn_seconds(speed.SYNC_PEERS, 10, 9), 1e6, "µs"),
        beside("a waiting run", {peer: await speed.waiting_bytes(peer) for peer in pair}, 1 / 1024, "KiB"),
        *(beside("stopping 1,000 runs", figures, 1e3, "ms") for figures in stops),
        ("stopping 10,000 runs", f"{many * 1e3:,.1f} ms", f"{many / stops[-1]['agentfsm']:.1f} times 1,000"),
    ]


async def writes_in_memory():
    times = await paths.step_seconds([READ, WRITE], sizes=(100, 10_000))
    times |= await paths.step_seconds([WRITES_AT_ONCE], sizes=(100, 2000))
    return [
        (f"{name}, of {size:,}", f"{each * 1e6:.1f} µs", f"{each / times[READ, 10_000]:.1f} reads")
        for (name, size), each in times.items()
    ]


def durable_writes():
    *ours, (_, dbos) = paths.durable_writes().items()
    return [beside(f"{name}, durable", {"agentfsm": each, "DBOS": dbos}, 1e6, "µs") for name, each in ours]


async def guard(subject):
    times = await frameworks.turn_seconds(subject, rounds=11)
    return [
        (
            f"{subject.TITLE}, a {kind}",
            f"{extra * 1e6:+.0f} µs",
            f"{extra / times['hooks']:+.0%} on empty hooks",
        )
        for kind, extra in ((kind, times[kind] - times["hooks"]) for kind in ("read", "write"))
    ]


def main():
    rows = [beside("a sync turn", speed.sync_turn_seconds(10, 9), 1e6, "µs")]
    rows += [*asyncio.run(beside_peers()), *asyncio.run(writes_in_memory()), *durable_writes()]
    rows += [row for subject in frameworks.subjects() for row in asyncio.run(guard(subject))]
    table(["", "agentfsm", "ratio"], rows)
