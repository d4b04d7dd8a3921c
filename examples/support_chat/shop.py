"""The tools. They know nothing of the phases."""

import agentfsm as fsm
from agentfsm.testing import FakeService

CUSTOMERS = {"customer@example.com": {"id": "c1"}}
ORDERS = {"42": {"id": "42", "cents": 1999}, "43": {"id": "43", "cents": 89900}}


def tools(bank: FakeService) -> list:
    @fsm.read(timeout=5)
    async def find_customer(email: str) -> dict | None:
        """Finds a customer by their email address."""
        return CUSTOMERS.get(email)

    @fsm.read(timeout=5)
    async def find_order(order_id: str) -> dict | None:
        """Finds an order, and what was paid for it."""
        return ORDERS.get(order_id)

    @fsm.write(timeout=10, subject=lambda order_id: order_id, reconcile=bank.lookup)
    async def refund(order_id: str) -> dict:
        """Refunds an order in full."""
        return bank.apply(order_id, key=fsm.current_step().idempotency_key)

    return [find_customer, find_order, refund]
