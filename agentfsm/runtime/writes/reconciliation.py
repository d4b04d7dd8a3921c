"""Finds out what became of an uncertain write: by its lookup, else by sending it again, else by undoing it.

It runs in a task or thread of its own, outside the run's lock, so it goes on when the write's caller leaves.
"""

from collections.abc import Callable
from enum import Enum, auto
from functools import partial
from typing import Any

from attrs import evolve

from agentfsm.concurrency.backends import Backend
from agentfsm.machine.effects import Effect, EffectTrigger, Lookup
from agentfsm.machine.run import may_start
from agentfsm.machine.step import EffectStatus, StepKind
from agentfsm.runtime.base.functions import function_name
from agentfsm.runtime.base.journal import tell
from agentfsm.runtime.base.task import Errand
from agentfsm.runtime.steps.source import is_stream
from agentfsm.runtime.steps.step import Step
from agentfsm.runtime.writes.lookups import Inquiry, answer_of, is_still_sending, time_for_inquiry

Conclusion = tuple[EffectTrigger, Any]
"""The trigger for the write's entry, and the result if that is `CONFIRM`."""

UNKNOWN: Conclusion = (EffectTrigger.DOUBT, None)
_RESEND_PAUSES = (0.0, 0.1, 0.4)


class _Resend(Errand):
    absorbs = (StepKind.READ,)

    def begin(self) -> bool:
        """A resend is a write like any other, so it passes the same guard."""
        machine = self.attempt.machine
        if machine.stop_reason is None and may_start(machine):
            return super().begin()
        self.abandon()
        return False


class Means(Enum):
    LOOKUP = auto()
    RESEND = auto()
    UNDOING = auto()


class Reconciliation:
    means = Means.LOOKUP
    """The last that it has begun to try."""
    _looked_up: Lookup | None = None
    _errand: Errand | None = None
    _stopped = False

    def __init__(
        self, write: Step, effect: Effect, store_time: Callable[[], float], is_intact: Callable[[], bool] | None
    ) -> None:
        """`is_intact` is given if the write's call can stand for the uncertain one, and says if it still can."""
        self._attempt, self._spec, self._call = write.attempt, write.spec, write.call
        self._write, self._caller = write, write.caller_backend
        self._effect = evolve(effect, status=EffectStatus.UNCERTAIN)
        self._store_time, self._is_intact = store_time, is_intact

    async def conclusion(self, backend: Backend) -> Conclusion:
        return await self._look_up(backend) or await self._send_again(backend) or await self._undo(backend) or UNKNOWN

    async def _look_up(self, backend: Backend) -> Conclusion | None:
        if self._spec.reconcile is None:
            return None
        key = self._effect.idempotency_key
        was_still_sending = is_still_sending(key)
        lookup = await self._run(Means.LOOKUP, partial(self._spec.reconcile, self._effect), key, backend)
        answer = answer_of(lookup, was_still_sending=was_still_sending)
        if lookup.reply.done:
            self._looked_up = Lookup(self._store_time(), answer.words)
        if answer.fault is not None:
            self._lookup_failed(f"the lookup {lookup.name} {answer.words}.", answer.fault)
        return None if answer.trigger is EffectTrigger.DOUBT else (answer.trigger, answer.result)

    def take_lookup(self) -> Lookup | None:
        """What its lookup has answered, to be stored once."""
        lookup, self._looked_up = self._looked_up, None
        return lookup

    def _lookup_failed(self, problem: str, error: Exception) -> None:
        self._attempt.warn(problem)
        with self._attempt.lock:
            if self._attempt.observers and not self._stopped:
                tell(self._attempt.observers, "lookup_failed", self._write.view, error)

    async def _send_again(self, backend: Backend) -> Conclusion | None:
        spec, effect = self._spec, self._effect
        for seconds in _RESEND_PAUSES:
            if self._is_intact is None or self._store_time() + seconds - effect.sent_at >= spec.idempotent:
                break
            await self._attempt.pause(backend, seconds, until_stop=True)
            if self._stopped:
                break
            if not self._is_intact():
                self._attempt.warn(f"{spec.name} is not sent again: it has changed or used up an argument.")
                break
            # If a resend says that it was not applied, that is no word on the first send.
            resend = await self._run(Means.RESEND, self._call, effect.idempotency_key, backend)
            if resend.succeeded and not is_stream(resend.result, StepKind.WRITE):
                return EffectTrigger.CONFIRM, resend.result
        return None

    async def _undo(self, backend: Backend) -> Conclusion | None:
        if self._spec.compensate is None:
            return None
        # A key must never go out with another payload, so the undoing has its own.
        key = f"{self._effect.idempotency_key}-undo"
        undoing = await self._run(Means.UNDOING, partial(self._spec.compensate, self._effect), key, backend)
        return (EffectTrigger.COMPENSATE, None) if undoing.succeeded else None

    async def _run(self, means: Means, call: partial[Any], key: str, backend: Backend) -> Errand:
        attempt, timeout = self._attempt, self._spec.timeout
        kind, timeout = (
            (_Resend, timeout) if means is Means.RESEND else (Inquiry, time_for_inquiry(attempt.grace, timeout))
        )
        loop = partial(attempt.places.loop_for, self._caller)
        errand = kind(attempt, function_name(call), loop, deadline=attempt.clock.now() + timeout, key=key)
        with attempt.lock:
            if self._stopped:
                return errand
            self._errand, self.means = errand, means
            errand.start(call, attempt.places.threads())
        await backend.wait(errand.reply)
        return errand

    def stop(self, *, at_once: bool = False) -> None:
        """Called under the lock."""
        self._stopped = True
        if self._errand is not None:
            self._errand.abandon() if at_once else self._errand.orphan()
