"""One tool call of the model, run as a step."""

import sys
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, Unpack

from agentfsm import Effect, StepError, StepStatus
from agentfsm.extension import RunControl, ToolCall, signature_of
from agentfsm.integrations.core.history import Asked, History, holds_result, mark_of, results_in
from agentfsm.integrations.core.policy import Annotations, Policy
from agentfsm.integrations.core.results import NEVER_STARTED, Result, result_of

_INVOKE: ContextVar[Callable[[], Any]] = ContextVar("agentfsm.invoke")
"""Reaches the step through its context, so that it is no part of what tells one call from another."""


class Tool(Annotations, total=False):
    """What the framework knows about a tool."""

    function: Callable[..., Any] | None
    """The user's own function, which may be decorated already."""
    origin: str
    """What names its server, if it is remote. It must be the same in another process."""


class Call:
    """One try at a call. `reply` is any object that the calls of one model reply share.

    Give `name` if the tool that runs is declared under another name than the history has, as after a person's edit.
    """

    def __init__(
        self, policy: Policy, asked: Asked, history: History = tuple, *, name: str | None = None, reply: object = None
    ) -> None:
        self.id, self.name, self.asked = asked.id, name or asked.name, asked
        self.control = RunControl(policy.run())
        self._policy = policy
        self._is_declared = True
        self._handling: BaseException | None = None
        self._history = history
        self._results: Counter[str] | None = None
        self._tool_call = ToolCall(
            asked.id,
            reply=reply,
            turned_down=lambda error: policy.turns_down(self.name, error, self._is_declared, self._handling),
            mark=partial(mark_of, asked, history),
            answered=self._has_result_of,
        )

    def _has_result_of(self, effect: Effect) -> bool:
        if self._results is None:  # It is read once, since one call may be asked about many lost writes.
            self._results = results_in(self._history)
        return holds_result(self._results, effect.call_mark)

    @contextmanager
    def serving(self, function: Callable[..., Any] | None = None) -> Iterator[None]:
        """The steps that are called in this block are this call's.

        `function` is the tool as the user gave it. Without it, a step is taken to be one that the user has declared.
        """
        self._is_declared = function is None or self._policy.is_declared(self.name, function)
        self._handling = sys.exception()
        with self._tool_call.serving():
            yield

    async def run(
        self, invoke: Callable[[], Awaitable[Any]], arguments: Mapping[str, Any], **tool: Unpack[Tool]
    ) -> Any:
        """Awaits `invoke`, the framework's way to call the tool.

        `arguments` tell this call from others, and are what a `subject`, `details` or `approve` may name.
        """
        with self._step(_invoke, invoke, arguments, tool) as step:
            return await step()

    def run_sync(self, invoke: Callable[[], Any], arguments: Mapping[str, Any], **tool: Unpack[Tool]) -> Any:
        with self._step(_invoke_sync, invoke, arguments, tool) as step:
            return step()

    @contextmanager
    def _step(
        self, function: Callable[..., Any], invoke: Callable[[], Any], arguments: Mapping[str, Any], tool: Tool
    ) -> Iterator[Callable[[], Any]]:
        own, before, has_rules = tool.get("function"), len(self._tool_call.steps), self._policy.has_rules(self.name)
        invoking = _INVOKE.set(invoke)
        try:
            with self.serving(own or function):
                if self._policy.is_step(self.name, own):
                    yield invoke
                    return
                step = self._policy.step_for_a_call(self.name, function, **tool)
                yield partial(step, **{**(_defaults(own) if own and has_rules else {}), **arguments})
        except TypeError as error:
            if len(self._tool_call.steps) > before or not has_rules:
                raise
            raise StepError(f"{self.name} was not called, as its arguments don't fit: {error}") from error
        finally:
            _INVOKE.reset(invoking)

    @property
    def is_over(self) -> bool:
        """It has taken a step, and has none open."""
        steps = self._tool_call.steps
        return bool(steps) and all(step.closed for step in steps)

    @property
    def awaits_resume(self) -> bool:
        """A pause has ended its wait for an answer, and its question is in the store."""
        paused = self.control.stop_reason == "pause" and self.control.store.keeps_runs
        return paused and any(
            step.last_question is not None and step.status is StepStatus.CANCELLED for step in self._tool_call.steps
        )

    async def settle(self) -> None:
        """Waits for its writes, which go on when their caller leaves."""
        await self._tool_call.settle()

    def leave(self) -> None:
        """The framework has given up on it. It starts nothing more, and the model may never get its result."""
        self._tool_call.leave()

    def result(self) -> Result:
        """The truth about a call that gave the framework no result. To keep it true, the call then starts nothing."""
        self.leave()
        with self.control.lock:
            # A retry that the stop has refused says less than the try before it.
            results = (result_of(step) for step in reversed(self._tool_call.steps))
            return next((result for result in results if result is not NEVER_STARTED), NEVER_STARTED)


async def _invoke(**_: Any) -> Any:
    return await _INVOKE.get()()


def _invoke_sync(**_: Any) -> Any:
    return _INVOKE.get()()


def _defaults(function: Callable[..., Any]) -> dict[str, Any]:
    return {p.name: p.default for p in signature_of(function).parameters.values() if p.default is not p.empty}
