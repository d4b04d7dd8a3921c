"""`Run`, as its user sees it."""

from __future__ import annotations

import json
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from types import SimpleNamespace
from typing import Any, ParamSpec, TypedDict, TypeVar, Unpack, overload

from attrs import frozen

from agentfsm.machine.codec import dumps, from_data
from agentfsm.machine.definition import Actor, Definition, Name, name_of
from agentfsm.machine.engine import Machine, TransitionRefused
from agentfsm.machine.records import Outcome, Record
from agentfsm.machine.run import WORKING, RunState
from agentfsm.runtime.agent import Agent
from agentfsm.runtime.execution import NO_VALUE, Execution
from agentfsm.runtime.gate import Signal
from agentfsm.runtime.hosts import Host, async_host, drive, sync_host
from agentfsm.runtime.journal import Observer
from agentfsm.runtime.limits import Budget, Duration, count, seconds
from agentfsm.runtime.refusal import refuse
from agentfsm.runtime.review import checked_store
from agentfsm.runtime.spec import text
from agentfsm.runtime.step import Step
from agentfsm.runtime.work import current_work
from agentfsm.store import operations
from agentfsm.store.protocol import Store

P = ParamSpec("P")
T = TypeVar("T")
Cleanup = TypeVar("Cleanup", bound=Callable[[], object])

_LEAST_GRACE = 0.05
"""Even code that cooperates needs a moment to unwind."""
_DEEPEST = 64


class Limits(TypedDict, total=False):
    deadline: Duration
    max_turns: int | None
    grace: Duration
    budget: Budget | None
    phases: Definition | None


@frozen
class Question:
    """A step that awaits `run.answer(step_id, value)`."""

    step_id: str
    name: str
    approval: bool
    """It is a write that awaits `True` or `False`, and `content` is its arguments."""
    content: Any


class Run:
    """One run of an agent. Times are seconds or a `timedelta`, and `None` lifts a limit.

    A run that is made inside another is its child. It has its parent's store, conversation and grace, it stops with
    its parent, and what it spends counts there too.
    """

    def __init__(
        self,
        *,
        id: str | None = None,
        deadline: Duration = 600,
        max_turns: int | None = 50,
        grace: Duration = 5,
        budget: Budget | None = None,
        store: Store | None = None,
        conversation: str | None = None,
        phases: Definition | None = None,
    ) -> None:
        caller = current_work()
        if caller is not None and caller.execution.machine.state == "completed" and not caller.interrupted:
            caller = None
        if caller is not None and len(caller.execution.line) >= _DEEPEST:
            raise RecursionError(f"Runs may be nested {_DEEPEST} deep. See why this agent keeps starting another.")
        execution = self._execution = Execution(
            self,
            os.urandom(8).hex() if id is None else text("id", id),
            caller,
            seconds=seconds("deadline", deadline),
            max_turns=count("max_turns", max_turns),
            grace=max(seconds("grace", grace), _LEAST_GRACE),
            store=None if store is None else checked_store(store),
            conversation=None if conversation is None else text("conversation", conversation),
        )
        if store not in (None, execution.store) or conversation not in (None, execution.conversation):
            raise ValueError("A run made inside another has its parent's store and conversation. Leave them out.")
        if budget is not None:
            execution.budget = _instance("budget", budget, Budget)
            execution.budgeted = (execution, *execution.budgeted)
        if phases is not None:
            execution.phases = Machine(_instance("phases", phases, Definition))
            execution.phase_machines = (execution.phases, *execution.phase_machines)

    @classmethod
    def resume(cls, id: str, *, store: Store | None = None, **limits: Unpack[Limits]) -> Run:
        """A run whose `execute` calls the agent again, with its turns, usage and ledger intact.

        Raises `NotResumable`; so does `execute`, if the run's owner turns out to be alive.
        """
        store = checked_store(store)
        with store.transaction(write=False) as tx:
            row, restored = operations.check_resumable(tx, text("id", id)), tx.checkpoint(id)
        if row.phase is not None and limits.get("phases") is None:
            raise operations.NotResumable(f"Run {id} is in the phase {row.phase!r}. Resume it with its `phases=`.")
        run = cls(id=id, store=store, conversation=row.conversation, **limits)
        if run._execution.parent is not None:
            raise operations.NotResumable("A run can't be resumed from inside another.")
        keeper = run._execution.keep()
        keeper.resuming, keeper.restored = True, restored
        keeper.restore(row)
        return run

    def __repr__(self) -> str:
        return f"<Run {self.id} {self.state}>"

    # What it is

    @property
    def id(self) -> str:
        return self._execution.id

    @property
    def conversation(self) -> str | None:
        return self._execution.conversation

    @property
    def state(self) -> RunState:
        return RunState(self._execution.machine.state)

    @property
    def phase(self) -> str | None:
        phases = self._execution.phases
        return None if phases is None else phases.state

    @property
    def remaining(self) -> float:
        """Seconds until the deadline, which may be infinite."""
        execution = self._execution
        if execution.agent is None:
            return execution.seconds
        return max(0.0, execution.machine.deadline - execution.clock.now())

    @property
    def outcome(self) -> Outcome | None:
        """`None` until the run has ended. A late result shows in the outcomes that are read after it."""
        with self._execution.gate:
            return self._execution.outcome() if self._execution.ended.done else None

    @property
    def waiting(self) -> tuple[Question, ...]:
        """The steps that await an answer, here and in its children."""
        with self._execution.gate:
            return tuple(Question(s.id, s.name, not s.machine.started, s.question) for s in self._questions())

    @property
    def restored(self) -> Any:
        """The last checkpoint of a resumed run, as plain JSON data. `None` if there is none."""
        keeper = self._execution.keeper
        return None if keeper is None or keeper.restored is None else json.loads(keeper.restored)

    def restored_as(self, declared: type[T]) -> T | None:
        """The last checkpoint, as a dataclass, attrs class, pydantic model or container of them."""
        data = self.restored
        return None if data is None else from_data(data, declared)

    # Running it

    @overload
    async def execute(self, agent: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    @overload
    async def execute(self, agent: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    async def execute(self, agent: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Runs the agent, async or sync. Returns its value, raises its error, or raises `RunStopped`."""
        return await self._start(agent, args, kwargs, async_host()).outcome()

    @overload
    def execute_sync(self, agent: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    @overload
    def execute_sync(self, agent: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    def execute_sync(self, agent: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Like `execute`, and blocks. An async agent gets an asyncio loop of its own."""
        try:
            return drive(self._start(agent, args, kwargs, sync_host()).outcome())
        except KeyboardInterrupt as interrupt:  # It may have come between the agent's start and the wait for it.
            if self._execution.agent is not None and self._execution.machine.stop_reason is None:
                self.cancel(interrupt, resumable=True)
                drive(sync_host().outlast(self._execution.ended))
            raise

    def _start(self, function: Callable[..., Any], args: Any, kwargs: Any, host: Host) -> Agent:
        if not callable(function):
            raise TypeError(f"Give execute the agent and its arguments, as in execute(agent, x), not {function!r}.")
        agent = Agent(self._execution, partial(function, *args, **kwargs), host)
        agent.start()
        return agent

    async def wait(self) -> Outcome:
        """The outcome, once there is one. It never raises for a stop."""
        execution = self._execution
        await async_host().wait(execution.ended)
        with execution.gate:
            return execution.outcome()

    async def events(self) -> AsyncIterator[Record]:
        """Each row that the run and its children take, from the start as far as it is buffered, until the end."""
        execution, host, position = self._execution, async_host(), 0
        while True:
            with execution.gate:
                records, position = execution.journal.since(position, execution), len(execution.journal)
                ended, change = execution.ended.done, execution.gate.next_change()
            for record in records:
                yield record
            if ended:
                return
            await host.wait(change)

    def observe(self, observer: Observer) -> None:
        """Tells `observer` about this run from now on, and about the children that it makes."""
        with self._execution.gate:
            self._execution.observers += (observer,)

    def on_dispose(self, cleanup: Cleanup) -> Cleanup:
        """Has `cleanup`, async or sync, called once as the run closes. The last to be added is the first."""
        if not callable(cleanup):
            raise TypeError(f"Give on_dispose a function to call, such as client.aclose, not {cleanup!r}.")
        execution = self._execution
        with execution.gate:
            if execution.ending is None or not execution.ending.dispose(cleanup):
                execution.cleanups += (cleanup,)
        return cleanup

    # Stopping it

    def cancel(self, cause: Any = None, *, resumable: bool = False) -> None:
        """A hard stop. It is safe from any thread or signal handler, at any time, and more than once."""
        self._execution.gate.post(partial(self._execution.cancel, cause, resumable))

    def stop(self, value: Any = NO_VALUE) -> None:
        """A graceful stop, as safe as `cancel`. `execute` returns `value`, by default that of the calling step."""
        execution, work = self._execution, current_work()
        steps = (
            (each for each in work.lineage() if isinstance(each, Step) and each.execution is execution) if work else ()
        )
        step = next(iter(steps), None)

        def stop() -> None:
            if execution.machine.stop_reason is None:
                execution.stop_value, execution.stopped_by = value, step
                execution.stop_gracefully("stop")

        execution.gate.post(stop)

    # Steering it

    def answer(self, step_id: str, value: Any) -> bool:
        """Replies to a step that awaits input. `False` if it no longer does, and then nothing runs."""
        with self._execution.gate:
            self._execution.notice_deadline()
            return any(step.take_answer(value) for step in self._questions() if step.id == step_id)

    def _questions(self) -> list[Step]:
        return [step for step in self._execution.root.questions if self._execution in step.execution.line]

    def fire(self, trigger: Name, facts: Any = None, /, **named_facts: Any) -> str:
        """Moves `phase`, and returns the new one. The guards read `facts`, or the named facts as attributes."""
        execution, phases = self._execution, self._execution.phases
        if phases is None:
            raise TransitionRefused(f"Run {self.id} has no phases to move. Make it with Run(phases=...).")
        if facts is not None and named_facts:
            raise TypeError("Give fire its facts as one object or by name, not both.")
        with execution.gate:
            execution.notice_deadline()
            if execution.machine.state not in WORKING:
                raise TransitionRefused(f"{name_of(trigger)!r} is refused: the run is {self.state}.", ("working",))
            by = Actor.AGENT if (work := current_work()) and execution in work.execution.line else Actor.CALLER
            source = phases.state
            row = phases.fire(trigger, SimpleNamespace(**named_facts) if facts is None else facts, by=by)
            execution.journal.note(execution, phases.edge(source, row))
            return phases.state

    async def checkpoint(self, value: Any) -> None:
        """Stores `value` for a resume, and with it that the agent has seen the writes whose results it has got."""
        await self._checkpoint(value, async_host())

    def checkpoint_sync(self, value: Any) -> None:
        drive(self._checkpoint(value, sync_host()))

    async def _checkpoint(self, value: Any, host: Host) -> None:
        execution, done, results = self._execution, Signal(), []
        if execution.parent is not None or execution.agent is None:
            raise RuntimeError("Only a root run has checkpoints, and only once it has started.")
        try:
            serialised = dumps(value)
        except (TypeError, ValueError) as error:
            raise type(error)(f"This checkpoint can't be stored: {error}.") from None

        def then(saved: bool | None, error: Exception | None) -> None:
            results.append(saved)
            if error is not None:
                execution.fail(error)
            done.set()

        with execution.gate:
            if execution.ended.done:
                then(None, None)
            else:
                execution.keep().checkpoint(serialised, then)
        await host.wait(done)
        if not any(results):
            await refuse(current_work() or execution.agent, host)


def _instance(name: str, value: Any, expected: type[T]) -> T:
    if not isinstance(value, expected):
        raise TypeError(f"{name} must be a fsm.{expected.__name__}, not {value!r}.")
    return value
