"""The step's table, its guards, and the facts that they read.

Invariants:
- The user's function is called only after `start`, which a stopped run refuses.
- A write that was sent leaves `running` as `succeeded`, as `failed` on its own word that nothing was applied, or as
  `effect_uncertain`. Only evidence leaves `effect_uncertain`, and the agent supplies none.
"""

from enum import StrEnum
from typing import Any, ClassVar, Protocol

from agentfsm.machine.definition import Actor, Definition, Row
from agentfsm.machine.engine import Machine
from agentfsm.machine.run import RunMachine, may_start


class StepKind(StrEnum):
    MODEL = "model"
    READ = "read"
    WRITE = "write"


class StepStatus(StrEnum):
    PENDING = "pending"
    AWAITING_INPUT = "awaiting_input"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"
    TIMED_OUT = "timed_out"
    SKIPPED = "skipped"
    EFFECT_UNCERTAIN = "effect_uncertain"


class EffectStatus(StrEnum):
    NONE = "none"
    NOT_STARTED = "not_started"
    IN_FLIGHT = "in_flight"
    CONFIRMED = "confirmed"
    NOT_APPLIED = "not_applied"
    UNCERTAIN = "uncertain"
    COMPENSATED = "compensated"


class Preconditions(Protocol):
    """What only the running step can tell."""

    def has_time(self) -> bool: ...

    def phase_allows(self) -> bool: ...


def run_allows(step: StepMachine) -> bool:
    """The step's run has not stopped, and passes its own guard `may_start`."""
    return step.facts.stop_reason is None and may_start(step.facts)


def phase_allows(step: StepMachine) -> bool:
    """The step is a model call, or a tool that the phase of its run, and of each run around it, allows."""
    return step.preconditions is None or step.preconditions.phase_allows()


def has_time(step: StepMachine) -> bool:
    """As much time is left as the step `needs`."""
    return step.preconditions is None or step.preconditions.has_time()


def started(step: StepMachine) -> bool:
    """The user's function has been called."""
    return step.started


def sent(step: StepMachine) -> bool:
    """The step is a write, and the user's function has been called."""
    return step.started and step.kind is StepKind.WRITE


_RUNTIME = Actor.RUNTIME
_MAY_START = ("run_allows", "phase_allows", "has_time")
_BEGUN = ("awaiting_input", "running")

STEP = Definition(
    name="step",
    states=StepStatus,
    initial="pending",
    final=("succeeded", "failed", "cancelled", "timed_out", "skipped", "effect_uncertain"),
    groups={"begun": _BEGUN},
    guards=[run_allows, phase_allows, has_time, started, sent],
    rows=[
        Row("start", "pending", "running", guards=_MAY_START, by=_RUNTIME, path="normal"),
        Row("skip", "pending", "skipped", by=_RUNTIME, path="stop"),
        Row("skip", "awaiting_input", "cancelled", unless="started", by=_RUNTIME, path="stop"),
        Row("replay", "pending", "succeeded", by=_RUNTIME),
        Row("ask", ("pending", "running"), "awaiting_input", guards="run_allows", by=_RUNTIME),
        Row("answer", "awaiting_input", "running", guards=("run_allows", "started"), by=Actor.CALLER),
        Row("answer", "awaiting_input", "pending", guards="run_allows", by=Actor.CALLER),
        Row("succeed", "running", "succeeded", by=_RUNTIME, path="normal"),
        Row("succeed", "awaiting_input", "effect_uncertain", guards="sent", by=_RUNTIME),
        Row("succeed", "awaiting_input", "cancelled", by=_RUNTIME),
        Row("decline", _BEGUN, "failed", guards="sent", by=_RUNTIME),
        Row("fail", _BEGUN, "effect_uncertain", guards="sent", by=_RUNTIME),
        Row("fail", _BEGUN, "failed", by=_RUNTIME),
        Row("cancel", _BEGUN, "effect_uncertain", guards="sent", by=_RUNTIME, path="stop"),
        Row("cancel", _BEGUN, "cancelled", by=_RUNTIME, path="stop"),
        Row("time_out", _BEGUN, "effect_uncertain", guards="sent", by=_RUNTIME, path="stop"),
        Row("time_out", _BEGUN, "timed_out", by=_RUNTIME, path="stop"),
        Row("confirm", "effect_uncertain", "succeeded", by=(_RUNTIME, Actor.REVIEWER)),
        Row("rule_out", "effect_uncertain", "failed", by=(_RUNTIME, Actor.REVIEWER)),
        Row("compensate", "effect_uncertain", "failed", by=_RUNTIME),
    ],
)

OPEN_STATUSES = frozenset(("pending", "awaiting_input", "running"))

_EFFECT_BY_STATUS = {
    "awaiting_input": EffectStatus.IN_FLIGHT,
    "running": EffectStatus.IN_FLIGHT,
    "succeeded": EffectStatus.CONFIRMED,
    "failed": EffectStatus.NOT_APPLIED,
    "effect_uncertain": EffectStatus.UNCERTAIN,
}


def effect_status(kind: StepKind, status: str, last_trigger: str | None, *, started: bool) -> EffectStatus:
    if kind is not StepKind.WRITE:
        return EffectStatus.NONE
    if last_trigger == "compensate":
        return EffectStatus.COMPENSATED
    return _EFFECT_BY_STATUS[status] if started or status == "succeeded" else EffectStatus.NOT_STARTED


class StepMachine(Machine):
    """`STEP` with its facts, among them those of its run."""

    __slots__ = ("facts", "kind", "preconditions", "started")
    state_type = StepStatus

    def __init__(
        self,
        kind: StepKind,
        run: RunMachine,
        preconditions: Preconditions | None = None,
        *,
        definition: Definition = STEP,
        state: str | None = None,
        started: bool = False,
    ) -> None:
        Machine.__init__(self, definition, state)
        self.kind = kind
        self.facts = run
        self.preconditions = preconditions
        self.started = started

    def _note_start(self) -> None:
        self.started = True

    trigger_actions: ClassVar[dict[str, Any]] = {"start": _note_start}

    @property
    def effect_status(self) -> EffectStatus:
        return effect_status(self.kind, self.state, self.last_trigger, started=self.started)
