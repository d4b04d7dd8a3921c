"""Stand-ins on loopback for a model and a payment service, which answers slowly for one order."""

import json
import re

from examples.loopback import Call, Message, Payments, Reply, ScriptedModel

SLOW_ORDER = "13"
POLICY = (
    "We refund any order in full, to the card that paid for it. Refunds of more than $100 need your approval first. "
    "The money usually arrives within five working days, though some banks take longer. You can stop me at any "
    "moment, even in the middle of this sentence, and I will tell you what has happened, what has not, and what may "
    "have. To try that, ask me to refund an order, and press Stop while the payment service is still thinking."
)


def script(history: list[Message]) -> Reply:
    asked = max(index for index, message in enumerate(history) if message.role == "user")
    if not (order_id := re.search(r"\d+", history[asked].text)):
        return say(POLICY)
    results = [message.text for message in history[asked:] if message.role == "tool"]
    if not results:
        return say("Let me look that order up.", Call("find_order", {"order_id": order_id[0]}))
    match json.loads(results[-1]) if results[-1].startswith("{") else results[-1]:
        case {"refunded_cents": 0, "id": order, "cents": cents}:
            return say(
                f"You paid ${cents / 100:.2f}. Refunding it.", Call("refund", {"order_id": order, "cents": cents})
            )
        case {"refunded_cents": _, "id": order}:
            return say(f"Order {order} has been refunded already, so I have left it alone.")
        case {"order_id": order, "cents": cents}:
            return say(f"Done. ${cents / 100:.2f} for order {order} is on its way back to you.")
        case {"error": {"message": message}} | message:
            return say(f"I have not refunded it. {message}")


def say(text: str, *calls: Call) -> Reply:
    return Reply(text, calls, delay=0.05)


class SlowPayments(Payments):
    def answer(self, exchange) -> None:
        if exchange.body.get("order_id") == SLOW_ORDER:
            self.fail_next("hang_after_landing")
        super().answer(exchange)


model = ScriptedModel(script)
payments = SlowPayments(orders={str(number): 1999 for number in range(1, 100)} | {"77": 24900})
