"""A client's answers on their way to a live run, or to the store. These functions block, and hold no run's lock."""

from collections.abc import Iterable, Mapping

from agentfsm import Question, QuestionStatus, Store, answer
from agentfsm.extension import Transaction
from agentfsm.integrations.ag_ui import events, inputs
from agentfsm.integrations.ag_ui.transcript import Transcript

Replies = Mapping[str, inputs.Reply]


def give(replies: Replies, asking: Transcript | None, store: Store, conversation: str) -> list[Question]:
    """Returns the stored questions that the replies are for. If one reply is unclear, none is given."""
    with store.transaction(write=False) as tx:
        stored = _stored_questions(tx, conversation, replies)
    live = {} if asking is None else _live_questions(asking, replies)
    values = {id: inputs.answer_for(question, replies[id]) for id, question in (stored | live).items()}
    for id, value in values.items():
        if not (asking and id in live and asking.run.answer(live[id].step_id, value)) and id in stored:
            answer(stored[id].id, value, store=store)
    return list(stored.values())


def _live_questions(asking: Transcript, replies: Replies) -> dict[str, Question]:
    with asking.lock:
        waiting = asking.waiting()
        return {id: asked.question for id, asked in asking.asked.items() if id in replies and asked in waiting}


def _stored_questions(tx: Transaction, conversation: str, replies: Replies) -> dict[str, Question]:
    """By the id that the client has used. Another conversation's are never found."""
    found = {id: question for id in replies if id.isprintable() and (question := tx.question(id))}
    for question in filter(events.is_client_tool, tx.open_questions(conversation)):
        found.update(dict.fromkeys(events.call_ids(question) & replies.keys(), question))
    return {id: question for id, question in found.items() if question.conversation == conversation}


def run_to_resume(questions: Iterable[Question], tx: Transaction) -> str | None:
    """The run that has an answer to act on, unless a limit or an error has ended it, or its thread has moved on."""
    for question in tx.decided_questions([question.id for question in questions]):
        runs = tx.unfinished_runs(question.conversation or "")
        newest = max(runs, key=lambda run: run.created_at, default=None)
        if newest is None or newest.id != question.run_id or question.status is not QuestionStatus.ANSWERED:
            continue
        if newest.stop_reason in (None, "pause", "cancel", "owner_lost"):
            return newest.id
    return None
