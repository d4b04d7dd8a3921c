"""Real runs take every row of the tables. For the run and its steps, the evidence is their stored journals."""

from contextlib import ExitStack, suppress
from contextvars import ContextVar, copy_context

import anyio

import agentfsm as fsm
from agentfsm.extension import RunControl
from agentfsm.store import operations
from agentfsm.store.memory import MemoryStore
from agentfsm.testing import VirtualClock
from agentfsm.testing.coverage import recording, table_key
from agentfsm.testing.faults import as_left_by_a_crash
from tests.runtime.kit import Flag, stubborn, think

LIVE = ["", "model", "read", "write lose"]
DRAINING, STOPPING, CLOSING = "read stop", "write cancel", "cleanup finish"
SCENES = [
    *(f"{state} {stop}" for state in LIVE for stop in ("stop", "pause", "use_turns", "use_budget", "finish")),
    *(f"{state} {stop}" for state in (*LIVE, DRAINING) for stop in ("cancel", "deadline", "fail")),
    *(f"{state} crash" for state in (*LIVE, DRAINING, STOPPING, CLOSING)),
    # A step that is asked for waits for the lookup, unless it is a child's.
    *(f"child write lose {limit} wake_child" for limit in ("", "pass_budget")),
    *(f"write lose {verdict}" for verdict in ("applied", "not_applied", "unknown")),
    "write stop lose unknown",
    "write cancel lose",
    "write write lose applied",
    "model read end_read",
    "model write lose end_model",
    "read model end_model",
    "read stop end_read",
    "write decline",
    *(f"{state} owe_answer use_turns" for state in LIVE[:3]),
    "compensated_write lose",
    "forgotten_write write",
    "read break_read",
    "write_to_approve answer",
    "asking_read answer",
    *(f"{step} {end}" for step in ("read", "write", "asking_read", "asking_write") for end in ("time_out", "stop")),
    "write cancel pass_grace",
    "write_to_approve stop",
    *(f"hasty_read {end}" for end in ("end_read", "break_read")),
    *(f"hasty_write {end}" for end in ("end_write", "lose", "decline")),
    # A write's stages
    *(f"write twin {end}" for end in ("end_write", "cancel")),
    *(f"noting_write {end}" for end in ("end_read", "cancel")),
    *(f"told_write {end}" for end in ("end_write", "lose")),
    "earlier_doubt write",
    "cancel_before_sending write",
    # An effect's status
    "write lose not_applied write",
    *(f"write lose unknown {verdict}" for verdict in ("confirm", "deny")),
    "deaf_write time_out pass_grace deny end_write",
    "write lose reap not_applied",
    *(f"slowly_compensated_write lose reap {review} applied" for review in ("", "confirm")),
    # The shutdown
    "deaf_read cancel pass_grace pass_grace pass_grace",
    *(f"{state} die" for state in ("", "write", "write cancel pass_grace")),
    "cleanup cleanup finish",
    "cleanup cancel",
]
CUES = {
    "finish": ("agent", None),
    "fail": ("agent", OSError()),
    "end_model": ("model", None),
    "end_read": ("read", None),
    "break_read": ("read", OSError()),
    "end_write": ("write", None),
    "lose": ("write", OSError()),
    "decline": ("write", fsm.NotApplied()),
    "applied": ("lookup", fsm.Applied()),
    "not_applied": ("lookup", fsm.NotApplied()),
    "unknown": ("lookup", None),
    "wake_child": ("child", None),
}
JUMPS = {"pass_grace": 60, "pass_budget": 300, "time_out": 1000, "deadline": 9000}


STAGE = ContextVar("stage")


async def send(order):
    return await STAGE.get().held("write")


class Stage:
    """A run whose agent only waits, and what the words of a scene do to it."""

    def __init__(self, tasks):
        self.tasks, self.store = tasks, MemoryStore(keeps_runs=True)
        self.stores = [self.store]
        self.cues = {name: Flag() for name in ("agent", "model", "read", "write", "lookup", "child", "cleanup")}
        self.outcomes = {}
        with VirtualClock() as self.clock:
            self.run = fsm.Run(
                store=self.store,
                conversation="chat",
                deadline=9000,
                grace=100,
                max_turns=3,
                budget=fsm.Budget(time=200),
            )

    async def play(self, scene):
        self.start(self.run.execute, self.agent)
        for word in scene.split():
            await self.settle()
            if word in CUES:
                self.cue(*CUES[word])
            elif word in JUMPS:
                self.clock.advance(JUMPS[word])
            else:
                getattr(self, word)()
        await self.settle()
        for name in self.cues:
            self.cues[name].set()
        if (await self.run.wait()).resumable:
            with suppress(fsm.RunStopped):
                await fsm.Run.resume(self.run.id, store=self.store).execute(think)

    def rows(self):
        for store in self.stores:
            with store.transaction(write=False) as tx:
                yield from ((record.machine, record.source, record.row) for record in tx.journal(self.run.id))

    async def settle(self):
        """Nothing here needs a thread or real time, so some turns of the loop are enough."""
        for _ in range(60):
            await anyio.lowlevel.checkpoint()

    def start(self, function, *args):
        async def call():
            with suppress(Exception, fsm.Refused):
                await function(*args)

        self.tasks.start_soon(call)

    def call(self, function, *args):
        self.context.run(self.start, function, *args)

    async def agent(self):
        STAGE.set(self)
        self.context = copy_context()
        await self.held("agent")

    async def held(self, name):
        await self.cues[name].wait()
        if isinstance(outcome := self.outcomes.get(name), Exception):
            raise outcome
        return outcome

    def cue(self, name, outcome=None):
        self.outcomes[name] = outcome
        self.cues[name].set()

    # Steps

    def model(self):
        self.call(fsm.model(self.held), "model")

    def read(self):
        self.call(fsm.read(self.held, timeout=1000), "read")

    def write(self, **options):
        async def look_up(effect):
            return await self.held("lookup")

        self.call(fsm.write(send, timeout=1000, **(options or {"reconcile": look_up})), self.order())

    def order(self):
        return len(self.run._attempt.steps.open)

    def compensated_write(self):
        async def undo(effect):
            pass

        self.write(compensate=undo)

    def slowly_compensated_write(self):
        self.write(compensate=self.once_cued("lookup"))

    def once_cued(self, name):
        async def wait(*_):
            return await self.held(name)

        return wait

    def noting_write(self):
        self.write(details=self.once_cued("read"))

    def told_write(self):
        self.write(on_uncertain="tell")

    def twin(self):
        self.call(fsm.write(send), 0)

    def earlier_doubt(self):
        async def send():
            raise OSError

        self.start(fsm.Run(store=self.store, conversation="chat").execute, fsm.write(send))

    def deaf_read(self, kind="read"):
        self.call(getattr(fsm, kind)(stubborn, timeout=1000 if kind == "write" else None), self.cues[kind])

    def deaf_write(self):
        self.deaf_read("write")

    def write_to_approve(self):
        self.write(approve=True)

    def forgotten_write(self):
        """It lands, and its result is lost with that of the read around it."""
        self.cue("write", "receipt")

        async def delegate():
            await fsm.write(send)(0)
            raise OSError

        self.call(fsm.read(delegate))

    def asking_read(self, kind=fsm.read):
        async def ask():
            return await fsm.current_step().wait_for_answer()

        self.call(kind(ask, timeout=1000))

    def asking_write(self):
        self.asking_read(fsm.write)

    def hasty_read(self, kind="read"):
        """It ends while a question of its own is open."""

        async def ask():
            self.start(fsm.current_step().wait_for_answer)
            await self.held(kind)

        self.call(getattr(fsm, kind)(ask))

    def hasty_write(self):
        self.hasty_read("write")

    def child(self):
        async def agent():
            await self.held("child")
            await self.think_for_ever()

        self.call(lambda: fsm.Run(deadline=None).execute(agent))

    async def think_for_ever(self):
        while True:
            await think()

    def cleanup(self):
        async def cleanup():
            await self.held("cleanup")

        self.run.on_dispose(cleanup)

    def answer(self):
        self.run.answer(self.run.waiting[0].step_id, True)

    # Stops

    def stop(self):
        self.run.stop()

    def pause(self):
        self.run.pause()

    def cancel(self):
        self.run.cancel(resumable=True)

    def owe_answer(self):
        self.run._attempt.machine.set_facts(closing_call_left=True)

    def use_turns(self):
        self.call(self.think_for_ever)

    def use_budget(self):
        self.clock.advance(JUMPS["pass_budget"])
        self.call(think)

    def cancel_before_sending(self):
        class Canceller(fsm.Observer):
            def wrap(_, step, function):
                self.cancel()
                return function

        self.run.observe(Canceller())

    def die(self):
        RunControl(self.run).crash()

    def reap(self):
        """Another process takes the run's owner for dead."""
        with self.store.transaction() as tx:
            operations.reap(tx, tx.run(self.run.id))

    def confirm(self, verdict=fsm.Applied):
        fsm.resolve(fsm.uncertain(self.store)[0].idempotency_key, verdict(), self.store)

    def deny(self):
        self.confirm(fsm.NotApplied)

    def crash(self):
        self.clock.advance(0.1)  # The journal is stored a moment late.
        self.stores.append(survivor := as_left_by_a_crash(self.store))
        fsm.cancel(self.run.id, store=survivor)


async def end_while_the_store_is_locked(path):
    with fsm.open_store(path) as store, ExitStack() as held:
        run = fsm.Run(store=store, grace=0.2)
        await run.execute(lambda: held.enter_context(store.transaction()))
        assert not run.outcome.stored


def rows_of(table):
    return {(source, row.id) for row in table.rows for source in row.source}


async def test_every_row_is_taken(tmp_path):
    journalled = set()
    with recording() as taken:
        for scene in SCENES:
            async with anyio.create_task_group() as tasks:
                stage = Stage(tasks)
                await stage.play(scene)
            journalled.update(stage.rows())
        await end_while_the_store_is_locked(tmp_path / "runs.db")
    assert journalled == {(table.name, *row) for table in (fsm.RUN, fsm.STEP) for row in rows_of(table)}
    for table in (fsm.WRITE, fsm.EFFECT, fsm.SHUTDOWN):
        assert taken[table_key(table)] == rows_of(table)
