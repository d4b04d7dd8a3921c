"""What each kind of step costs, in short runs and long ones, and a durable write beside a DBOS step."""

import asyncio
from functools import partial
from importlib.metadata import version
from itertools import count
from statistics import median

import anyio

import agentfsm as fsm
from benchmarks.measure import compare, folder_on_disk, seconds, table

SIZES = (10, 2000)
numbers = count()


async def at_once(number):
    return number


async def after_waiting(number):
    await anyio.lowlevel.checkpoint()
    return number


def blocking(number):
    return number


ask, ask_sync = fsm.model(at_once), fsm.model(blocking)


def calling(step):
    async def agent(steps):
        await ask(0)
        for _ in range(steps):
            await step(next(numbers))

    return agent


def calling_at_once(step):
    async def agent(steps):
        await ask(0)
        async with anyio.create_task_group() as tasks:
            for _ in range(steps):
                tasks.start_soon(step, next(numbers))

    return agent


def calling_sync(step):
    def agent(steps):
        ask_sync(0)
        for _ in range(steps):
            step(next(numbers))

    return agent


@fsm.model
async def chunks(count):
    for _ in range(count):
        yield "word "


@fsm.model
def chunks_sync(count):
    yield from ["word "] * count


async def streaming(count):
    async for _ in chunks(count):
        pass


def streaming_sync(count):
    for _ in chunks_sync(count):
        pass


async def unanswered(number):
    raise ConnectionResetError


async def found(effect):
    return fsm.Applied(effect.details)


def approving(step):
    """A task beside the agent gives each approval as soon as it is asked for."""

    async def approve(run):
        async for record in run.events():
            if record.dest == "awaiting_input":
                run.answer(record.step_id, True)

    async def agent(steps):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(approve, fsm.current_run())
            await calling(step)(steps)
            tasks.cancel_scope.cancel()

    return agent


BACK_AND_FORTH = fsm.Definition(
    name="back_and_forth",
    states=["here", "there", "done"],
    initial="here",
    final="done",
    tools={"here": ["at_once"], "there": ["at_once"]},
    rows=[
        fsm.Row("go", "here", "there", on="at_once"),
        fsm.Row("return", "there", "here", on="at_once"),
        fsm.Row("finish", "here", "done"),
    ],
)


AGENTS = {
    "an async read that returns at once": calling(fsm.read(at_once)),
    "an async read that waits": calling(fsm.read(after_waiting)),
    "the same with a timeout": calling(fsm.read(after_waiting, timeout=5)),
    "a sync read": calling_sync(fsm.read(blocking)),
    "an async write, in memory": calling(fsm.write(at_once)),
    "a sync write, in memory": calling_sync(fsm.write(blocking)),
    "an async write, in memory, all at once": calling_at_once(fsm.write(after_waiting)),
    "an async write with `once`": calling(fsm.write(at_once, subject=lambda number: number, once=True)),
    "an async write that is looked up": calling(fsm.write(unanswered, details=at_once, reconcile=found)),
    "an async write that is approved": approving(fsm.write(at_once, approve=True)),
    "an async read that moves the phase": calling(fsm.read(at_once)),
    "an async write that moves the phase": calling(fsm.write(at_once)),
    "a chunk of an async stream": streaming,
    "a chunk of a sync stream": streaming_sync,
    "a child run": calling(lambda number: fsm.Run().execute(at_once, number)),
}


async def step_seconds(names=AGENTS, sizes=SIZES):
    def run(name, size):
        return fsm.Run(phases=BACK_AND_FORTH if "phase" in name else None).execute(AGENTS[name], size)

    runs = {(name, size): partial(run, name, size) for name in names for size in sizes}
    return {key: spent / key[1] for key, spent in (await compare(runs, rounds=3)).items()}


def durable_writes(steps=200):
    """Elapsed seconds for each, since a commit waits for the disk. DBOS is last."""
    from dbos import DBOS

    with folder_on_disk() as folder, fsm.open_store(folder / "runs.db") as store:
        DBOS(config={"name": "bench", "system_database_url": f"sqlite:///{folder}/dbos.db", "log_level": "ERROR"})
        step = DBOS.step()(blocking)
        workflow = DBOS.workflow()(lambda size: [step(number) for number in range(size)])
        DBOS.launch()

        def in_a_loop(agent):
            return lambda size: asyncio.run(fsm.Run(store=store).execute(agent, size))

        contenders = {
            "a sync write": (partial(run_sync, store, AGENTS["a sync write, in memory"]), steps),
            "an async write": (in_a_loop(AGENTS["an async write, in memory"]), steps),
            "one of 1,000 async writes at once": (in_a_loop(calling_at_once(fsm.write(at_once))), 1000),
            f"a step of DBOS {version('dbos')}": (workflow, steps),
        }
        times = {name: [] for name in contenders}
        for _ in range(7):
            for name, (work, size) in contenders.items():
                times[name].append(seconds(partial(work, size)) / size)
        DBOS.destroy()
    return {name: median(each) for name, each in times.items()}


def run_sync(store, agent, size):
    return fsm.Run(store=store).execute_sync(agent, size)


def main():
    loops = {loop: anyio.run(step_seconds, backend=loop) for loop in ("asyncio", "trio")}
    columns = [(loop, size) for loop in loops for size in SIZES]
    rows = ([name, *(f"{loops[loop][name, size] * 1e6:.0f}" for loop, size in columns)] for name in AGENTS)
    table(["CPU µs for each", *(f"{loop}, {size:,} in a run" for loop, size in columns)], rows)
    writes = durable_writes()
    *_, dbos = writes.values()
    table(
        ["On SQLite", "ms", "below DBOS"], ([name, f"{s * 1e3:.2f}", f"{dbos / s:.1f}x"] for name, s in writes.items())
    )
