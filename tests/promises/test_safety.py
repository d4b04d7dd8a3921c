"""When something goes wrong, we never guess in silence: random histories, judged by the service.

Two conversations book, cancel and refund through lost requests and replies, stops, crashes, checkpoints, resumes,
prunes and later runs. No write may be repeated by accident, dropped, or answered with a stale or foreign result, and
afterwards every job must be possible.
"""

import itertools
import random
import time
import uuid
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from functools import partial

import anyio
import attrs

import agentfsm as fsm
from agentfsm.store.pruning import prune
from tests.promises.kit import for_each_seed, result_of, without_loop
from tests.promises.service import Job, Memory, Service, Wish

FAULTS = [
    *("declined", "request lost", "reply lost", "stopped", "stopped, request lost", "stopped, reply lost"),
    *("caller leaves", "step around it raises", "child around it raises", "agent raises"),
]


class Trouble(Exception):
    pass


class DyingStore:
    """A store as one process sees it. The process dies at a given transaction, just before or after its commit."""

    def __init__(self, store, half_transactions):
        self._store, self._left = store, half_transactions

    def __getattr__(self, name):
        return getattr(self._store, name)

    @contextmanager
    def transaction(self, **options):
        self._live_on()
        with self._store.transaction(**options) as transaction:
            yield transaction
        self._live_on()

    def _live_on(self):
        self._left -= 1
        if self._left < 0:
            raise fsm.StoreError("The process is dead.")


class History:
    def __init__(self, seed, store):
        self.rng = rng = random.Random(seed)
        self.store, self.log, self.clock, self.agent = store, [], itertools.count(), None
        self.conversations = [uuid.uuid4().hex for _ in range(2)]
        self.backend = rng.choice(["asyncio", "trio", None])
        self.fault_rate = rng.choice([0.15, 0.4])
        settling, by_room = rng.choice(["lookup", "resend", "person"]), rng.random() < 0.5
        self.service = Service(by_room=by_room, honours_keys=settling == "resend")
        self.log.append(f"{self.backend or 'sync'}, {settling=}, {by_room=}")
        options = {"reconcile": self.look_up if settling == "lookup" else None, "idempotent": settling == "resend"}
        self.hotels = self.make_hotels(options, by_room)
        tools = ["book", "book", "cancel", "cancel", "refund"]
        self.wishes = [Wish(tool, rng.choice("AAAB"), rng.choice([1, 1, 2]), rng.choice([1, 1, 2])) for tool in tools]

    def make_hotels(self, options, by_room):
        history, chain = self, self.conversations[0]

        def tool(name, **more):
            def send(self, room, nights):
                return history.send(Wish(name, self.name, room, nights))

            async def send_async(self, room, nights):
                receipt = send(self, room, nights)
                await anyio.sleep(0.001)
                return receipt

            return fsm.write(send_async if history.backend else send, name=name, **options, **more)

        @dataclass
        class Hotel:
            name: str
            book = tool("book", subject=(lambda room: room) if by_room else None)
            cancel = tool("cancel", subject=(lambda room: room) if by_room else None)
            refund = tool("refund", subject=lambda room: f"{chain} {room}", once=True)

        return {name: Hotel(name) for name in "AB"}

    def send(self, wish):
        agent, key = self.agent, fsm.current_step().idempotency_key
        fault, agent.fault = agent.fault, ""
        if fault == "declined":
            raise fsm.NotApplied
        if "stopped" in fault:
            agent.run.cancel(resumable=True)
        if "request lost" in fault:
            raise ConnectionError
        receipt = self.service.receive(key, wish, agent.job, agent.memory)
        self.log.append(f"      the service answers {receipt}")
        if fault == "caller leaves" and self.backend:
            agent.patience.cancel()
        if "reply lost" in fault:
            raise ConnectionError
        return receipt

    def look_up(self, effect):
        landing = self.service.find(effect.idempotency_key)
        return fsm.Applied(landing.receipt) if landing else fsm.NotApplied()

    def play(self):
        rng, jobs = self.rng, self.service.jobs
        for _ in range(rng.randint(3, 8)):
            resumable = [job for job in jobs if job.completed is None and self.store]
            if resumable and rng.random() < 0.45:
                self.attempt(rng.choice([resumable[-1], rng.choice(resumable)]), resume=True)
            elif jobs and rng.random() < 0.5:
                self.attempt(self.new_job(jobs[-1].conversation, jobs[-1].wishes))
            else:
                [conversation] = rng.choices(self.conversations, [5, 1])
                self.attempt(self.new_job(conversation, rng.choices(self.wishes, k=rng.randint(1, 4))))
            if rng.random() < 0.6:
                self.review()
            if self.store and rng.random() < 0.15:
                self.log.append(str(prune(self.store, before=time.time() + 1)))

    def recover(self):
        """Once the faults end, a run can make every write that it wants, and the run after it meets no obstacle."""
        self.fault_rate, wishes = 0, [wish for wish in self.wishes if wish.tool != "refund"]
        self.review()
        for calls_allowed in (30, len(wishes)):
            before = len(self.service.landings)
            self.attempt(job := self.new_job(self.conversations[0], wishes), insists=True)
            assert job.completed is not None and self.agent.calls <= calls_allowed
            assert [landing.wish for landing in self.service.landings[before:]] == wishes

    def new_job(self, conversation, wishes):
        self.service.jobs.append(Job(uuid.uuid4().hex, conversation, wishes, began=next(self.clock)))
        return self.service.jobs[-1]

    def review(self):
        for effect in fsm.uncertain(self.store):
            if effect.conversation in self.conversations:
                self.log.append(f"a person says {self.look_up(effect)!r}")
                fsm.resolve(effect.idempotency_key, self.look_up(effect), self.store)

    def attempt(self, job, *, resume=False, insists=False):
        store, crashes = self.store, self.store and self.rng.random() < self.fault_rate
        chat = self.conversations.index(job.conversation)
        self.log.append(f"{'resume' if resume else 'run'} {job.began} in conversation {chat}")
        if crashes:
            store = DyingStore(store, self.rng.randrange(2, 20))
        try:
            run = (
                fsm.Run.resume(job.id, store=store)
                if resume
                else fsm.Run(id=job.id, conversation=job.conversation, store=store)
            )
            self.agent = agent = Agent(self, job, run, insists)
            if self.backend:
                anyio.run(run.execute, agent.work, backend=self.backend)
            else:
                run.execute_sync(lambda: without_loop(agent.work()))
            completed = True
        except (fsm.RunCancelled, fsm.EffectUncertain, fsm.NotResumable, fsm.StoreError, Trouble) as error:
            self.log.append(f"  {type(error).__name__}")
            completed = False
        if crashes:
            completed = self.bury(job)
            self.service.crashed(job, self.agent and self.agent.wish)
        for effect in fsm.uncertain(self.store):
            self.service.intended(effect.idempotency_key, job, self.agent and self.agent.memory)
        if completed:
            self.log.append("  completed")
            job.completed = next(self.clock)
        assert not self.service.breaches

    def bury(self, job):
        """Lets a dead process's lease lapse now, and says whether its run had completed."""
        with self.store.transaction() as transaction:
            if stored := transaction.run(job.id):
                transaction.put_run(attrs.evolve(stored, lease_until=0.0))
            return stored and stored.state == "completed"


@dataclass
class Agent:
    """Asks for each wish until it has a receipt for it. One that insists wants a new receipt."""

    history: History
    job: Job
    run: fsm.Run
    insists: bool
    memory: Memory = field(default_factory=Memory)
    wish: Wish | None = None
    fault: str = ""
    patience: anyio.CancelScope | None = None
    calls: int = 0

    async def work(self):
        rng, log = self.history.rng, self.history.log
        self.memory = memory = Memory(**self.run.restored or {})
        while memory.done < len(self.job.wishes):
            if rng.random() < 0.25:
                log.append(f"  checkpoint {memory}")
                checkpoint = self.run.checkpoint if self.history.backend else self.run.checkpoint_sync
                await result_of(checkpoint(asdict(memory)))
            self.calls += 1
            assert self.calls < 100, "The job can't be finished."
            self.fault = fault = rng.choice(FAULTS) if rng.random() < self.history.fault_rate else ""
            self.wish = self.job.wishes[memory.done]
            log.append(f"  {self.wish} {fault}")
            with suppress(fsm.NotApplied, Trouble):
                memory.done += await self.ask(self.wish, fault)
            if fault == "agent raises":
                raise Trouble

    async def ask(self, wish, fault):
        service, memory, first_new = self.history.service, self.memory, len(self.history.service.landings)
        try:
            receipt = await self.call(wish, fault)
        except fsm.NotApplied:
            assert len(service.landings) == first_new, "It was applied."
            raise
        except fsm.AlreadyApplied as told:
            self.history.log.append(f"    already applied: {told.result}")
            service.already_applied(told.result, wish, self.job, memory)
            if self.history.rng.random() < 0.5:
                told.acknowledge()
            else:
                fsm.model(str)(told)
            return wish.tool == "refund" or (told.result is not None and not self.insists)
        memory.told.append(receipt)
        memory.met.append(receipt)
        return receipt >= first_new or not self.insists

    async def call(self, wish, fault):
        """Makes the call. A `Trouble` means that the agent never got its result."""
        history, first_new = self.history, len(self.history.service.landings)

        async def plain():
            receipt = await result_of(getattr(history.hotels[wish.hotel], wish.tool)(wish.room, wish.nights))
            history.log.append(f"    returned {receipt}")
            history.service.returned(receipt, wish, self.job, self.memory, first_new=first_new)
            if "around it" in fault:
                raise Trouble
            return receipt

        inner = plain if history.backend else lambda: without_loop(plain())
        if fault == "step around it raises":
            inner = fsm.read(inner)
        elif fault == "child around it raises":
            inner = partial(fsm.Run().execute if history.backend else fsm.Run().execute_sync, inner)
        if not history.backend:
            return inner()
        with anyio.CancelScope() as self.patience:
            return await inner()
        raise Trouble


def test_random_histories_repeat_drop_and_mistake_no_write(store):
    def check(seed):
        history = History(seed, store)
        try:
            history.play()
            history.recover()
        except Exception as error:
            error.add_note("\n".join(history.log))
            raise

    for_each_seed(check, default=100)
