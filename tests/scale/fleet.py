"""Worker processes on one task queue and one database."""

import asyncio
import os
import secrets
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import agentfsm as fsm
from agentfsm.integrations.temporal import TemporalAgent
from tests.scale.agents import refunder

ROOT = Path(__file__).parent.parent.parent


class Fleet(ExitStack):
    def __init__(self, temporal, postgres, url=None):
        super().__init__()
        self.address, self.password = temporal.address, postgres.password
        self.url = url or postgres.new_database()
        self.queue = secrets.token_hex(8)
        self.store = self.enter_context(fsm.open_store(self.url))
        self._logs = {}

    def worker(self, **environment):
        """Returns once it is polling."""
        command = [sys.executable, "-m", "tests.scale.worker", self.address, self.url, self.queue]
        log = self.enter_context(tempfile.NamedTemporaryFile())  # noqa: SIM115
        worker = subprocess.Popen(command, cwd=ROOT, env=os.environ | environment, stdout=subprocess.PIPE, stderr=log)
        self._logs[worker] = Path(log.name)
        self.callback(self._check_output, worker)
        self.enter_context(worker)
        self.callback(worker.kill)
        assert worker.stdout.readline() == b"ready\n"
        return worker

    def output(self, worker):
        return self._logs[worker].read_text()

    def _check_output(self, worker):
        print(self.output(worker))
        assert self.password not in self.output(worker)

    async def shut_down(self, worker):
        worker.terminate()
        assert await asyncio.to_thread(worker.wait) == 0

    def agent(self, **limits):
        return TemporalAgent(refunder, task_queue=self.queue, **limits)

    def stored(self, what, run):
        with self.store.transaction(write=False) as tx:
            return getattr(tx, what)(run.id)


async def until(test):
    """For what only a look at a server can tell."""
    async with asyncio.timeout(60):
        while not (found := await result if asyncio.iscoroutine(result := test()) else result):
            await asyncio.sleep(0.05)
    return found


async def pending(run, activity):
    """The activity of this type that the workflow waits for, if there is one."""
    activities = (await run.handle.describe()).raw_description.pending_activities
    return next((each for each in activities if each.activity_type.name == f"agentfsm.{activity}"), None)
