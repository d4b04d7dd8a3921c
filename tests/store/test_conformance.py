"""What every store does alike."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from attrs import evolve

from agentfsm.machine.codec import SIZE_LIMIT
from agentfsm.machine.effects import VOID
from agentfsm.machine.ledger import FOR_EVER, LAPSE, Timeline
from agentfsm.machine.step import EffectStatus
from agentfsm.store.protocol import RunFilter, StoredRun, Ticket
from agentfsm.store.pruning import prune
from tests.store.rows import EFFECT, RECORDS, RUN, TIMELINE, do, effect, get, ids, keys, put


def fill(tx):
    tx.put_run(RUN)
    tx.put_effect(EFFECT)
    tx.put_timeline(TIMELINE)
    tx.append(RUN.id, RECORDS)
    tx.put_checkpoint(RUN.id, "[1]")
    tx.put_cancel(RUN.id, resumable=True)


def contents(tx):
    return [
        tx.run(RUN.id),
        tx.runs(limit=9),
        tx.effect(EFFECT.idempotency_key),
        tx.effects_in(EFFECT.scope, sent_after=0, cleared_after=0),
        tx.effects_of(RUN.id),
        tx.unresolved(),
        tx.journal(RUN.id),
        tx.checkpoint(RUN.id),
        tx.cancels([RUN.id, "other"]),
        tx.timeline(TIMELINE.id),
    ]


EMPTY = [None, [], None, [], [], [], [], None, {}, Timeline(TIMELINE.id)]
FULL = [RUN, [RUN], EFFECT, [EFFECT], [EFFECT], [EFFECT], RECORDS, "[1]", {RUN.id: True}, TIMELINE]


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
        tx.drop_runs([RUN.id])
        tx.drop_effects([EFFECT.idempotency_key])
        tx.drop_leftovers(2e9)
        raise error
    with store.transaction() as tx:
        assert contents(tx) == FULL


@pytest.mark.parametrize("text", ["'; DROP TABLE agentfsm_runs; --", '%s ? {0} \\ "$1"\n', "返金 🧾", "007", "1e3"])
def test_text_stays_text(store, text):
    run = StoredRun(id=text, conversation=text, owner=text, phase=text)
    write = effect(text, "uncertain", subject=text, scope=text, run_id=text, result=text, kept_by=(text,))
    record = evolve(RECORDS[0], tool_name=text)
    put(store, run, write)
    with store.transaction() as tx:
        tx.append(text, [record])
        tx.put_checkpoint(text, text)
        tx.put_cancel(text, resumable=False)
        assert tx.runs(prefix=text[:2], limit=9) == [run]
        assert tx.unresolved(prefix=text[:2]) == tx.effects_in(text, sent_after=0, cleared_after=0) == [write]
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


def test_a_scope_leaves_out_what_was_read_or_cleared_before(store):
    places = [(1, None), (2, 12), (3, VOID), (4, 10), (5, 11), (6, None)]
    put(store, *(effect(str(sent), sequence=sent, cleared=cleared) for sent, cleared in places))
    put(store, effect("far", scope="other", sequence=7))
    assert keys(get(store, "effects_in", "scope", sent_after=0, cleared_after=10)) == ["1", "2", "5", "6"]
    assert keys(get(store, "effects_in", "scope", sent_after=2, cleared_after=0)) == ["4", "5", "6"]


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
    with_their_runs = [
        effect("in flight", "in_flight", **lapsed),
        effect("uncertain", "uncertain", **lapsed),
        effect("lost", **old),
        effect("ruled out", "not_applied", **old),
        effect("recent", "compensated", cleared=VOID),
    ]
    alone = [
        effect("missed by a live attempt", conversation="chat", cleared=6, **old),
        effect("once", once=FOR_EVER, cleared=1, **lapsed),
    ]
    dropped = [
        effect("cleared", cleared=1, **old),
        effect("cleared before the live attempt", conversation="chat", cleared=5, **old),
        effect("kept by the live attempt", conversation="chat", cleared=6, kept_by=("live",), **old),
        effect("compensated", "compensated", cleared=VOID, **old),
        effect("lost and lapsed", **lapsed),
        effect("ruled out and lapsed", "not_applied", **lapsed),
        effect("once an hour", once=3600.0, cleared=1, **lapsed),
    ]
    every = with_their_runs + alone + dropped
    for write in every:
        put(store, evolve(write, run_id=write.idempotency_key), StoredRun(id=write.idempotency_key))
    put(store, StoredRun(id="live", conversation="chat", owner="token", began=5, created_at=now - 200))
    put(store, StoredRun(id="new", updated_at=now), StoredRun(id="holder"))
    put(store, effect("held", "in_flight", holder="holder"))

    assert prune(store, now - 50) == (len(alone + dropped), len(dropped))
    assert [key for key in keys(every) if get(store, "effect", key)] == keys(with_their_runs + alone)
    assert set(ids(get(store, "runs", limit=99))) == {*keys(with_their_runs), "live", "new", "holder"}


@pytest.mark.parametrize("conversation", [False, True])
@pytest.mark.parametrize("reason", ["recent", "uncertain", "lost"])
def test_prune_leaves_a_run_that_stays_the_old_writes_that_its_resume_would_repeat(store, reason, conversation):
    now = time.time()
    ends = {"resumable": {"state": "cancelled"}, "final": {"final": True}, "done": {"state": "completed"}}
    for run_id, end in ends.items():
        within = {"conversation": run_id} if conversation else {}
        put(store, StoredRun(id=run_id, began=5, updated_at=now if reason == "recent" else 0, **within, **end))
        olds = {"lost": {}, "cleared by another run": {"cleared": 6}, "checkpointed": {"kept_by": (run_id,)}}
        for name, fields in olds.items():
            put(store, effect(f"{run_id}, {name}", run_id=run_id, updated_at=1, **within, **fields))
        if reason != "recent":
            status = "uncertain" if reason == "uncertain" else "confirmed"
            put(store, effect(f"{run_id}'s reason", status, run_id=run_id, updated_at=now - 100, **within))

    prune(store, now - 50)
    left = {write.idempotency_key for run_id in ends for write in get(store, "effects_of", run_id)}
    assert {key for key in left if "reason" not in key} == {"resumable, lost", "resumable, cleared by another run"}


def test_prune_takes_all_that_belongs_to_a_run_and_nothing_else(store):
    with store.transaction() as tx:
        for run in (StoredRun(id="old"), StoredRun(id="live", owner="token")):
            tx.put_run(run)
            tx.append(run.id, RECORDS)
            tx.put_checkpoint(run.id, "1")
            tx.put_cancel(run.id, resumable=False)
            tx.put_timeline(Timeline(Timeline.id_of(None, run.id), 3))
        tx.put_cancel("unborn", resumable=False)
        now = tx.now
    assert prune(store, now - 1).runs == 1
    with store.transaction() as tx:
        assert (tx.journal("old"), tx.checkpoint("old"), tx.timeline("run:old").sequence) == ([], None, 0)
        assert (tx.journal("live"), tx.checkpoint("live"), tx.timeline("run:live").sequence) == (RECORDS, "1", 3)
        assert "unborn" in tx.cancels(["unborn"])
    assert prune(store, now + 60).runs == 0
    assert get(store, "cancels", ["old", "live", "unborn"]) == {"live": False}


READS = {
    "run": lambda tx: tx.run("run"),
    "effect": lambda tx: tx.effect("key"),
    "scope": lambda tx: tx.effects_in("scope", sent_after=0, cleared_after=0),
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
                if not tx.effects_in(f"scope {number}", sent_after=0, cleared_after=0):
                    tx.put_effect(effect(f"{seed} {number}", "in_flight", scope=f"scope {number}"))

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(race, range(6)))
    assert [run.journalled for run in get(store, "runs", limit=99)] == [6] * 25
    assert len(get(store, "unresolved")) == 25


def test_one_transaction_changes_effects_of_very_many_scopes(store):
    put(store, *(effect(str(number), scope=str(number)) for number in range(8000)))
    assert len(do(store, "effects_of", "run")) == 8000


@pytest.mark.parametrize("marked", [["a"], ["a", "b", "doubted", "missing"]])
def test_only_confirmed_effects_are_kept_and_cleared_and_the_first_clearing_stays(store, marked):
    put(store, effect("a", "confirmed"), effect("b", "confirmed"), effect("doubted", "uncertain"))
    with store.transaction() as tx:
        tx.keep(marked, "me")
        tx.keep(marked, 'a "run", too')
        tx.clear(marked, 5)
        tx.clear(marked, 9)
    found = [get(store, "effect", key) for key in ("a", "b", "doubted")]
    seen = {each.idempotency_key: (each.kept_by, each.cleared) for each in found if each.kept_by or each.cleared}
    assert seen == dict.fromkeys(marked[:2], (("me", 'a "run", too'), 5))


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
        tx.keep([EFFECT.idempotency_key], "me")
        tx.put_effect(plain)
    assert get(store, "effect", EFFECT.idempotency_key) == plain


def test_runs_are_filtered(store):
    put(store, StoredRun(id="a", conversation="chat", created_at=1, owner="x", lease_until=5))
    put(store, StoredRun(id="b", created_at=2), StoredRun(id="c", created_at=3, owner="y", lease_until=9))
    subjects = {"a": "Order 42", "b": 42, "c": ["42", 7]}
    put(store, *(effect(run_id, run_id=run_id, subject=subject) for run_id, subject in subjects.items()))
    for only, wanted in [
        (RunFilter(conversation="chat"), ["a"]),
        (RunFilter(began_after=1, began_before=3), ["b"]),
        (RunFilter(lapsed_by=6), ["a"]),
        (RunFilter(subject="order 42"), ["a"]),
        (RunFilter(subject="42"), ["b"]),
        (RunFilter(subject='["42",7]'), ["c"]),
        (RunFilter(subject="42", conversation="chat"), []),
    ]:
        assert ids(get(store, "runs", only=only, limit=9)) == wanted, only


def test_tickets_are_kept_by_conversation_until_they_are_dropped_or_old(store):
    with store.transaction() as tx:
        for ticket in (Ticket("a", "chat", 1, 5), Ticket("b", "chat", 2, 5), Ticket("c", "other", 1, 5)):
            tx.put_ticket(ticket)
        tx.put_ticket(Ticket("b", "chat", 2, 9))
        tx.drop_ticket("a")
    assert get(store, "tickets", "chat") == [Ticket("b", "chat", 2, 9)]
    do(store, "drop_leftovers", 6)
    assert [len(get(store, "tickets", conversation)) for conversation in ("chat", "other")] == [1, 0]
