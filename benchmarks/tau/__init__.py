"""Replays τ-bench's recorded airline episodes: clean, and then with each fault at each write.

τ-bench is by Sierra (Yao et al., 2024; MIT licence). Its tools, database and episodes are read from a checkout.
"""

import argparse
import asyncio
import gc
import logging
import random
import sys
import time
from collections import Counter
from importlib import import_module
from pathlib import Path

from benchmarks.measure import table
from benchmarks.tau.airline import WRITES, Checkout
from benchmarks.tau.trial import FAULTS, Episode, Trial

AGENTS = ("loop", "google_adk", "langchain", "openai_agents", "pydantic_ai", "strands")
BROKEN = ("clean episodes changed", "duplicates", "drops", "wrong databases", "unfinished")


async def replay(agent, declarations, episodes, transcripts):
    """`declarations` is `None` for the agent alone, whose clean `transcripts` the guarded agent must repeat."""
    built, guarded = agent.build(episodes[0].checkout.functions(), declarations), declarations is not None
    counts = {fault: Counter() for fault in (None, *FAULTS)}
    for episode in episodes:
        for fault, write in [(None, 0), *((fault, write) for write in range(episode.writes) for fault in FAULTS)]:
            trial = Trial(episode, agent.Chat(built), guarded, fault, write)
            await trial.play()
            found = trial.findings()
            if fault is None:
                found[BROKEN[0]] = int(trial.transcript() != transcripts.setdefault(episode, trial.transcript()))
            counts[fault].update(found)
            if (guarded or fault is None) and any(found.get(kind) for kind in BROKEN):
                number = episode.checkout.episodes.index(episode.messages)
                print(
                    f"Episode {number}, {fault} at write {write}: {+Counter(found)} {trial.errors!r:.300}",
                    file=sys.stderr,
                )
    return counts


def row(title, faults, counts):
    total = sum(counts.values(), Counter())
    each = ", ".join(str(counts[fault]["duplicates"]) for fault in FAULTS)
    cells = {**total, "duplicates": f"{total['duplicates']} ({each})" if total["duplicates"] else 0}
    return [title, faults, *(cells.get(kind, 0) for kind in (*BROKEN, "person needed"))]


def options():
    parser = argparse.ArgumentParser(prog="python -m benchmarks tau", description=__doc__)
    parser.add_argument("checkout", type=Path, help="the path of a checkout of τ-bench")
    parser.add_argument("--agents", nargs="+", choices=AGENTS, default=AGENTS)
    parser.add_argument("--sample", type=int, metavar="EPISODES", help="replay only this many, chosen at random")
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args()


def main():
    given = options()
    logging.disable()  # The frameworks log each fault that is put to them.
    checkout = Checkout(given.checkout)
    count = min(given.sample or len(checkout.episodes), len(checkout.episodes))
    episodes = [Episode(checkout, each) for each in random.Random(given.seed).sample(checkout.episodes, count)]
    writes = sum(episode.writes for episode in episodes)
    print(f"{len(episodes)} episodes with {writes} writes.\n")
    declared = {"reads": checkout.tools.keys() - WRITES.keys(), "writes": WRITES}
    rows, broken = [], False
    for name in given.agents:
        agent, transcripts = import_module(f"benchmarks.tau.agents.{name}"), {}
        gc.freeze()  # Otherwise much of the time goes to walking the database.
        setups = {f"{agent.TITLE} alone": None, "guarded": declared}
        for title, declarations in (setups | {"guarded, nothing declared": {}} if name == "loop" else setups).items():
            began = time.process_time()
            counts = asyncio.run(replay(agent, declarations, episodes, transcripts))
            broken |= declarations is not None and any(each[kind] for each in counts.values() for kind in BROKEN)
            rows.append(row(title, writes * len(FAULTS), counts))
            print(f"{rows[-1]} in {time.process_time() - began:.0f} s of CPU", file=sys.stderr)
    table(["", "faults", *BROKEN, "person needed"], rows)
    print(f"In brackets: the duplicates after a {', a '.join(FAULTS)}.\n")
    if broken:
        sys.exit("A guarded agent broke a promise.")
