"""Finds out what became of an uncertain write: by its lookup, else by sending it again, else by undoing it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from attrs import evolve

from agentfsm.machine.effects import Applied, Effect, NotApplied
from agentfsm.machine.run import may_start
from agentfsm.machine.step import EffectStatus, StepKind
from agentfsm.machine.text import printable
from agentfsm.runtime.arguments import is_intact, payload
from agentfsm.runtime.hosts import Host
from agentfsm.runtime.journal import warn
from agentfsm.runtime.pump import is_stream
from agentfsm.runtime.spec import function_name
from agentfsm.runtime.work import STRAGGLERS, Errand

if TYPE_CHECKING:
    from agentfsm.runtime.write import Write

COMPENSATED: Any = object()
_RESEND_PAUSES = (0.0, 0.1, 0.4)
_LONGEST_DEFAULT = 60.0


class _Inquiry(Errand):
    absorbs = tuple(StepKind)


class _Resend(Errand):
    absorbs = (StepKind.READ,)

    def begin(self, host: Host, call: Callable[[], Any]) -> bool:
        machine = self.execution.machine
        if machine.stop_reason is None and may_start(machine):
            return super().begin(host, call)
        self.abandon()
        return False


class Reconciliation:
    resent = False
    undoing = False
    _errand: Errand | None = None
    _stopped = False

    def __init__(self, write: Write, effect: Effect, store_time: Callable[[], float]) -> None:
        self._write = write
        self._call = write.call
        self._effect = evolve(effect, status=EffectStatus.UNCERTAIN)
        self._store_time = store_time

    async def verdict(self, host: Host) -> Any:
        """`Applied`, `NotApplied`, `COMPENSATED`, or `None` for unknown."""
        spec, effect, execution = self._write.spec, self._effect, self._write.execution
        key = effect.idempotency_key
        if spec.reconcile is not None:
            still_sending = any(work.key == key for work in STRAGGLERS.copy())
            lookup = await self._run(_Inquiry, partial(spec.reconcile, effect), key, host)
            answer = lookup.error if isinstance(lookup.error, NotApplied) else lookup.result
            if answer is NotApplied:
                answer = NotApplied()
            if isinstance(answer, Applied) or (isinstance(answer, NotApplied) and not still_sending):
                return answer
            if isinstance(lookup.error, Exception) and answer is None:
                warn(execution, "the lookup %s failed with %s.", printable(lookup.name), type(lookup.error).__name__)
            elif answer is not None and not isinstance(answer, NotApplied):
                message = "the lookup %s returned a %s. Return fsm.Applied(result) or fsm.NotApplied()."
                warn(execution, message, printable(lookup.name), type(answer).__name__)
        for seconds in _RESEND_PAUSES if effect.digest == self._write.digest and not spec.streams else ():
            if self._store_time() + seconds - effect.sent_at >= spec.key_lifetime:
                break
            await execution.pause(host, seconds, until_stop=True)
            if self._stopped or execution.machine.stop_reason is not None:
                break
            if not is_intact(self._write.payload, payload(self._write.arguments)):
                warn(execution, "%s is not sent again: it has changed or used up an argument.", printable(spec.name))
                break
            self.resent = True
            # If it says that it was not applied, that is no word on the first one.
            resend = await self._run(_Resend, self._call, key, host)
            if resend.succeeded and not is_stream(resend.result, StepKind.WRITE):
                return Applied(resend.result)
        if spec.compensate is not None:
            with execution.gate:
                self.undoing = not self._stopped
            # A key must never go out with another payload, so the undoing has its own.
            undoing = await self._run(_Inquiry, partial(spec.compensate, effect), f"{key}-undo", host)
            if undoing.succeeded:
                return COMPENSATED
        return None

    async def _run(self, kind: type[Errand], call: partial[Any], key: str, host: Host) -> Errand:
        execution, timeout = self._write.execution, self._write.spec.timeout
        errand = kind(execution, function_name(call), self._loop)
        errand.key = key
        if kind is not _Resend:
            timeout = max(1.0, min(execution.grace, _LONGEST_DEFAULT), timeout if timeout != float("inf") else 0.0)
        with execution.gate:
            if self._stopped:
                return errand
            self._errand = errand
            errand.start(call, execution.clock.now() + timeout)
        await host.wait(errand.done)
        return errand

    def _loop(self) -> Host:
        host, execution = self._write.caller_host, self._write.execution
        return host if host.is_loop else execution.spare_loop() if host.blocks_a_loop else execution.loop()

    def stop(self, patience: float | None = None) -> None:
        """Inside the gate."""
        self._stopped = True
        errand = self._errand
        if errand is not None and errand.running:
            errand.interrupt(patience=errand.time_to_unwind() if patience is None else patience)
        elif errand is not None and not errand.done.done:
            errand.abandon()
