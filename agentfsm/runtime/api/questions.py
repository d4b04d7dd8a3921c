"""Pausing a run and answering its questions, with nothing but its store. These calls block briefly."""

from typing import Any

from agentfsm.machine.codec import dumps
from agentfsm.machine.questions import Question
from agentfsm.runtime.api.review import checked_store
from agentfsm.runtime.base.limits import text
from agentfsm.store import operations
from agentfsm.store import questions as stored
from agentfsm.store.protocol import Store


def pause(run_id: str, *, store: Store) -> bool:
    """Pauses a run in whichever process has it. `False` if no process has, and then nothing changes."""
    with _keeping_runs(store).transaction(durable=True) as tx:
        return operations.request_pause(tx, text("run_id", run_id))


def questions(store: Store) -> list[Question]:
    """The questions that await an answer, the oldest first. Their runs may be live, paused or dead."""
    with _keeping_runs(store).transaction(write=False) as tx:
        return tx.open_questions()


def answer(id: str, value: Any, *, store: Store, reason: str | None = None) -> bool:
    """Answers a stored question. `False` if it has been answered or closed already, and then nothing changes.

    A live run goes on at once, and any other gets the answer on its resume. The agent is told a refusal's `reason`.
    """
    reason = None if reason is None else text("reason", reason)
    with _keeping_runs(store).transaction(durable=True) as tx:
        question = tx.question(text("id", id))
        if question is None:
            raise LookupError(f"The store has no question {id!r}. Give the id of one in fsm.questions(store).")
        question.check(value)
        return stored.answer(tx, id, dumps(value), reason)


def _keeping_runs(store: Store) -> Store:
    if not (store := checked_store(store)).keeps_runs:
        raise ValueError("This needs a store that keeps runs. Give it, and the run, store=fsm.open_store(...).")
    return store
