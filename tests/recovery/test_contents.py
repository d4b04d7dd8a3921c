"""What a store file holds, and what comes back out of it."""

import logging
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from enum import Enum

import attrs
import pydantic
import pytest

import agentfsm as fsm

MARKER = "zebra-7731-marker"


async def test_prompts_arguments_and_errors_reach_neither_the_logs_nor_the_file(shop, caplog):
    caplog.set_level(logging.DEBUG, "agentfsm")

    async def echo(text):
        return text

    async def fail(text=None):
        raise ValueError(MARKER)

    async def decline(text):
        raise fsm.NotApplied(text)

    @fsm.write(subject=lambda order: order)
    async def pay(order, note):
        return "a receipt"

    async def agent(prompt, last):
        fsm.current_run().on_dispose(fail)
        await pay("order-42", note=await fsm.model(echo)(prompt))
        for step in (fsm.read(echo), fsm.read(fail, retries=1), fsm.model(fail), fsm.write(decline)):
            with suppress(ValueError, fsm.NotApplied):
                await step(prompt)
        await last(prompt)

    async def cancel(text):
        fsm.current_run().cancel(text)

    states = []
    for last in (echo, fail, cancel, fsm.write(fail, reconcile=fail, compensate=fail, idempotent=True)):
        run = fsm.Run(store=shop.store)
        with suppress(ValueError, fsm.RunStopped):
            await run.execute(agent, MARKER, last)
        states.append(run.state)

    assert states == ["completed", "failed", "cancelled", "effect_uncertain"]
    stored = b"".join(file.read_bytes() for file in shop.path.parent.iterdir() if not file.name.endswith("-shm"))
    logged = caplog.text + repr([vars(record) for record in caplog.records])
    assert b"order-42" in stored and b"a receipt" in stored and "decline" in logged
    assert MARKER.encode() not in stored
    assert MARKER not in logged


class Currency(Enum):
    EUR = "eur"


@dataclass
class Receipt:
    amount: Decimal
    currency: Currency
    at: datetime


@attrs.frozen
class Batch:
    receipts: tuple[Receipt, ...]


class Invoice(pydantic.BaseModel):
    total: Decimal = pydantic.Field(alias="Total")
    at: datetime


NOON = datetime(2026, 3, 1, 12, tzinfo=UTC)
RECEIPT = Receipt(Decimal("19.90"), Currency.EUR, NOON)
INVOICE = Invoice(Total=Decimal("0.10"), at=NOON)


@pytest.mark.parametrize(
    ("declared", "value"),
    [
        (Receipt, RECEIPT),
        (Batch, Batch((RECEIPT,))),
        (Invoice, INVOICE),
        (list[Invoice], [INVOICE]),
        (dict[int, Receipt], {42: RECEIPT}),
        (Receipt | None, RECEIPT),
        (tuple[int, str], (1, "é")),
        (set[int], {1, 2}),
        (bytes, b"\0\xff"),
    ],
    ids=lambda each: type(each).__name__,
)
def test_results_and_checkpoints_come_back_as_declared(shop, declared, value):
    sent = []

    @fsm.write
    def pay() -> declared:
        sent.append(value)
        return value

    def first():
        run.checkpoint_sync(value)
        pay()
        run.cancel(resumable=True)

    run = fsm.Run(store=shop.store)
    with pytest.raises(fsm.RunCancelled):
        run.execute_sync(first)

    with fsm.open_store(shop.path) as reopened:
        resumed = fsm.Run.resume(run.id, store=reopened)
        assert resumed.restored_as(declared) == resumed.execute_sync(pay) == value
    assert len(sent) == 1
