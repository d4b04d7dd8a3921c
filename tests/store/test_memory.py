"""The default store forgets each effect once no call can meet it, and no sooner."""

import time

import pytest

from agentfsm.machine.effects import VOID
from agentfsm.machine.ledger import LAPSE, Reader, Timeline
from agentfsm.store.memory import MemoryStore, default_store
from tests.store.rows import do, effect, get, keys, put

CHAT = Timeline.id_of("chat", "")


@pytest.fixture
def store():
    return MemoryStore()


def enter(store, run_id, began=0, timeline=CHAT):
    store.enter(run_id, timeline, Reader(run_id, began, store.now()))


def test_the_default_is_one_forgetful_store_that_never_blocks():
    assert default_store() is default_store()
    assert (default_store().keeps_runs, default_store().lanes) == (False, 0)


def test_it_keeps_what_is_unresolved_lost_or_ruled_out(store):
    statuses = ("in_flight", "uncertain", "confirmed", "not_applied")
    kept = [effect(status, status, conversation="chat") for status in statuses]
    enter(store, "run")
    put(store, *kept, effect("undone", "compensated", conversation="chat", cleared=VOID))
    put(store, effect("cleared", conversation="chat", cleared=2))
    store.leave("run", CHAT)
    assert set(get(store, "effects_of", "run")) == set(kept)


def test_a_cleared_effect_is_kept_for_the_attempts_that_began_before(store):
    for run_id, began in [("first", 0), ("second", 1), ("run", 0), ("later", 2)]:
        enter(store, run_id, began)
    enter(store, "stranger", timeline=Timeline.id_of("other", ""))
    put(store, effect("key", conversation="chat", cleared=2))
    for token in ("run", "first", "first"):
        store.leave(token, CHAT)
        assert get(store, "effect", "key")
    store.leave("second", CHAT)
    assert get(store, "effect", "key") is None


def test_a_run_without_a_conversation_leaves_only_what_is_unresolved_or_once(store):
    enter(store, "run", timeline=(own := Timeline.id_of(None, "run")))
    put(store, *(effect(status, status) for status in ("confirmed", "not_applied", "uncertain")))
    put(store, effect("once", once=60.0))
    store.leave("run", own)
    assert keys(get(store, "effects_of", "run")) == ["once", "uncertain"]


def test_a_lost_write_lapses_after_a_day_and_not_when_the_wall_clock_steps(store, monkeypatch):
    put(store, effect("lost", conversation="chat"), effect("uncertain", "uncertain", conversation="chat"))
    store.leave("run", CHAT)
    for clock, left in [("time", ["lost", "uncertain"]), ("monotonic", ["uncertain"])]:
        with monkeypatch.context() as patch:
            patch.setattr(time, clock, lambda now=getattr(time, clock): now() + LAPSE + 60)  # noqa: B008
            store.leave("stranger", "another timeline")
        assert keys(get(store, "effects_of", "run")) == left


def test_it_does_not_grow_even_in_a_conversation_that_is_never_idle(store):
    def size_after(numbers):
        for number in numbers:
            enter(store, f"r{number}", number)
            enter(store, f"a{number}", timeline=(own := Timeline.id_of(None, f"a{number}")))
            put(store, effect(f"k{number}", run_id=f"r{number}", conversation="chat", cleared=number + 1))
            put(store, effect(f"j{number}", run_id=f"a{number}", scope=f"a{number}"))
            do(store, "put_timeline", Timeline(own, 1))
            store.leave(f"a{number}", own)
            store.leave(f"r{number - 1}", CHAT)
        return size(store)

    assert size_after(range(1000)) >= size_after(range(1000, 5000))


def size(value):
    """How many things a store, or a part of one, holds."""
    if isinstance(value, dict):
        return len(value) + sum(map(size, value.values()))
    return size(vars(value)) if type(value).__module__ == MemoryStore.__module__ else 0
