"""A question that a step has put to a person, and the table of its life in a store.

Invariants:
- A question takes one answer. It is for the call with the question's digest, in the run that asked.
- An approval is spent by the intent of the write that it allows, so it lets at most one request out.

Who wins a race: whichever of an answer, a final cancel and a new run in the conversation commits first.
"""

from enum import StrEnum
from typing import Any

from attrs import evolve, field, frozen

from agentfsm.machine.definition import Actor, Definition, Row
from agentfsm.machine.engine import Machine


class QuestionStatus(StrEnum):
    OPEN = "open"
    ANSWERED = "answered"
    SPENT = "spent"
    CLOSED = "closed"


QUESTION = Definition(
    name="question",
    states=QuestionStatus,
    initial="open",
    final=("spent", "closed"),
    rows=[
        Row("answer", "open", "answered", by=Actor.CALLER, path="normal"),
        Row("spend", "answered", "spent", by=Actor.RUNTIME, path="normal"),
        Row("supersede", "open", "closed", by=Actor.RUNTIME, path="stop"),
        Row("close", ("open", "answered"), "closed", by=Actor.RUNTIME, path="stop"),
    ],
)


@frozen
class Question:
    """It awaits `run.answer(step_id, value)`, or with a store `fsm.answer(id, value)`."""

    step_id: str
    name: str
    approval: bool
    """It is a write that awaits `True` or `False`."""
    content: Any = field(hash=False)
    """What the step has asked. For an approval it is the arguments, which are never stored."""
    id: str = field(default="", kw_only=True)
    run_id: str = field(default="", kw_only=True)
    """The root run, which is the one to resume."""
    conversation: str | None = field(default=None, kw_only=True)
    subject: Any = field(default=None, kw_only=True, hash=False)
    details: Any = field(default=None, kw_only=True, hash=False)
    call_id: str | None = field(default=None, kw_only=True, repr=False)
    """The model's id for the call, if an integration knew it."""
    digest: str = field(default="", kw_only=True, repr=False)
    """A digest of the function, its arguments and what it has asked."""
    status: QuestionStatus = field(default=QuestionStatus.OPEN, kw_only=True)
    asked_at: float = field(default=0.0, kw_only=True, repr=False)
    answer: str | None = field(default=None, kw_only=True, repr=False)
    """JSON text."""
    reason: str | None = field(default=None, kw_only=True, repr=False)

    @property
    def title(self) -> str:
        return self.name if self.subject is None else f"{self.name} for {self.subject}"

    def check(self, value: object) -> None:
        """Raises unless `value` can be its answer. The text "no" must not approve a write for being true."""
        if self.approval and not isinstance(value, bool):
            raise TypeError(f"Answer the approval of {self.name} with True or False, not {value!r}.")

    def after(self, trigger: str, **changes: Any) -> Question | None:
        """The question after the trigger's row. `None` if the table refuses the trigger."""
        machine = Machine(QUESTION, self.status)
        if machine.attempt(trigger) is None:
            return None
        return evolve(self, status=QuestionStatus(machine.state), **changes)
