"""Kills workers with SIGKILL at random moments, resumes their runs, and counts the refunds at the service.

The service ignores idempotency keys, so a second request is a second refund. All the runs share one SQLite file.
Half have a lookup. The others stop for a verdict, which this script gives from the service's records.
"""

import json
import multiprocessing
import random
import signal
import tempfile
import time
from collections import Counter, deque
from contextlib import closing, suppress
from http.client import HTTPConnection
from pathlib import Path

import agentfsm as fsm
from agentfsm.store.operations import LEASE
from benchmarks.measure import table
from examples.loopback import Payments

ORDERS = 12
CHECKPOINT_EVERY = 3
MOST_REQUESTS = 4
LATEST_KILL = 0.005
"""Seconds after a worker's last request. By the clock alone, a busy machine's kills would come before any work."""


def work(path: Path, url: str, job: int, ready) -> None:
    def request(method, route, body=None, **headers):
        with closing(HTTPConnection(url.removeprefix("http://"))) as connection:
            connection.request(method, route, body and json.dumps(body), headers)
            reply = connection.getresponse()
            return reply.status, json.load(reply)

    def find_refund(effect):
        status, refund = request("GET", f"/refunds?key={effect.idempotency_key}")
        return fsm.Applied(refund) if status == 200 else fsm.NotApplied() if status == 404 else None

    @fsm.write(subject=lambda order: order, reconcile=find_refund if job % 2 else None)
    def refund(order):
        key = {"Idempotency-Key": fsm.current_step().idempotency_key}
        return request("POST", "/refunds", {"order_id": order, "cents": 100}, **key)[1]

    def agent():
        for number in range(run.restored or 0, ORDERS):
            refund(fsm.model(str)(f"{job}-{number}"))
            if number % CHECKPOINT_EVERY == 0:
                run.checkpoint_sync(number + 1)

    store = fsm.open_store(path)
    with store.transaction(write=False) as tx:
        make = fsm.Run if tx.run(str(job)) is None else fsm.Run.resume
    run = make(id=str(job), store=store, max_turns=None)
    ready.send(None)
    with suppress(fsm.EffectUncertain):
        run.execute_sync(agent)


class Trial:
    def __init__(self, path: Path, store: fsm.Store, payments: Payments) -> None:
        self.path, self.store, self.payments = path, store, payments
        self.processes = multiprocessing.get_context("forkserver")
        self.processes.set_forkserver_preload(["agentfsm.store.sqlite", "examples.loopback"])
        self.kills: Counter[str] = Counter()
        self.verdicts = 0

    def attempt(self, job: int, dice: random.Random | None) -> float | None:
        """With `dice`, the worker is killed. Returns when the job can go on, or `None` if it is done."""
        ours, theirs = self.processes.Pipe()
        worker = self.processes.Process(target=work, args=(self.path, self.payments.url, job, theirs))
        worker.start()
        theirs.close()
        ours.recv()
        if dice:
            enough = self.payments.calls.total() + dice.randint(0, MOST_REQUESTS)
            while worker.is_alive() and self.payments.calls.total() < enough:
                worker.join(0.001)
        worker.join(dice and dice.uniform(0, LATEST_KILL))
        worker.kill()
        worker.join()
        assert worker.exitcode in (0, -signal.SIGKILL), f"The worker of job {job} failed."
        with self.store.transaction(write=False) as tx:
            run, effects = tx.run(str(job)), tx.effects_of(str(job))
        if run is not None and run.stop_reason == "finish":
            return None
        if worker.exitcode:
            in_flight = any(effect.status == "in_flight" for effect in effects)
            self.kills["with a write in flight" if in_flight else "between writes"] += 1
            return time.monotonic() + LEASE
        for effect in effects:
            if effect.status == "uncertain":
                found = [refund for refund in self.payments.refunds if refund["key"] == effect.idempotency_key]
                fsm.resolve(effect.idempotency_key, fsm.Applied(found[0]) if found else fsm.NotApplied(), self.store)
                self.verdicts += 1
        return time.monotonic()

    def faults(self, jobs: int) -> dict[str, int]:
        paid = Counter(refund["order_id"] for refund in self.payments.refunds)
        landed = {refund["key"] for refund in self.payments.refunds}
        with self.store.transaction(write=False) as tx:
            effects = [effect for job in range(jobs) for effect in tx.effects_of(str(job))]
            journalled = {record.step_id for job in range(jobs) for record in tx.journal(str(job))}
        confirmed = {e.idempotency_key for e in effects if e.status == "confirmed" and e.step_id in journalled}
        return {
            "orders refunded twice": sum(times > 1 for times in paid.values()),
            "orders never refunded": jobs * ORDERS - len(paid),
            "refunds missing from the ledger or journal": len(landed - confirmed),
            "confirmed writes that never landed": len(confirmed - landed),
        }


def main(kills: int = 500) -> None:
    dice, jobs, waiting = random.Random(0), 0, deque[tuple[float, int]]()
    with tempfile.TemporaryDirectory() as folder, Payments(latency=0.002) as payments:
        path = Path(folder) / "runs.db"
        with fsm.open_store(path) as store:
            trial = Trial(path, store, payments)
            while (killing := trial.kills.total() < kills) or waiting:
                # While a dead worker's lease runs out, there is time for another job.
                if killing and (not waiting or waiting[0][0] > time.monotonic()):
                    job, jobs = jobs, jobs + 1
                else:
                    due, job = waiting.popleft()
                    time.sleep(max(0.0, due - time.monotonic()))
                if (due := trial.attempt(job, dice if killing else None)) is not None:
                    waiting.append((due, job))
            faults = trial.faults(jobs)
    counts = {f"kills {when}": times for when, times in trial.kills.items()}
    counts |= {"runs": jobs, "verdicts given": trial.verdicts, "refunds paid": len(payments.refunds), **faults}
    table([f"{kills} random kills", "count"], counts.items())
    if any(faults.values()):
        raise SystemExit("A write was repeated or lost.")
