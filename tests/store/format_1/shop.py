"""The agents whose runs are in the stores beside this file. The ledger knows a tool by its qualified name."""

import os

import agentfsm as fsm

sent = []
"""The order and the key of each write that has reached the service."""

FAULTS = {}
"""What happens to an order's refund once it has been sent."""


def send(order):
    sent.append((order, fsm.current_step().idempotency_key))
    FAULTS.get(order, lambda: None)()
    return f"refunded {order}"


def lose_the_reply():
    raise ConnectionError


def die():
    os._exit(0)


@fsm.write(subject=lambda order: order)
def refund(order: str, cents: int = 500) -> str:
    return send(order)


@fsm.write(reconcile=lambda effect: fsm.NotApplied())
def refund_with_lookup(order: str) -> str:
    return send(order)


class Till:
    def __init__(self, name):
        self.name = name

    @fsm.write
    def refund(self, order: str) -> str:
        return send(order)


@fsm.model
def think():
    return {"usage": {"input_tokens": 7, "output_tokens": 3}}


def refund_all(orders, pay=refund):
    """Asks a model before each refund, and saves a checkpoint after the first."""
    run = fsm.current_run()
    results = run.restored or []
    for order in orders[len(results) :]:
        think()
        results.append(pay(order))
        if len(results) == 1:
            run.checkpoint_sync(results)
    return results
