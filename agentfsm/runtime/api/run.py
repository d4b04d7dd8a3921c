"""`Run`, as its user sees it."""

import json
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from types import SimpleNamespace
from typing import Any, TypedDict, Unpack, cast, overload

from agentfsm.concurrency.backends import Backend, async_backend, drive, sync_backend
from agentfsm.concurrency.lock import Signal
from agentfsm.machine.codec import dumps, from_data
from agentfsm.machine.definition import Actor, Definition, Name, name_of
from agentfsm.machine.engine import TransitionRefused
from agentfsm.machine.offer import Offer
from agentfsm.machine.questions import Question
from agentfsm.machine.records import Outcome, Record
from agentfsm.machine.run import Event, RunState
from agentfsm.machine.validation import nearest
from agentfsm.runtime.api.callers import bound_to
from agentfsm.runtime.api.review import checked_store
from agentfsm.runtime.base.errors import ToolNotAllowed
from agentfsm.runtime.base.journal import Listener, tell
from agentfsm.runtime.base.limits import Budget, Duration, ThreadChoice, count, seconds, text, thread_choice
from agentfsm.runtime.base.phases import Phases
from agentfsm.runtime.base.task import CURRENT, DetachedTask, current_task
from agentfsm.runtime.lifecycle.attempt import NO_VALUE, Attempt
from agentfsm.runtime.lifecycle.execution import await_result, execute_on_this_thread
from agentfsm.runtime.steps.refusal import refuse
from agentfsm.runtime.steps.step import Step
from agentfsm.store import operations
from agentfsm.store.protocol import Store

_LEAST_GRACE = 0.05
"""Even code that cooperates needs a moment to unwind."""
_DEEPEST = 64


class Limits(TypedDict, total=False):
    deadline: Duration
    max_turns: int | None
    grace: Duration
    pause_after: Duration
    budget: Budget | None
    closing_answer: bool
    signal: Event | None
    phases: Definition | None
    phase: Name | None
    thread: ThreadChoice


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
        pause_after: Duration = None,
        budget: Budget | None = None,
        closing_answer: bool = False,
        signal: Event | None = None,
        store: Store | None = None,
        conversation: str | None = None,
        phases: Definition | None = None,
        phase: Name | None = None,
        thread: ThreadChoice = None,
    ) -> None:
        attempt = self._attempt = Attempt(
            self,
            os.urandom(8).hex() if id is None else text("id", id),
            _parents_task(),
            seconds=seconds("deadline", deadline),
            max_turns=count("max_turns", max_turns),
            grace=max(seconds("grace", grace), _LEAST_GRACE),
            pause_after=seconds("pause_after", pause_after),
            budget=None if budget is None else _instance("budget", budget, Budget),
            thread=thread_choice(thread),
            store=None if store is None else checked_store(store),
            conversation=None if conversation is None else text("conversation", conversation),
        )
        if store not in (None, attempt.store) or conversation not in (None, attempt.conversation):
            raise ValueError("A run made inside another has its parent's store and conversation. Leave them out.")
        if closing_answer:
            attempt.machine.set_facts(closing_call_left=True)
        if signal is not None:
            attempt.listen_to(_event(signal))
        if phases is not None:
            start = _first_phase(_instance("phases", phases, Definition), phase)
            attempt.keep_to(Phases(attempt, phases, start, attempt.store, attempt.conversation))
        elif phase is not None:
            raise ValueError(f"phase={phase!r} says where a run begins in its phases. Give it phases= as well.")
        if pause_after is not None and (attempt.parent is not None or not attempt.store.keeps_runs):
            raise ValueError("Only a root run with a store can be resumed, so only it can have pause_after=.")

    @classmethod
    def resume(cls, id: str, *, store: Store | None = None, **limits: Unpack[Limits]) -> Run:
        """A run whose `execute` calls the agent again, with its turns, usage and ledger intact.

        Raises `NotResumable`; so does `execute`, if the run's owner turns out to be alive.
        """
        store = checked_store(store)
        with store.transaction(write=False) as tx:
            row = operations.check_resumable(tx, text("id", id))
        if row.phase is not None and limits.get("phases") is None:
            raise operations.NotResumable(f"Run {id} is in the phase {row.phase!r}. Resume it with its `phases=`.")
        run = cls(id=id, store=store, conversation=row.conversation, **limits)
        if run._attempt.parent is not None:
            raise operations.NotResumable("A run can't be resumed from inside another.")
        run._attempt.ledger().session.resume(row)
        if (phases := run._attempt.phases) is not None:
            phases.resume(row.phase)
        return run

    def __repr__(self) -> str:
        return f"<Run {self.id} {self.state}>"

    # What it is

    @property
    def id(self) -> str:
        return self._attempt.id

    @property
    def conversation(self) -> str | None:
        return self._attempt.conversation

    @property
    def state(self) -> RunState:
        return RunState(self._attempt.machine.state)

    @property
    def phase(self) -> str | None:
        phases = self._attempt.phases
        with self._attempt.lock:
            return None if phases is None else phases.phase

    @property
    def offer(self) -> Offer:
        """The tools, triggers and instructions for the next model call. A child gets no tool that its parent lacks."""
        attempt, offer = self._attempt, Offer()
        with attempt.lock:
            for phases in attempt.all_phases:
                offer = phases.offer() if phases is attempt.phases else offer.within(phases.offer())
            return offer.for_closing_answer() if attempt.steps.next_call_is_closing() else offer

    @property
    def remaining(self) -> float:
        """Seconds until the deadline, which may be infinite."""
        attempt = self._attempt
        if attempt.agent is None:
            return attempt.seconds
        return max(0.0, attempt.machine.deadline - attempt.clock.now())

    @property
    def outcome(self) -> Outcome | None:
        """`None` until the run has ended. A late result shows in the outcomes that are read after it."""
        with self._attempt.lock:
            return self._attempt.outcome() if self._attempt.ended.done else None

    @property
    def waiting(self) -> tuple[Question, ...]:
        """The steps that await an answer, here and in its children."""
        with self._attempt.lock:
            return tuple([step.question for step in self._questions() if step.question is not None])

    @property
    def restored(self) -> Any:
        """The last checkpoint of a resumed run, as plain JSON data. `None` if there is none."""
        session = self._attempt.session
        return None if session is None or session.restored is None else json.loads(session.restored)

    def restored_as[T](self, declared: type[T]) -> T | None:
        """The last checkpoint, as a dataclass, attrs class, pydantic model or container of them."""
        data = self.restored
        return None if data is None else from_data(data, declared)

    # Running it

    @overload
    async def execute[**P, T](self, agent: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    @overload
    async def execute[**P, T](self, agent: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    async def execute(self, agent: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Runs the agent, async or sync. Returns its value, raises its error, or raises `RunStopped`."""
        backend = async_backend()
        self._attempt.start(_call_of(agent, args, kwargs), backend)
        return await await_result(self._attempt, backend)

    @overload
    def execute_sync[**P, T](self, agent: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    @overload
    def execute_sync[**P, T](self, agent: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    def execute_sync(self, agent: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Like `execute`, and runs the agent on this thread. An async agent gets an asyncio loop of its own."""
        return execute_on_this_thread(self._attempt, _call_of(agent, args, kwargs))

    def bind[F: Callable[..., Any]](self, function: F) -> F:
        """`function` as a part of this run, so that it may call steps from any thread."""
        return cast(F, bound_to(self._attempt, function))

    async def wait(self) -> Outcome:
        """The outcome, once there is one. It never raises for a stop."""
        attempt = self._attempt
        await async_backend().wait(attempt.ended)
        with attempt.lock:
            return attempt.outcome()

    async def events(self) -> AsyncIterator[Record]:
        """Each row that the run and its children take, from the start as far as it is buffered, until the end."""
        attempt, backend, position = self._attempt, async_backend(), 0
        while True:
            with attempt.lock:
                records, position = attempt.journal.since(position, attempt), len(attempt.journal)
                ended, change = attempt.ended.done, attempt.lock.next_change()
            for record in records:
                yield record
            if ended:
                return
            await backend.wait(change)

    def observe(self, observer: Listener) -> None:
        """Tells `observer` about this run from now on, and about the children that it makes."""
        with self._attempt.lock:
            self._attempt.observe(observer)

    def on_dispose[Cleanup: Callable[[], object]](self, cleanup: Cleanup) -> Cleanup:
        """Has `cleanup`, async or sync, called once as the run closes. The last to be added is the first."""
        if not callable(cleanup):
            raise TypeError(f"Give on_dispose a function to call, such as client.aclose, not {cleanup!r}.")
        with self._attempt.lock:
            self._attempt.cleanups.add(cleanup)
        return cleanup

    # Stopping it

    def cancel(self, cause: Any = None, *, resumable: bool = False) -> None:
        """A hard stop. It is safe from any thread or signal handler, at any time, and more than once."""
        self._attempt.lock.post(partial(self._attempt.cancel, cause, resumable))

    def stop(self, value: Any = NO_VALUE) -> None:
        """A graceful stop, as safe as `cancel`. `execute` returns `value`, by default that of the calling step."""
        attempt, caller = self._attempt, current_task()
        steps = (task for task in (caller.lineage() if caller else ()) if isinstance(task, Step))
        attempt.lock.post(partial(attempt.stop, value, next((s for s in steps if s.attempt is attempt), None)))

    def pause(self) -> None:
        """A graceful stop, as safe as `cancel`, after which the run can be resumed. A child pauses its root."""
        root = self._attempt.root
        root.lock.post(partial(root.stop_gracefully, "pause"))

    # Steering it

    def answer(self, step_id: str, value: Any) -> bool:
        """Replies to a step that awaits input. `False` if it no longer does, and then nothing runs.

        With a store, this blocks until the answer is stored, since one from another process may come first.
        """
        with self._attempt.lock:
            self._attempt.notice_deadline()
            step = next((step for step in self._questions() if step.id == step_id), None)
            if step is None or step.question is None:
                return False
            step.question.check(value)
        return self._attempt.ledger().questions.answer(step, value)

    def _questions(self) -> list[Step]:
        attempt = self._attempt
        return [step for step in attempt.steps.root.questions if attempt in step.attempt.self_and_ancestors]

    def fire(self, trigger: Name, facts: Any = None, /, **named_facts: Any) -> str:
        """Moves `phase`, waits until that is stored, and returns the new one. Guards read the facts as attributes."""
        if facts is not None and named_facts:
            raise TypeError("Give fire its facts as one object or by name, not both.")
        task = current_task()
        by = Actor.AGENT if task and self._attempt in task.attempt.self_and_ancestors else Actor.CALLER
        return drive(
            self._fire(trigger, SimpleNamespace(**named_facts) if facts is None else facts, by, sync_backend())
        )

    async def choose(self, trigger: Name) -> str:
        """Fires one of `offer.triggers` for the model. Give the model what this returns, or its `ToolNotAllowed`."""
        return await self._choose(trigger, async_backend())

    def choose_sync(self, trigger: Name) -> str:
        return drive(self._choose(trigger, sync_backend()))

    async def _choose(self, trigger: Name, backend: Backend) -> str:
        try:
            return f"The phase is now {await self._fire(trigger, {}, Actor.MODEL, backend)}."
        except TransitionRefused as refusal:
            # The refusal's own words name triggers that are not for the model to know of.
            raise ToolNotAllowed(f"{name_of(trigger)} is not possible now, in the phase {self.phase!r}.") from refusal

    async def _fire(self, trigger: Name, facts: Any, by: Actor, backend: Backend) -> str:
        if (phases := self._attempt.phases) is None:
            raise TransitionRefused(f"Run {self.id} has no phases to move. Make it with Run(phases=...).")
        return await phases.fire(name_of(trigger), facts, by, backend)

    async def checkpoint(self, value: Any) -> None:
        """Stores `value` for a resume, and that the agent has kept the results of the writes that it has got."""
        await self._checkpoint(value, async_backend())

    def checkpoint_sync(self, value: Any) -> None:
        drive(self._checkpoint(value, sync_backend()))

    async def _checkpoint(self, value: Any, backend: Backend) -> None:
        attempt, done, results = self._attempt, Signal(), []
        if attempt.parent is not None or attempt.agent is None:
            raise RuntimeError("Only a root run has checkpoints, and only once it has started.")
        try:
            serialised = dumps(value)
        except (TypeError, ValueError) as error:
            raise type(error)(f"This checkpoint can't be stored: {error}.") from None

        def then(saved: bool | None, error: Exception | None) -> None:
            results.append(saved)
            if saved and attempt.phases is not None:
                attempt.phases.checkpointed(serialised)
            if saved:
                tell(attempt.observers, "checkpointed", self)
            if error is not None:
                attempt.fail(error)
            done.set()

        with attempt.lock:
            if attempt.ended.done:
                then(None, None)
            else:
                ledger = attempt.ledger()
                kept, learned = ledger.take_for_checkpoint(current_task())
                ledger.session.checkpoint(serialised, kept, learned, ledger.questions.take_for_checkpoint(), then)
        await backend.wait(done)
        if not any(results):
            await refuse(current_task() or attempt.agent, attempt.steps, backend)


def _parents_task() -> DetachedTask | None:
    """What a new run is the child of.

    A worker task that began inside a run is part of none once that run has ended, and so has the call that started the
    worker. Until then it may be the fan-out of abandoned code, which must not get round the stop.
    """
    caller, starter = current_task(), CURRENT.get()
    if caller is None or (caller.attempt.ended.done and isinstance(starter, DetachedTask) and not starter.running):
        return None
    if len(caller.attempt.self_and_ancestors) >= _DEEPEST:
        raise RecursionError(f"Runs may be nested {_DEEPEST} deep. See why this agent keeps starting another.")
    return caller


def _call_of(agent: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> partial[Any]:
    if not callable(agent):
        raise TypeError(f"Give execute the agent and its arguments, as in execute(agent, x), not {agent!r}.")
    return partial(agent, *args, **kwargs)


def _first_phase(phases: Definition, phase: Name | None) -> str | None:
    if phase is not None and name_of(phase) not in phases.states:
        raise ValueError(f"Machine {phases.name!r} has no phase {phase!r}.{nearest(phase, phases.states)}")
    return None if phase is None else str(name_of(phase))


def _event(signal: Any) -> Event:
    if isinstance(signal, type) or not callable(getattr(signal, "is_set", None)):
        raise TypeError(f"signal must be an Event of threading, asyncio, trio or anyio, not {signal!r}.")
    return cast(Event, signal)


def _instance[T](name: str, value: Any, expected: type[T]) -> T:
    if not isinstance(value, expected):
        raise TypeError(f"{name} must be a fsm.{expected.__name__}, not {value!r}.")
    return value
