"""What both databases do: outlive processes, serve several at once, keep their format, and stay quick when large."""

import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from agentfsm.store import open_store
from agentfsm.store.protocol import StoredRun, StoreError, StoreUnavailable
from agentfsm.store.pruning import prune
from agentfsm.store.sql import FORMAT
from tests.store.rows import EFFECT, RECORDS, RUN, effect, get, ids, keys, put, run_sql

PRELUDE = """
import os, sys
from attrs import evolve
from tests.store.rows import *
from agentfsm.store import open_store
from agentfsm.store.protocol import StoredRun, StoreUnavailable
print("ready", flush=True)
input()
store = open_store(sys.argv[1])
"""


@contextmanager
def processes(count, location, script):
    """They open the store at the same moment."""
    command = [sys.executable, "-c", PRELUDE + script, location]
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": Path(__file__).parents[2]}
    children = [subprocess.Popen(command, **options) for _ in range(count)]
    try:
        assert [child.stdout.readline() for child in children] == ["ready\n"] * count
        for child in children:
            print(file=child.stdin, flush=True)
        yield children
    finally:
        for child in children:
            child.kill()
            child.communicate()


def test_several_processes_make_one_store_and_claim_each_scope_once(location):
    script = """
number = 0
while number < 50:
    try:
        with store.transaction(durable=number % 2 == 0) as tx:
            if not tx.effects_in(str(number), sent_after=0, cleared_after=0):
                tx.put_effect(effect(f"{os.getpid()} {number}", "in_flight", scope=str(number)))
            run = tx.run("count") or StoredRun(id="count")
            tx.put_run(evolve(run, journalled=run.journalled + 1))
        number += 1
    except StoreUnavailable:
        pass
"""
    with processes(6, location, script) as children:
        assert [child.wait() for child in children] == [0] * 6
    with open_store(location) as store:
        assert get(store, "run", "count").journalled == 300
        assert len(get(store, "unresolved")) == 50


def test_a_killed_process_leaves_its_commits_and_neither_its_locks_nor_half_a_transaction(location):
    script = """
put(store, RUN)
with store.transaction() as tx:
    tx.put_run(evolve(RUN, attempt=9))
    tx.put_effect(EFFECT)
    print("midway", flush=True)
    input()
"""
    with processes(1, location, script) as [child]:
        assert child.stdout.readline() == "midway\n"
    with open_store(location) as store, store.transaction() as tx:
        assert (tx.run(RUN.id), tx.effect(EFFECT.idempotency_key)) == (RUN, None)


def test_a_cancel_from_another_process_ends_the_wait(location, monkeypatch):
    if "://" in location:
        monkeypatch.setattr("agentfsm.store.postgres._SWEEP", 1e9)
    with open_store(location) as store:
        while store.await_cancels(0.1):
            pass
        with processes(1, location, 'do(store, "put_cancel", "run", resumable=True)'):
            while not get(store, "cancels", ["run"]):
                assert store.await_cancels(30)


def test_a_forked_child_keeps_its_commits_when_the_parent_closes_the_store(location):
    script = """
put(store, StoredRun(id="before"))
wait, go = os.pipe()
if os.fork() == 0:
    put(store, StoredRun(id="child"))
    print("forked", flush=True)
    os.read(wait, 1)
    put(store, StoredRun(id="child, later"))
    os._exit(0)
input()
put(store, StoredRun(id="parent"))
store.close()
os.write(go, b".")
os.wait()
"""
    with processes(1, location, script) as [parent]:
        assert parent.stdout.readline() == "forked\n"
        parent.communicate("\n")
    with open_store(location) as store:
        assert sorted(ids(get(store, "runs", limit=9))) == ["before", "child", "child, later", "parent"]


def test_a_locked_store_is_unavailable_to_writers_and_still_read(location):
    with open_store(location) as holder:
        put(holder, RUN)
        with holder.transaction() as tx:
            tx.run(RUN.id)
            store = open_store(location)
            assert get(store, "run", RUN.id) == RUN
            with pytest.raises(StoreUnavailable, match="lock"):
                put(store, RUN)
    with store:
        put(store, RUN)


def test_a_reader_sees_one_moment_and_cannot_write(location):
    with open_store(location) as store:
        with store.transaction(write=False) as tx:
            assert tx.run(RUN.id) is None
            put(store, RUN)
            assert tx.run(RUN.id) is None
        with pytest.raises(StoreError, match=r"read-?only"):
            get(store, "put_run", RUN)


def test_a_closed_store_says_so(location):
    with open_store(location) as store:
        store.await_cancels(0.01)
    store.close()
    for use in (lambda: put(store, RUN), lambda: store.await_cancels(1)):
        with pytest.raises(StoreError, match="closed"):
            use()


def load_fixture(location):
    script = Path(__file__).with_name(f"format_{FORMAT}.sql").read_text()
    if "://" in location:
        script = script.replace("batch INTEGER", "batch BIGINT GENERATED ALWAYS AS IDENTITY")
    run_sql(location, script)


def test_a_store_of_this_format_is_read_and_written(location):
    load_fixture(location)
    with open_store(location) as store, store.transaction() as tx:
        assert (tx.run(RUN.id), tx.unresolved(), tx.checkpoint(RUN.id)) == (RUN, [EFFECT], '{"messages":[]}')
        assert tx.cancels([RUN.id]) == {RUN.id: False}
        tx.append(RUN.id, RECORDS)
        assert tx.journal(RUN.id) == RECORDS * 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (f"UPDATE agentfsm_format SET version = {FORMAT + 1}", f"has format {FORMAT + 1}.*Upgrade agentfsm"),
        ("DELETE FROM agentfsm_format", "damaged"),
    ],
)
def test_another_format_is_refused(location, change, message):
    load_fixture(location)
    run_sql(location, change)
    with pytest.raises(StoreError, match=message):
        open_store(location)


def test_a_damaged_row_is_an_error_that_quotes_nothing(location):
    load_fixture(location)
    run_sql(location, "UPDATE agentfsm_effects SET status = 'MARKER'; UPDATE agentfsm_journal SET records = 'MARKER'")
    with open_store(location) as store:
        for method in ("effects_of", "journal"):
            with pytest.raises(StoreError, match="damaged") as raised:
                get(store, method, RUN.id)
            assert "MARKER" not in str(raised.value)


def test_a_name_that_is_not_unicode_is_refused_and_the_store_goes_on(location):
    with open_store(location) as store:
        with pytest.raises(StoreError, match="not valid Unicode"):
            put(store, RUN, StoredRun(id="\udc80"))
        assert get(store, "runs", limit=9) == []


def test_a_store_of_many_runs_is_listed_reviewed_and_pruned(location):
    with open_store(location) as store:
        numbers = range(1, 1001)
        put(store, *(StoredRun(id=f"r{n}", state="completed", created_at=n, updated_at=n) for n in numbers))
        put(store, *(effect(f"k{n}", run_id=f"r{n}", sequence=n, cleared=n + 1, updated_at=n) for n in numbers))
        put(store, StoredRun(id="r0", state="effect_uncertain"), effect("k0", "uncertain", run_id="r0"))
        assert ids(get(store, "runs", limit=2)) == ["r1000", "r999"]
        assert ids(get(store, "runs", prefix="r77", limit=2)) == ["r779", "r778"]
        assert ids(get(store, "runs", state="effect_uncertain", limit=2)) == ["r0"]
        assert keys(get(store, "unresolved")) == ["k0"]
        assert keys(get(store, "effects_in", "scope", sent_after=0, cleared_after=1001)) == ["k0"]
        assert prune(store, 1000) == (999, 999)
        assert ids(get(store, "runs", limit=9)) == ["r1000", "r0"]
