"""The rules for stored questions, written once for every store. Each function is part of one transaction.

A question changes only in a transaction that has read its run, and so has kept other writers from that run. That one
lock decides every race between an answer, a cancel, a new run and the asking run itself.
"""

from collections.abc import Container, Iterable
from typing import Any

from attrs import evolve

from agentfsm.machine.questions import Question
from agentfsm.store.protocol import Transaction


def ask(tx: Transaction, question: Question, *, taken: Container[str]) -> Question:
    """The question that an earlier attempt has left for the same call, or else this one, which is stored.

    `taken` are the ids that this attempt has used already, since an attempt is given each answer once.
    """
    for earlier in tx.questions_of(question.run_id):
        if earlier.digest == question.digest and earlier.id not in taken:
            return earlier
    tx.put_question(question := evolve(question, asked_at=tx.now))
    return question


def answer(tx: Transaction, question_id: str, text: str | None, reason: str | None = None) -> bool:
    """Whether this is the answer that counts. One with no JSON `text` can't be given to a resume, so it is spent."""
    if not _fire(tx, question_id, "answer", answer=text, reason=reason):
        return False
    if text is None:
        spend(tx, [question_id])
    tx.announce()
    return True


def spend(tx: Transaction, question_ids: Iterable[str]) -> None:
    for question_id in question_ids:
        _fire(tx, question_id, "spend")


def close(tx: Transaction, question_id: str) -> None:
    _fire(tx, question_id, "close")


def close_all(tx: Transaction, run_id: str) -> None:
    """For a run that will never go on."""
    for question in tx.questions_of(run_id):
        close(tx, question.id)


def supersede(tx: Transaction, conversation: str) -> None:
    """A new run has begun, so the conversation has moved on from the questions that are still open."""
    for question in tx.open_questions(conversation):
        _fire(tx, question.id, "supersede")
        tx.announce()


def _fire(tx: Transaction, question_id: str, trigger: str, **changes: Any) -> bool:
    question = tx.question(question_id)
    if question is not None:
        tx.run(question.run_id)
        question = tx.question(question_id)  # It may have changed before the run's lock was had.
    moved = question and question.after(trigger, **changes)
    if moved is not None:
        tx.put_question(moved)
    return moved is not None
