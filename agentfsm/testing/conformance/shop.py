"""Undecorated tools over the loopback payment service, as a user would have them."""

import asyncio
import threading
from collections.abc import Callable
from typing import Any

import httpx

import agentfsm as fsm
from agentfsm.testing.loopback import Call, Payments

FIND = Call("find_order", {"order_id": "42"})
REFUND = Call("refund", {"order_id": "42", "cents": 500})
READS = {"find_order", "check_stock", "blocked", "stubborn", "broken", "hand_over"}


class Shop:
    """`tools` has each by name. With `sync`, all of them are plain functions. Sending `keys` needs a run."""

    def __init__(self, payments: Payments, *, sync: bool = False, keys: bool = True) -> None:
        self._keys = keys
        self.payments = payments
        self.entered = threading.Event()
        self.released = threading.Event()
        self.notified: list[bool] = []
        self.tools = {tool.__name__: tool for tool in (*self._plain_tools(), *(() if sync else self._async_tools()))}

    def lookup(self, effect: fsm.Effect) -> Any:
        reply = httpx.get(f"{self.payments.url}/refunds", params={"key": effect.idempotency_key}, verify=False)
        return {200: fsm.Applied(_refund(reply)), 404: fsm.NotApplied()}.get(reply.status_code)

    def _order(self, order_id: str) -> dict[str, Any]:
        return {"method": "GET", "url": f"{self.payments.url}/orders/{order_id}", "timeout": 30}

    def _refund(self, order_id: str, cents: int) -> dict[str, Any]:
        headers = {"Idempotency-Key": fsm.current_step().idempotency_key} if self._keys else {}
        body = {"order_id": order_id, "cents": cents}
        return {"method": "POST", "url": f"{self.payments.url}/refunds", "json": body, "headers": headers}

    def _plain_tools(self) -> tuple[Callable[..., Any], ...]:
        def find_order(order_id: str) -> dict[str, Any]:
            """Finds an order."""
            return dict(httpx.request(**self._order(order_id), verify=False).json())

        def refund(order_id: str, cents: int) -> dict[str, Any]:
            """Refunds an order."""
            return _refund(httpx.request(**self._refund(order_id, cents), timeout=30, verify=False))

        def pay_out(order_id: str, cents: int) -> dict[str, Any]:
            """Refunds an order, and words each error as a ValueError."""
            if cents > 5000:
                raise ValueError("That is too much.")
            try:
                return _refund(httpx.request(**self._refund(order_id, cents), verify=False).raise_for_status())
            except httpx.HTTPError:
                raise ValueError("The refund did not go through.") from None

        def check_stock() -> str:
            """Answers at once."""
            return "7 in stock"

        def notify() -> str:
            """Tells the customer."""
            self.notified.append(True)
            return "sent"

        def blocked() -> str:
            """Blocks its thread."""
            self.entered.set()
            self.released.wait(30)
            return "late"

        def stubborn() -> str:
            """Won't stop."""
            return blocked()

        def broken() -> str:
            """Raises once a refund is under way."""
            self.payments.held.wait()
            self.entered.set()
            raise ValueError("out of order")

        def hand_over() -> str:
            """Stops the run gracefully once a refund is under way."""
            self.payments.held.wait()
            fsm.current_run().stop("handed over")
            self.payments.release()
            return "a person has it"

        return find_order, refund, pay_out, check_stock, notify, blocked, stubborn, broken, hand_over

    def _async_tools(self) -> tuple[Callable[..., Any], ...]:
        async def send(request: dict[str, Any]) -> httpx.Response:
            async with httpx.AsyncClient(verify=False, timeout=30) as client:
                return await client.request(**request)

        async def find_order(order_id: str) -> dict[str, Any]:
            """Finds an order."""
            return dict((await send(self._order(order_id))).json())

        async def refund(order_id: str, cents: int) -> dict[str, Any]:
            """Refunds an order."""
            return _refund(await send(self._refund(order_id, cents)))

        async def stubborn() -> str:
            """Swallows its cancel."""
            self.entered.set()
            try:
                await asyncio.sleep(30)
            except asyncio.CancelledError:
                await until(self.released.is_set)
            return "late"

        async def broken() -> str:
            """Raises once a refund is under way."""
            await self.payments.held.reached()
            self.entered.set()
            raise ValueError("out of order")

        async def hand_over() -> str:
            """Stops the run gracefully once a refund is under way."""
            await self.payments.held.reached()
            fsm.current_run().stop("handed over")
            self.payments.release()
            return "a person has it"

        return find_order, refund, stubborn, broken, hand_over


def _refund(reply: httpx.Response) -> dict[str, Any]:
    return {name: value for name, value in reply.json().items() if name != "key"}


async def until(condition: Callable[[], object]) -> None:
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.005)
