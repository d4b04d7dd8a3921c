"""What every store does alike."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from attrs import evolve

from agentfsm.machine.codec import SIZE_LIMIT
from agentfsm.machine.effects import LAPSE
from agentfsm.machine.step import EffectStatus
from agentfsm.store.protocol import StoredRun
from tests.store.rows import EFFECT, RECORDS, RUN, do, effect, get, ids, keys, put


def fill(tx):
    tx.put_run(RUN)
    tx.put_effect(EFFECT)
    tx.append(RUN.id, RECORDS)
    tx.put_checkpoint(RUN.id, "[1]")
    tx.put_cancel(RUN.id, resumable=True)


def contents(tx):
    return [
        tx.run(RUN.id),
        tx.runs(limit=9),
        tx.effect(EFFECT.idempotency_key),
        tx.effects_in(EFFECT.scope, owner="me", since=0),
        tx.effects_of(RUN.id),
        tx.unresolved(),
        tx.journal(RUN.id),
        tx.checkpoint(RUN.id),
        tx.cancels([RUN.id, "other"]),
    ]


EMPTY = [None, [], None, [], [], [], [], None, {}]
FULL = [RUN, [RUN], EFFECT, [EFFECT], [EFFECT], [EFFECT], RECORDS, "[1]", {RUN.id: True}]


@pytest.mark.parametrize("durable", [False, True])
def test_rows_are_read_back_within_the_transaction_and_after_it(store, durable):
    with store.transaction(durable=durable) as tx:
        assert contents(tx) == EMPTY
        fill(tx)
        assert contents(tx) == FULL
    with store.transaction(write=False) as tx:
        assert contents(tx) == FULL
        assert tx.now == pytest.approx(time.time(), abs=30)


def test_values_keep_their_types(store):
    with store.transaction() as tx:
        fill(tx)
    with store.transaction(write=False) as tx:
        assert tx.run(RUN.id).final is True
        assert tx.cancels([RUN.id])[RUN.id] is True
        assert tx.effect(EFFECT.idempotency_key).status is EFFECT.status
        assert tx.journal(RUN.id)[1].kind is RECORDS[1].kind
        assert tx.journal(RUN.id)[1].effect_status is RECORDS[1].effect_status


def test_a_put_replaces_every_field(store):
    bare_run, bare_effect = StoredRun(id=RUN.id), effect(EFFECT.idempotency_key)
    put(store, RUN, EFFECT)
    put(store, bare_run, bare_effect)
    with store.transaction(write=False) as tx:
        assert contents(tx) == [bare_run, [bare_run], bare_effect, *EMPTY[3:]]
        assert tx.effects_of(EFFECT.holder) == []


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_error_undoes_the_whole_transaction(store, error):
    with pytest.raises(error), store.transaction() as tx:
        fill(tx)
        raise error
    with store.transaction() as tx:
        assert contents(tx) == EMPTY
        fill(tx)
    with pytest.raises(error), store.transaction() as tx:
        tx.renew({RUN.id: RUN.owner}, 1)
        tx.append(RUN.id, RECORDS)
        tx.put_checkpoint(RUN.id, "[2]")
        tx.drop_cancel(RUN.id)
        tx.put_run(StoredRun(id=RUN.id))
        tx.put_effect(evolve(EFFECT, status=EffectStatus.COMPENSATED))
        assert tx.prune(2e9, limit=9).runs == 1
        raise error
    with store.transaction() as tx:
        assert contents(tx) == FULL


@pytest.mark.parametrize("text", ["'; DROP TABLE agentfsm_runs; --", '%s ? {0} \\ "$1"\n', "返金 🧾", "007", "1e3"])
def test_text_stays_text(store, text):
    run = StoredRun(id=text, conversation=text, owner=text, phase=text)
    write = effect(text, "uncertain", subject=text, scope=text, run_id=text, result=text, seen_by=text)
    record = evolve(RECORDS[0], tool_name=text)
    put(store, run, write)
    with store.transaction() as tx:
        tx.append(text, [record])
        tx.put_checkpoint(text, text)
        tx.put_cancel(text, resumable=False)
        assert tx.runs(prefix=text[:2], limit=9) == [run]
        assert tx.unresolved(prefix=text[:2]) == tx.effects_in(text, owner="me", since=0) == [write]
        assert (tx.journal(text), tx.checkpoint(text), tx.cancels([text])) == ([record], text, {text: False})
        assert tx.renew({text: text}, 5) == {text}


@pytest.mark.parametrize("subject", [0, "", False, "42", 42, 2**70, "\0\udc80", [], {"a": [None]}])
def test_a_subject_is_any_json(store, subject):
    put(store, effect("key", subject=subject))
    assert repr(get(store, "effect", "key").subject) == repr(subject)


def test_the_largest_result_and_checkpoint_fit(store):
    text = "x" * SIZE_LIMIT
    put(store, effect("key", result=text))
    do(store, "put_checkpoint", "run", text)
    assert len(get(store, "effect", "key").result) == len(get(store, "checkpoint", "run")) == SIZE_LIMIT


def test_runs_are_listed_newest_first_by_prefix_and_state(store):
    born = {"ab": 2, "a_c": 4, "AB": 3, "abé": 1, "b": 5}
    put(store, *(StoredRun(id=id, created_at=at, state="failed" if at % 2 else "ready") for id, at in born.items()))
    assert ids(get(store, "runs", limit=9)) == ["b", "a_c", "AB", "ab", "abé"]
    assert ids(get(store, "runs", limit=2)) == ["b", "a_c"]
    assert ids(get(store, "runs", prefix="ab", limit=9)) == ["ab", "abé"]
    assert ids(get(store, "runs", prefix="a_", limit=9)) == ["a_c"]
    assert ids(get(store, "runs", prefix="%", limit=9)) == []
    assert ids(get(store, "runs", state="failed", limit=2)) == ["b", "AB"]
    assert ids(get(store, "runs", prefix="a", state="failed", limit=9)) == ["abé"]


def test_only_a_runs_own_owner_renews_its_lease(store):
    owners = {"mine": "1", "taken": "2", "ended": None, "a": "bc", "ab": "x", "unasked": "1"}
    put(store, *(StoredRun(id=id, owner=owner) for id, owner in owners.items()))
    asked = {"mine": "1", "taken": "1", "ended": "2", "gone": "1", "a": "z", "ab": "c"}
    assert do(store, "renew", asked, 9.5) == {"mine"}
    assert do(store, "renew", {}, 1) == set()
    assert [run for run in get(store, "runs", limit=9) if run.lease_until] == [
        StoredRun(id="mine", owner="1", lease_until=9.5)
    ]


def test_a_journal_keeps_the_order_of_appending(store):
    records = [evolve(RECORDS[0], at=-number) for number in range(30)]
    for start in range(0, 30, 2):
        with store.transaction() as tx:
            tx.append("run", records[start : start + 2])
            tx.append("other", RECORDS)
            tx.append("run", [])
    assert get(store, "journal", "run") == records


def test_a_scope_leaves_out_what_the_attempt_has_seen(store):
    sightings = [(by, at) for by in (None, "a", "me", "z") for at in (None, 9.0, 10.0, 11.0)]
    put(store, *(effect(f"{by} {at}", seen_by=by, seen_at=at) for by, at in sightings), effect("far", scope="other"))
    found = sorted(keys(get(store, "effects_in", "scope", owner="me", since=10)))
    assert found == ["None 11.0", "None None", "a 11.0", "a None", "z 11.0", "z None"]


def test_a_runs_effects_are_those_that_it_sent_or_holds(store):
    put(store, effect("both", holder="run", sent_at=3), effect("held", run_id="other", holder="run", sent_at=1))
    put(store, effect("sent", holder="other", sent_at=2), effect("neither", run_id="other"))
    assert keys(get(store, "effects_of", "run")) == ["held", "sent", "both"]


def test_unresolved_effects_are_listed_oldest_first(store):
    put(store, *(effect(status.value, status, sent_at=-age) for age, status in enumerate(EffectStatus)))
    assert keys(get(store, "unresolved")) == ["uncertain", "in_flight"]
    assert keys(get(store, "unresolved", prefix="in_")) == ["in_flight"]
    assert keys(get(store, "unresolved", prefix="IN")) == keys(get(store, "unresolved", prefix="_")) == []


def test_a_final_cancel_stays_final_until_it_is_dropped(store):
    for resumable, kept in [(True, True), (True, True), (False, False), (True, False)]:
        do(store, "put_cancel", "run", resumable=resumable)
        assert get(store, "cancels", iter(["run"])) == {"run": kept}
    assert get(store, "cancels", []) == {}
    do(store, "drop_cancel", "run")
    do(store, "drop_cancel", "run")
    assert get(store, "cancels", ["run"]) == {}


def test_cancels_are_read_for_more_runs_than_a_statement_takes_parameters(store):
    do(store, "put_cancel", "69999", resumable=False)
    assert get(store, "cancels", map(str, range(70_000))) == {"69999": False}


def test_a_cancel_sent_between_two_waits_is_not_missed(store):
    while store.await_cancels(0.05):
        pass
    do(store, "put_cancel", "run", resumable=False)
    assert store.await_cancels(30)


def test_prune_keeps_each_effect_that_can_still_matter_and_its_run(store):
    now = time.time()
    old, lapsed = {"updated_at": now - 100}, {"updated_at": now - LAPSE - 100}
    kept = [
        effect("in flight", "in_flight", **lapsed),
        effect("uncertain", "uncertain", seen_at=1, **lapsed),
        effect("unseen", seen_by="gone", **old),
        effect("not applied", "not_applied", seen_at=1, **old),
        effect("recent", "compensated"),
        effect("missed by a live attempt", conversation="chat", seen_at=now - 100, **old),
    ]
    dropped = [
        effect("seen", seen_at=now - 100, **old),
        effect("seen before the live attempt", conversation="chat", seen_at=now - 300, **old),
        effect("seen by the live attempt", conversation="chat", seen_by="token", seen_at=now - 100, **old),
        effect("compensated", "compensated", **old),
        effect("unseen and lapsed", **lapsed),
        effect("not applied and lapsed", "not_applied", **lapsed),
    ]
    for write in kept + dropped:
        put(store, evolve(write, run_id=write.idempotency_key), StoredRun(id=write.idempotency_key))
    put(store, StoredRun(id="live", conversation="chat", owner="token", knows_until=now - 200))
    put(
        store, StoredRun(id="new", updated_at=now), StoredRun(id="holder"), effect("held", "in_flight", holder="holder")
    )

    assert do(store, "prune", now - 50, limit=1).effects == 1
    do(store, "prune", now - 50, limit=99)
    assert [key for key in keys(kept + dropped) if get(store, "effect", key)] == keys(kept)
    assert set(ids(get(store, "runs", limit=99))) == {*keys(kept), "live", "new", "holder"}


@pytest.mark.parametrize("reason", ["recent", "owned", "uncertain", "unseen"])
def test_prune_leaves_a_run_that_stays_the_old_writes_that_its_resume_would_repeat(store, reason):
    now = time.time()
    fields = {"recent": {"updated_at": now}, "owned": {"owner": "token"}}.get(reason, {})
    ends = {"resumable": {"state": "cancelled"}, "final": {"final": True}, "done": {"state": "completed"}}
    for run_id, end in ends.items():
        put(store, StoredRun(id=run_id, knows_until=5, **fields, **end))
        for name, seen_at in {"unseen": None, "seen by another run": 6, "checkpointed": 5}.items():
            put(store, effect(f"{run_id}, {name}", run_id=run_id, updated_at=1, seen_at=seen_at))
        if not fields:
            status = "uncertain" if reason == "uncertain" else "confirmed"
            put(store, effect(f"{run_id}'s reason", status, run_id=run_id, updated_at=now - 100))

    do(store, "prune", now - 50, limit=99)
    left = {write.idempotency_key for run_id in ends for write in get(store, "effects_of", run_id)}
    assert {key for key in left if "reason" not in key} == {"resumable, unseen", "resumable, seen by another run"}


def test_prune_takes_all_that_belongs_to_a_run_and_nothing_else(store):
    with store.transaction() as tx:
        for run in (StoredRun(id="old"), StoredRun(id="live", owner="token")):
            tx.put_run(run)
            tx.append(run.id, RECORDS)
            tx.put_checkpoint(run.id, "1")
            tx.put_cancel(run.id, resumable=False)
        tx.put_cancel("unborn", resumable=False)
        assert tx.prune(tx.now - 1, limit=9).runs == 1
        assert (tx.journal("old"), tx.checkpoint("old")) == ([], None)
        assert (tx.journal("live"), tx.checkpoint("live")) == (RECORDS, "1")
        assert "unborn" in tx.cancels(["unborn"])
        assert tx.prune(tx.now + 1, limit=9).runs == 0
        assert tx.cancels(["old", "live", "unborn"]) == {"live": False}


READS = {
    "run": lambda tx: tx.run("run"),
    "effect": lambda tx: tx.effect("key"),
    "scope": lambda tx: tx.effects_in("scope", owner="me", since=0),
    "effects of a run": lambda tx: tx.effects_of("run"),
}
CHANGES = {
    "put_run": lambda tx: tx.put_run(StoredRun(id="run", attempt=2)),
    "renew": lambda tx: tx.renew({"run": "token"}, 5),
    "put_effect": lambda tx: tx.put_effect(effect("key", version=2)),
}


@pytest.mark.parametrize(
    ("read", "change", "exists"),
    [
        *(("run", "put_run", exists) for exists in (False, True)),
        *((read, "put_effect", exists) for read in ("effect", "scope") for exists in (False, True)),
        ("run", "renew", True),
        ("effects of a run", "put_effect", True),
    ],
)
def test_what_a_writer_has_read_stays_as_it_is_until_it_commits(store, read, change, exists):
    if exists:
        put(store, StoredRun(id="run", owner="token"), effect("key"))
    changed = threading.Event()

    def rival():
        with store.transaction() as tx:
            CHANGES[change](tx)
        changed.set()

    with ThreadPoolExecutor() as threads, store.transaction() as tx:
        before = READS[read](tx)
        attempt = threads.submit(rival)
        assert not changed.wait(0.15)
        assert READS[read](tx) == before
    attempt.result()
    with store.transaction(write=False) as tx:
        assert READS[read](tx) != before


def test_racing_threads_claim_each_scope_once_and_lose_no_update(store):
    def race(seed):
        for number in range(25):
            with store.transaction(durable=number % 5 == 0) as tx:
                run = tx.run(f"run {number}") or StoredRun(id=f"run {number}")
                tx.put_run(evolve(run, journalled=run.journalled + 1))
            with store.transaction() as tx:
                if not tx.effects_in(f"scope {number}", owner="me", since=0):
                    tx.put_effect(effect(f"{seed} {number}", "in_flight", scope=f"scope {number}"))

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(race, range(6)))
    assert [run.journalled for run in get(store, "runs", limit=99)] == [6] * 25
    assert len(get(store, "unresolved")) == 25


def test_one_transaction_changes_effects_of_very_many_scopes(store):
    put(store, *(effect(str(number), scope=str(number)) for number in range(8000)))
    assert len(do(store, "effects_of", "run")) == 8000


@pytest.mark.parametrize("marked", [["a"], ["a", "b", "doubted", "missing"]])
def test_only_confirmed_effects_are_marked_as_seen_and_the_first_time_stays(store, marked):
    put(store, effect("a", "confirmed"), effect("b", "confirmed"), effect("doubted", "uncertain"))
    with store.transaction() as tx:
        tx.mark_seen(marked, by="me")
        tx.mark_seen(marked, at=5.0)
        tx.mark_seen(marked, at=9.0)
    found = [get(store, "effect", key) for key in ("a", "b", "doubted")]
    seen = {each.idempotency_key: (each.seen_by, each.seen_at) for each in found if each.seen_by or each.seen_at}
    assert seen == dict.fromkeys(marked[:2], ("me", 5.0))


def test_a_put_after_a_read_stores_all_of_the_new_row(store):
    """SQL stores set only the columns that differ from what they have read."""
    put(store, StoredRun(id=RUN.id), plain := effect(EFFECT.idempotency_key, "confirmed"))
    with store.transaction() as tx:
        read = tx.run(RUN.id), tx.effect(EFFECT.idempotency_key)
        tx.put_run(RUN), tx.put_effect(EFFECT)
        assert (tx.run(RUN.id), tx.effect(EFFECT.idempotency_key)) == (RUN, EFFECT)
        tx.renew({RUN.id: RUN.owner}, 1.0)
        tx.put_run(RUN), tx.put_effect(read[1])
        assert (tx.run(RUN.id), tx.effect(EFFECT.idempotency_key)) == (RUN, plain)
        tx.mark_seen([EFFECT.idempotency_key], by="me")
        tx.put_effect(plain)
    assert get(store, "effect", EFFECT.idempotency_key) == plain
