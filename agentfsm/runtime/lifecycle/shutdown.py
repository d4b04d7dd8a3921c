"""Takes a run from `stopping` or `closing` to its end within `grace`, by the rows of `SHUTDOWN`.

Each stage's work is its entry action. Timers move it on, so the bound needs no event loop and nobody's cooperation.

Methods are called under the run's lock.
"""

from collections.abc import Callable
from typing import Any, ClassVar, Protocol

from agentfsm.concurrency.clock import Timer
from agentfsm.concurrency.lock import Signal
from agentfsm.machine.engine import Machine
from agentfsm.machine.shutdown import SHARE_OF_GRACE, SHUTDOWN, TIME_UP, ShutdownStage
from agentfsm.runtime.base.task import Errand
from agentfsm.runtime.lifecycle.agent import Agent
from agentfsm.runtime.lifecycle.cleanups import Cleanups
from agentfsm.runtime.steps.register import StepRegister
from agentfsm.runtime.writes.sent import SentWrite

_WRITES_SHARE = SHARE_OF_GRACE[ShutdownStage.FINISHING_STEPS]
_CHILD_PACE = 0.55
"""After the writes' share, a child moves this much faster, and so has ended before its parent abandons anything."""


class Ending(Protocol):
    """What the shutdown asks of the attempt that it ends."""

    def stop_children(self) -> None: ...

    def abandon_children(self) -> None: ...

    def settle(self, then: Callable[[], None]) -> None: ...

    def end(self) -> None: ...


class Shutdown(Machine):
    __slots__ = ("_agent", "_attempt", "_began", "_cleanups", "_ending", "_steps", "_timer", "unwinding")
    state_type = ShutdownStage

    def __init__(self, ending: Ending, steps: StepRegister, agent: Agent, cleanups: Cleanups) -> None:
        Machine.__init__(self, SHUTDOWN)
        self._ending, self._steps, self._agent, self._cleanups = ending, steps, agent, cleanups
        self._attempt = steps.attempt
        self._began = steps.attempt.clock.now()
        self._timer: Timer | None = None
        self.unwinding = Signal()

    # The facts that its guards read

    @property
    def steps_in_the_way(self) -> bool:
        # A second cancel, the agent's, would abort the `finally` of a step that is unwinding in the same task.
        return bool(self._steps.writes) or any(
            step.in_callers_task and step.backend is not None and step.backend.is_loop for step in self._steps.open
        )

    @property
    def quiet(self) -> bool:
        return not (self._agent.active or self._steps.open or self._steps.children)

    @property
    def cleanups_left(self) -> bool:
        return bool(self._cleanups)

    # Time

    def _end_of(self, stage: ShutdownStage) -> float:
        pace = _CHILD_PACE ** (len(self._attempt.self_and_ancestors) - 1)
        return self._began + self._attempt.grace * (_WRITES_SHARE + (SHARE_OF_GRACE[stage] - _WRITES_SHARE) * pace)

    def _at(self, when: float | None, action: Callable[[], object] | None = None) -> None:
        """Sets the one timer, which by default ends the stage."""

        def ring() -> None:
            if self._timer is timer:
                action() if action else self.attempt(TIME_UP[self.state])

        if self._timer is not None:
            self._timer.cancel()
        timer = self._timer = None if when is None else self._attempt.call_at(when, ring)

    # Entry actions

    def _writes(self) -> list[SentWrite]:
        return [step for step in self._steps.open if isinstance(step, SentWrite)]

    def _tell_steps(self) -> None:
        self._ending.stop_children()  # First, or a child inside a step would only learn that its caller has left.
        for step in list(self._steps.open):
            step.halt()
        self.attempt("told")

    def _let_steps_finish(self) -> None:
        self._at(self._end_of(ShutdownStage.FINISHING_STEPS))

    def _cut_off_writes(self) -> None:
        until = self._end_of(ShutdownStage.SETTLING_WRITES)
        self._at(until)
        for write in self._writes():  # Each has half of the stage to unwind, and the rest for its lookup.
            write.cut_off((until - self._end_of(ShutdownStage.FINISHING_STEPS)) / 2)

    def _unwind_agent(self) -> None:
        self._at(self._end_of(ShutdownStage.UNWINDING_AGENT))
        for write in self._writes():
            write.stop_reconciling()
        self._interrupt_agent()
        self.attempt("advance")

    def _interrupt_agent(self) -> None:
        self._agent.interrupt()
        self.unwinding.set()

    def _abandon(self) -> None:
        self._interrupt_agent()
        self._ending.abandon_children()
        for step in list(self._steps.open):
            step.give_up()
        self._agent.abandon()
        self.attempt("abandoned")

    def _clean_up(self) -> None:
        self._attempt.fire("quiesced")
        self.unwinding.set()
        if not self._cleanups:
            self.attempt("cleaned")
            return
        now = self._attempt.clock.now()
        # Half of what is left, so that a cleanup that hangs leaves time for the rest.
        share = max(0.0, self._end_of(ShutdownStage.CLEANING_UP) - now) / (2 if len(self._cleanups) > 1 else 1)
        errand, over = self._cleanups.start_next(now + 0.9 * share), Signal()
        # One that has not even begun by then is left to run: cleanups always do.
        self._at(now + share, lambda: errand.abandon() if errand.running else over.set())
        errand.reply.then(over.set)
        over.then(lambda: self._cleaned(errand))

    def _cleaned(self, errand: Errand) -> None:
        if errand.interrupted:
            self._attempt.warn(f"the cleanup {errand.name} ran out of time.")
        elif errand.error is not None:
            self._attempt.warn(f"the cleanup {errand.name} failed with {type(errand.error).__name__}.")
        self.attempt("cleaned")

    def _store(self) -> None:
        self.unwinding.set()
        self._cleanups.run_later_ones_at_once()
        self._ending.settle(self._stored)
        if self.state is ShutdownStage.STORING:
            attempt = self._attempt
            self._at(max(self._end_of(ShutdownStage.STORING), attempt.clock.now() + attempt.grace / 50))

    def _stored(self) -> None:
        if self.attempt("stored") is None:  # The last commit has landed after the run gave up on it.
            self._attempt.revise_outcome()

    def _end(self) -> None:
        self._at(None)
        self._ending.end()

    entry_actions: ClassVar[dict[str, Any]] = {
        ShutdownStage.TELLING_STEPS: _tell_steps,
        ShutdownStage.FINISHING_STEPS: _let_steps_finish,
        ShutdownStage.SETTLING_WRITES: _cut_off_writes,
        ShutdownStage.UNWINDING_AGENT: _unwind_agent,
        ShutdownStage.ABANDONING: _abandon,
        ShutdownStage.CLEANING_UP: _clean_up,
        ShutdownStage.STORING: _store,
        ShutdownStage.ENDED: _end,
    }
