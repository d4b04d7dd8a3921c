"""Libraries that are tied to a thread work in a guarded program as they do in the same program alone."""

import shutil
import sqlite3
import threading
from contextlib import closing

import anyio
import django
import pytest
import sqlalchemy
from django.conf import settings
from django.db import connection, transaction
from django.http import JsonResponse
from django.test import RequestFactory
from playwright.sync_api import sync_playwright
from sqlalchemy.orm import scoped_session, sessionmaker

import agentfsm as fsm
from tests.promises.kit import ALONE, GUARDED

both_ways = pytest.mark.parametrize("guard", [ALONE, GUARDED], ids=["alone", "guarded"])


@pytest.fixture
def sql():
    """Runs a statement through Django, which keeps a connection for each thread."""
    if not settings.configured:
        settings.configure(DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}})
        django.setup()

    def sql(statement, *values):
        with connection.cursor() as cursor:
            return cursor.execute(statement, values).fetchall()

    sql("create table notes(text)")
    yield sql
    sql("drop table notes")


@both_ways
def test_a_django_view_commits_and_rolls_back_its_tools_writes(guard, sql):
    committed = []

    def note(text):
        sql("insert into notes values (%s)", text)
        transaction.on_commit(lambda: committed.append(text))

    def agent(prompt):
        guard.write(note, on_uncertain="tell")(guard.model(str.upper)(prompt))
        return guard.read(sql)("select text from notes")

    @transaction.atomic
    def view(request):
        sql("insert into notes values ('asked')")
        notes = guard.run(agent, request.GET["prompt"])
        transaction.set_rollback("undo" in request.GET)
        return JsonResponse(notes, safe=False)

    assert view(RequestFactory().get("/?prompt=no&undo")).text == '[["asked"], ["NO"]]'
    assert view(RequestFactory().get("/?prompt=yes")).text == '[["asked"], ["YES"]]'
    assert (sql("select text from notes"), committed) == ([("asked",), ("YES",)], ["YES"])


@both_ways
def test_tools_and_cleanups_share_a_sqlite3_connection_that_was_made_before_the_run(guard):
    def note(text):
        with database:
            return database.execute("insert into notes values (?)", [text]).lastrowid

    def agent():
        if guard is GUARDED:
            fsm.current_run().on_dispose(lambda: note("end"))
        ids = [guard.write(note)(guard.model(str.upper)(text)) for text in "aab"]
        cursor = guard.read(lambda: database.execute("select text from notes"))()
        return ids, type(cursor), cursor.description[0][0], cursor.fetchone(), list(cursor)

    with closing(sqlite3.connect(":memory:")) as database:
        database.execute("create table notes(text)")
        assert guard.run(agent) == ([1, 2, 3], sqlite3.Cursor, "text", ("A",), [("A",), ("B",)])
        assert database.execute("select count(*) from notes").fetchone() == (3 + (guard is GUARDED),)


@both_ways
def test_the_agent_commits_what_its_tool_added_to_a_scoped_session(guard, tmp_path):
    engine = sqlalchemy.create_engine(f"sqlite:///{tmp_path}/notes.db", poolclass=sqlalchemy.NullPool)
    session = scoped_session(sessionmaker(engine))

    def note(text):
        session.execute(sqlalchemy.text("insert into notes values (:text)"), {"text": text})

    def agent():
        guard.write(note)(guard.model(str.upper)("a"))
        session.commit()

    session.execute(sqlalchemy.text("create table notes(text)"))
    guard.run(agent)
    session.remove()
    with engine.connect() as other:
        assert other.execute(sqlalchemy.text("select text from notes")).all() == [("A",)]


@pytest.fixture(scope="class")
def page():
    """Playwright's sync API keeps an event loop running on this thread for as long as it is open."""
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()


class TestPlaywright:
    @both_ways
    def test_runs_and_their_tools_share_one_page(self, guard, page):
        def agent():
            for _ in range(2):
                guard.write(page.click)(guard.model(str.lower)("BUTTON"))
            return guard.read(page.inner_text)("button")

        page.set_content("<button onclick='this.innerText++'>0</button>")
        assert [guard.run(agent), guard.run(agent), page.inner_text("button")] == ["2", "4", "4"]


@pytest.mark.parametrize("moved", ["model call", "step with a timeout", "own step", "own run", "agent under a loop"])
def test_no_thread_local_value_passes_from_one_run_to_another(moved):
    local = threading.local()

    def swap(user):
        found, local.user = getattr(local, "user", None), user
        return found

    serve = {
        "model call": lambda user: fsm.Run().execute_sync(fsm.model(swap), user),
        "step with a timeout": lambda user: fsm.Run().execute_sync(fsm.write(swap, timeout=30), user),
        "own step": lambda user: fsm.Run().execute_sync(fsm.read(swap, thread="own"), user),
        "own run": lambda user: fsm.Run(thread="own").execute_sync(swap, user),
        "agent under a loop": lambda user: anyio.run(fsm.Run().execute, swap, user),
    }[moved]
    assert [serve(f"user {number}") for number in range(20)] == [None] * 20
