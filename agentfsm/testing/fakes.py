"""Stand-ins for the two things that are hard to get from a real service on demand."""

from __future__ import annotations

import threading
from typing import Any

from agentfsm.extension import Backend, Signal, async_backend, drive, sync_backend
from agentfsm.machine.effects import Applied, Effect, NotApplied, Verdict


class LostReply(ConnectionResetError):
    """The connection broke, and the caller can't tell whether its request arrived."""


class Hang:
    """A call that hangs until it is released. Wrap it, as in `fsm.read(hang)`, or call it inside a step."""

    def __init__(self) -> None:
        self.interrupted = False
        """A cancel has reached a call."""
        self._entered, self._released = Signal(), Signal()
        self._value: Any = None

    async def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return await self._hang(async_backend())

    def sync(self, *args: Any, **kwargs: Any) -> Any:
        """Blocks its thread, which no cancel can reach."""
        return drive(self._hang(sync_backend()))

    async def entered(self) -> None:
        """Waits until a call hangs."""
        await self._wait_for_entry(async_backend())

    def entered_sync(self) -> None:
        drive(self._wait_for_entry(sync_backend()))

    def release(self, value: Any = None) -> None:
        """From now on every call returns `value`."""
        self._value = value
        self._released.set()

    async def _wait_for_entry(self, backend: Backend) -> None:
        await backend.wait(self._entered)

    async def _hang(self, backend: Backend) -> Any:
        self._entered.set()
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
