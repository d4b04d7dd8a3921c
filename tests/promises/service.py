"""A booking service, and the judge of what an agent did to it. Neither knows anything of the ledger."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple


class Wish(NamedTuple):
    """`cancel` undoes `book`. `refund` may happen once for each room, whoever asks."""

    tool: str
    hotel: str
    room: int
    nights: int


@dataclass(eq=False)
class Job:
    """A root run, through all its attempts."""

    id: str
    conversation: str
    wishes: list[Wish]
    began: int
    completed: int | None = None
    heard: set[int] = field(default_factory=set)
    """The receipts that any attempt was given or told of."""
    given: set[int] = field(default_factory=set)


@dataclass(eq=False)
class Memory:
    """What one attempt's agent knows. A checkpoint saves it, and any other end loses it."""

    done: int = 0
    told: list[int] = field(default_factory=list)
    """The receipts of writes that it knows to have happened."""
    met: list[int] = field(default_factory=list)
    """Those that have answered a call with their own arguments."""


@dataclass
class Landing:
    receipt: int
    key: str
    wish: Wish
    job: Job
    memory: Memory


class Service:
    def __init__(self, *, by_room, honours_keys):
        self.landings, self.jobs, self.breaches = [], [], []
        self._by_room, self._honours_keys = by_room, honours_keys
        self._payloads, self._senders = {}, {}

    def find(self, key):
        return next((landing for landing in self.landings if landing.key == key), None)

    def intended(self, key, job, memory):
        """A key's write belongs to the first attempt that meant to send it, even if only a resend arrives."""
        return self._senders.setdefault(key, (job, memory))

    def receive(self, key, wish, job, memory):
        if self._honours_keys:
            job, memory = self.intended(key, job, memory)
        self._require(self._payloads.setdefault(key, wish) == wish, "a key came with two payloads")
        if self._honours_keys and (known := self.find(key)):
            return known.receipt
        for earlier in self._like(wish, job):
            knows = earlier.receipt in (memory.met if earlier.wish == wish else memory.told)
            deliberate = wish.tool != "refund" and (knows or self._is_history(earlier, job))
            self._require(deliberate, f"duplicate: {wish} was sent in ignorance of {earlier.receipt}")
        self.landings.append(Landing(len(self.landings), key, wish, job, memory))
        return self.landings[-1].receipt

    def returned(self, receipt, wish, job, memory, *, first_new):
        """A call has returned. Landings from `first_new` on came during it."""
        landing = self._own(receipt, wish, job)
        if receipt < first_new and wish.tool != "refund":
            used = receipt in memory.met or self._is_history(landing, job)
            self._require(not used, f"silent drop: {wish} got the used receipt {receipt}")
            same_path = landing.memory is not memory and (landing.job is job or receipt in job.given)
            since = [later for later in self.landings[receipt + 1 :] if later.job.conversation == job.conversation]
            self._require(same_path or not since, f"stale: {wish} got {receipt}, which may have been undone")
        job.heard.add(receipt)
        job.given.add(receipt)

    def crashed(self, job, wish):
        """A store can't tell whether the last result that it gave out reached the agent."""
        job.given.update(landing.receipt for landing in self.landings if landing.wish == wish)

    def already_applied(self, receipt, wish, job, memory):
        """A call was not sent. It may have been shown a receipt."""
        earlier = [landing.receipt for landing in self._like(wish, job)]
        self._require(earlier, f"false alarm: nothing like {wish} has happened")
        job.heard.update(earlier)
        memory.told += earlier
        if receipt is not None:
            self._own(receipt, wish, job)
            memory.met.append(receipt)

    def _own(self, receipt, wish, job):
        landing = self.landings[receipt]
        own = (landing.wish, landing.job.conversation) == (wish, job.conversation)
        self._require(own, f"foreign: {wish} got the receipt of {landing.wish} in {landing.job.conversation}")
        return landing

    def _like(self, wish, job):
        """The earlier writes of which this one could be a reworded repeat."""

        def scope(wish, job):
            once = wish.tool == "refund"
            return wish.tool, once or job.conversation, (once or self._by_room) and wish.room

        return [landing for landing in self.landings if scope(landing.wish, landing.job) == scope(wish, job)]

    def _is_history(self, landing, job):
        """Whether the user had an answer that took account of it, so that asking again means wanting another."""
        answered = (other for other in self.jobs if other.completed is not None and other.completed < job.began)
        return any(landing.receipt in other.heard for other in answered)

    def _require(self, condition, breach):
        """It is noted and not raised, since an error inside a write would only make that write uncertain."""
        if not condition:
            self.breaches.append(breach)
