"""A payment service, a store file, and the worker processes that use them."""

import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import agentfsm as fsm
from examples.loopback import Payments

ANSWER = "Refund(id='re_1', amount=Decimal('19.99'))"


class Worker(subprocess.Popen):
    def ending(self):
        return SimpleNamespace(**json.loads(self.communicate(timeout=60)[0]))


class Shop(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.path = Path(tempfile.mkdtemp(dir=folder)) / "runs.db"
        self.store = self.enter_context(fsm.open_store(self.path))
        self.payments = self.enter_context(Payments())  # It ignores keys, so a second request is a second refund.

    def start(self, **options):
        options = json.dumps({"url": self.payments.url, "store": str(self.path), **options})
        worker = Worker([sys.executable, Path(__file__).with_name("worker.py"), options], stdout=subprocess.PIPE)
        self.enter_context(worker)
        self.callback(worker.kill)
        return worker

    def start_held(self, **options):
        """A worker that waits in its read until the service is released."""
        self.payments.fail_next("hang_before_landing", on="order")
        held = self.payments.held.count
        worker = self.start(**options)
        self.payments.held.wait(held + 1)
        return worker

    def stored(self, what, run_id="job"):
        with self.store.transaction(write=False) as tx:
            return getattr(tx, what)(run_id)


def all_at_once(folder, check, cases):
    """Each case waits for a lease to lapse, so they wait together. Each has a shop of its own."""

    def attempt(case):
        try:
            with Shop(folder) as shop:
                check(shop, *case)
        except Exception as error:
            error.add_note(f"The case: {case}")
            return error

    with ThreadPoolExecutor(len(cases)) as pool:
        if errors := [error for error in pool.map(attempt, cases) if error]:
            raise ExceptionGroup(f"{len(errors)} of {len(cases)} cases failed", errors)
