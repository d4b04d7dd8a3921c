"""A payment service that counts refunds where they land.

GET  /orders/ID                        the order; 404 if `orders` was given and lacks it
POST /refunds {order_id, cents}        the refund; its key is the header Idempotency-Key
GET  /refunds?key=KEY                  the refund; 404 if none has landed; 409 while one is on its way
POST /voids {key}                      takes back the key's refunds, and refuses later ones with 410
"""

from collections import Counter, deque
from collections.abc import Iterable, Mapping
from typing import Any, Literal, get_args
from urllib.parse import unquote

from .server import Exchange, Server
from .signals import Signal

Fault = Literal[
    "hang",  # never lands; a release drops the connection
    "hang_before_landing",  # lands on release, even if the client has gone
    "hang_after_landing",  # replies on release
    "lose_request",  # drops the connection, and doesn't land
    "lose_reply",  # lands, and drops the connection
    "decline",  # 402, and doesn't land
    "error_before_landing",  # 500
    "error_after_landing",  # 500
]
Operation = Literal["order", "refund", "lookup", "void"]
Answer = tuple[int, dict[str, Any]]

_OPERATIONS = {
    ("GET", "orders"): "order",
    ("POST", "refunds"): "refund",
    ("GET", "refunds"): "lookup",
    ("POST", "voids"): "void",
}


class Payments(Server):
    """`arrived` and `landed` count refunds only. `held` and `hung_up` count requests of every kind."""

    def __init__(
        self, *, honour_keys: bool = False, orders: Mapping[str, int] | None = None, latency: float = 0.0
    ) -> None:
        """`orders` gives cents by id; without it, every order exists. `latency` delays each reply, after landing."""
        self.honour_keys = honour_keys
        self.orders = orders
        self.latency = latency
        self.refunds: list[dict[str, Any]] = []
        self.voided: list[dict[str, Any]] = []
        self.keys: list[str | None] = []
        """The key of each refund request, whether or not it landed."""
        self.calls: Counter[str] = Counter()
        self.landed = Signal("landed")
        self._faults: dict[str, deque[Fault]] = {operation: deque() for operation in get_args(Operation)}
        self._on_the_way: Counter[str | None] = Counter()
        self._first_by_key: dict[str | None, dict[str, Any]] = {}
        self._void_keys: set[str] = set()
        super().__init__()

    def fail_next(self, fault: Fault, *, on: Operation = "refund", times: int = 1) -> None:
        """Queues a fault for the next requests of one kind."""
        if fault not in get_args(Fault) or on not in self._faults:
            raise ValueError(f"The faults are {get_args(Fault)}, on {get_args(Operation)}; not {fault!r} on {on!r}.")
        self._faults[on].extend([fault] * times)

    def answer(self, exchange: Exchange) -> None:
        operation = _OPERATIONS.get((exchange.command, exchange.route.split("/")[1]))
        if operation is None:
            exchange.send_json(*_error(404, f"There is no {exchange.command} {exchange.route}."))
            return
        key = exchange.headers.get("Idempotency-Key") if operation == "refund" else None
        with self.lock:
            self.calls[operation] += 1
            fault = self._faults[operation].popleft() if self._faults[operation] else None
            busy = self.honour_keys and key is not None and self._on_the_way[key] > 0
            if operation == "refund":
                self.keys.append(key)
            # Only these can still land; a lookup must not call them absent.
            may_land = not busy and fault not in ("hang", "lose_request", "decline", "error_before_landing")
            self._on_the_way[key] += may_land
        if operation == "refund":
            self.arrived.fire()
        if may_land:
            self._carry_out(exchange, operation, key, fault)
        elif busy or fault in ("decline", "error_before_landing"):
            exchange.send_json(*_error(409 if busy else 402 if fault == "decline" else 500, "It was not carried out."))
        else:
            if fault == "hang":
                self.stall(exchange)
            exchange.drop()

    def _carry_out(self, exchange: Exchange, operation: str, key: str | None, fault: Fault | None) -> None:
        if fault == "hang_before_landing":
            try:
                self.stall(exchange)
            except ConnectionError:
                if not self.closed:
                    self.hung_up.fire()
                exchange.gate.opened.wait()
                fault = "lose_reply"
            if self.closed:
                return
        with self.lock:
            before = len(self.refunds)
            self._on_the_way[key] -= 1
            answer = getattr(self, f"_{operation}")(exchange)
            landed = len(self.refunds) > before
        if landed:
            self.landed.fire()
        if fault == "hang_after_landing":
            self.stall(exchange)
        if self.latency:
            exchange.hold(self.latency)
        if fault == "lose_reply":
            exchange.drop()
        else:
            exchange.send_json(*(_error(500, "Something broke.") if fault == "error_after_landing" else answer))

    def _order(self, exchange: Exchange) -> Answer:
        order_id = unquote(exchange.route.removeprefix("/orders/"))
        if not self._has(order_id):
            return _error(404, f"There is no order {order_id}.")
        cents = 1999 if self.orders is None else self.orders[order_id]
        return 200, {"id": order_id, "cents": cents, "refunded_cents": _total(self.refunds, order_id)}

    def _refund(self, exchange: Exchange) -> Answer:
        key = exchange.headers.get("Idempotency-Key")
        order_id, cents = exchange.body.get("order_id"), exchange.body.get("cents")
        if order_id is None or not isinstance(cents, int):
            return _error(400, "A refund needs order_id and a whole number of cents.")
        if not self._has(str(order_id)):
            return _error(404, f"There is no order {order_id}.")
        if key in self._void_keys:
            return _error(410, "This key is void.")
        if self.honour_keys and (first := self._first_by_key.get(key)):
            same = (first["order_id"], first["cents"]) == (order_id, cents)
            return (200, first) if same else _error(422, "This key was used with other arguments.")
        refund = {"id": f"re_{len(self.refunds) + len(self.voided) + 1}", "order_id": order_id, "cents": cents}
        self.refunds.append(refund | {"key": key})
        if key is not None:
            self._first_by_key.setdefault(key, self.refunds[-1])
        return 200, self.refunds[-1]

    def _lookup(self, exchange: Exchange) -> Answer:
        if (key := exchange.query.get("key")) is None:
            return _error(400, "A lookup needs ?key=.")
        if refund := self._first_by_key.get(key):
            return 200, refund
        if self._on_the_way[key] and key not in self._void_keys:
            return _error(409, "A request with this key is still on its way.")
        return _error(404, "No refund has this key.")

    def _void(self, exchange: Exchange) -> Answer:
        if (key := exchange.body.get("key")) is None:
            return _error(400, "A void needs a key.")
        self._void_keys.add(key)
        self._first_by_key.pop(key, None)
        taken = [refund for refund in self.refunds if refund["key"] == key]
        self.refunds[:] = [refund for refund in self.refunds if refund["key"] != key]
        self.voided += taken
        return 200, {"key": key, "voided": len(taken)}

    def _has(self, order_id: str) -> bool:
        return self.orders is None or order_id in self.orders


def _total(refunds: Iterable[dict[str, Any]], order_id: str) -> int:
    return sum(refund["cents"] for refund in refunds if str(refund["order_id"]) == order_id)


def _error(status: int, message: str) -> Answer:
    return status, {"error": {"message": message}}
