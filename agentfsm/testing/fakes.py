"""Stand-ins for the two things that are hard to get from a real service on demand."""

import threading
import weakref
from typing import Any

from agentfsm import Observer, Record, Run, observe
from agentfsm.extension import SYSTEM_CLOCK, Backend, Signal, StepView, async_backend, drive, sync_backend
from agentfsm.machine.effects import Applied, Effect, NotApplied, Verdict


class LostReply(ConnectionResetError):
    """The connection broke, and the caller can't tell whether its request arrived."""


class _Watch(Observer):
    """Notices that a hang won't be called: its own step is skipped, or a run that has skipped some step ends."""

    def __init__(self, hang_id: int) -> None:
        self.refused, self.why = Signal(), ""
        self._hang_id = hang_id
        self._is_awaited = False
        """Until then, a run that ends may have been only a test's preparation."""

    def begin_waiting(self) -> Signal:
        self._is_awaited = True
        return self.refused

    def recorded(self, record: Record, step: StepView | None) -> None:
        if step is not None and record.trigger == "skip":
            function = step.option("function")
            if id(getattr(function, "__self__", function)) == self._hang_id:
                self._refuse(f"its step {step.name} was refused ({record.error or record.stop_reason}).")

    def run_ended(self, run: Run) -> None:
        outcome = run.outcome
        if self._is_awaited and outcome is not None and any(step.status == "skipped" for step in outcome.steps):
            self._refuse(f"a step was refused.\n{outcome}")

    def _refuse(self, why: str) -> None:
        self.why = self.why or why
        self.refused.set()


class Hang:
    """A call that hangs until it is released. Wrap it, as in `fsm.read(hang)`, or call it inside a step."""

    def __init__(self) -> None:
        self.interrupted = False
        """A cancel has reached a call."""
        self._entered, self._released = Signal(), Signal()
        self._value: Any = None
        self._watch = _Watch(id(self))
        self._stop_watching = weakref.finalize(self, observe(self._watch))

    async def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return await self._hang(async_backend())

    def sync(self, *args: Any, **kwargs: Any) -> Any:
        """Blocks its thread, which no cancel can reach."""
        return drive(self._hang(sync_backend()))

    async def entered(self, timeout: float = 30) -> None:
        """Waits until a call hangs. Raises `AssertionError` if its step is refused, or after `timeout` real seconds."""
        await self._wait_for_entry(async_backend(), timeout)

    def entered_sync(self, timeout: float = 30) -> None:
        drive(self._wait_for_entry(sync_backend(), timeout))

    def release(self, value: Any = None) -> None:
        """From now on every call returns `value`."""
        self._value = value
        self._released.set()

    async def _wait_for_entry(self, backend: Backend, timeout: float) -> None:
        over = Signal()
        self._entered.then(over.set)
        self._watch.begin_waiting().then(over.set)
        timer = SYSTEM_CLOCK.call_at(SYSTEM_CLOCK.now() + timeout, over.set)
        try:
            await backend.wait(over)
        finally:
            timer.cancel()
        if not self._entered.done:
            why = self._watch.why if self._watch.refused.done else f"{timeout:g} s have passed."
            raise AssertionError(f"The hang was never entered: {why}")

    async def _hang(self, backend: Backend) -> Any:
        self._entered.set()
        self._stop_watching()
        try:
            await backend.wait(self._released)
        except BaseException:
            self.interrupted = True
            raise
        return self._value


class FakeService:
    """Keeps the writes that land on it, and can lose the reply to one. Its methods never block."""

    def __init__(self, *, honour_keys: bool = False) -> None:
        self.applied: list[Any] = []
        self._honour_keys = honour_keys
        self._receipts: dict[str | None, dict[str, Any]] = {}
        self._replies_to_lose = 0
        self._lock = threading.Lock()

    def lose_next_reply(self) -> None:
        """The next `apply` lands, and then raises `LostReply`."""
        with self._lock:
            self._replies_to_lose += 1

    def apply(self, request: Any, *, key: str | None = None) -> dict[str, Any]:
        """Returns a receipt. With `honour_keys`, a repeated key gets the first receipt, and nothing is applied."""
        with self._lock:
            if not (self._honour_keys and key is not None and key in self._receipts):
                self.applied.append(request)
                self._receipts[key] = {"id": len(self.applied), "request": request}
            if self._replies_to_lose:
                self._replies_to_lose -= 1
                raise LostReply("The service's reply was lost.")
            return self._receipts[key]

    def lookup(self, effect: Effect) -> Verdict:
        """For `reconcile=`."""
        receipt = self._receipts.get(effect.idempotency_key)
        return NotApplied() if receipt is None else Applied(receipt)
