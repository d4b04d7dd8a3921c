"""The stages from a hard stop, or from the agent's return, to the run's end, and the share of `grace` that each has.

Invariants:
- Each stage is left as soon as what it waits for has happened, and at its share of `grace` otherwise.
- The agent is not interrupted while that could cut a step short: its unwinding may close a write's connection.
- Cleanups begin only when the agent and every step have ended or been abandoned.
"""

from enum import StrEnum
from typing import Protocol

from agentfsm.machine.definition import Actor, Definition, Row


class ShutdownStage(StrEnum):
    NOT_BEGUN = "not_begun"
    TELLING_STEPS = "telling_steps"
    FINISHING_STEPS = "finishing_steps"
    SETTLING_WRITES = "settling_writes"
    UNWINDING_AGENT = "unwinding_agent"
    ABANDONING = "abandoning"
    CLEANING_UP = "cleaning_up"
    STORING = "storing"
    ENDED = "ended"


SHARE_OF_GRACE = {
    ShutdownStage.FINISHING_STEPS: 0.5,
    ShutdownStage.SETTLING_WRITES: 0.68,
    ShutdownStage.UNWINDING_AGENT: 0.78,
    ShutdownStage.CLEANING_UP: 0.87,
    ShutdownStage.STORING: 0.94,
}
"""The part of `grace` by which each stage is over at the latest."""

TIME_UP: dict[str, str] = {stage: f"at {share:.0%} of grace" for stage, share in SHARE_OF_GRACE.items()}
"""By stage, the trigger that its timer fires. It is named for its share, so that diagrams show the shares."""


class ShutdownFacts(Protocol):
    @property
    def steps_in_the_way(self) -> bool: ...

    @property
    def quiet(self) -> bool: ...

    @property
    def cleanups_left(self) -> bool: ...


def steps_in_the_way(shutdown: ShutdownFacts) -> bool:
    """A write is open, or an interrupted step is still unwinding in its caller's task."""
    return shutdown.steps_in_the_way


def quiet(shutdown: ShutdownFacts) -> bool:
    """The agent has ended, and no step or child run is open."""
    return shutdown.quiet


def cleanups_left(shutdown: ShutdownFacts) -> bool:
    """A cleanup has yet to be called."""
    return shutdown.cleanups_left


_RUNTIME = Actor.RUNTIME
_WAITING_FOR_STEPS = ("finishing_steps", "settling_writes")


def _time_up(source: ShutdownStage, dest: str) -> Row:
    return Row(TIME_UP[source], source, dest, by=_RUNTIME, path="stop")


SHUTDOWN = Definition(
    name="shutdown",
    states=ShutdownStage,
    initial="not_begun",
    final="ended",
    groups={"waiting": (*_WAITING_FOR_STEPS, "unwinding_agent")},
    guards=[steps_in_the_way, quiet, cleanups_left],
    rows=[
        Row("close", "not_begun", "cleaning_up", guards="cleanups_left", by=_RUNTIME),
        Row("close", "not_begun", "storing", by=_RUNTIME, path="normal"),
        Row("stop", "not_begun", "telling_steps", by=_RUNTIME),
        Row("told", "telling_steps", "finishing_steps", guards="steps_in_the_way", by=_RUNTIME),
        Row("told", "telling_steps", "unwinding_agent", by=_RUNTIME),
        Row("advance", _WAITING_FOR_STEPS, "unwinding_agent", unless="steps_in_the_way", by=_RUNTIME),
        Row("advance", "unwinding_agent", "cleaning_up", guards=("quiet", "cleanups_left"), by=_RUNTIME),
        Row("advance", "unwinding_agent", "storing", guards="quiet", by=_RUNTIME),
        _time_up(ShutdownStage.FINISHING_STEPS, "settling_writes"),
        _time_up(ShutdownStage.SETTLING_WRITES, "unwinding_agent"),
        _time_up(ShutdownStage.UNWINDING_AGENT, "abandoning"),
        Row("abandon", "waiting", "abandoning", by=_RUNTIME, path="stop"),
        Row("abandoned", "abandoning", "cleaning_up", by=_RUNTIME),
        Row(
            "cleaned",
            "cleaning_up",
            "cleaning_up",
            guards="cleanups_left",
            by=_RUNTIME,
            description=f"Each gets half of the time until {SHARE_OF_GRACE[ShutdownStage.CLEANING_UP]:.0%} of grace.",
        ),
        Row("cleaned", "cleaning_up", "storing", by=_RUNTIME),
        Row("stored", "storing", "ended", by=_RUNTIME, path="normal"),
        _time_up(ShutdownStage.STORING, "ended"),
    ],
)
