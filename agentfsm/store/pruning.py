"""Removes from a store what is old and can't matter any more.

Runs go first. A run that is gone can't be resumed, so the effects that only its resume needed go next, and a prune that
is cut short leaves no resumable run without its writes.
"""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from agentfsm.machine.effects import Effect
from agentfsm.machine.ledger import Reader, Timeline, bars_another, is_needed
from agentfsm.machine.position import waits_for
from agentfsm.machine.questions import QuestionStatus
from agentfsm.store.protocol import Store, StoredRun, Transaction

_PAGE = 200
"""Rows in one transaction. A live run's commit may have to wait for that many."""
_PAUSE = 0.002
"""Seconds between two transactions, in which a live run can get SQLite's one write lock."""


class Pruned(NamedTuple):
    runs: int
    effects: int


def prune(store: Store, before: float) -> Pruned:
    """Removes the runs and effects that have not changed since `before`, and that no run can need."""
    runs = _page_by_page(store, partial(_prune_runs, before))
    effects = _page_by_page(store, partial(_prune_effects, before))
    with store.transaction() as tx:
        tx.drop_leftovers(before)
    return Pruned(runs, effects)


def _page_by_page(store: Store, prune_page: Callable[[Transaction, str], tuple[int, str | None]]) -> int:
    total, after = 0, ""
    while True:
        with store.transaction() as tx:
            removed, last = prune_page(tx, after)
        total += removed
        if last is None:
            return total
        after = last
        time.sleep(_PAUSE)


def _prune_runs(before: float, tx: Transaction, after: str) -> tuple[int, str | None]:
    page = tx.old_runs(before, after_id=after, limit=_PAGE)
    # A page is only a view. Reading a row by its id keeps a resume from taking it meanwhile.
    removed = [run.id for run in page if run.owner is None and tx.run(run.id) == run and not _is_held(tx, run, before)]
    tx.drop_runs(removed)
    return len(removed), page[-1].id if page else None


def _is_held(tx: Transaction, run: StoredRun, before: float) -> bool:
    """A run stays with each write that is recent, unresolved or still lost, so that a reviewer can read its story.

    It also stays while it has an open question, or is paused and has yet to be given an answer.
    """
    later = [Reader.beginning_at(tx.now)]
    asks = any(each.status is QuestionStatus.OPEN or run.state == "paused" for each in tx.questions_of(run.id))
    return asks or any(
        effect.updated_at >= before or (is_needed(effect, later, tx.now) and not bars_another(effect, tx.now))
        for effect in tx.effects_of(run.id)
    )


def _prune_effects(before: float, tx: Transaction, after: str) -> tuple[int, str | None]:
    page = tx.old_effects(before, after_key=after, limit=_PAGE)
    unneeded = (effect for effect in page if not _is_needed(tx, effect))
    removed = [effect.idempotency_key for effect in unneeded if tx.effect(effect.idempotency_key) == effect]
    tx.drop_effects(removed)
    return len(removed), page[-1].idempotency_key if page else None


def _is_needed(tx: Transaction, effect: Effect) -> bool:
    if is_needed(effect, _readers(tx, effect), tx.now):
        return True
    positions = tx.positions(Timeline.id_of(effect.conversation, effect.run_id))
    return waits_for(positions.values(), effect.idempotency_key)


def _readers(tx: Transaction, effect: Effect) -> Sequence[Reader]:
    """The runs that can still meet the effect, as they are live or can be resumed."""
    runs = [tx.run(effect.run_id)] if effect.conversation is None else tx.unfinished_runs(effect.conversation)
    return [run.reader for run in runs if run and run.state != "completed" and (run.owner or not run.final)]
