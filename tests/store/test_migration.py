"""Stores that version 0.1.0 wrote. `format_1/write.py` shows what each run did."""

import re
import time
from pathlib import Path

import pytest

import agentfsm as fsm
from agentfsm.store import migration, open_store
from agentfsm.store.protocol import StoreError, StoreUnavailable
from agentfsm.store.pruning import prune
from tests.store.format_1 import shop
from tests.store.rows import get, ids, run_sql
from tests.store.test_sql import processes

TIMES = {
    "runs": ("lease_until", "created_at", "knows_until", "updated_at"),
    "effects": ("sent_at", "updated_at", "seen_at"),
    "cancels": ("asked_at",),
}


def dump(location):
    return (Path(__file__).parent / "format_1" / ("postgres.sql" if "://" in location else "sqlite.sql")).read_text()


@pytest.fixture
def old(location):
    """As if it had been written a minute ago."""
    run_sql(location, dump(location))
    age = time.time() - 60 - float(re.search(r'\[\["completed",([\d.]+)', dump(location))[1])
    for table, columns in TIMES.items():
        run_sql(location, f"UPDATE agentfsm_{table} SET {', '.join(f'{each} = {each} + {age}' for each in columns)}")
    shop.sent.clear()
    return location


@pytest.fixture
def store(old):
    with open_store(old) as store:
        yield store


def sent():
    return [order for order, _ in shop.sent]


def later(store, conversation, *call):
    return fsm.Run(store=store, conversation=conversation).execute_sync(*call)


def test_its_runs_journals_and_cancels_are_kept(store):
    assert len(get(store, "runs", limit=99)) == 9
    assert ids(get(store, "runs", state="max_turns", limit=9)) == ["method", "twice", "stopped"]
    assert get(store, "run", "stopped").spending.usage == fsm.Usage(21, 9)
    journal = get(store, "journal", "stopped")
    assert len(journal) == 29 and journal == sorted(journal, key=lambda record: record.at)
    assert get(store, "journal", "reviewed")[-1].by == "reviewer"
    with pytest.raises(fsm.RunCancelled):
        fsm.Run(id="not begun", store=store).execute_sync(shop.refund, "a")
    with pytest.raises(fsm.NotResumable, match="for good"):
        fsm.Run.resume("unheard", store=store).execute_sync(shop.refund, "a")
    assert sent() == []


@pytest.mark.parametrize("name", ["doubted", "killed"])
def test_a_doubt_holds_until_it_is_settled(store, name):
    prune(store, time.time())
    doubts = {effect.subject: effect.idempotency_key for effect in fsm.uncertain(store)}
    assert list(doubts) == ["doubted", "killed"]
    with pytest.raises(fsm.EffectUncertain):
        later(store, name, shop.refund, name, 1)
    fsm.resolve(doubts[name], fsm.Applied("found"), store)
    assert later(store, name, shop.refund, name) == "found" and sent() == []


@pytest.mark.parametrize(
    ("name", "orders", "pay"),
    [("stopped", "abcd", shop.refund), ("twice", "aaad", shop.refund), ("method", "abcd", shop.Till("front").refund)],
)
def test_a_run_resumes_from_its_checkpoint_without_a_repeat(store, name, orders, pay):
    results = fsm.Run.resume(name, store=store).execute_sync(shop.refund_all, list(orders), pay)
    assert results == [f"refunded {order}" for order in orders] and sent() == ["d"]


def test_a_write_from_before_the_checkpoint_may_be_made_again_on_purpose(store):
    fsm.Run.resume("stopped", store=store).execute_sync(shop.refund_all, list("abca"))
    assert sent() == ["a"]


def test_a_killed_run_resumes_once_its_write_is_ruled_out(store):
    orders = ["a", "b", "killed", "d"]
    with pytest.raises(fsm.EffectUncertain) as stopped:
        fsm.Run.resume("killed", store=store).execute_sync(shop.refund_all, orders)
    fsm.resolve(stopped.value.outcome.uncertain[0].idempotency_key, fsm.NotApplied(), store)
    fsm.Run.resume("killed", store=store).execute_sync(shop.refund_all, orders)
    assert sent() == ["killed", "d"]


def test_a_later_run_is_given_or_told_of_what_was_lost_and_nothing_else(store):
    assert later(store, "unheard", shop.refund, "unheard") == "refunded unheard"
    assert later(store, "reviewed", shop.refund, "reviewed") == "seen on the statement"
    for order in "ab":
        with pytest.raises(fsm.AlreadyApplied):
            later(store, "stopped", shop.refund, order)
    assert sent() == []
    later(store, "completed", shop.refund_all, ["a", "b"])
    later(store, "unheard", shop.refund, "unheard")
    assert sent() == ["a", "b", "unheard"]


def test_a_write_that_was_ruled_out_keeps_its_key(store):
    (ruled_out,) = get(store, "effects_of", "ruled out")
    later(store, "ruled out", shop.refund_with_lookup, "ruled out")
    assert shop.sent == [("ruled out", ruled_out.idempotency_key)]


def test_processes_that_open_it_at_once_migrate_it_once(old):
    with processes(3, old, 'print(len(get(store, "runs", limit=99)), len(get(store, "unresolved")))') as children:
        assert [child.communicate()[0] for child in children] == ["9 2\n"] * 3
    with open_store(old) as store:
        fsm.Run.resume("stopped", store=store).execute_sync(shop.refund_all, list("abcd"))
    assert sent() == ["d"]


def test_it_waits_for_a_lease_and_is_refused_while_an_older_worker_is_alive(old, monkeypatch):
    run_sql(old, f"UPDATE agentfsm_runs SET lease_until = {time.time() + 600} WHERE id = 'killed'")
    with monkeypatch.context() as patch, pytest.raises(StoreUnavailable, match="older agentfsm"):
        patch.setattr(migration, "OPEN_WAIT", 0.1)
        open_store(old)
    run_sql(old, f"UPDATE agentfsm_runs SET lease_until = {time.time() + 0.3} WHERE id = 'killed'")
    open_store(old).close()


def test_a_migration_that_fails_leaves_format_1_whole(old, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(StoreError):
        patch.setattr(migration, "_make_timelines", lambda tx: tx.execute("SELECT * FROM absent"))
        open_store(old)
    run_sql(old, "SELECT seen_at FROM agentfsm_effects")
    with open_store(old) as store:
        assert len(fsm.uncertain(store)) == 2


def test_a_resume_that_completes_leaves_nothing_lost(store):
    fsm.Run.resume("stopped", store=store).execute_sync(shop.refund_all, list("abcd"))
    later(store, "stopped", shop.refund_all, ["a", "b"])
    assert sent() == ["d", "a", "b"]
