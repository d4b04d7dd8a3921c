"""From `stopping` or `closing` to the end, within `grace`. Timers drive it, so it needs nobody's cooperation.

Methods are called inside the gate. Each stage is left as soon as what it waits for has happened.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from agentfsm.machine.text import printable
from agentfsm.runtime.clock import Timer
from agentfsm.runtime.gate import Signal
from agentfsm.runtime.journal import tell, warn
from agentfsm.runtime.spec import function_name
from agentfsm.runtime.work import Errand
from agentfsm.runtime.write import Write

if TYPE_CHECKING:
    from agentfsm.runtime.execution import Execution

# The parts of `grace` by which each thing happens at the latest.
_INTERRUPT_WRITES = 0.5
_INTERRUPT_AGENT = 0.68
_ABANDON = 0.78
_CLEANED_UP = 0.87
_STORED = 0.94

_CHILD_PACE = 0.55
"""After the writes' half, a child moves this much faster, and so has ended before its parent abandons anything."""


class Ending:
    ended_at = 0.0
    _timer: Timer | None = None
    _telling = False
    _closing = False
    _cleaned = False

    def __init__(self, execution: Execution) -> None:
        self._execution = execution
        self._began = execution.clock.now()
        self.unwinding = Signal()
        """Set when the agent is to unwind. Until then that could close a connection that a write is using."""

    def _time(self, part: float) -> float:
        pace = _CHILD_PACE ** (len(self._execution.line) - 1)
        return self._began + self._execution.grace * (_INTERRUPT_WRITES + (part - _INTERRUPT_WRITES) * pace)

    def _at(self, when: float, action: Callable[[], None]) -> None:
        def ring() -> None:
            if self._timer is timer:
                action()

        if self._timer is not None:
            self._timer.cancel()
        timer = self._timer = self._execution.call_at(when, ring)

    # Stopping

    def tell_steps(self) -> None:
        execution = self._execution
        if execution.machine.state == "closing":
            return
        self._telling = True
        for child in execution.children:  # First, or one inside a step would only learn that its caller has left.
            child.inherit_stop()
        for step in list(execution.open):
            step.halt()
        self._telling = False
        if execution.writes:
            self._at(self._time(_INTERRUPT_WRITES), self._interrupt_writes)
        else:
            self._at(self._time(_ABANDON), self._abandon)

    def _writes(self) -> list[Write]:
        return [step for step in self._execution.open if isinstance(step, Write)]

    def _interrupt_writes(self) -> None:
        self._at(self._time(_INTERRUPT_AGENT), self._interrupt_agent)
        for write in self._writes():
            write.cut_off((self._time(_INTERRUPT_AGENT) - self._time(_INTERRUPT_WRITES)) / 2)

    def _interrupt_agent(self) -> None:
        self._at(self._time(_ABANDON), self._abandon)
        for write in self._writes():
            write.stop_reconciling()
        self._unwind()

    def _unwind(self) -> None:
        if not self.unwinding.done and self._execution.agent is not None:
            self._execution.agent.interrupt()
            self.unwinding.set()

    def _abandon(self) -> None:
        execution = self._execution
        self._telling = True
        self._unwind()
        for child in execution.children:
            if child.ending is not None:
                child.ending._abandon()
            execution.child_closed(child)
        for step in list(execution.open):
            step.give_up()
        if execution.agent is not None:
            execution.agent.abandon()
        self._telling = False
        self.advance()

    def advance(self) -> None:
        execution = self._execution
        if self._telling or execution.agent is None:
            return
        if execution.machine.state == "stopping" and not execution.writes:
            self._unwind()
        if execution.machine.state == "stopping" and not execution.agent.active:
            execution.fire("quiesced")
        if execution.machine.state == "closing" and not self._closing:
            self._closing = True
            self.unwinding.set()
            self._clean_up()

    # Closing

    def dispose(self, cleanup: Callable[[], Any]) -> bool:
        """Runs a cleanup that comes too late for its turn."""
        if self._cleaned:
            self._start_cleanup(cleanup, self._execution.clock.now() + self._execution.grace)
        return self._cleaned

    def _start_cleanup(self, cleanup: Callable[[], Any], deadline: float) -> Errand:
        execution = self._execution
        errand = Errand(execution, function_name(cleanup), execution.loop)
        errand.start(partial(cleanup), deadline, None if execution.context is None else execution.context.copy())
        return errand

    def _clean_up(self) -> None:
        execution = self._execution
        if not execution.cleanups:
            return self._settle()
        cleanup, execution.cleanups = execution.cleanups[-1], execution.cleanups[:-1]
        now = execution.clock.now()
        # Half of what is left, so that one that hangs leaves time for the rest.
        share = max(0.0, self._time(_CLEANED_UP) - now) / (2 if execution.cleanups else 1)
        errand = self._start_cleanup(cleanup, now + 0.9 * share)
        over = Signal()
        # One that has not even begun by then is left to run: cleanups always do.
        self._at(now + share, lambda: errand.abandon() if errand.running else over.set())
        errand.done.then(over.set)
        over.then(partial(self._cleanup_ended, errand))
        return None

    def _cleanup_ended(self, errand: Errand) -> None:
        if errand.interrupted:
            warn(self._execution, "the cleanup %s ran out of time.", printable(errand.name))
        elif errand.error is not None:
            warn(self._execution, "the cleanup %s failed with %s.", printable(errand.name), type(errand.error).__name__)
        self._clean_up()

    def _settle(self) -> None:
        execution = self._execution
        self._cleaned = True
        for step in execution.steps:
            if not step.closed:  # It waits to be admitted, and its caller has yet to wake.
                step.skip()
        execution.fire("settle")
        if execution.keeper is None:
            return self._end()
        self._at(max(self._time(_STORED), execution.clock.now() + execution.grace / 50), self._end)
        return execution.keeper.close(self._end)

    def _end(self) -> None:
        execution = self._execution
        if execution.ended.done:
            return execution.revise_outcome()
        self.ended_at = execution.clock.now()
        for timer in (self._timer, execution.deadline_timer):
            if timer is not None:
                timer.cancel()
        if execution.own_loop is not None:
            execution.own_loop.release()
            execution.own_loop = None
        machine = execution.machine
        had_its_chance = machine.stop_reason in ("finish", "stop", "deadline", "budget")
        if not machine.turns and execution.meter.tool_calls and execution.parent is None and had_its_chance:
            warn(execution, "tools ran but no model step did, so max_turns counted nothing. Wrap it in fsm.model.")
        execution.ended.set()
        tell(execution.observers, "run_ended", execution.run)
        execution.gate.changed()
        if execution.parent is not None:
            execution.parent.child_closed(execution)
        return None
