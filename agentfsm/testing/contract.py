"""A run and its steps in every order of events, with the real tables and guards.

Beside them it keeps its own account of what is true: which stops were asked for, and which writes went unanswered.
The invariants compare the machines with that account, so they don't lean on the tables that they test.
"""

from collections.abc import Iterator
from typing import NamedTuple

from agentfsm.machine.definition import Definition
from agentfsm.machine.engine import Edge, Machine
from agentfsm.machine.run import RUN, RunMachine
from agentfsm.machine.step import STEP, StepKind, StepMachine
from agentfsm.testing.coverage import uncounted
from agentfsm.testing.search import Move, RowKey

NO_START = "No step starts after a stop, past the deadline or without the lease."
TURNS = "No model call starts once the turns are used, but for a closing answer."
CLOSING = "A run that has met a limit admits no tool, and one model call."
FIRST_REASON = "The first reason wins, and only a hard stop replaces a graceful one."
HONEST_RUN = "A run ends in effect_uncertain if a write is uncertain, and otherwise as its reason says."
HONEST_STEP = "A write that was sent and not answered is uncertain."
NOTHING_LOST = "Every step's end is recorded before the run closes."

_GRACEFUL, _HARD = ("stop", "pause", "max_turns", "budget"), ("cancel", "deadline", "fail", "escalate")
_END_BY_REASON = {
    **dict.fromkeys(("finish", "stop"), "completed"),
    **dict.fromkeys(("fail", "escalate", "owner_lost"), "failed"),
    "pause": "paused",
    "cancel": "cancelled",
    "deadline": "timed_out",
    "max_turns": "max_turns",
    "budget": "over_budget",
}
_STARTS = ("start_model", "start_tool", "start_closing_call", "start", "ask", "answer")
_BARS = ("past the deadline", "without the lease", "inside a stopped run")
_EVIDENCE = ("confirm", "rule_out", "compensate")


class Step(NamedTuple):
    kind: StepKind
    status: str = "pending"
    started: bool = False
    open: bool = True


class Configuration(NamedTuple):
    state: str
    reason: str | None = None
    drained: bool = False
    """A graceful stop has run its course, so there is nothing left for a hard one to replace."""
    steps: tuple[Step, ...] = ()
    """Those that are open or uncertain. Every other step is forgotten."""
    closing_calls: int | None = None
    """How many it has made since it met a limit. `None` before that, and again once it has stopped."""


class Contract:
    """Time, the lease and the turns are chosen afresh at each start, which covers every way in which they can pass."""

    invariants = (NO_START, TURNS, CLOSING, FIRST_REASON, HONEST_RUN, HONEST_STEP, NOTHING_LOST)

    def __init__(self, run: Definition = RUN, step: Definition = STEP, *, steps: int = 3) -> None:
        self.run, self.step = self.definitions = uncounted(run), uncounted(step)
        self.most_steps = steps
        self.scope = f"with the real guards and up to {steps} steps at once"
        self.step_triggers = {
            state: [trigger for trigger in step.triggers if step.rows_for(state, trigger)] for state in step.states
        }

    def state(self, configuration: Configuration) -> str:
        return str(configuration.state)

    def starts(self) -> list[Move]:
        return [Move("", Configuration(self.run.initial))]

    def moves(self, at: Configuration) -> Iterator[Move]:
        return (event.move() for event in self._events(at) if event.rows or event.broken or event.changed)

    def _events(self, at: Configuration) -> Iterator[Event]:
        for trigger in (*_GRACEFUL, *_HARD[:-1], "finish", "owner_lost", "drained", "quiesced", "settle", "resume"):
            yield Event(self, at).on_run(trigger)
        yield Event(self, at).meet_limit()
        if len(at.steps) < self.most_steps:
            for bar in (None, *_BARS):
                yield Event(self, at, bar).closing_call()
            for kind in StepKind:
                for bar in (None, *_BARS, *(["with no turn left"] if kind is StepKind.MODEL else [])):
                    yield Event(self, at, bar).new_step(kind)
        for step in dict.fromkeys(at.steps):
            if step.open or at.state not in self.run.final:
                for trigger in self.step_triggers[step.status]:
                    for bar in (None, *_BARS) if trigger in _STARTS else (None,):
                        yield Event(self, at, bar).on_step(step, trigger)
            if step.open and step.status == "effect_uncertain":
                yield Event(self, at).give_up(step)


class Event:
    """One thing that happens in one configuration, carried out on fresh machines as the runtime does it."""

    def __init__(self, contract: Contract, at: Configuration, bar: str | None = None) -> None:
        self.contract, self.at, self.bar = contract, at, bar
        self.reason, self.drained, self.steps = at.reason, at.drained, at.steps
        self.closing_calls = at.closing_calls
        self.what = ""
        self.rows: list[RowKey] = []
        self.broken: list[str] = []
        run = self.run = RunMachine(definition=contract.run, state=at.state)
        run.stop_reason = at.reason
        run.limit_met, run.closing_call_left = at.closing_calls is not None, not at.closing_calls
        for step in at.steps:
            run.models += step.kind is StepKind.MODEL
            run.tools += step.open and step.kind is not StepKind.MODEL
            run.lookups += step.open and step.status == "effect_uncertain"
            run.unknown += not step.open
        if bar == "past the deadline":
            run.deadline = 0
        elif bar == "without the lease":
            run.lease_until = 0
        elif bar == "with no turn left":
            run.max_turns = 0
        elif bar == "inside a stopped run":
            run.parent = RunMachine(definition=contract.run)
            run.parent.stop_reason = "stop"

    @property
    def changed(self) -> bool:
        return self.steps != self.at.steps or self.reason != self.at.reason

    def on_run(self, trigger: str) -> Event:
        self.what = trigger
        self._asked_to_stop(trigger)
        if self._fire(self.run, trigger):
            self.drained = trigger == "drained" or (self.drained and trigger != "resume")
            self.reason = None if trigger == "resume" else self.reason
        return self

    def new_step(self, kind: StepKind) -> Event:
        self.what = f"a {kind} step is asked for"
        if self._fire(self.run, "start_model" if kind is StepKind.MODEL else "start_tool"):
            self._require(CLOSING, self.closing_calls is None)
            self.steps = tuple(sorted((*self.steps, Step(kind))))
        return self

    def meet_limit(self) -> Event:
        self.what = "a limit is met"
        if self._fire(self.run, "meet_limit"):
            self.closing_calls = self.closing_calls or 0
        return self

    def closing_call(self) -> Event:
        self.what = "the closing call is asked for"
        if self._fire(self.run, "start_closing_call"):
            self._require(CLOSING, self.closing_calls == 0)
            self.closing_calls, self.steps = 1, tuple(sorted((*self.steps, Step(StepKind.MODEL))))
        return self

    def on_step(self, step: Step, trigger: str) -> Event:
        self.what = f"{trigger} on a {step.kind} step"
        machine = StepMachine(
            step.kind, self.run, definition=self.contract.step, state=step.status, started=step.started
        )
        if not self._fire(machine, trigger):
            return self
        sent = step.kind is StepKind.WRITE and step.started
        ended = machine.state in self.contract.step.final
        answered = trigger in ("decline", *_EVIDENCE) or (trigger, step.status) == ("succeed", "running")
        unanswered = sent and ended and not answered
        self._require(HONEST_STEP, unanswered == (machine.state == "effect_uncertain"))
        if not ended or unanswered:
            self._replace(step, Step(step.kind, machine.state, machine.started, step.open))
            if unanswered:
                self._require(NOTHING_LOST, self._fire(self.run, "uncertain_effect"))
        elif step.open:
            self._replace(step)
            if step.status == "effect_uncertain":
                self._took(self.run, self.run.state, self.run.end_lookup(known=True))
            self._end(step)
        else:
            self._replace(step)
            self.run.unknown -= 1
        return self

    def give_up(self, step: Step) -> Event:
        self.what = "a write's lookup gets no answer"
        self._asked_to_stop("escalate")
        self._replace(step, step._replace(open=False))
        self._took(self.run, self.run.state, self.run.end_lookup(known=False))
        self._end(step)
        return self

    def move(self) -> Move:
        run, final = self.run, self.contract.run.final
        self._require(FIRST_REASON, run.stop_reason == self.reason)
        if run.state == "closing" or run.state in final:
            self._require(NOTHING_LOST, not any(step.open for step in self.steps))
        if run.state in final:
            honest = "effect_uncertain" if self.steps else _END_BY_REASON.get(self.reason or "")
            self._require(HONEST_RUN, run.state == honest)
        rows = "; ".join([f"{name} {source}: {row}" for name, source, row in self.rows]) or "refused"
        drained = self.drained and self.reason in _GRACEFUL
        to = Configuration(run.state, self.reason, drained, self.steps, None if self.reason else self.closing_calls)
        return Move(f"{self.what}{f' {self.bar}' if self.bar else ''} ({rows})", to, self.rows, self.broken)

    def _asked_to_stop(self, trigger: str) -> None:
        if trigger not in _END_BY_REASON or self.at.state in self.contract.run.final:
            return
        harder = trigger in _HARD and self.reason in _GRACEFUL and not self.drained
        if self.reason is None or harder or (trigger == "owner_lost" and self.reason not in _HARD):
            self.reason = trigger

    def _fire(self, machine: Machine, trigger: str) -> bool:
        if not self._took(machine, machine.state, machine.attempt(trigger)):
            return False
        if trigger in _STARTS:
            self._require(NO_START, self.reason is None and self.bar not in _BARS)
            self._require(TURNS, self.bar != "with no turn left")
        return True

    def _end(self, step: Step) -> None:
        self._require(
            NOTHING_LOST, self._took(self.run, self.run.state, self.run.end_step(model=step.kind is StepKind.MODEL))
        )

    def _took(self, machine: Machine, source: str, edge: Edge | None) -> bool:
        if edge:
            self.rows.append((machine.definition.name, source, edge.row_id))
        return edge is not None

    def _replace(self, step: Step, *new: Step) -> None:
        place = self.steps.index(step)
        self.steps = tuple(sorted((*self.steps[:place], *self.steps[place + 1 :], *new)))

    def _require(self, invariant: str, holds: bool) -> None:
        if not holds:
            self.broken.append(invariant)
