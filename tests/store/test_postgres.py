import subprocess
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from threading import Barrier

import psycopg
import pytest

import agentfsm as fsm
from agentfsm.store import open_store
from agentfsm.store.protocol import StoredRun, StoreError, StoreUnavailable
from tests.servers import PgBouncer, free_port
from tests.store.rows import EFFECT, RUN, do, effect, get, put, run_sql

SECRET = "hunter2"


def refusal(url):
    """All that a traceback of the error would show."""
    with pytest.raises(StoreError) as raised:
        open_store(url)
    return "".join(traceback.format_exception(raised.value))


def retried(action):
    """As the runtime would."""
    give_up = time.monotonic() + 10
    while time.monotonic() < give_up:
        with suppress(StoreUnavailable):
            return action()
    return action()


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("postgresql://me:{0}@127.0.0.1:{port}/db", "Connection refused"),
        ("postgres://127.0.0.1:{port}/db?password={0}", "Connection refused"),
        ("postgresql://me:{0}@{0}@127.0.0.1:{port}/db", "percent-encode"),
        ("postgresql://me:{0}/{0}@127.0.0.1:{port}/db", "percent-encode"),
        ("postgresql://me:{0}/?{0}@127.0.0.1:{port}/db", "percent-encode"),
        ("postgresql://me:{0}%zz@127.0.0.1:{port}/db", "percent-encode"),
        ("postgresql://me:{0}%ff@127.0.0.1:{port}/db", "percent-encode"),
        ("postgresql://me:{0}@[::1:{port}/db", "can't be read"),
        ("postgresql://127.0.0.1:{0}", "can't be read"),
        ("postgresql+psycopg://me:{0}@127.0.0.1:{port}/db", "no store for postgresql+psycopg://"),
        ("mysql://me:{0}@127.0.0.1:{port}/db", "no store for mysql://"),
    ],
)
def test_a_url_that_fails_shows_its_password_nowhere(url, message, caplog, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    caplog.set_level("DEBUG")
    shown = refusal(url.format(SECRET, port=free_port()))
    assert message in shown
    assert SECRET not in shown + caplog.text
    assert not list(tmp_path.iterdir())


@pytest.mark.scale
def test_a_wrong_password_or_database_is_named(postgres):
    shown = refusal(postgres.url().replace(postgres.password, SECRET))
    assert "password authentication failed" in shown
    assert SECRET not in shown
    assert 'database "absent" does not exist' in refusal(postgres.url("absent"))


@pytest.mark.scale
def test_stores_share_a_database_with_other_tables_and_with_each_other(postgres_url):
    run_sql(postgres_url, "CREATE TABLE runs (id TEXT); CREATE SCHEMA other")
    with open_store(postgres_url) as store, open_store(f"{postgres_url}?options=-csearch_path%3Dother") as other:
        put(store, RUN)
        assert get(other, "run", RUN.id) is None


@pytest.mark.scale
def test_a_new_first_schema_on_the_search_path_hides_nothing(postgres_url):
    with open_store(postgres_url) as store:
        put(store, EFFECT)
    run_sql(postgres_url, "CREATE SCHEMA AUTHORIZATION tester")
    with open_store(postgres_url) as store:
        assert get(store, "unresolved") == [EFFECT]
        open_store(f"{postgres_url}?options=-csearch_path%3Dtester").close()
        assert get(store, "unresolved") == [EFFECT]
    assert "public and tester each hold a store" in refusal(postgres_url)


@pytest.mark.scale
def test_a_schema_may_have_any_name_but_must_exist(postgres_url):
    run_sql(postgres_url, """CREATE SCHEMA "It's 100%; ?" """)
    with psycopg.connect(postgres_url, autocommit=True) as connection:
        set_path = f"ALTER DATABASE {connection.info.dbname} SET search_path ="
        connection.execute(f"{set_path} absent")
        assert "No schema" in refusal(postgres_url)
        connection.execute(f"""{set_path} "It's 100%; ?" """)
    with open_store(postgres_url) as store:
        put(store, RUN)
        assert get(store, "run", RUN.id) == RUN


@pytest.mark.scale
def test_runs_and_cancels_work_behind_pgbouncer_and_leave_nothing_in_its_sessions(postgres, postgres_url):
    sent = []

    @fsm.write
    def send(number):
        sent.append(number)

    def agent():
        do(store, "put_cancel", "waiting", resumable=False)
        fsm.read(time.sleep, timeout=30)(30)

    with PgBouncer(postgres, postgres_url) as pooler, open_store(pooler.url) as store:
        with ThreadPoolExecutor(5) as threads:
            list(threads.map(lambda number: fsm.Run(store=store).execute_sync(send, number), range(20)))
        assert sorted(sent) == list(range(20))
        with pytest.raises(fsm.RunCancelled):
            fsm.Run(store=store, id="waiting").execute_sync(agent)
        with psycopg.connect(pooler.url, autocommit=True, prepare_threshold=None) as neighbour:
            left = "SELECT name FROM pg_prepared_statements UNION SELECT pg_listening_channels()"
            assert [neighbour.execute(left).fetchall() for _ in range(3)] == [[]] * 3


@pytest.mark.scale
@pytest.mark.parametrize("crash", [False, True])
def test_a_restart_loses_no_commit_and_the_store_comes_back(postgres, postgres_url, crash, caplog):
    caplog.set_level("DEBUG")
    with open_store(f"{postgres_url}?options=-csynchronous_commit%3Doff") as store:
        store.await_cancels(1)
        put(store, RUN)
        with pytest.raises(StoreUnavailable), store.transaction() as tx:
            tx.put_effect(EFFECT)
            postgres.stop(crash=crash)
        with pytest.raises(StoreUnavailable):
            put(store, EFFECT)
        store.await_cancels(0.3)
        postgres.start()
        assert retried(lambda: get(store, "run", RUN.id)) == RUN
        assert get(store, "unresolved") == []
        do(store, "put_cancel", RUN.id, resumable=False)
        assert store.await_cancels(30)
    assert postgres.password not in caplog.text


@pytest.mark.scale
def test_a_restart_fails_one_transaction_however_many_connections_were_idle(postgres, postgres_url):
    with open_store(postgres_url) as store:
        with ExitStack() as stack:
            for _ in range(store.lanes):
                stack.enter_context(store.transaction(write=False))
        postgres.restart()
        with pytest.raises(StoreUnavailable):
            put(store, RUN)
        put(store, RUN)


@pytest.mark.scale
def test_a_store_that_is_left_open_is_closed_at_exit(postgres_url):
    script = """
import atexit, sys, threading
atexit.register(lambda: print(threading.active_count()))
from agentfsm.store import open_store
store = open_store(sys.argv[1])
"""
    result = subprocess.run([sys.executable, "-c", script, postgres_url], capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("1\n", "")


@pytest.mark.scale
def test_a_cancel_whose_notification_is_lost_is_still_found(postgres_url):
    with open_store(postgres_url) as store:
        assert store.await_cancels(30)
        run_sql(postgres_url, "INSERT INTO agentfsm_cancels VALUES ('run', FALSE, 0)")
        assert store.await_cancels(30)
        assert get(store, "cancels", ["run"]) == {"run": False}


@pytest.mark.scale
def test_a_frozen_workers_transaction_is_ended_so_that_another_can_take_over(postgres_url):
    with open_store(postgres_url) as frozen, open_store(postgres_url) as other:
        put(frozen, RUN)
        with pytest.raises(StoreUnavailable), frozen.transaction() as tx:
            tx.run(RUN.id)
            tx.put_effect(EFFECT)
            retried(lambda: put(other, StoredRun(id=RUN.id, owner="other")))
        assert get(frozen, "run", RUN.id).owner == "other"
        assert get(frozen, "unresolved") == []


@pytest.mark.scale
def test_unrelated_runs_do_not_wait_for_each_other(postgres_url):
    with open_store(postgres_url) as store, store.transaction() as tx:
        tx.put_run(RUN)
        tx.put_effect(EFFECT)
        put(store, StoredRun(id="other"), effect("other"))
        assert get(store, "run", "other")


@pytest.mark.scale
def test_a_deadlock_fails_one_side_in_a_way_that_may_be_retried(postgres_url):
    both = Barrier(2, timeout=30)

    def lock(first, second):
        with store.transaction() as tx:
            tx.run(first)
            both.wait()
            tx.run(second)

    with open_store(postgres_url) as store, ThreadPoolExecutor() as threads:
        sides = [threads.submit(lock, *order) for order in ("ab", "ba")]
        assert {type(side.exception()) for side in sides} == {StoreUnavailable, type(None)}


@pytest.mark.scale
def test_the_clock_is_the_servers(postgres_url, monkeypatch):
    now = time.time()
    monkeypatch.setattr(time, "time", lambda: 0.0)
    with open_store(postgres_url) as store, store.transaction() as tx:
        assert tx.now == pytest.approx(now, abs=60)
