"""A root attempt's questions: it stores them, passes on the answers that reach the store, and pauses a run that waits.

Invariants:
- A question is stored before its step takes the `ask` row, so whoever hears of it can answer it from anywhere.
- A stored question's step takes no answer that the store has not accepted first.
- A question stays open in the store only if its step was ended by the stop of the root run.

A write that asks after it has started can't be taken up again by a resume, so its question is not stored.

Methods are called under the run's lock, unless they take a transaction or say otherwise.
"""

import json
import os
from collections.abc import Callable, Iterable
from functools import partial
from math import inf
from typing import Any

from attrs import evolve

from agentfsm.concurrency.clock import Timer
from agentfsm.concurrency.lock import Signal
from agentfsm.machine.codec import dumps
from agentfsm.machine.questions import Question, QuestionStatus
from agentfsm.machine.step import EffectStatus
from agentfsm.machine.text import printable
from agentfsm.runtime.base.core import AttemptCore
from agentfsm.runtime.persistence.session import StoreSession
from agentfsm.runtime.steps.step import Answer, Step
from agentfsm.store import questions as stored
from agentfsm.store.protocol import Transaction

_SUPERSEDED = Answer(False, "a newer run of the conversation has begun", is_given=False)


class Questions:
    def __init__(
        self, root: AttemptCore, session: StoreSession, open_steps: Callable[[], Iterable[Step]], pause_after: float
    ) -> None:
        self._root, self._session, self._open_steps, self._pause_after = root, session, open_steps, pause_after
        self._taken: set[str] = set()
        """The ids of all the stored questions that this attempt has asked."""
        self._storing: dict[Step, Signal] = {}
        self._waiting: dict[Step, Question] = {}
        self._answering: list[Step] = []
        """The steps whose answers `run.answer` is storing. It gives them the very object, so they skip its JSON."""
        self._given: list[str] = []
        self._timers: dict[Step, Timer] = {}
        self.unanswered: tuple[Question, ...] = ()
        """Those that the run's stop has left open."""

    # Asking

    def ask(self, step: Step, content: Any, **facts: Any) -> Signal:
        """`facts` are fields of the question. The signal is set by an answer, and by whatever rules one out."""
        call_id = None if step.tool_call is None else step.tool_call.id
        question = Question(
            *(step.id, step.name, not step.machine.started, content),
            id=os.urandom(8).hex(),
            run_id=self._root.id,
            conversation=self._session.conversation,
            call_id=call_id and printable(call_id),
            **facts,
        )
        if not self._session.is_shared or step.machine.effect_status is EffectStatus.IN_FLIGHT:
            return step.ask(question)
        over, draft = Signal(), evolve(question, content=None if question.approval else _as_data(content))
        store = partial(stored.ask, question=draft, taken=self._taken)
        self._storing[step] = over
        self._session.submit(store, partial(self._stored, step, question, over), durable=True)
        return over

    def _stored(self, step: Step, asked: Question, over: Signal, row: Question | None, error: Exception | None) -> None:
        if error is not None:
            self._root.fail(error)
        if row is not None:
            self._taken.add(row.id)
        if self._storing.get(step) is not over:  # The step has withdrawn the question meanwhile.
            return None if row is None else self._give_up(row)
        if row is not None:
            self._waiting[step] = row
        del self._storing[step]
        answered = step.ask(evolve(asked, id=row.id, asked_at=row.asked_at) if row else asked)
        answered.then(partial(self._stop_waiting, step))
        answered.then(over.set)
        if row is not None and not answered.done:
            self._session.watch_question(row.id, lambda news: self._root.lock.post(partial(self._heard, step, news)))
            self._check_idle_in(self._pause_after, step)
            self._heard(step, row)
        return None

    def withdraw(self, step: Step) -> None:
        """The step's function no longer awaits its answer, and may go on without one."""
        self._storing.pop(step, None)
        step.take_answer(Answer(None, is_given=False))

    def _stop_waiting(self, step: Step) -> None:
        question = self._waiting.pop(step, None)
        if question is None:
            return
        self._session.watch_question(question.id, None)
        if (timer := self._timers.pop(step, None)) is not None:
            timer.cancel()
        if step.answer is not None and step.answer.is_given:
            self._given.append(question.id)
        elif step.answer is not _SUPERSEDED:
            self._give_up(question)

    def _give_up(self, question: Question) -> None:
        if self._root.machine.stop_reason is None:
            self._session.submit(partial(stored.close, question_id=question.id), lambda *_: None)
        else:
            self.unanswered += (question,)

    # Answering

    def _heard(self, step: Step, row: Question) -> None:
        """The store's worker repeats this until the step stops waiting, so a refused `answer` row is tried again."""
        awaited = self._waiting.get(step)
        if awaited is None or awaited.id != row.id or step in self._answering:
            return
        if row.status is QuestionStatus.CLOSED:
            step.take_answer(_SUPERSEDED)
        elif row.answer is not None:
            step.take_answer(Answer(json.loads(row.answer), row.reason))

    def answer(self, step: Step, value: Any) -> bool:
        """Called outside the lock, since it waits for the store. Returns whether this is the answer that counts."""
        with self._root.lock:
            question = self._waiting.get(step)
            if question is None:
                return step.take_answer(Answer(value))
            self._answering.append(step)
        won = False
        try:
            with self._session.store.transaction(durable=True) as tx:
                counts = stored.answer(tx, question.id, _as_json(value))
            won = counts
        finally:
            with self._root.lock:
                self._answering.remove(step)
                if won and self._waiting.get(step) is question:
                    step.take_answer(Answer(value))
        return won

    def spend_approval(self, tx: Transaction, write: Step) -> None:
        """Part of the commit that stores the write's intent."""
        if write.question is not None and write.question.id in self._taken:
            stored.spend(tx, [write.question.id])

    def take_for_checkpoint(self) -> list[str]:
        """The answers given since the last checkpoint. A resume from this one must not be given them again."""
        given, self._given = self._given, []
        return given

    # Pausing

    def _check_idle_in(self, seconds: float, step: Step) -> None:
        if seconds != inf and step in self._waiting:
            when = self._root.clock.now() + seconds
            self._timers[step] = self._root.call_at(when, partial(self._pause_if_idle, step))

    def _pause_if_idle(self, step: Step) -> None:
        if step not in self._waiting:
            return
        if all(each in self._waiting or each.can_be_paused for each in self._open_steps()):
            self._root.stop_gracefully("pause")
        else:  # Through a timer, since a change is announced in the middle of its transition.
            self._root.lock.next_change().then(partial(self._check_idle_in, 0.0, step))


def _as_json(value: Any) -> str | None:
    try:
        return dumps(value)
    except TypeError, ValueError, RecursionError:
        return None


def _as_data(content: Any) -> Any:
    """What has no JSON form is the application's own object, whose `repr` may hold a password."""
    text = _as_json(content)
    return f"<{type(content).__name__}>" if text is None else json.loads(text)
