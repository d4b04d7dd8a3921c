"""What became of a run, in words. The terminal and the run's page only lay these out, so they can't disagree.

An account is made from the journal and the ledger, and like the journal it holds no arguments or results.
"""

import json
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

from attrs import field, frozen

from agentfsm.machine.effects import Effect
from agentfsm.machine.questions import Question, QuestionStatus
from agentfsm.machine.records import Record, why_it_ended
from agentfsm.machine.run import ENDS, RUN
from agentfsm.machine.step import OPEN_STATUSES, EffectStatus
from agentfsm.machine.text import moment

Command = Callable[..., str]
"""Turns a command's words into a line to paste."""

REPLAYED = "replayed, not sent again"
_STOPS = {row.trigger for row in RUN.rows if row.path == "stop"}


def plain_command(*words: str) -> str:
    return shlex.join(("agentfsm", *words))


@frozen
class Notice:
    """Something that a person should know or do. `facts` and `commands` are by their labels."""

    text: str
    facts: Mapping[str, object] = field(factory=dict)
    commands: Mapping[str, str] = field(factory=dict)


@frozen(kw_only=True)
class Entry:
    """A step, a child run, a move between phases or a stop. Times are seconds since its attempt began."""

    name: str
    kind: str
    """A step's kind, or `run`, `phase` or `stop`."""
    result: str
    status: str
    """The state that it is in now, or `replayed`."""
    at: float
    seconds: float | None = None
    """`None` for a moment, and for a step that was never started."""
    child: int | None = None
    """The number of the child run that it belongs to."""


@frozen
class Attempt:
    """The run from its start, or from a resume, until it next ended."""

    title: str
    seconds: float
    entries: Sequence[Entry]


def doubt(effect: Effect, command: Command) -> Notice:
    resolve = partial(command, "resolve", effect.idempotency_key)
    verdicts = {"If it did": resolve("--applied"), "If not": resolve("--not-applied")}
    return Notice(f"May have happened: {effect.title}", _facts_of(effect), verdicts)


def _facts_of(effect: Effect) -> dict[str, object]:
    facts = {
        "Key": effect.idempotency_key,
        "Details": _as_json(effect.details),
        "Sent": moment(effect.sent_at),
        "Raised": effect.error,
        "Run": _whereabouts(effect.run_id, effect.conversation),
        **{f"Lookup {n}": f"{moment(each.at)}: {each.answer}" for n, each in enumerate(effect.lookups, 1)},
    }
    return {label: fact for label, fact in facts.items() if fact is not None}


def _as_json(details: object) -> str | None:
    return None if details is None else json.dumps(details, ensure_ascii=False)


def asking(question: Question, command: Command) -> Notice:
    facts = {
        "Question": question.content,
        "Details": _as_json(question.details),
        "Asked": moment(question.asked_at),
        "Run": _whereabouts(question.run_id, question.conversation),
    }
    answer = partial(command, "answer", question.id)
    choices = {"To approve": answer("--yes"), "To refuse": answer("--no")}
    return Notice(
        f"Awaits {'approval' if question.approval else 'an answer'}: {question.title}",
        {label: fact for label, fact in facts.items() if fact is not None},
        choices if question.approval else {"To answer": answer("--text", "TEXT")},
    )


def _whereabouts(run_id: str, conversation: str | None) -> str:
    return run_id if conversation is None else f"{run_id}, in conversation {conversation}"


def resume_command(run_id: str, command: Command) -> str:
    return command("resume", run_id, "FILE.py:FUNCTION", "ARGS")


@frozen(kw_only=True)
class Account:
    run_id: str
    state: str
    stop_reason: str | None
    records: Sequence[Record]
    """In the journal's order, with those of its children."""
    effects: Sequence[Effect]
    questions: Sequence[Question] = ()
    owner_lost: bool = False
    resumable: bool = False
    facts: Mapping[str, object] = field(factory=dict)
    command: Command = plain_command

    @classmethod
    def of(cls, records: Iterable[Record], effects: Iterable[Effect], run_id: str | None = None) -> Account:
        """From a journal alone. Without `run_id`, it is of the run that moved last: the root, once it has ended."""
        journal = list(records)
        if not journal:
            raise ValueError("A run's page needs at least one record, and this run has none.")
        moves = [record for record in journal if record.machine == "run"]
        run_id = run_id or (moves or journal)[-1].run_id
        last = next((record for record in reversed(moves) if record.run_id == run_id), None)
        state, reason = (RUN.initial, None) if last is None else (last.dest, last.stop_reason)
        facts = {"Began": moment(journal[0].at)}
        return cls(run_id=run_id, state=state, stop_reason=reason, records=journal, effects=list(effects), facts=facts)

    @property
    def title(self) -> str:
        return f"Run {self.run_id}: {self.state}" + " (owner lost)" * self.owner_lost

    @property
    def why(self) -> str:
        if self.owner_lost:
            return "Its process has gone silent, so nothing is running it."
        if self.stop_reason is None:
            return "It has not ended."
        failure = next((record for record in reversed(self.path("run")) if record.trigger == "fail"), None)
        sentences = [why_it_ended(self.stop_reason, None if failure is None else failure.error)]
        if self.state not in ENDS:
            sentences.append("It is still ending.")
        elif self.state == "effect_uncertain" and not self.doubts:
            sentences.append("What was uncertain has since been settled.")
        return " ".join(sentences)

    @property
    def doubts(self) -> list[Notice]:
        return [doubt(effect, self.command) for effect in self.effects if effect.status is EffectStatus.UNCERTAIN]

    @property
    def looked_up(self) -> list[Notice]:
        """The writes that have been looked up, and are no longer uncertain."""
        settled = (effect for effect in self.effects if effect.lookups and effect.status is not EffectStatus.UNCERTAIN)
        return [Notice(f"Looked up, and now {effect.status}: {effect.title}", _facts_of(effect)) for effect in settled]

    @property
    def notices(self) -> list[Notice]:
        """All that waits for a person."""
        unanswered = (question for question in self.questions if question.status is QuestionStatus.OPEN)
        return [*self.doubts, *(asking(question, self.command) for question in unanswered)]

    @property
    def next_commands(self) -> dict[str, str]:
        """By their labels. They come after those of `notices`."""
        if self.resumable:
            return {"To resume it": resume_command(self.run_id, self.command)}
        if self.state not in ENDS and not self.owner_lost:
            return {"To stop it": self.command("cancel", self.run_id)}
        return {}

    @property
    def writes(self) -> list[tuple[str, str, str]]:
        """Each with its status and key. One that was replayed is here once, since it happened once."""
        return [(effect.title, effect.status, effect.idempotency_key) for effect in self.effects]

    def path(self, machine: str) -> list[Record]:
        """The rows that the run itself took, in its own table (`run`) or that of its phases (`phase`)."""
        return [record for record in self.records if (record.machine, record.run_id) == (machine, self.run_id)]

    @property
    def attempts(self) -> list[Attempt]:
        parts: list[list[Record]] = [[]]
        for record in self.records:
            if (record.machine, record.run_id, record.trigger) == ("run", self.run_id, "resume"):
                parts.append([])
            if record.by is None:  # A reviewer's verdict may come days later, and is no part of an attempt's time.
                parts[-1].append(record)
        reader = _Reader(self)
        return [reader.attempt(number, part) for number, part in enumerate(parts, 1) if part]


class _Reader:
    """Turns a journal's records into entries."""

    def __init__(self, account: Account) -> None:
        self._root = account.run_id
        self._writes = {effect.step_id: effect.title for effect in account.effects}
        self._children: dict[str, int] = {}
        self._histories: dict[object, list[Record]] = defaultdict(list)
        for record in account.records:
            self._history_of(record).append(record)
            if record.run_id != self._root:
                self._children.setdefault(record.run_id, len(self._children) + 1)

    def _history_of(self, record: Record) -> list[Record]:
        return self._histories[record.step_id or (record.machine, record.run_id)]

    def attempt(self, number: int, records: list[Record]) -> Attempt:
        began, ended = records[0].at, records[-1].at
        entries = [entry for record in records if (entry := self._entry(record, began, ended))]
        return Attempt(f"Attempt {number}, {moment(began)}", ended - began, entries)

    def _entry(self, record: Record, began: float, ended: float) -> Entry | None:
        """A step or a child run has one entry, at its first record."""
        history, child = self._history_of(record), self._children.get(record.run_id)
        last, is_first = history[-1], record is history[0]
        entry = partial(Entry, at=max(0.0, record.at - began), status=last.dest, child=child)
        if record.machine == "step" and is_first:
            return entry(
                name=self._writes.get(record.step_id or "", str(record.tool_name)),
                kind=str(record.kind),
                result=_course(history),
                status="replayed" if last.trigger == "replay" else last.dest,
                seconds=_time_running(history, ended),
            )
        if record.machine == "phase":
            return entry(name=record.trigger, kind="phase", result=f"{record.source} → {record.dest}")
        if record.machine == "run" and child and is_first:
            return entry(name=f"child {child}", kind="run", result=last.dest, seconds=last.at - record.at, child=None)
        if record.machine == "run" and not child and record.trigger in _STOPS:
            return entry(name=record.trigger, kind="stop", result=why_it_ended(record.trigger, record.error))
        return None


def _course(step: list[Record]) -> str:
    """Each end that a step has reached, or else the state that it is in."""
    ends = [record for record in step if record.dest not in OPEN_STATUSES]
    return " → ".join(map(_end, ends or step[-1:]))


def _end(record: Record) -> str:
    if record.trigger == "replay":
        return REPLAYED
    if record.by is not None:
        return f"{record.effect_status} by {record.by}, {moment(record.at)}"
    return str(record.effect_status) if record.source == "effect_uncertain" else record.dest + _error_of(record)


def _error_of(record: Record) -> str:
    return "" if record.error is None else f" ({record.error})"


def _time_running(step: list[Record], otherwise_until: float) -> float | None:
    if not any(record.trigger == "start" for record in step):
        return None
    return next((record.at for record in step if record.dest not in OPEN_STATUSES), otherwise_until) - step[0].at
