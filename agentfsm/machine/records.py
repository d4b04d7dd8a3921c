"""What a run leaves behind: journal records, which hold no payloads, and the outcome."""

from collections import Counter
from typing import Any, Literal

from attrs import field, frozen

from agentfsm.machine.effects import Effect
from agentfsm.machine.engine import Edge
from agentfsm.machine.questions import Question
from agentfsm.machine.run import RunState
from agentfsm.machine.step import EffectStatus, StepKind, StepStatus
from agentfsm.machine.text import printable
lazy from agentfsm.diagram import notebook_display


@frozen(kw_only=True)
class Record:
    """One row taken by the run, one of its steps or its phases. `row` is the row's id and `at` is Unix time."""

    run_id: str
    at: float
    machine: Literal["run", "step", "phase"]
    trigger: str
    source: str
    dest: str
    row: str
    stop_reason: str | None = None
    step_id: str | None = None
    tool_name: str | None = None
    kind: StepKind | None = None
    effect_status: EffectStatus | None = None
    by: str | None = None
    """The reviewer, for a verdict."""
    error: str | None = None
    """The name of the error's type, on the row that an error has caused."""

    @classmethod
    def of(cls, edge: Edge, machine: Literal["run", "step", "phase"], **fields: Any) -> Record:
        source, dest = str(edge.source), str(edge.dest)
        return cls(machine=machine, trigger=edge.row.trigger, source=source, dest=dest, row=edge.row_id, **fields)


def _sum(left: Any, right: Any) -> Any:
    return None if left is None or right is None else left + right


@frozen
class Usage:
    """What model calls consumed. `None` is unknown, and a sum with an unknown part is unknown."""

    input_tokens: int | None = None
    output_tokens: int | None = None
    cost: float | None = None

    @property
    def total_tokens(self) -> int | None:
        total: int | None = _sum(self.input_tokens, self.output_tokens)
        return total

    def __add__(self, other: Usage) -> Usage:
        return Usage(
            _sum(self.input_tokens, other.input_tokens),
            _sum(self.output_tokens, other.output_tokens),
            _sum(self.cost, other.cost),
        )


PAYLOAD = {"payload": True}
"""Marks the fields that hold the user's own objects. They are left out of `repr` and of JSON."""


def _payload() -> Any:
    return field(default=None, repr=False, eq=False, metadata=PAYLOAD)


@frozen(kw_only=True)
class StepRecord:
    """One model call or tool call. Each retry of a read is a step of its own."""

    id: str
    name: str
    kind: StepKind
    status: StepStatus
    effect_status: EffectStatus
    idempotency_key: str | None = None
    seconds: float = 0.0
    usage: Usage | None = None
    replayed: bool = False
    """The result came from the ledger, and nothing was sent."""
    late: bool = False
    """Its code ended after it had been abandoned."""
    incomplete: bool = False
    """A stream that did not reach its end, so `text` is only a part."""
    result: Any = _payload()
    error: BaseException | None = _payload()
    text: str | None = _payload()


_WHY_IT_ENDED = {
    "finish": "The agent returned.",
    "stop": "It was asked to stop.",
    "pause": "It was paused.",
    "cancel": "It was cancelled.",
    "deadline": "It reached its deadline.",
    "max_turns": "It used all of its turns.",
    "budget": "It reached its budget.",
    "fail": "It failed with an error.",
    "escalate": "A write gave no answer, and nothing could settle it in time.",
    "owner_lost": "Its process lost the lease on it.",
}


def why_it_ended(stop_reason: str, error: str | None = None) -> str:
    """`error` is the name of the error's type."""
    return f"It failed with {error}." if stop_reason == "fail" and error else _WHY_IT_ENDED[stop_reason]


@frozen(kw_only=True)
class Outcome:
    """Why a run ended, what happened, and what may have happened."""

    run_id: str
    state: RunState
    stop_reason: str
    """The name of the trigger that stopped it, or `finish`."""
    limit: str | None = None
    """Which limit of the budget was reached."""
    phase: str | None = None
    steps: tuple[StepRecord, ...] = ()
    uncertain: tuple[Effect, ...] = ()
    not_asked_again: tuple[Effect, ...] = ()
    """Writes that an earlier attempt made after its last checkpoint, and that this resume never asked for."""
    questions: tuple[Question, ...] = ()
    """The stored questions that it was waiting on. A resume is given their answers."""
    still_running: tuple[str, ...] = ()
    """The names of the steps, cleanups or agent that would not stop."""
    turns: int = 0
    usage: Usage = Usage()
    seconds: float = 0.0
    resumable: bool = False
    resumes_from: Literal["checkpoint", "top"] | None = None
    """Whether a resume's agent would find a checkpoint in `run.restored`. `None` if it can't be resumed."""
    stored: bool = True
    hints: tuple[str, ...] = ()
    history: list[Any] | None = _payload()
    """Through an integration: the framework's messages, with one true result for each tool call."""
    cause: Any = _payload()
    error: BaseException | None = _payload()

    def __str__(self) -> str:
        why = why_it_ended(self.stop_reason, None if self.error is None else type(self.error).__name__)
        why = why.replace("budget.", f"budget of {self.limit}.")
        lines = [f"Run {self.run_id}: {self.state} after {_count(self.turns, 'turn')}, {self.seconds:.2f} s. {why}"]
        tally = Counter(f"{step.name} {'replayed' if step.replayed else step.status}" for step in self.steps)
        if tally:
            lines.append("  Steps: " + _listed([text if n == 1 else f"{text} ({n})" for text, n in tally.items()]))
        raised = {s.idempotency_key: f" (it raised {type(s.error).__name__})" for s in self.steps if s.error}
        for effect in self.uncertain:
            key = effect.idempotency_key
            lines.append(f"  May have happened: {effect.title}, key {key}{raised.get(key, '')}")
        lines += [f"  Awaits an answer: {question.title}, id {question.id}" for question in self.questions]
        if self.not_asked_again:
            titles = _listed([effect.title for effect in self.not_asked_again])
            lines.append(f"  Happened before this resume, and not asked for again: {titles}")
        if self.still_running:
            lines.append(f"  Still running: {_listed(list(self.still_running))}")
        if not self.stored:
            lines.append("  Its ending could not be stored.")
        if self.resumable:
            start = "its last checkpoint" if self.resumes_from == "checkpoint" else "the top, as it has no checkpoint"
            lines.append(f"  It can be resumed, from {start}.")
        return "\n".join(map(printable, [*lines, *(f"  {hint}" for hint in self.hints)]))

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        return notebook_display(self)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _listed(items: list[str], most: int = 8) -> str:
    """The last items, which are those nearest to the stop."""
    return ", ".join(items if len(items) <= most else [f"{len(items) - most} more", *items[-most:]])
