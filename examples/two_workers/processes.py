"""Stands in for whatever keeps your workers running, such as systemd or Kubernetes."""

import asyncio
import os
import sys
from asyncio.subprocess import PIPE, Process
from typing import Self


class Workers:
    def __init__(self, **environment: str) -> None:
        self._environment = os.environ | environment
        self._started: list[Process] = []

    @property
    def alive(self) -> list[Process]:
        return [worker for worker in self._started if worker.returncode is None]

    async def start(self) -> Process:
        """Returns once the worker takes runs."""
        command = [sys.executable, "-m", "examples.two_workers.worker"]
        worker = await asyncio.create_subprocess_exec(*command, env=self._environment, stdout=PIPE)
        self._started.append(worker)
        if not await worker.stdout.readline():
            await worker.wait()
            raise RuntimeError("A worker did not start. Its error is above.")
        return worker

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        for worker in self.alive:
            worker.terminate()
        for worker in self._started:
            await worker.wait()
