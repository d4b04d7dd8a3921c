"""What an integration, a host or an observer needs beyond the public names."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from agentfsm.machine.effects import Effect
from agentfsm.machine.step import StepKind
from agentfsm.runtime import step as _step
from agentfsm.runtime.agent import Agent
from agentfsm.runtime.arguments import digest
from agentfsm.runtime.calls import caller_of
from agentfsm.runtime.decorators import ModelOptions, ReadOptions, WriteOptions, as_step, spec_of
from agentfsm.runtime.errors import STOPPED_IN, Refused
from agentfsm.runtime.gate import Signal
from agentfsm.runtime.hosts import THREAD, drive
from agentfsm.runtime.hosts import Host as Backend
from agentfsm.runtime.hosts import async_host as async_backend
from agentfsm.runtime.hosts import running_loop as running_backend
from agentfsm.runtime.hosts import sync_host as sync_backend
from agentfsm.runtime.limits import NO_USAGE
from agentfsm.runtime.review import checked_store
from agentfsm.runtime.run import Limits, Run
from agentfsm.runtime.spec import function_name, identity_of, is_async, specify, yields
from agentfsm.runtime.spec import text as checked_text
from agentfsm.runtime.step import Step as StepView
from agentfsm.runtime.supervisor import SHUTDOWN as SHUTTING_DOWN
from agentfsm.runtime.supervisor import SUPERSEDED, Conflict
from agentfsm.runtime.threads import in_thread
from agentfsm.runtime.work import current_work
from agentfsm.store.protocol import Transaction

__all__ = [
    "NO_USAGE",
    "SHUTTING_DOWN",
    "STOPPED_IN",
    "SUPERSEDED",
    "THREAD",
    "Backend",
    "Conflict",
    "Limits",
    "ModelOptions",
    "ReadOptions",
    "RunControl",
    "Signal",
    "StepKind",
    "StepView",
    "ToolCall",
    "WriteOptions",
    "active_run",
    "active_step",
    "async_backend",
    "checked_store",
    "checked_text",
    "context_object",
    "declaration_of",
    "digest",
    "drive",
    "function_name",
    "hearing",
    "in_thread",
    "is_async",
    "is_unguarded",
    "make_step",
    "running_backend",
    "sync_backend",
    "yields",
]


def active_run() -> Run | None:
    """The run that the calling code is part of."""
    work = current_work()
    return None if work is None else work.execution.run


def active_step() -> StepView | None:
    """The step that the calling code is part of."""
    work = current_work()
    return work if isinstance(work, StepView) else None


def is_unguarded() -> bool:
    """Whether the calling code is inside `with fsm.unguarded()`, where a guard must be a plain call."""
    return False


def make_step(
    kind: StepKind,
    function: Callable[..., Any],
    options: Mapping[str, Any],
    *,
    stands_for: Callable[..., Any] | None = None,
    origin: str = "",
    hint: str | None = None,
) -> Callable[..., Any]:
    """`function` as a step, with the options of `fsm.model`, `fsm.read` or `fsm.write`.

    If `function` only forwards to the user's tool, give that as `stands_for`: its name, its `self` and its closure
    tell its writes from another function's. `origin` does the same for a remote tool, such as its server's address.
    The outcome adds `hint` if the write is left uncertain.
    """
    targets = (origin, *(getattr(stands_for, "__closure__", None) or ())) if stands_for or origin else ()
    own = function if not targets or kind is not StepKind.WRITE else _targeted(function, targets)
    spec = specify(kind, own, {"name": function_name(function), **options})
    spec.identity, spec.hint = identity_of(stands_for or function), hint
    return as_step(spec)


def _targeted(function: Callable[..., Any], targets: tuple[Any, ...]) -> Callable[..., Any]:
    async def awaited(*_: Any, **kwargs: Any) -> Any:
        return await function(**kwargs)

    return partial(awaited if is_async(function) else lambda *_, **kwargs: function(**kwargs), *targets)


def declaration_of(function: object) -> tuple[StepKind, str] | None:
    """The kind and name that a function, or one that it wraps, was decorated with."""
    spec = spec_of(function)
    return None if spec is None else (spec.kind, spec.name)


def context_object(cls: type, data: Callable[[Any], object]) -> None:
    """Declares a class that a framework injects into tools. Of its instances, only `data(instance)` tells one call
    from another, and they are no part of a call's arguments. A `subject` or `details` may still name them.
    """


def hearing() -> Callable[[str], None]:
    """For a model step that reads its own stream. Call this in the step, and what it returns with each chunk's text."""
    step = active_step()
    assert step is not None

    def hear(text: str) -> None:
        with step.execution.gate:
            if step.interrupted:  # No cancel reaches a thread, and `asyncio.wait_for` can swallow one.
                raise Refused
            step.heard(text)

    return hear


class ToolCall:
    """One try at one call that a model has made. Make it in a run, and call the tool inside `serving`.

    - `reply` is any object that the calls of one model reply share. The same call twice in it is a twin.
    - `turned_down(error)` says whether an error of the tool shows that it applied nothing.
    - `mark()` gives text by which the call is found in a history. It is stored as the write's `effect.call_mark`.
    - `answered(effect)` says whether this call's history holds that write's result. It is called on any thread.
    """

    def __init__(
        self,
        id: str | None = None,
        *,
        reply: object = None,
        turned_down: Callable[[BaseException], bool] | None = None,
        mark: Callable[[], str | None] | None = None,
        answered: Callable[[Effect], bool] | None = None,
    ) -> None:
        check = type("Check", (type,), {"__instancecheck__": lambda _, error: bool(turned_down and turned_down(error))})
        self.id = id
        self._call = _step.ToolCall(caller_of("A tool"), id, answered, (check("TurnedDown", (Exception,), {}),))

    @contextmanager
    def serving(self) -> Iterator[None]:
        """The steps that are called in this block are this call's."""
        token = _step.TOOL_CALL.set(self._call)
        try:
            yield
        finally:
            _step.TOOL_CALL.reset(token)

    @property
    def steps(self) -> tuple[StepView, ...]:
        return tuple(self._call.steps)

    def leave(self) -> None:
        """The framework has given up on the call, or its invocation has raised. The call starts nothing more, and
        the results of its writes are lost for later calls whose history doesn't hold them.
        """
        with self._call.caller.execution.gate:
            self._call.left = True
            for step in self._call.steps:
                if not step.closed:
                    step.orphan()

    async def settle(self) -> None:
        """Waits for its writes, which go on when their caller leaves."""
        for step in self._call.steps:
            while step.began_write or step.kind is StepKind.WRITE:
                with step.execution.gate:
                    if step.closed and not step.nested:
                        break
                    change = step.execution.gate.next_change()
                await async_backend().wait(change)


class RunControl:
    """What a host may know of a run, and do to it, beyond what its user may."""

    def __init__(self, run: Run) -> None:
        self._attempt = run._execution

    @property
    def parent(self) -> Run | None:
        parent = self._attempt.parent
        return None if parent is None else parent.run

    @property
    def agent_name(self) -> str:
        agent: Agent | None = self._attempt.agent
        return "" if agent is None else agent.name

    @property
    def grace(self) -> float:
        return self._attempt.grace

    @property
    def stop_reason(self) -> str | None:
        return self._attempt.machine.stop_reason

    @property
    def lock(self) -> AbstractContextManager[None]:
        """The lock that observers are called under. Nothing about the run changes inside, so never wait there."""
        return self._attempt.gate

    def translate_errors(self, trigger_for: Callable[[BaseException], str | None]) -> None:
        """If the agent raises an error for which this returns a stop's trigger, the run ends with that reason."""
        self._attempt.stop_for = trigger_for

    def loop_for(self, caller: Backend) -> Backend:
        """Where to run async code for a caller, which may be sync."""
        attempt = self._attempt
        with attempt.gate:
            return caller if caller.is_loop else attempt.spare_loop() if caller.blocks_a_loop else attempt.loop()

    def threads(self) -> Backend:
        """Where to run the user's sync code. These threads serve no other run."""
        return THREAD

    def store_answer(self, keep: Callable[[Transaction, Any], None]) -> None:
        """If the run completes, `keep` is given its answer inside the commit that stores its end."""
        attempt = self._attempt

        def with_ending(tx: Transaction) -> None:
            if attempt.machine.state == "completed" and attempt.agent is not None:
                keep(tx, attempt.agent.answer())

        attempt.keep().with_ending = with_ending
