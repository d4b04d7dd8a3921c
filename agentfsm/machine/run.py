"""The run's table, its guards, and the facts that they read.

Invariants:
- No step starts outside the working states, past the deadline, or without the lease.
- Every step that starts ends before the run closes: an abandoned step is ended, and an uncertain write stays open
  while it is reconciled.
- A run with an uncertain write ends in `effect_uncertain`, whatever stopped it.

Who wins a race: the first reason. A hard stop replaces a graceful one only because it has a row from `draining`, and
nothing has a row from `stopping` or `closing` but the loss of the owner.
"""

from collections.abc import Callable
from enum import StrEnum
from math import inf
from typing import Any, ClassVar, Protocol

from agentfsm.machine.definition import Actor, Definition, Row
from agentfsm.machine.engine import Edge, Machine


class RunState(StrEnum):
    READY = "ready"
    CALLING_MODEL = "calling_model"
    RUNNING_TOOLS = "running_tools"
    RECONCILING = "reconciling"
    DRAINING = "draining"
    STOPPING = "stopping"
    CLOSING = "closing"
    COMPLETED = "completed"
    PAUSED = "paused"
    CANCELLED = "cancelled"
    TIMED_OUT = "timed_out"
    MAX_TURNS = "max_turns"
    OVER_BUDGET = "over_budget"
    FAILED = "failed"
    EFFECT_UNCERTAIN = "effect_uncertain"


WORKING = ("ready", "calling_model", "running_tools")
LIVE = (*WORKING, "reconciling")
ENDS = ("completed", "paused", "cancelled", "timed_out", "max_turns", "over_budget", "failed", "effect_uncertain")
GRACEFUL_STOPS = ("stop", "pause", "max_turns", "budget")
HARD_STOPS = ("cancel", "deadline", "fail", "escalate")


class Event(Protocol):
    """One of threading's, asyncio's, trio's or anyio's. Any thread may ask it."""

    def is_set(self) -> bool: ...


def may_start(run: RunMachine) -> bool:
    """The deadline and the lease's end are still ahead, its signal is not set, and no run around it has stopped."""
    now = run.clock()
    if now >= run.deadline or now >= run.lease_until or (run.signal is not None and run.signal.is_set()):
        return False
    return run.parent is None or (run.parent.stop_reason is None and may_start(run.parent))


def turns_left(run: RunMachine) -> bool:
    """This run, and each run around it, has made fewer than `max_turns` model calls."""
    return run.turns < run.max_turns and (run.parent is None or turns_left(run.parent))


def budget_left(run: RunMachine) -> bool:
    """This run, and each run around it, is short of its budget's tokens, cost, time and repeats."""
    return run.limit_reached is None or run.limit_reached(False) is None


def tool_budget_left(run: RunMachine) -> bool:
    """This run, and each run around it, is short of its budget's tokens, cost, time, repeats and tool calls."""
    return run.limit_reached is None or run.limit_reached(True) is None


def closing_call_left(run: RunMachine) -> bool:
    """The run was given `closing_answer=True`, and has not made that model call yet."""
    return run.closing_call_left


def limit_met(run: RunMachine) -> bool:
    """A step was asked for at `max_turns` or the budget, and the run goes on only for its closing answer."""
    return run.limit_met


def idle(run: RunMachine) -> bool:
    """No step is open."""
    return not (run.models or run.tools)


def no_tools(run: RunMachine) -> bool:
    """No tool step is open."""
    return not run.tools


def no_lookup_open(run: RunMachine) -> bool:
    """No write is being reconciled."""
    return not run.lookups


def effects_unknown(run: RunMachine) -> bool:
    """Some write may or may not have happened."""
    return run.unknown > 0


def resumable(run: RunMachine) -> bool:
    """The run is stored, and no cancel has made its end final."""
    return not run.final


def _stopped_by(*reasons: str) -> Callable[[RunMachine], bool]:
    def guard(run: RunMachine) -> bool:
        return run.stop_reason in reasons

    guard.__doc__ = f"The stop reason is {' or '.join(reasons)}."
    return guard


_CALLER, _AGENT, _RUNTIME = Actor.CALLER, Actor.AGENT, Actor.RUNTIME
_BUSY = ("calling_model", "running_tools")
_MAY_ASK = ("may_start", "turns_left", "budget_left")
_MAY_CALL = ("may_start", "tool_budget_left")
_MAY_CLOSE = ("may_start", "limit_met", "closing_call_left")

RUN = Definition(
    name="run",
    states=RunState,
    initial="ready",
    final=ENDS,
    groups={"live": LIVE, "working": WORKING},
    guards={
        **{guard.__name__: guard for guard in (may_start, turns_left, budget_left, tool_budget_left)},
        **{guard.__name__: guard for guard in (closing_call_left, limit_met)},
        **{guard.__name__: guard for guard in (idle, no_tools, no_lookup_open, effects_unknown, resumable)},
        "by_finish": _stopped_by("finish", "stop"),
        "by_pause": _stopped_by("pause"),
        "by_cancel": _stopped_by("cancel"),
        "by_deadline": _stopped_by("deadline"),
        "by_max_turns": _stopped_by("max_turns"),
        "by_budget": _stopped_by("budget"),
        "by_failure": _stopped_by("fail", "owner_lost", "escalate"),
    },
    rows=[
        Row("start_model", WORKING[:2], "calling_model", guards=_MAY_ASK, unless="limit_met", by=_AGENT, path="normal"),
        Row("start_model", "running_tools", guards=_MAY_ASK, unless="limit_met", by=_AGENT),
        Row("start_tool", WORKING, "running_tools", guards=_MAY_CALL, unless="limit_met", by=_AGENT, path="normal"),
        Row("meet_limit", WORKING, guards="closing_call_left", unless="limit_met", by=_RUNTIME),
        Row("start_closing_call", WORKING[:2], "calling_model", guards=_MAY_CLOSE, by=_AGENT),
        Row("start_closing_call", "running_tools", guards=_MAY_CLOSE, by=_AGENT),
        Row("step_ended", _BUSY, "ready", guards="idle", by=_RUNTIME, path="normal"),
        Row("step_ended", "running_tools", "calling_model", guards="no_tools", by=_RUNTIME),
        Row("step_ended", (*_BUSY, "reconciling", "draining", "stopping"), by=_RUNTIME),
        Row("uncertain_effect", ("running_tools", "reconciling"), "reconciling", by=_RUNTIME),
        Row("uncertain_effect", ("draining", "stopping"), by=_RUNTIME),
        Row("reconciled", "reconciling", "running_tools", guards="no_lookup_open", by=_RUNTIME),
        Row("escalate", ("reconciling", "draining"), "stopping", by=_RUNTIME, path="stop"),
        Row("stop", LIVE, "draining", by=(_CALLER, _AGENT), path="stop"),
        Row("pause", LIVE, "draining", by=(_CALLER, _AGENT, _RUNTIME), path="stop"),
        Row("max_turns", LIVE, "draining", by=_RUNTIME, path="stop"),
        Row("budget", LIVE, "draining", by=_RUNTIME, path="stop"),
        Row("cancel", (*LIVE, "draining"), "stopping", by=(_CALLER, _AGENT), path="stop"),
        Row("deadline", (*LIVE, "draining"), "stopping", by=_RUNTIME, path="stop"),
        Row("fail", (*LIVE, "draining"), "stopping", by=_RUNTIME, path="stop"),
        Row("finish", "ready", "closing", by=_AGENT, path="normal"),
        Row("finish", (*_BUSY, "reconciling"), "stopping", by=_AGENT),
        Row("drained", "draining", "stopping", guards="idle", by=_RUNTIME),
        Row("owner_lost", (*LIVE, "draining", "stopping", "closing"), "stopping", by=_RUNTIME, path="stop"),
        Row("quiesced", "stopping", "closing", guards="idle", by=_RUNTIME),
        Row("settle", "closing", "effect_uncertain", guards="effects_unknown", by=_RUNTIME),
        Row("settle", "closing", "completed", guards="by_finish", by=_RUNTIME, path="normal"),
        Row("settle", "closing", "paused", guards="by_pause", by=_RUNTIME),
        Row("settle", "closing", "cancelled", guards="by_cancel", by=_RUNTIME),
        Row("settle", "closing", "timed_out", guards="by_deadline", by=_RUNTIME),
        Row("settle", "closing", "max_turns", guards="by_max_turns", by=_RUNTIME),
        Row("settle", "closing", "over_budget", guards="by_budget", by=_RUNTIME),
        Row("settle", "closing", "failed", guards="by_failure", by=_RUNTIME),
        Row("resume", ENDS[1:], "ready", guards="resumable", by=_CALLER),
    ],
)


class RunMachine(Machine):
    """`RUN` with its facts. Triggers keep the counts and the stop reason; whoever drives it supplies the rest.

    `step_ended` and `reconciled` are judged on the counts after the event, so fire them through `end_step` and
    `end_lookup`.
    """

    __slots__ = (
        *("clock", "deadline", "lease_until", "limit_reached", "max_turns", "parent", "signal"),
        *("closing_call_left", "limit_met"),
        *("final", "lookups", "models", "stop_reason", "tools", "turns", "unknown"),
    )
    state_type = RunState

    def __init__(
        self,
        *,
        max_turns: float = inf,
        deadline: float = inf,
        clock: Callable[[], float] = lambda: 0.0,
        parent: RunMachine | None = None,
        limit_reached: Callable[[bool], object | None] | None = None,
        definition: Definition = RUN,
        state: str | None = None,
    ) -> None:
        super().__init__(definition, state)
        self.max_turns = max_turns
        self.deadline = deadline
        self.lease_until = inf
        self.clock = clock
        self.parent = parent
        self.limit_reached = limit_reached
        """Given whether the step is a tool, this returns the budget's limit that leaves no room for it."""
        self.turns = self.models = self.tools = self.lookups = self.unknown = 0
        self.stop_reason: str | None = None
        self.final = self.closing_call_left = self.limit_met = False
        self.signal: Event | None = None

    def _open_model(self) -> None:
        self.models += 1
        self._count_turn()

    def _count_turn(self) -> None:
        self.turns += 1
        if self.parent is not None:
            self.parent._count_turn()

    def _open_closing_call(self) -> None:
        self.closing_call_left = False
        self._open_model()

    def _open_tool(self) -> None:
        self.tools += 1

    def _open_lookup(self) -> None:
        self.lookups += 1

    def _meet_limit(self) -> None:
        self.limit_met = True

    def _note_reason(self) -> None:
        if self.stop_reason not in HARD_STOPS:  # Only the loss of the owner has a row after one of those.
            self.stop_reason = self.last_trigger

    def _forget_reason(self) -> None:
        self.stop_reason = None

    trigger_actions: ClassVar[dict[str, Any]] = {
        "start_model": _open_model,
        "start_closing_call": _open_closing_call,
        "start_tool": _open_tool,
        "uncertain_effect": _open_lookup,
        "meet_limit": _meet_limit,
        **dict.fromkeys((*GRACEFUL_STOPS, *HARD_STOPS, "finish", "owner_lost"), _note_reason),
        "resume": _forget_reason,
    }

    def set_facts(self, **facts: Any) -> None:
        """Sets facts that no trigger keeps, such as `deadline`, `lease_until` and `unknown`, and a resumed run's."""
        for name, value in facts.items():
            setattr(self, name, value)

    def end_step(self, *, model: bool) -> Edge | None:
        """An open model call, or an open tool, has ended. `None` if there was none."""
        if not (self.models if model else self.tools):
            return None
        if model:
            self.models -= 1
        else:
            self.tools -= 1
        return self.attempt("step_ended")

    def end_lookup(self, *, known: bool) -> Edge | None:
        """A reconciliation has ended. `None` if no row applies: others are open, or the run is stopping anyway."""
        if not self.lookups:
            return None
        self.lookups -= 1
        if not known:
            self.unknown += 1
        return self.attempt("reconciled" if known else "escalate")
