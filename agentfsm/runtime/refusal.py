"""When a caller is refused. Its unwinding may cancel its siblings, so it waits until that can do no harm."""

from __future__ import annotations

from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NoReturn

from agentfsm.runtime.errors import Refused
from agentfsm.runtime.hosts import Host
from agentfsm.runtime.work import Work

if TYPE_CHECKING:
    from agentfsm.runtime.execution import Execution

_PAUSE = 0.02
_POLL = 0.002

_RECEIVED: ContextVar[tuple[Work, ...]] = ContextVar("agentfsm.received", default=())
"""The steps whose results this task, or the task that started it, has got since the stop."""


class Drain:
    """A graceful stop, with the callers who were waiting for a step or a child run when it came."""

    overdue = False
    """The agent has had its grace."""
    timed = False

    def __init__(self, execution: Execution, callers: list[tuple[Work, Host, Any]]) -> None:
        self.execution = execution
        self._callers = callers
        self._refused: set[Any] = set()

    def received(self, work: Work) -> None:
        _RECEIVED.set((*_RECEIVED.get(), work))

    async def hold(self, host: Host) -> None:
        """Until the steps in flight have finished, and their callers have had time to save the results."""
        execution = self.execution
        gate, clock = execution.gate, execution.machine.clock
        with gate:
            self._refused.add(host.current_task())
            gate.changed()
        while True:
            with gate:
                if execution.ending or not any(map(self._in_flight, execution.all_open())):
                    break
                change = gate.next_change()
            await host.wait(change)
        until = clock() + execution.grace / 2
        while not execution.ending and clock() < until and any(self._saving(*caller) for caller in self._callers):
            await execution.pause(host, _POLL)

    def _in_flight(self, step: Any) -> bool:
        # A stream whose consumer has been refused will not be read again.
        return not step.refused and not (step.pump is not None and step.caller_task in self._refused)

    def _saving(self, work: Work, host: Host, task: Any) -> bool:
        return not (work.refused or work in _RECEIVED.get() or task in self._refused or host.has_ended(task))


async def refuse(caller: Work, host: Host) -> NoReturn:
    execution = caller.execution
    with execution.gate:
        for work in caller.lineage():
            if work.execution.machine.stop_reason is not None:
                work.refused = True
        drains = [each.drain for each in execution.line if each.drain is not None and not each.ending]
        in_write = any(work.absorbs for work in caller.lineage())
    if not host.blocks_a_loop and not in_write:
        if drains and not caller.interrupted:
            await drains[-1].hold(host)
        if execution.ending:
            await host.wait(execution.ending.unwinding)
    # Our cancel is on its way to an async caller, and raising as well would make frameworks log an error.
    # The pause also keeps code that swallows every refusal from spinning.
    if (host.is_loop and (execution.ending or caller.interrupted)) or execution.ended.done or caller.abandoned:
        await execution.pause(host, min(_PAUSE, execution.grace / 20))
    raise Refused(f"Run {execution.id} takes no more steps from {caller.name}. Let this exception pass.")
