"""Stand-ins on loopback for a model and a payment service, which never answers for two orders."""

import json
import re

from examples.loopback import Call, Message, Payments, Reply, ScriptedModel

FAULTS = {"13": "hang_after_landing", "14": "hang"}
"""Order 13 is refunded and order 14 is not, and from outside they look the same."""
POLICY = (
    "We refund any order in full, to the card that paid for it. Refunds of more than $100 need your approval first. "
    "The money usually arrives within five working days, though some banks take longer. You can stop me at any "
    "moment, even in the middle of this sentence, and I will tell you what has happened, what has not, and what may "
    "have. To try that, ask me to refund an order, and press Stop while the payment service is still thinking."
)


def script(history: list[Message]) -> Reply:
    asked = max(index for index, message in enumerate(history) if message.role == "user")
    if results := [message.text for message in history[asked:] if message.role == "tool"]:
        return after(results[-1])
    if order_id := re.search(r"\d+", history[asked].text):
        return say("Let me look that order up.", Call("find_order", {"order_id": order_id[0]}))
    return again(history) if "again" in history[asked].text.lower() else say(POLICY)


def again(history: list[Message]) -> Reply:
    """Like a real model, it repeats a refund that it has not seen succeed, without checking."""
    results = {message.call_id: message.text for message in history}
    refunds = [call for message in history for call in message.calls if call.name == "refund"]
    if not refunds or results[refunds[-1].id].startswith("{"):
        return say("There is no unfinished refund to try again.")
    return say("Trying that refund again.", Call("refund", refunds[-1].arguments))


def after(result: str) -> Reply:
    match json.loads(result) if result.startswith("{") else result:
        case {"refunded_cents": 0, "id": order, "cents": cents}:
            refund = Call("refund", {"order_id": order, "cents": cents})
            return say(f"You paid ${cents / 100:.2f}. Refunding it.", refund)
        case {"refunded_cents": _, "id": order}:
            return say(f"Order {order} has been refunded already, so I have left it alone.")
        case {"order_id": order, "cents": cents}:
            return say(f"Done. ${cents / 100:.2f} for order {order} is on its way back to you.")
        case {"error": _}:
            return say("I can't find that order. Try one from 1 to 99.")
        case _:
            return say("I have sent no refund this time.")


def say(text: str, *calls: Call) -> Reply:
    return Reply(text, calls, delay=0.05)


class SlowPayments(Payments):
    def answer(self, exchange) -> None:
        if fault := FAULTS.get(exchange.body.get("order_id")):
            self.fail_next(fault)
        super().answer(exchange)


model = ScriptedModel(script)
payments = SlowPayments(orders={str(number): 1999 for number in range(1, 100)} | {"77": 24900})
