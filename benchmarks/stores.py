"""A SQLite store: a durable write, a cancel by id, a stored question, and the command and migration on 100,000 runs."""

import asyncio
import multiprocessing
import os
import random
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from statistics import mean, median

from attrs import evolve

import agentfsm as fsm
from agentfsm.store.protocol import StoredRun
from benchmarks.measure import folder_on_disk, seconds, table

WRITES = 2000
CANCELS = 100
QUESTIONS = 100
DOUBTS = 1000
RUNS = 100_000
FORMAT_1 = Path(__file__).parent.parent / "tests/store/format_1/sqlite.sql"


def ms(seconds: float, digits: int = 0) -> str:
    return f"{seconds * 1000:.{digits}f} ms"


@fsm.write
async def save(number: int) -> dict:
    return {"id": number}


@fsm.model
async def think() -> None:
    """It takes no time."""


async def write_times(path: Path, *, after_a_turn: bool) -> list[float]:
    async def agent():
        await think()
        for number in range(WRITES):
            if after_a_turn:
                await think()
            began = time.perf_counter()
            await save(number)
            times.append(time.perf_counter() - began)

    times: list[float] = []
    with fsm.open_store(path) as store:
        await fsm.Run(store=store, max_turns=None).execute(agent)
    return times


def commit_times(path: Path) -> list[float]:
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        connection.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; CREATE TABLE t (x)")
        return [seconds(lambda: connection.execute("INSERT INTO t VALUES (1)")) for _ in range(WRITES)]


def writes(folder: Path) -> None:
    timings = {
        "one bare SQLite commit that waits for the disk": commit_times(folder / "bare.db"),
        "`fsm.write`, one after another": asyncio.run(write_times(folder / "a.db", after_a_turn=False)),
        "`fsm.write`, each after a model call": asyncio.run(write_times(folder / "b.db", after_a_turn=True)),
    }
    rows = ([name, ms(median(times), 2), ms(mean(times), 2)] for name, times in timings.items())
    table([f"Elapsed, of {WRITES:,}", "median", "mean"], rows)


def be_cancelled(path: Path, pipe) -> None:
    """Reports when each run is inside its read, and then when that read was interrupted."""

    @fsm.read
    async def wait():
        try:
            pipe.send(None)
            await asyncio.sleep(60)
        finally:
            pipe.send(time.time())

    async def agent():
        await think()
        await wait()

    store = fsm.open_store(path)
    for number in range(CANCELS):
        with suppress(fsm.RunCancelled):
            fsm.Run(id=str(number), store=store).execute_sync(agent)


def cancels(folder: Path) -> None:
    path, processes, delays = folder / "cancels.db", multiprocessing.get_context("spawn"), []
    ours, theirs = processes.Pipe()
    with fsm.open_store(path) as store:
        worker = processes.Process(target=be_cancelled, args=(path, theirs))
        worker.start()
        theirs.close()
        for number in range(CANCELS):
            ours.recv()
            time.sleep(random.uniform(0.03, 0.1))  # Out of step with the worker's polling.
            asked = time.time()
            fsm.cancel(str(number), store=store)
            delays.append(ours.recv() - asked)
        worker.join()
    row = [
        "from calling `fsm.cancel` to the step's interruption in another process",
        ms(median(delays)),
        ms(max(delays)),
    ]
    table([f"Cancel by id, of {CANCELS}", "median", "worst"], [row])


def fill(path: Path) -> None:
    """Each run has a write and a real run's journal. The oldest hundred are uncertain."""

    async def agent():
        await think()
        await save(0)

    with fsm.open_store(path) as store:
        fsm.Run(id="first", store=store).execute_sync(agent)
        with store.transaction() as tx:
            journal, (confirmed,) = tx.journal("first"), tx.effects_of("first")
            uncertain = evolve(confirmed, status=fsm.EffectStatus.UNCERTAIN, cleared=None, result=None)
            for number in range(RUNS):
                id, at = os.urandom(8).hex(), tx.now - RUNS + number
                state, effect = ("effect_uncertain", uncertain) if number < 100 else ("completed", confirmed)
                tx.put_run(StoredRun(id=id, state=state, created_at=at, updated_at=at))
                tx.put_effect(evolve(effect, idempotency_key=id, run_id=id, scope=id, sent_at=at, updated_at=at))
                tx.append(id, journal)


def commands(folder: Path) -> None:
    path, command = folder / "many.db", Path(sys.executable).with_name("agentfsm")
    fill(path)
    (folder / "agent.py").write_text("def main(): pass\n")
    environment = {**os.environ, "AGENTFSM_STORE": str(path)}

    def took(*words: object, times: int = 7) -> str:
        def call() -> None:
            subprocess.run(list(map(str, words)), cwd=folder, env=environment, capture_output=True, check=True)

        return ms(median(seconds(call) for _ in range(times)))

    lines = ["--help", "run agent.py:main", "runs", "runs --state effect_uncertain", "review", "show first"]
    rows = [[f"`agentfsm {line}`", took(command, *line.split())] for line in lines]
    rows.append(["`agentfsm prune --older-than 0`, once", took(command, "prune", "--older-than", 0, times=1)])
    table(
        [f"With {RUNS:,} stored runs", "median of 7"], [["`python -c pass`", took(sys.executable, "-c", "pass")], *rows]
    )


def questions(folder: Path) -> None:
    choose, approved, times = fsm.model(int), fsm.write(lambda number: str(number), approve=True), []

    def agent(number: int) -> str:
        return approved(choose(number))

    def ask(number: int) -> None:
        with suppress(fsm.RunPaused):
            fsm.Run(id=str(number), store=store, pause_after=0).execute_sync(agent, number)

    def answer() -> None:
        (question,) = fsm.questions(store)
        fsm.answer(question.id, True, store=store)

    def resume(number: int) -> None:
        assert fsm.Run.resume(str(number), store=store).execute_sync(agent, number) == str(number)

    with fsm.open_store(folder / "questions.db") as store:
        for number in range(QUESTIONS):
            times.append([seconds(stage) for stage in (partial(ask, number), answer, partial(resume, number))])
    stages = ("a run asks for an approval and pauses", "it is listed and answered", "the run resumes and writes")
    rows = ([stage, ms(median(each), 1)] for stage, each in zip(stages, zip(*times, strict=True), strict=True))
    table([f"A stored question, of {QUESTIONS}", "median"], rows)


def doubts(folder: Path) -> None:
    answers: list[fsm.Applied | None] = [None]

    @fsm.write(reconcile=lambda effect: answers[-1])
    def unanswered() -> None:
        raise ConnectionResetError

    def agent() -> None:
        fsm.model(int)()
        unanswered()

    with fsm.open_store(folder / "doubts.db") as store:
        for number in range(DOUBTS):
            with suppress(fsm.EffectUncertain):
                fsm.Run(conversation=str(number), store=store).execute_sync(agent)
        answers.append(fsm.Applied())
        took = seconds(lambda: fsm.reconcile_sync(unanswered, store=store))
        assert not fsm.uncertain(store)
    print(f"`fsm.reconcile` of {DOUBTS:,} uncertain writes: {took:.1f} s.\n")


def fill_in_format_1(path: Path) -> None:
    """Copies of one run of the tests' old store. Its write's result was lost, so the migration must keep that."""
    with closing(sqlite3.connect(path)) as db, db:
        db.executescript(FORMAT_1.read_text(encoding="utf-8"))
        for name, owner in (("runs", "id"), ("effects", "run_id"), ("journal", "run_id")):
            cursor = db.execute(f"SELECT * FROM agentfsm_{name} WHERE {owner} = 'unheard'")
            columns, rows = [column for column, *_ in cursor.description], cursor.fetchall()
            copies = (
                [_copied(column, value, f"run {number}") for column, value in zip(columns, row, strict=True)]
                for number in range(RUNS)
                for row in rows
            )
            db.executemany(f"INSERT INTO agentfsm_{name} VALUES ({', '.join('?' * len(columns))})", copies)


def _copied(column: str, value: object, id: str) -> object:
    unique = {"batch": None, "idempotency_key": id, "scope": id}
    return unique.get(column, value.replace("unheard", id) if isinstance(value, str) else value)


def migration(folder: Path) -> None:
    fill_in_format_1(path := folder / "old.db")
    print(f"The migration of {RUNS:,} runs from format 1: {seconds(lambda: fsm.open_store(path).close()):.1f} s.\n")


def main() -> None:
    with folder_on_disk() as folder:
        for benchmark in (writes, cancels, questions, doubts, commands, migration):
            benchmark(folder)
