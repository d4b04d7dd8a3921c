"""Rows to store, and one-line ways to put and get them."""

import sqlite3
import time
from contextlib import closing

from agentfsm.machine.effects import Effect, Lookup
from agentfsm.machine.ledger import Send, Timeline
from agentfsm.machine.records import Record, Usage
from agentfsm.machine.step import EffectStatus, StepKind
from agentfsm.store.protocol import Spending, StoredRun

# No field of these has its default, and each differs from its neighbours.
RUN = StoredRun(
    id="run-1",
    conversation="chat-7",
    state="effect_uncertain",
    stop_reason="cancel",
    phase="refunding",
    final=True,
    superseded=True,
    arguments="arguments-1",
    spending=Spending(turns=1, steps=2, tool_calls=3, seconds=4.5, tokens=6, cost=0.07, usage=Usage(8, None, 0.09)),
    attempt=2,
    owner="token-2",
    lease_until=1800000005.123456,
    journalled=3,
    created_at=1800000000.1,
    began=4,
    learned=("key-1", "key-2"),
    updated_at=1800000002.3,
)
EFFECT = Effect(
    idempotency_key="key-1",
    tool_name="refund",
    subject={"order": "42", "lines": [1, 2.5, None, True]},
    status=EffectStatus.UNCERTAIN,
    run_id="run-1",
    step_id="step-2",
    call_id="call-1",
    conversation="chat-7",
    scope="scope-1",
    digest="digest-1",
    holder="run-2",
    version=3,
    sent_at=1800000001.5,
    updated_at=1800000001.654321,
    result='{"id":"re_1"}',
    details={"balance": 5},
    error="TimeoutError",
    call_mark="mark-1",
    function="function-1",
    lookup_function="function-2",
    lookups=(Lookup(1800000001.6, "could not tell"),),
    digest_after="digest-2",
    target="target-1",
    once=60.5,
    key_reused=True,
    sequence=6,
    cleared=7,
    given_to=("run-3", 'run "4"'),
    kept_by=("run-5",),
)
TIMELINE = Timeline("conversation:chat-7", 7, (Send(5, "refund", {"order": "42"}), Send(6, "mail", None)))
RECORDS = [
    Record(run_id="run-1", at=1800000001.25, machine="run", trigger="start_tool", source="a", dest="b", row="row-1"),
    Record(
        run_id="child-1",
        at=1800000001.5,
        machine="step",
        trigger="resolve",
        source="effect_uncertain",
        dest="succeeded",
        row="row-2",
        stop_reason="cancel",
        step_id="step-2",
        tool_name="refund",
        kind=StepKind.WRITE,
        effect_status=EffectStatus.CONFIRMED,
        by="reviewer",
        error="OSError",
    ),
]


def effect(key, status="confirmed", **fields):
    defaults = {"tool_name": "refund", "run_id": "run", "scope": "scope", "updated_at": time.time()}
    return Effect(idempotency_key=key, status=EffectStatus(status), **defaults | fields)


def put(store, *rows):
    with store.transaction() as tx:
        for row in rows:
            (tx.put_run if isinstance(row, StoredRun) else tx.put_effect)(row)


def get(store, method, *args, **options):
    with store.transaction(write=False) as tx:
        return getattr(tx, method)(*args, **options)


def do(store, method, *args, **options):
    with store.transaction() as tx:
        return getattr(tx, method)(*args, **options)


def keys(effects):
    return [effect.idempotency_key for effect in effects]


def ids(runs):
    return [run.id for run in runs]


def run_sql(location, script):
    """Changes a database behind the store's back."""
    if "://" in str(location):
        import psycopg

        with psycopg.connect(location) as connection:
            connection.execute(script)
    else:
        with closing(sqlite3.connect(location)) as connection:
            connection.executescript(script)
