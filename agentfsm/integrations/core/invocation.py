"""One call of a framework's agent: the tool calls that it has begun, and what a stop leaves of them."""

import asyncio
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakKeyDictionary

from agentfsm import Run, StepStatus, ToolNotAllowed
from agentfsm.extension import RunControl, StepView, active_step
from agentfsm.integrations.core.calls import Call
from agentfsm.integrations.core.history import Asked, History
from agentfsm.integrations.core.policy import Policy
from agentfsm.integrations.core.results import CUT_OFF, MAY_HAVE_HAPPENED, NEVER_STARTED, UNCHECKED, Result

_HISTORY = "outcome.history"

_CLAIMS: WeakKeyDictionary[Run, dict[Hashable, object]] = WeakKeyDictionary()
"""Each run's histories, with the token of the invocation that has last begun on each."""


class Invocation:
    """Make it in a run. `trigger_for` gives the stop that one of the framework's own errors stands for, if any.

    It is `nested` if another agent has called it, as it always is inside a step. Its history is then not the outcome's.
    """

    def __init__(
        self, policy: Policy, trigger_for: Callable[[BaseException], str | None], *, nested: bool = False
    ) -> None:
        self.policy = policy
        self.run = policy.run()
        self._is_nested = nested or active_step() is not None
        self._token = object()
        self._control = RunControl(self.run)
        self._control.translate_errors(trigger_for)
        self._calls: list[Call] = []
        self._tries: dict[str | None, list[Call]] = {}
        """The calls of the latest reply, by id. A framework may try each of them more than once."""
        self._choices: dict[str | None, Result] = {}
        self._checked: set[Call] = set()
        self._reply = object()
        self._model_step: StepView | None = None
        self.start()

    @property
    def is_stopping(self) -> bool:
        return self._control.stop_reason not in (None, "finish")

    def listen(self) -> None:
        """Call it inside each model step."""
        self._model_step = active_step()

    def next_reply(self) -> None:
        """In place of `listen`, where replies come one at a time. The calls so far no longer answer to their ids."""
        self.listen()
        self._tries, self._choices, self._reply = {}, {}, object()

    def forget(self, id: str | None) -> None:
        """Where replies may overlap: a new one has used this id again."""
        self._tries.pop(id, None)
        self._choices.pop(id, None)

    def begin(
        self,
        asked: Asked,
        history: History,
        *,
        name: str | None = None,
        checked: bool = False,
        reply: object = None,
        policy: Policy | None = None,
    ) -> Call:
        """`checked` says that a hook or a guardrail may change the result before it reaches the history.

        Give `reply` where replies may overlap, and `policy` for an agent that has a guard of its own.
        """
        tries = self._tries.setdefault(asked.id, [])
        for earlier in tries:
            if earlier.asked == asked and earlier.is_over:  # The framework has dropped what that try gave it.
                earlier.leave()
        call = Call(policy or self.policy, asked, history, name=name, reply=self._reply if reply is None else reply)
        tries.append(call)
        if checked:
            self._checked.add(call)
        self._calls.append(call)
        return call

    @property
    def triggers(self) -> tuple[str, ...]:
        """All that the model may fire, in any phase. A call of one goes to `choose`, and is no step."""
        return self._control.model_triggers

    async def choose(self, id: str | None, trigger: str) -> Result:
        with self._choosing(id):
            self._choices[id] = Result(await self.run.choose(trigger))
        return self._choices[id]

    def choose_sync(self, id: str | None, trigger: str) -> Result:
        with self._choosing(id):
            self._choices[id] = Result(self.run.choose_sync(trigger))
        return self._choices[id]

    @contextmanager
    def _choosing(self, id: str | None) -> Iterator[None]:
        self._choices[id] = MAY_HAVE_HAPPENED  # A stop may come while the move is being stored.
        try:
            yield
        except ToolNotAllowed as error:
            self._choices[id] = Result.of_error(error)

    def has_begun(self, id: str | None) -> bool:
        return id in self._tries or id in self._choices

    def result(self, id: str | None) -> Result:
        """The truth about a call of the latest reply. A result is withheld if a hook has yet to check it."""
        results = [(call.result(), call) for call in self._tries.get(id, ())]
        for result, call in reversed(results):
            if result is not NEVER_STARTED:
                return UNCHECKED if call in self._checked and not result.is_error else result
        return self._choices.get(id, NEVER_STARTED)

    def cut_off_text(self, step: StepView | None = None) -> str | None:
        """What a model call, by default the latest, has streamed without reaching its end, with a mark that says so.

        There is none if the agent itself has cancelled the call, as for a guardrail.
        """
        if (step := step or self._model_step) is None:
            return None
        with self._control.lock:
            record = step.record()
        is_withdrawn = record.status is StepStatus.CANCELLED and not self.is_stopping
        return record.text + CUT_OFF if record.text and record.incomplete and not is_withdrawn else None

    def fail(self) -> None:
        """It has raised, so its caller may try again with a history that lacks its results."""
        for call in self._calls:
            call.leave()

    @contextmanager
    def noticing_a_cancel(self) -> Iterator[None]:
        """For a framework that doesn't say when its caller gives up. The cancel may be for only a part of it, so the
        calls that are still open go on.
        """
        try:
            yield
        except asyncio.CancelledError:
            for call in self._calls:
                if call.is_over:
                    call.leave()
            raise

    async def settle(self, task: asyncio.Task[Any] | None = None) -> None:
        """Waits for its writes, and for a task of the framework's, for as long as a stop would."""
        with suppress(TimeoutError):
            async with asyncio.timeout(self._control.grace / 2):
                for call in [call for tries in self._tries.values() for call in tries]:
                    await call.settle()
                if task is not None:
                    await asyncio.wait([task])

    # Histories. An earlier invocation of the run may be mended late, and must not overwrite a later one's news.

    def start(self) -> None:
        """Call it again if the same object serves the agent's next call."""
        if not self._is_nested:
            self.claim(_HISTORY)
            self._control.keep_history(None)

    def keep_history(self, messages: list[Any] | None) -> None:
        """For the outcome."""
        if self.holds(_HISTORY):
            self._control.keep_history(messages)

    def claim(self, history: Hashable) -> None:
        _CLAIMS.setdefault(self.run, {})[history] = self._token

    def holds(self, history: Hashable) -> bool:
        return _CLAIMS.get(self.run, {}).get(history) is self._token
