"""Runs one plan, stops it as planned, and holds what the runtime says against what really happened."""

import threading
import time
from collections import Counter
from contextlib import suppress
from itertools import count
from uuid import uuid4

import anyio

import agentfsm as fsm
from agentfsm.store.memory import MemoryStore
from tests.runtime.chaos.actor import Actor
from tests.runtime.chaos.service import Service
from tests.runtime.kit import Flag

PATIENCE = 30
"""Seconds past every limit after which something is taken never to end."""
BREACHES = (
    "steps started after a stop",
    "duplicate writes",
    "unsettled runs",
    "untrue outcomes",
    "wrong results",
    "unexpected errors",
    "broken journals",
    "cleanups not run once",
    "functions never cancelled",
    "functions never left",
    "leaked tasks",
    "leaked threads",
)
_OPEN = ("pending", "awaiting_input", "running")


async def until(condition, pause):
    with anyio.move_on_after(PATIENCE):
        while not condition():
            await anyio.sleep(pause)
        return True
    return False


class Episode:
    """`unit` is the grace in seconds, and the unit of the plan's times."""

    def __init__(self, plan, unit, store=None):
        self.plan, self.unit, self.service = plan, unit, Service()
        self.store = (store or MemoryStore(keeps_runs=plan.sequel == "resume")) if plan.sequel else None
        self.attempts = []
        self.breaches = []

    async def play(self):
        plan = self.plan
        limits = {"deadline": plan.deadline * self.unit, "grace": self.unit, "max_turns": plan.max_turns}
        if plan.tool_calls is not None:
            limits["budget"] = fsm.Budget(tool_calls=plan.tool_calls)
        conversation = uuid4().hex if plan.sequel == "next run" else None
        outcome = await self._attempt(fsm.Run(store=self.store, conversation=conversation, **limits), plan.stops)
        limits = {"deadline": 3 * self.unit, "grace": self.unit, "max_turns": None}
        if outcome and outcome.resumable and plan.sequel == "resume":
            await self._attempt(fsm.Run.resume(outcome.run_id, store=self.store, **limits))
        elif outcome and outcome.state != "completed" and plan.sequel == "next run":
            await self._attempt(fsm.Run(store=self.store, conversation=conversation, **limits))
        for attempt in self.attempts:
            await attempt.finish()
            self.breaches += attempt.actor.breaches
        landings = Counter(number for _, number in self.service.landed)
        self.breaches += [("duplicate writes", f"write {number}") for number, n in landings.items() if n > 1]
        self._review()

    async def _attempt(self, run, stops=()):
        self.attempts.append(attempt := Attempt(self, run, stops))
        return await attempt.execute()

    def _review(self):
        """The default store keeps an uncertain write until a person settles it."""
        for attempt in self.attempts if self.store is None else ():
            for effect in attempt.run.outcome.uncertain if attempt.run.outcome else ():
                with suppress(fsm.CannotResolve):  # A late result has just settled it.
                    fsm.resolve(effect.idempotency_key, self.service.verdict(effect.idempotency_key), by="test")


class Attempt(fsm.Observer):
    def __init__(self, episode, run, stops):
        self.episode, self.run, self.service = episode, run, episode.service
        self.actor = Actor(self.service, episode.unit, self._moment)
        self.records = []
        self.overrun = -episode.unit
        """Seconds by which the caller got control back later than `grace` allows."""
        self._stops = [(stop, Flag()) for stop in stops]
        self._moments = count()
        self._host = anyio.CancelScope()
        run.observe(self)

    def recorded(self, record, step):
        self.records.append((record, step and step.idempotency_key))
        if record.trigger == "ask":
            threading.Thread(target=self.run.answer, args=(record.step_id, len(self.records) % 5 > 0)).start()

    def _moment(self):
        moment = next(self._moments)
        for stop, due in self._stops:
            if stop.moment != moment:
                continue
            if stop.where == "task" or stop.how == "host":
                due.set()
            elif stop.where == "thread":
                threading.Thread(target=self._stop, args=(stop.how,)).start()
            else:
                self._stop(stop.how)

    def _stop(self, how):
        if how == "host":
            return self._host.cancel()
        self.run.stop("answer") if how == "stop" else self.run.cancel(resumable=how != "cancel")
        self.actor.stopped = True
        return None

    async def _stop_when_due(self, stop, due):
        await due.wait()
        self._stop(stop.how)

    async def _watch(self):
        await anyio.sleep(5 * self.episode.unit + PATIENCE)
        self._breach("unsettled runs", f"it is {self.run.state}")
        self.run._attempt.ended.set()  # Or nothing would ever report it.

    async def execute(self):
        plan, result = self.episode.plan, None
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._watch)
            for stop, due in self._stops:
                tasks.start_soon(self._stop_when_due, stop, due)
            with self._host:
                try:
                    result = await self.run.execute(self.actor.agent(plan.nodes, plan.sync))
                except (Exception, BaseExceptionGroup, fsm.Refused) as error:
                    result = error
            back_at, landed = time.time(), list(self.service.landed)
            tasks.cancel_scope.cancel()
        if any(kind == "unsettled runs" for kind, _ in self.actor.breaches):
            return None
        own = [record for record, _ in self.records if record.run_id == self.run.id and record.machine == "run"]
        ending_at = next(record.at for record in own if record.dest in ("stopping", "closing"))
        self.overrun = back_at - ending_at - self.episode.unit
        self._judge_result(result, self.run.outcome)
        self._judge_writes(landed, self.run.outcome)
        return self.run.outcome

    async def finish(self):
        """Lets go of what still hangs, and waits for it."""
        actor, pause = self.actor, self.episode.unit / 20
        if not await until(lambda: not actor.awaits_a_cancel, pause):
            self._breach("functions never cancelled", list(actor.inside))
        actor.released.set()
        await until(lambda: not (actor.inside or self._cleanups_due() or self._unsettled()), pause)
        if actor.inside:
            self._breach("functions never left", actor.inside)
        if self._unsettled():
            self._breach("unsettled runs", self._unsettled())
        if any(Counter(added) != Counter(called) for added, called in list(actor.cleanups.values())):
            self._breach("cleanups not run once", actor.cleanups)
        self._judge_journal()

    def _cleanups_due(self):
        return any(len(called) < len(added) for added, called in list(self.actor.cleanups.values()))

    def _unsettled(self):
        return [child for child in self.actor.children if child.outcome is None]

    def _breach(self, kind, detail):
        self.actor.breaches.append((kind, detail))

    def _judge_result(self, result, outcome):
        if isinstance(result, BaseException):
            self.actor.check_error(result)
        if result is not None and (result == "answer") != (outcome.state == "completed"):
            self._breach("untrue outcomes", f"execute gave {result!r}: {outcome}")
        if bool(outcome.uncertain) > (outcome.state == "effect_uncertain"):
            self._breach("untrue outcomes", f"an uncertain write, and yet: {outcome}")
        if any(step.status in _OPEN for step in outcome.steps):
            self._breach("untrue outcomes", f"an open step: {outcome}")
        limit = self.episode.plan.max_turns
        if self is self.episode.attempts[0] and limit is not None and len(self.actor.turns) > limit:
            self._breach("steps started after a stop", f"the turns {self.actor.turns}")

    def _judge_writes(self, landed, outcome):
        """Whatever has landed is known to have, or is said to be uncertain."""
        confirmed = {key for record, key in list(self.records) if record.effect_status == "confirmed"}
        admitted = confirmed | self.service.asked_about | {effect.idempotency_key for effect in outcome.uncertain}
        for key, number in landed:
            if self is self.episode.attempts[0] and key not in admitted:
                self._breach("untrue outcomes", f"write {number} has landed, and yet: {outcome}")

    def _judge_journal(self):
        states = {}
        for record, key in self.records:
            whose = record.step_id or record.run_id
            if states.get(whose, record.source) != record.source:
                self._breach("broken journals", f"{record} follows {states[whose]}")
            states[whose] = record.dest
            if record.trigger == "start" and record.stop_reason is not None:
                self._breach("steps started after a stop", record)
            if record.effect_status == "confirmed" and key not in self.service.numbers:
                self._breach("untrue outcomes", f"{record.step_id} is confirmed, and has not landed")
        for whose, state in states.items():
            if state in _OPEN:
                self._breach("broken journals", f"{whose} is left {state}")
