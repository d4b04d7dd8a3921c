import json
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from typing import Any, NamedTuple
from uuid import UUID

import pydantic
import pytest

from agentfsm.machine import codec
from agentfsm.machine.effects import Effect
from tests.store.rows import EFFECT


class Colour(Enum):
    RED = 1


class Receipt(pydantic.BaseModel):
    order_id: str = pydantic.Field(alias="orderId")
    day: date


@dataclass
class Refund:
    amount: Decimal
    receipts: list[Receipt]


class Charge(NamedTuple):
    amount: "Decimal"


RECEIPT = Receipt(orderId="42", day=date(2020, 1, 2))


@pytest.mark.parametrize(
    ("value", "declared"),
    [
        ({"a": [1, 2.5, None, True, "é\ud800"]}, Any),
        (Decimal("0.10"), Decimal),
        (UUID(int=7), UUID),
        (datetime(2020, 1, 2, 3, tzinfo=UTC), datetime),
        (time(3, 4), time),
        (timedelta(seconds=1.5), timedelta),
        (b"\xff\0", bytes),
        (Colour.RED, Colour),
        ((1, "a"), tuple[int, str]),
        ({1, 2}, set[int]),
        ({1: "a"}, dict[int, str]),
        (None, Receipt | None),
        (RECEIPT, Receipt),
        (Charge(Decimal(2)), Charge),
        (EFFECT, Effect),
        ([Refund(Decimal("1.50"), [RECEIPT])], list[Refund]),
    ],
)
def test_a_value_comes_back_as_its_declared_type(value, declared):
    restored = codec.from_data(json.loads(codec.dumps(value)), declared)
    assert (restored, type(restored)) == (value, type(value))


def cycle():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize("value", [object(), {"a": [print]}, cycle(), {(1, 2): 3}], ids=type)
def test_a_value_without_a_json_form_is_refused(value):
    with pytest.raises((TypeError, ValueError)):
        codec.dumps(value)


def test_a_value_past_the_limit_is_refused():
    assert len(codec.dumps("x" * (codec.SIZE_LIMIT - 2))) == codec.SIZE_LIMIT
    with pytest.raises(ValueError, match="the limit is"):
        codec.dumps("x" * codec.SIZE_LIMIT)
