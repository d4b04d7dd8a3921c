"""The default store forgets each effect as soon as no call can meet it, and no sooner."""

import random
import time

import pytest
from attrs import evolve

from agentfsm.machine.effects import LAPSE, Call, decide
from agentfsm.store.memory import MemoryStore, default_store
from tests.store.rows import effect, get, keys, put


@pytest.fixture
def store():
    return MemoryStore()


def seen(key, by, **fields):
    return effect(key, seen_by=by, seen_at=time.time(), **{"conversation": "chat"} | fields)


def test_the_default_is_one_forgetful_store_that_never_blocks():
    assert default_store() is default_store()
    assert (default_store().keeps_runs, default_store().lanes) == (False, 0)


def test_it_keeps_what_is_unresolved_unseen_or_not_applied(store):
    kept = [effect(status, status, conversation="chat") for status in ("in_flight", "confirmed", "not_applied")]
    kept.append(seen("uncertain", "me", status="uncertain", updated_at=0))
    store.enter("me", "chat", "run")
    put(store, *kept, effect("compensated", "compensated"), seen("seen", "me"))
    store.leave("me")
    assert set(get(store, "effects_of", "run")) == set(kept)


def test_a_seen_effect_is_kept_for_the_attempts_that_began_before(store):
    for token, conversation in [("first", "chat"), ("second", "chat"), ("me", "chat"), ("stranger", "other")]:
        store.enter(token, conversation, token)
    put(store, seen("key", "me"))
    while time.time() <= get(store, "effect", "key").seen_at:
        pass
    store.enter("later", "chat", "later")
    for token in ("me", "first", "first"):
        store.leave(token)
        assert get(store, "effect", "key")
    store.leave("second")
    assert get(store, "effect", "key") is None


def test_a_run_without_a_conversation_leaves_only_what_is_unresolved(store):
    store.enter("me", None, "run")
    put(store, *(effect(status, status) for status in ("confirmed", "not_applied", "uncertain")))
    store.enter("stranger", "run", "other")
    store.leave("stranger")
    assert len(get(store, "effects_of", "run")) == 3
    store.leave("me")
    assert keys(get(store, "effects_of", "run")) == ["uncertain"]


def test_an_effect_lapses_a_day_after_its_last_change(store, monkeypatch):
    now = time.time()
    put(store, effect("lapses"), effect("sent again", "not_applied"), effect("uncertain", "uncertain"))
    put(store, effect("sent again", "in_flight"))
    monkeypatch.setattr(time, "time", lambda: now + LAPSE + 60)
    put(store, effect("new"))
    assert keys(get(store, "effects_of", "run")) == ["new", "sent again", "uncertain"]


def test_a_transaction_that_fails_drops_nothing(store):
    put(store, unseen := effect("key", conversation="chat"))
    with pytest.raises(ValueError), store.transaction() as tx:
        tx.put_effect(seen("key", "me"))
        raise ValueError
    assert get(store, "effect", "key") == unseen


def test_it_does_not_grow_even_in_a_conversation_that_is_never_idle(store):
    def size_after(numbers):
        for number in numbers:
            store.enter(f"t{number}", "chat", f"r{number}")
            store.enter("alone", None, f"a{number}")
            put(store, seen(f"k{number}", f"t{number}", run_id=f"r{number}", scope=f"s{number}"))
            put(store, effect(f"j{number}", run_id=f"a{number}", scope=f"a{number}"))
            store.leave("alone")
            store.leave(f"t{number - 1}")
        return size(store)

    assert size_after(range(1000)) >= size_after(range(1000, 5000)) - 100


def size(value):
    """How many things a store, or a part of one, holds."""
    if isinstance(value, dict):
        return len(value) + sum(map(size, value.values()))
    return size(vars(value)) if type(value).__module__ == MemoryStore.__module__ else 0


@pytest.mark.parametrize("seed", range(10))
def test_forgetting_changes_no_decision(seed, monkeypatch):
    chance, clock = random.Random(seed), [0.0]
    monkeypatch.setattr(time, "time", lambda: clock[0])
    stores, attempts, writes = [MemoryStore(), MemoryStore(keeps_runs=True)], {}, []
    for number in map(str, range(400)):
        clock[0] += chance.choice([0, 1, 1, LAPSE / 20])
        move = chance.choice(["enter", "leave", "write", "see", "see"]) if attempts else "enter"
        token = chance.choice(list(attempts)) if attempts else None
        if move == "enter":
            chat = chance.choice("ab")
            attempts[number] = chat, stores[0].enter(number, chat, number)
        elif move == "leave":
            stores[0].leave(token)
            del attempts[token]
        else:
            if move == "write" or not writes:
                chat, status = attempts[token][0], chance.choice(["confirmed", "not_applied", "compensated"])
                write = effect(number, status, conversation=chat, scope=chat, sent_at=int(number))
                writes.append(write)
            else:
                write = evolve(writes.pop(chance.randrange(len(writes))), seen_by=token, seen_at=clock[0])
            for store in stores:
                put(store, write)
        for token, (chat, began) in attempts.items():
            call = Call(digest="", knows_until=began)
            ours, full = (decide(call, get(store, "effects_in", chat, owner=token, since=began)) for store in stores)
            assert ours == full
