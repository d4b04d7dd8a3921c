"""Makes one fault strike a real run: at a step, or after a checkpoint or a move of its phases."""

from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from inspect import isawaitable
from typing import Any, Literal, get_args

import attrs

from agentfsm import Observer, Refused, Run
from agentfsm.extension import (
    SYSTEM_CLOCK,
    THREAD,
    Backend,
    RunControl,
    Signal,
    StepView,
    async_backend,
    drive,
    is_stream,
)
from agentfsm.machine.effects import Effect
from agentfsm.machine.ledger import Timeline
from agentfsm.machine.records import Record
from agentfsm.store.memory import MemoryStore
from agentfsm.store.protocol import Store
from agentfsm.testing.clock import VirtualClock
from agentfsm.testing.fakes import LostReply
from agentfsm.testing.witness import Witness

Kind = Literal["cancel", "deadline", "lost_reply", "crash"]
Moment = Literal["before", "during", "after"]


@attrs.frozen
class Fault:
    kind: Kind
    moment: Moment
    step: str
    """Its name, and which call of that name it is: `refund#1`. Or `checkpoint#1`, or `move verified#1`."""

    def __str__(self) -> str:
        return f"{self.kind} {self.moment} {self.step}"

    @staticmethod
    def all_at(steps: list[str]) -> list[Fault]:
        return [Fault(kind, moment, step) for step in steps for kind in get_args(Kind) for moment in get_args(Moment)]

    @staticmethod
    def all_after(commits: list[str]) -> list[Fault]:
        """These have no reply to lose, and nothing runs during them."""
        return [Fault(kind, "after", commit) for commit in commits for kind in get_args(Kind) if kind != "lost_reply"]


async def wait_until(condition: Callable[[], object], backend: Backend, patience: float = 1.0) -> None:
    """For what the user's own code does, in real time."""
    give_up_at = SYSTEM_CLOCK.now() + patience
    while not condition() and SYSTEM_CLOCK.now() < give_up_at:
        moment = Signal()
        SYSTEM_CLOCK.call_at(SYSTEM_CLOCK.now() + 0.0005, moment.set)
        await backend.wait(moment)


class Injector(Observer):
    def __init__(self, fault: Fault | None, clock: VirtualClock, witness: Witness) -> None:
        self.steps: list[str] = []
        self.commits: list[str] = []
        """The checkpoints and the moves."""
        self.struck = False
        self.survivor: Store | None = None
        """After a crash: the store as the dead process left it."""
        self._fault, self._clock, self._witness = fault, clock, witness
        self._calls: Counter[str] = Counter()
        self._started: list[StepView] = []
        self._target: StepView | None = None
        self._root: Run | None = None

    def run_started(self, run: Run) -> None:
        if self._target is None:
            self._root = RunControl(run).root

    def _numbered(self, name: str) -> str:
        self._calls[name] += 1
        return f"{name}#{self._calls[name]}"

    def wrap(self, step: StepView, function: Callable[..., Any]) -> Callable[..., Any]:
        with RunControl(step.run).lock:
            self.steps.append(self._numbered(step.name))
            self._started.append(step)
            fault = self._fault
            if fault is None or fault.step != self.steps[-1]:
                return function
            self._target, self._root = step, RunControl(step.run).root
            if fault.kind == "lost_reply" and fault.moment == "before":
                return self._lose_request
            if fault.kind == "lost_reply" or fault.moment == "during":
                return partial(self._call_and_withhold, step, function)
            if fault.moment == "before":
                self._strike()
            return function

    def streamed(self, step: StepView, text: str) -> None:
        if step is self._target and self._fault is not None and self._fault.moment == "during":
            self._strike()

    def recorded(self, record: Record, step: StepView | None) -> None:
        if self._target is not None and self._target.closed:
            self._strike()
        if record.machine == "phase":
            self._after(f"move {record.trigger}")

    def checkpointed(self, run: Run) -> None:
        self._after("checkpoint")

    def _after(self, commit: str) -> None:
        self.commits.append(self._numbered(commit))
        if self._fault is not None and self._fault.step == self.commits[-1]:
            self._strike()

    def _lose_request(self, *args: Any, **kwargs: Any) -> None:
        assert self._target is not None
        self._strike()
        self._witness.never_arrived(self._target)
        raise LostReply("The request was lost.")

    def _call_and_withhold(self, step: StepView, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        value = None
        with suppress(Exception):  # An error is a reply too, and is lost like any other.
            value = function(*args, **kwargs)
        return (
            self._await_and_withhold(step, value) if isawaitable(value) else drive(self._withhold(step, value, THREAD))
        )

    async def _await_and_withhold(self, step: StepView, awaitable: Awaitable[Any]) -> Any:
        value = None
        with suppress(Exception):
            value = await awaitable
        return await self._withhold(step, value, async_backend())

    async def _withhold(self, step: StepView, value: Any, backend: Backend) -> Any:
        """The function has done its work, and the step never hears of it."""
        assert self._fault is not None
        if is_stream(value, step.kind):
            if self._fault.kind != "lost_reply":
                return value  # The fault strikes at its first text.
            closing = getattr(value, "aclose", getattr(value, "close", lambda: None))()
            if isawaitable(closing):
                await closing
        self._strike()
        if (self._fault.kind, self._fault.moment) != ("lost_reply", "during"):
            await self._pass_time(step, backend)
        # A cancel is no error of the function's, which `not_applied=` might match.
        raise Refused if step.interrupted else LostReply("The reply was lost.")

    async def _pass_time(self, step: StepView, backend: Backend) -> None:
        """Until the run gives up on the step. Its siblings finish first, so that the jump doesn't cut them off."""
        own, root = [step], RunControl(RunControl(step.run).root)
        while own[-1].outer is not None:
            own.append(own[-1].outer)
        await wait_until(lambda: step.interrupted or all(s.closed or s in own for s in self._started), backend)
        while not step.interrupted:
            root.hold_lease()
            if not self._clock.advance_to_next_timer():
                return

    def _strike(self) -> None:
        assert self._fault is not None and self._root is not None
        if not self.struck:
            self.struck, root = True, self._root
            if self._fault.kind != "lost_reply":
                RunControl(root).post(partial(self._stop, root, self._fault.kind))

    def _stop(self, root: Run, kind: Kind) -> None:
        self._witness.stopping(root, kind)
        if kind == "cancel":
            root.cancel()
        elif kind == "deadline":
            RunControl(root).reach_deadline()
        else:
            self.survivor = as_left_by_a_crash(RunControl(root).store)
            RunControl(root).crash()


def as_left_by_a_crash(store: Store) -> Store:
    """A copy of what is committed, in which every lease has lapsed."""
    copy, effects = MemoryStore(keeps_runs=True), list[Effect]()
    with store.transaction(write=False) as old, copy.transaction() as new:
        for run in old.runs(limit=2**31):
            new.put_run(attrs.evolve(run, lease_until=0.0))
            new.append(run.id, old.journal(run.id))
            if (checkpoint := old.checkpoint(run.id)) is not None:
                new.put_checkpoint(run.id, checkpoint)
            new.put_timeline(old.timeline(Timeline.id_of(run.conversation, run.id)))
            for timeline_id in (Timeline.id_of(run.conversation, run.id), Timeline.id_of(None, run.id)):
                for machine, position in old.positions(timeline_id).items():
                    new.put_position(timeline_id, machine, position)
            effects += old.effects_of(run.id)
        for effect in sorted(effects, key=lambda effect: effect.sequence):
            new.put_effect(effect)
    return copy
