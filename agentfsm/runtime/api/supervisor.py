"""Many runs in one process. In a conversation, a run starts only when those before it have ended.

A run waits in two lines: this process's, and with a store the one that all processes share (`store.turns`). Runs are
started one at a time, so that both lines have them in the same order.
"""

import os
import signal
import threading
import traceback
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from types import FrameType
from typing import Any, Self, get_args

from agentfsm.concurrency.backends import Backend, async_backend
from agentfsm.concurrency.clock import SYSTEM_CLOCK
from agentfsm.concurrency.lock import RunLock, Signal
from agentfsm.machine.records import Outcome
from agentfsm.machine.run import ENDS
from agentfsm.machine.signatures import signature_of
from agentfsm.runtime.api.run import Run
from agentfsm.runtime.api.turn import Turn
from agentfsm.runtime.base.errors import RunStopped
from agentfsm.runtime.base.functions import function_name, yields
from agentfsm.runtime.base.limits import count
from agentfsm.runtime.lifecycle.execution import result_of
from agentfsm.runtime.persistence.session import SUPERSEDED
from agentfsm.store.operations import RunExists
from agentfsm.store.turns import HALTED, Conflict, Policy, Rival

SHUTTING_DOWN = "shutdown"
_WAKE_EVERY = 0.1


class SupervisorClosed(RuntimeError):
    """The supervisor has closed, or begun to, and starts no more runs."""


def _check_call(agent: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """In the background these errors would be logged without their text, after the run had replaced another."""
    if yields(agent):
        raise TypeError(f"The agent {function_name(agent)} yields. Give a function that does its work and returns.")
    try:
        signature_of(agent, follow_wrapped=False).bind(*args, **kwargs)
    except TypeError as error:
        given = ", ".join([*(type(value).__name__ for value in args), *(f"{name}=" for name in kwargs)])
        raise TypeError(f"The agent can't be called as {function_name(agent)}({given}): {error}.") from None


def _as_rival(run: Run) -> Rival:
    return Rival(run.id, awaits_answer=bool(run.waiting), stopping=run.state in HALTED)


def _key(name: str, value: object) -> str:
    """Any other kind of value would find nothing, and so a cancel would silently stop nothing."""
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, as in run.{name}, not a {type(value).__name__}.")
    return value


class Supervisor:
    """Runs agents in the background of an `async with` block. Its plain methods are safe from any thread.

    It remembers the last `keep` runs that have ended. On the main thread, each of `signals` closes it and then does
    what it did before: a server waits for its open responses first, and would close it too late.
    """

    def __init__(
        self,
        *,
        keep: int = 256,
        signals: Iterable[int] = (signal.SIGTERM, signal.SIGINT),
        supersede_waiting: bool = True,
    ) -> None:
        self._supersede_waiting = supersede_waiting
        self._starting = threading.RLock()
        self._keep = count("keep", keep)
        self._signals = tuple(signals)
        self._handlers: dict[int, tuple[Any, Any]] = {}
        self._lock = RunLock()
        self._backend: Backend | None = None
        self._runs: dict[str, Run] = {}
        self._open: dict[Run, Turn] = {}
        self._lines: dict[str, list[Run]] = {}
        self._ended: deque[Run] = deque()
        self._at_close: list[Run] | None = None
        self._closed = Signal()

    async def __aenter__(self) -> Self:
        if self._backend is not None and not self._closed.done:
            raise RuntimeError("This supervisor is open already. Enter it once, as in the application's lifespan.")
        self._backend, self._at_close, self._closed = async_backend(), None, Signal()
        if threading.current_thread() is threading.main_thread():
            for number in self._signals:
                if (before := signal.getsignal(number)) not in (None, signal.SIG_IGN):
                    self._handlers[number] = ours, _ = partial(self._on_signal, before), before
                    signal.signal(number, ours)
            self._keep_awake(self._backend, self._closed)
        return self

    def _keep_awake(self, backend: Backend, closed: Signal) -> None:
        """A signal that lands on another thread, or just as the loop goes to sleep, is not handled until it wakes."""
        if self._handlers and closed is self._closed:
            backend.wake()
            SYSTEM_CLOCK.call_at(SYSTEM_CLOCK.now() + _WAKE_EVERY, partial(self._keep_awake, backend, closed))

    async def __aexit__(self, *error: object) -> None:
        try:
            await self.aclose()
        finally:
            while self._handlers:
                number, (ours, before) = self._handlers.popitem()
                if signal.getsignal(number) is ours:
                    signal.signal(number, before)

    # Starting

    def start(
        self, run: Run, agent: Callable[..., Any], /, *args: Any, on_conflict: Conflict = "supersede", **kwargs: Any
    ) -> Run:
        """Returns `run` at once. Its deadline counts from when its turn comes.

        Under any policy, it waits for a run that is already stopping, and `supersede_waiting` decides whether it
        replaces one that waits for an answer. With a store, this blocks for one transaction.
        """
        if on_conflict not in get_args(Conflict):
            raise ValueError(f"on_conflict must be one of {get_args(Conflict)}, not {on_conflict!r}.")
        if not isinstance(run, Run) or not callable(agent):
            raise TypeError("Give start a run, the agent and its arguments, as in start(fsm.Run(), agent, x).")
        _check_call(agent, args, kwargs)
        if run._attempt.parent is not None:
            raise ValueError("A run made inside another is its child, and ends with it. Await its `execute` instead.")
        if self._backend is None:
            raise RuntimeError("This supervisor is not open. Start runs inside `async with supervisor:`.")
        policy, turn = Policy(on_conflict, self._supersede_waiting), Turn(run)
        with self._starting:
            self._check_new(run)
            with self._lock:  # Those that have just ended count too, since the store may not know that yet.
                own = {rival.id: rival for rival in self._lines.get(run.conversation or "", ())}
            replaced = policy.replaced([_as_rival(rival) for rival in own.values()])
            turn.join(policy, own)
            with self._lock:
                self._check_new(run)  # A signal may have closed the supervisor meanwhile.
                for rival_id in replaced:
                    own[rival_id].cancel(SUPERSEDED)
                self._enter_line(run, turn)
                self._backend.spawn(partial(self._attend, run, turn, partial(run.execute, agent, *args, **kwargs)))
        return run

    def _check_new(self, run: Run) -> None:
        if self._at_close is not None:
            raise SupervisorClosed("This supervisor has closed, so it starts no more runs.")
        namesake = self._runs.get(run.id)
        if run._attempt.agent is not None or (namesake is not None and namesake.state not in ENDS):
            raise RunExists(f"Run {run.id} has been started already. Make a new Run, or continue with Run.resume.")

    def _enter_line(self, run: Run, turn: Turn) -> None:
        self._runs[run.id], self._open[run] = run, turn
        line = [] if run.conversation is None else self._lines.setdefault(run.conversation, [])
        if not line:
            turn.come_first()
        line.append(run)

    async def _attend(self, run: Run, turn: Turn, execute: Callable[[], Any]) -> None:
        try:
            await turn.wait(async_backend())
        except BaseException:  # The event loop is shutting down.
            run.cancel(SHUTTING_DOWN, resumable=True)
        try:
            await execute()
        except RunStopped:
            pass
        except BaseException as error:
            if run.state == "failed":
                place = traceback.extract_tb(error.__traceback__)[-1]
                run._attempt.warn(f"it failed with {type(error).__name__} at {place.filename}:{place.lineno}.")
        finally:
            with self._lock:
                self._leave_line(run)

    def _leave_line(self, run: Run) -> None:
        del self._open[run]
        if run.conversation is not None:
            line = self._lines[run.conversation]
            line.remove(run)
            if line:
                self._open[line[0]].come_first()
            else:
                del self._lines[run.conversation]
        self._ended.append(run)
        if len(self._ended) > self._keep and self._runs.get((oldest := self._ended.popleft()).id) is oldest:
            del self._runs[oldest.id]
        if self._at_close is not None and not self._open:
            self._closed.set()

    # Finding and stopping

    def get(self, id: str) -> Run | None:
        """A run that is queued, running, or among the last to have ended."""
        return self._runs.get(_key("id", id))

    def active(self, conversation: str | None = None) -> list[Run]:
        """The runs that have not ended, the oldest first: all, or those of one conversation."""
        with self._lock:
            runs = self._open if conversation is None else self._lines.get(_key("conversation", conversation), ())
            return [run for run in runs if run.state not in ENDS]

    def cancel(
        self, id: str | None = None, *, conversation: str | None = None, cause: Any = None, resumable: bool = False
    ) -> list[Run]:
        """Cancels one run, or all of a conversation's, and returns those that had not ended."""
        if (id is None) == (conversation is None):
            raise TypeError("Give cancel either a run's id or conversation=.")
        with self._lock:
            found = self.active(conversation) if id is None else [self.get(id)]
            runs = [run for run in found if run is not None and run.state not in ENDS]
            for run in runs:
                run.cancel(cause, resumable=resumable)
        return runs

    async def result(self, run: Run) -> Any:
        """Waits, then returns or raises as `execute` does. To give up waiting doesn't cancel the run."""
        if not isinstance(run, Run):
            raise TypeError(f"Give result the run, not a {type(run).__name__}. Find it by its id with get.")
        await run.wait()
        return await result_of(run._attempt, async_backend())

    # Closing

    async def aclose(self) -> list[Outcome]:
        """Cancels every run, resumably, and returns their outcomes within the longest `grace`."""
        backend = async_backend()
        with self._lock:
            self._begin_closing()
        try:
            await backend.wait(self._closed)
        except BaseException:
            await backend.outlast(self._closed)
            raise
        return [outcome for run in self._at_close or () if (outcome := run.outcome) is not None]

    def _begin_closing(self) -> None:
        if self._at_close is None:
            self._at_close = self.active()
            for run in self._at_close:
                run.cancel(SHUTTING_DOWN, resumable=True)
            if not self._open:
                self._closed.set()

    def _on_signal(self, before: Any, number: int, frame: FrameType | None) -> None:
        self._lock.post(self._begin_closing)
        if callable(before):
            before(number, frame)
        else:  # It ends the process: once the runs are stored, or at once if it comes again.
            signal.signal(number, before)
            self._closed.then(partial(os.kill, os.getpid(), number))
