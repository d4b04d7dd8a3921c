"""agentfsm beside its peers: a turn, a long run, the memory of a waiting run, stopping many runs, and the import."""

import asyncio
import gc
import os
import subprocess
import sys
import time
import tracemalloc
from importlib import import_module
from importlib.metadata import version
from queue import SimpleQueue
from statistics import median
from threading import Thread

import agentfsm as fsm
from agentfsm.machine.step import StepKind, StepMachine
from benchmarks.measure import compare, compare_sync, table
from benchmarks.peers import PEERS

PACKAGES = ("apache-burr", "langgraph", "openai-agents", "pydantic-ai-slim")
SYNC_PEERS = ("agentfsm", "Burr", "LangGraph")
IMPORTS = {
    "agentfsm": "agentfsm",
    "Burr": "burr.core",
    "LangGraph": "langgraph.graph",
    "OpenAI Agents": "agents",
    "Pydantic AI": "pydantic_ai",
}


def module(peer):
    return import_module(f"benchmarks.peers.{PEERS[peer]}")


async def turn_seconds(peers, turns, rounds):
    calls = 0

    async def tool(number: int) -> int:
        nonlocal calls
        calls += 1
        return number

    runs = {peer: module(peer).build(turns, tool) for peer in peers}
    for peer, run in runs.items():
        calls = 0
        await run()
        assert calls == turns - 1, f"{peer} made {calls} tool calls"
    gc.freeze()  # Otherwise each pays for collecting the modules of all the others.
    return {peer: seconds / turns for peer, seconds in (await compare(runs, rounds)).items()}


def sync_turn_seconds(turns, rounds):
    calls = []

    def tool(number: int) -> int:
        calls[-1] += 1
        return number

    runs = {peer: module(peer).build_sync(turns, tool) for peer in SYNC_PEERS}
    for peer, run in runs.items():
        calls.append(0)
        run()
        assert calls[-1] == turns - 1, f"{peer} made {calls[-1]} tool calls"
    gc.freeze()
    return {peer: seconds / turns for peer, seconds in compare_sync(runs, rounds).items()}


async def waiting(peer, count):
    """Starts runs, and returns their tasks once each is waiting in its tool."""
    arrived, all_there = 0, asyncio.Event()

    async def tool(number: int) -> int:
        nonlocal arrived
        arrived += 1
        if arrived == count:
            all_there.set()
        return await asyncio.Future()

    run = module(peer).build(2, tool)
    tasks = [asyncio.ensure_future(run()) for _ in range(count)]
    await all_there.wait()
    return tasks


async def stop(tasks):
    """Cancels the tasks, which every system takes as a stop. Returns the CPU seconds until all have ended."""
    gc.collect()
    began = time.process_time()
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    return time.process_time() - began


async def stop_seconds(peer, count):
    return median([await stop(await waiting(peer, count)) for _ in range(3)])


async def waiting_bytes(peer, count=500):
    gc.collect()
    tracemalloc.start()
    tasks = await waiting(peer, count)
    gc.collect()
    size, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    await stop(tasks)
    return size / count


def import_seconds(name):
    code = f"import time; began = time.process_time(); import {name}; print(time.process_time() - began)"
    cached = {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}
    return median(float(subprocess.check_output([sys.executable, "-c", code], env=cached)) for _ in range(5))


def floors():
    """What a turn can't do without, beside the turns themselves."""
    run, requests, replies = fsm.RunMachine(), SimpleQueue(), SimpleQueue()

    def rows_of_a_turn():
        for kind, start in ((StepKind.MODEL, "start_model"), (StepKind.READ, "start_tool")):
            step = StepMachine(kind, run)
            assert run.attempt(start) and step.attempt("start") and step.attempt("succeed")
            assert run.end_step(model=kind is StepKind.MODEL)

    def to_a_thread_and_back():
        requests.put(True)
        replies.get()

    def answer():
        while requests.get():
            replies.put(True)

    ours, burr = module("agentfsm"), module("Burr")
    turns = {
        "a sync turn of 10": ours.build_sync(10, abs),
        'the same with `thread="caller"`': ours.build_sync(10, abs, thread="caller"),
        "Burr's sync turn of 10": burr.build_sync(10, abs),
    }
    parts = {"a turn's eight rows alone": rows_of_a_turn, "to another thread and back": to_a_thread_and_back}
    Thread(target=answer).start()
    times = compare_sync(parts | turns, 9)
    requests.put(False)
    return [(name, f"{seconds / (10 if name in turns else 1) * 1e6:.0f}") for name, seconds in times.items()]


def row(title, figures, scale):
    def cell(peer):
        ratio = "" if peer == "agentfsm" else f" ({figures[peer] / figures['agentfsm']:.1f}x)"
        return f"{figures[peer] * scale:,.{int(figures[peer] * scale < 20)}f}{ratio}"

    return [title, *(cell(peer) if peer in figures else "" for peer in PEERS)]


async def rows():
    ours = ["agentfsm", "bare loop"]
    return [
        row("an async turn of 10, µs", await turn_seconds(PEERS, 10, 9), 1e6),
        row("an async turn of 200, µs", await turn_seconds(PEERS, 200, 3), 1e6),
        row("an async turn of 10,000, µs", await turn_seconds(ours, 10_000, 3), 1e6),
        row("a waiting run, KiB", {peer: await waiting_bytes(peer) for peer in PEERS}, 1 / 1024),
        row("stopping 1,000 runs, ms", {peer: await stop_seconds(peer, 1000) for peer in PEERS}, 1e3),
        row("stopping 10,000 runs, ms", {peer: await stop_seconds(peer, 10_000) for peer in ours}, 1e3),
        row("import, ms", {peer: import_seconds(name) for peer, name in IMPORTS.items()}, 1e3),
    ]


def main():
    table(["", *PEERS], [row("a sync turn of 10, µs", sync_turn_seconds(10, 9), 1e6), *asyncio.run(rows())])
    table(["", "CPU µs"], floors())
    print(", ".join(f"{package} {version(package)}" for package in PACKAGES), end="\n\n")
