"""Plays a plan as an agent. Sync code is the same coroutines, driven on a thread, where they block."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, asynccontextmanager, closing, contextmanager
from contextvars import copy_context
from functools import partial, wraps

import anyio

import agentfsm as fsm
from agentfsm.extension import drive, running_backend
from agentfsm.runtime.base.task import CURRENT
from tests.runtime.chaos.plans import Call, Child, Cleanup, Parallel
from tests.runtime.kit import Flag, stubborn, together


class Planned(Exception):
    """The only error that the plan's own code raises."""


def in_style(body, sync):
    return (lambda *args: drive(body(*args))) if sync else body


async def off_the_loop(body):
    """How async code calls sync code."""
    if not running_backend():
        return await body()
    return await anyio.to_thread.run_sync(lambda: drive(body()), limiter=anyio.CapacityLimiter(1))


async def nap(seconds):
    await anyio.sleep(seconds) if running_backend() else threading.Event().wait(seconds)


class Actor:
    """One attempt at a plan, with its own account of what its code did."""

    def __init__(self, service, unit, on_moment):
        self.service, self.unit, self.on_moment = service, unit, on_moment
        self.released = Flag()
        """Ends what hangs."""
        self.stopped = self.swallowed = False
        self.breaches = []
        self.inside = []
        """The functions that have been entered and not left."""
        self.entries = Counter()
        self.turns = []
        self.reported = set()
        """The writes that it has been told of by `AlreadyApplied`. To call one again would be a deliberate repeat."""
        self.cleanups = {}
        """For each run: those added, and those called."""
        self.children = []
        self._adding = threading.Lock()

    def seconds(self, units):
        return None if units is None else units * self.unit

    def agent(self, nodes, sync):
        async def agent():
            with self._visit("agent"):
                await self.play(nodes)
            return "answer"

        return in_style(agent, sync)

    async def play(self, nodes):
        players = {Call: self._call, Parallel: self._parallel, Child: self._child, Cleanup: self._cleanup}
        for node in nodes:
            self.on_moment()
            await players[type(node)](node)

    @contextmanager
    def _visit(self, what):
        self.inside.append(what)
        try:
            self.on_moment()
            yield
            self.on_moment()
        finally:
            self.inside.remove(what)

    @property
    def awaits_a_cancel(self):
        return not self.swallowed and "a wait that a cancel ends" in self.inside

    async def _suffer(self, fault):
        if fault in ("error", "lost reply"):
            raise Planned
        if fault == "declined":
            raise fsm.NotApplied
        if fault and not running_backend():
            self.released.block()
        elif fault == "stubborn":
            # A read runs in its caller's task, where a cancelled scope of the agent's own would make this spin.
            with anyio.CancelScope(shield=True):
                await stubborn(self.released)
        elif fault:
            with self._visit("a wait that a cancel ends"):
                await self.released.wait()

    async def _handling(self, on_error, attempt):
        try:
            await attempt()
        except BaseException as error:
            if on_error == "raise" or (on_error != "swallow" and not isinstance(error, Exception)):
                raise
            self.swallowed = self.swallowed or not isinstance(error, Exception)
            if not any(work.abandoned for work in CURRENT.get().lineage()):
                self.check_error(error)
            if on_error == "again":
                await attempt()

    def check_error(self, error):
        if isinstance(error, BaseExceptionGroup):
            for each in error.exceptions:
                self.check_error(each)
        elif isinstance(error, Exception) and not isinstance(
            error, Planned | fsm.StepError | fsm.NotApplied | fsm.RunStopped
        ):
            self.breaches.append(("unexpected errors", error))

    async def _parallel(self, node):
        branches = [partial(self.play, branch) for branch in node.branches]
        if running_backend():
            await together(*branches)
            return
        with ThreadPoolExecutor(len(branches)) as pool:
            for future in [pool.submit(copy_context().run, in_style(branch, True)) for branch in branches]:
                future.result()

    async def _child(self, node):
        async def attempt():
            run = fsm.Run(deadline=self.seconds(node.deadline), max_turns=node.max_turns)
            if run._attempt.parent is None:  # This branch has outlived its run and its starter, so nothing stops it.
                return
            self.children.append(run)
            agent = self.agent(node.inner, node.sync)
            await run.execute(agent) if running_backend() else run.execute_sync(agent)

        await self._handling(node.on_error, attempt)

    async def _cleanup(self, node):
        run, token = fsm.current_run(), object()
        added, called = self.cleanups.setdefault(run.id, ([], []))

        async def cleanup():
            called.append(token)
            with self._visit("cleanup"):
                await self._suffer(node.fault)

        with self._adding:
            added.append(token)
            run.on_dispose(in_style(cleanup, node.sync))

    # A step, from its caller's side

    async def _call(self, call):
        async def attempt():
            if call.number not in self.reported:
                await (off_the_loop(partial(self._use, call)) if call.sync else self._use(call))

        async def impatiently():
            with anyio.move_on_after(self.seconds(call.patience)):
                return await attempt()
            return await attempt()

        impatient = call.patience is not None and running_backend() and not call.sync
        await self._handling(call.on_error, impatiently if impatient else attempt)

    async def _use(self, call):
        sync = not running_backend()
        step = self._declare(call, sync, late=self.stopped)
        try:
            result = await (_consume_sync if sync else _consume)(step(call.number), call.shape, call.number)
        except fsm.AlreadyApplied as error:
            self.reported.add(self.service.numbers.get(error.effect.idempotency_key))
            return
        if result != call.number:
            self.breaches.append(("wrong results", f"call {call.number} gave {result!r}"))
        elif call.kind == "write" and call.shape != "dropped stream" and result not in [*self.service.numbers.values()]:
            self.breaches.append(("wrong results", f"write {call.number} returned, and has not landed"))

    # A step, from inside

    def _declare(self, call, sync, late):
        async def body(number):
            with self._visit(f"{call.kind} {number}"):
                return await self._work(call, late)

        options = {"name": call.kind, "timeout": self.seconds(call.timeout)}
        if call.kind == "read":
            options["retries"] = call.retries
        elif call.kind == "write":
            options |= self._recovery(call, sync) | {"approve": call.approve}
            options["subject"] = (lambda number: number) if call.own_subject else None
        return getattr(fsm, call.kind)(_shaped(body, call.shape, sync), **options)

    async def _work(self, call, late):
        step = fsm.current_step()
        if late and step.name == call.kind:  # Otherwise it is a read inside a write, and part of that step.
            self.breaches.append(("steps started after a stop", f"{call.kind} {call.number}"))
        if call.kind == "model":
            self.turns.append(call.number)
        elif call.kind == "write":
            self.service.begin(step.idempotency_key)
        self.entries[call.number] += 1
        fault = call.fault if self.entries[call.number] == 1 else None
        after_landing = fault in ("lost reply", "hung reply")
        await nap(self.seconds(call.pause))
        await self._suffer(None if after_landing else fault)
        await self.play(call.inner)
        if call.kind == "write":
            self.service.apply(step.idempotency_key, call.number, honour_key=call.recovery == "idempotent")
            self.on_moment()
        await self._suffer(fault if after_landing else None)
        return call.number

    def _recovery(self, call, sync):
        async def look_up(effect):
            with self._visit("lookup"):
                await self._suffer({"broken lookup": "error", "hung lookup": "hang"}.get(call.recovery))
                verdict = self.service.verdict(effect.idempotency_key)
                await nap(self.seconds(call.pause))
                return verdict

        async def undo(effect):
            with self._visit("compensation"):
                self.service.void(effect.idempotency_key)

        if call.recovery == "compensate":
            return {"compensate": in_style(undo, sync)}
        if call.recovery == "idempotent":
            return {"idempotent": True}
        return {"reconcile": in_style(look_up, sync)} if call.recovery else {}


def _shaped(body, shape, sync):
    """A function of that shape, which gives what `body` returns."""

    def stream(number):
        yield "chunk"
        yield drive(body(number))

    async def async_stream(number):
        yield "chunk"
        yield await body(number)

    @contextmanager
    def manager(number):
        yield drive(body(number))

    @asynccontextmanager
    async def async_manager(number):
        yield await body(number)

    if shape.endswith("stream"):
        return stream if sync else async_stream
    if shape == "manager":
        return manager if sync else async_manager
    if shape == "awaitable" and not sync:  # As an SDK's method is.
        return wraps(body)(lambda number: body(number))
    return in_style(body, sync)


async def _consume(value, shape, number):
    if shape == "manager":
        async with value as result:
            return result
    if not shape.endswith("stream"):
        return await value
    async with aclosing(value):
        await anext(value)
        return number if shape == "dropped stream" else [chunk async for chunk in value][-1]


async def _consume_sync(value, shape, number):
    if shape == "manager":
        with value as result:
            return result
    if not shape.endswith("stream"):
        return value
    with closing(value):
        next(value)
        return number if shape == "dropped stream" else list(value)[-1]
