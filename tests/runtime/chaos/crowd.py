"""Many episodes at once on one event loop, and what they leave behind."""

import threading
from collections import Counter, defaultdict
from math import inf

import anyio

from tests.runtime.chaos.episode import Episode, until
from tests.runtime.chaos.plans import plan_for


class Crowd:
    def __init__(self, *, at_once, grace, store=None, **shape):
        self._at_once, self._grace, self._store, self._shape = at_once, grace, store, shape
        self.endings = Counter()
        self.worst_overrun = -inf
        self.breaches = defaultdict(list)
        """By kind: the seed of each plan, and what went wrong. Threads and timers make a seed only a likely repeat."""

    async def play(self, seeds):
        seeds, tasks, threads = iter(seeds), _tasks(), _threads()

        async def take_seeds():
            for seed in seeds:
                await self._play(seed)

        async with anyio.create_task_group() as group:
            for _ in range(self._at_once):
                group.start_soon(take_seeds)
        await until(lambda: _tasks() <= tasks and _threads() <= threads, 0.1)
        for kind, leaked in ("leaked tasks", _tasks() - tasks), ("leaked threads", _threads() - threads):
            if leaked:
                self.breaches[kind] += leaked

    async def _play(self, seed):
        episode = Episode(plan_for(seed, **self._shape), self._grace, self._store)
        await episode.play()
        for attempt in episode.attempts:
            self.endings[attempt.run.state] += 1
            self.worst_overrun = max(self.worst_overrun, attempt.overrun)
        for kind, detail in episode.breaches:
            self.breaches[kind].append((seed, detail))


def _tasks():
    return set(anyio.get_running_tasks())


def _threads():
    """The runtime has one clock thread for good. Its workers leave when they have been idle for a moment."""
    return {thread for thread in threading.enumerate() if thread.name == "agentfsm-worker"}
