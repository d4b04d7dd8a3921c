import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from agentfsm.store import open_store
from agentfsm.store.protocol import StoredRun, StoreError, StoreUnavailable
from agentfsm.store.sql import FORMAT
from tests.store.rows import EFFECT, RUN, do, effect, get, put, run_sql


@pytest.fixture
def path(tmp_path):
    return tmp_path / "runs.db"


@pytest.mark.parametrize("name", ["a/b/runs.db", "what? 100%25 #1 返金.db", "file:runs.db", "~/runs.db"])
def test_any_path_is_made_and_is_private(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    with open_store(name) as store:
        monkeypatch.chdir("/")
        put(store, RUN)
        files = [file for file in tmp_path.rglob("*") if file.is_file()]
        assert [file.stat().st_mode & 0o777 for file in files] == [0o600] * 3
    with open_store(tmp_path / name.removeprefix("~/")) as store:
        assert get(store, "run", RUN.id) == RUN


def test_an_empty_file_becomes_a_private_store(path):
    path.touch(0o644)
    with open_store(path) as store:
        put(store, RUN)
    assert path.stat().st_mode & 0o777 == 0o600


def test_a_sqlite_that_could_not_renew_a_lease_is_refused_at_once(path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    with pytest.raises(StoreError, match=r"needs 3\.35 or later"):
        open_store(path)
    assert not path.exists()


def test_only_durable_commits_wait_for_the_disk(path):
    with open_store(path) as store:
        for durable in (True, False, False, True, False, True):
            with store.transaction(durable=durable) as tx:
                assert tx.execute("PRAGMA journal_mode") == [("wal",)]
                assert tx.execute("PRAGMA synchronous") == [(2 if durable else 1,)]


def test_the_tables_change_only_with_the_format(path, tmp_path):
    def tables(path):
        with closing(sqlite3.connect(path)) as connection:
            return [str(sql).split() for (sql,) in connection.execute("SELECT sql FROM sqlite_master ORDER BY name")]

    open_store(path).close()
    run_sql(tmp_path / "fixture.db", Path(__file__).with_name(f"format_{FORMAT}.sql").read_text())
    assert tables(path) == tables(tmp_path / "fixture.db")


def newer(path):
    open_store(path).close()
    run_sql(path, f"UPDATE agentfsm_format SET version = {FORMAT + 1}")


def cut_short(path):
    open_store(path).close()
    path.write_bytes(path.read_bytes()[:10_000])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (newer, "Upgrade agentfsm"),
        (cut_short, "is damaged"),
        (lambda path: path.write_text("id,amount\n" * 500), "not an agentfsm store"),
        (lambda path: path.write_text("{}"), "not an agentfsm store"),
        (lambda path: path.write_text("\n"), "not an agentfsm store"),
        (lambda path: run_sql(path, "CREATE TABLE runs (id)"), "not an agentfsm store"),
        (lambda path: run_sql(path, "PRAGMA journal_mode = WAL; CREATE TABLE runs (id)"), "not an agentfsm store"),
    ],
    ids=["newer", "cut short", "text", "short text", "one byte", "another database", "another database with a WAL"],
)
def test_a_file_that_cannot_be_used_is_named_and_not_touched(path, make, message):
    def folder():
        return {
            file: (file.read_bytes(), file.stat().st_mode, file.stat().st_mtime_ns) for file in path.parent.iterdir()
        }

    make(path)
    before = folder()
    with pytest.raises(StoreError, match=message) as raised:
        open_store(path)
    assert str(path) in str(raised.value)
    assert not isinstance(raised.value, StoreUnavailable)
    assert folder() == before


def test_damage_deep_in_the_file_is_an_error_when_it_is_met(path):
    with open_store(path) as store:
        put(store, *(StoredRun(id=str(number)) for number in range(2000)))
    data = path.read_bytes()
    path.write_bytes(data[:-40_960] + bytes(40_960))
    with open_store(path) as store, pytest.raises(StoreError, match="is damaged"):
        get(store, "runs", limit=2000)


def test_a_folder_or_a_path_through_a_file_is_refused(path):
    path.touch()
    with pytest.raises(StoreError, match="not an agentfsm store"):
        open_store(path.parent)
    with pytest.raises(StoreError, match="can't be made"):
        open_store(path / "runs.db")


def test_a_full_disk_stores_no_part_of_the_transaction(path):
    with open_store(path) as store:
        do(store, "execute", "PRAGMA max_page_count = 1")
        with pytest.raises(StoreError, match="disk is full"):
            put(store, RUN, effect("key", result="x" * 100_000))
        assert get(store, "run", RUN.id) is None
        put(store, EFFECT)


@pytest.mark.parametrize("cleared", [None, 5001], ids=["read by this attempt", "cleared before it began"])
def test_earlier_effects_add_no_work_to_a_write(path, cleared):
    def instructions(store):
        steps = []
        with store.transaction() as tx:
            tx._connection.set_progress_handler(lambda: steps.append(1), 1)
            tx.run("run"), tx.effect("key"), tx.effects_of("run"), tx.unresolved(), tx.journal("run")
            assert tx.effects_in("scope", sent_after=0 if cleared else 5000, cleared_after=cleared or 0) == []
        return len(steps)

    with open_store(path) as store:
        when_empty = instructions(store)
        put(store, *(effect(str(n), run_id=str(n), sequence=n, cleared=cleared) for n in range(1, 5001)))
        assert instructions(store) < 2 * when_empty


def test_a_driver_is_imported_only_for_its_own_store(path):
    script = """
import sys
from agentfsm.store import open_store
assert open_store(":memory:").keeps_runs and "sqlite3" not in sys.modules
open_store(sys.argv[1])
assert "psycopg" not in sys.modules
sys.modules["psycopg"] = None
open_store("postgresql://127.0.0.1/runs")
"""
    result = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True)
    assert result.stderr.endswith("Install agentfsm with its `postgres` extra.\n")


@pytest.mark.parametrize(
    "address",
    [
        "host=db password=s3cret",
        '"postgresql://u:s3cret@db"',
        "jdbc:postgresql://u:s3cret@db",
        "postgresql:/u:s3cret@db",
    ],
)
def test_a_mistyped_address_of_a_database_is_not_taken_for_a_file(address, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(StoreError, match="Write it as postgresql://") as caught:
        open_store(address)
    assert "s3cret" not in str(caught.value) and not list(tmp_path.iterdir())
