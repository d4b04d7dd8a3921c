"""A table taken apart into moves, one for each row and source state, and the marks that a move can carry."""

from collections.abc import Iterable, Mapping
from typing import Literal

from attrs import field, frozen, validators

from agentfsm.machine.definition import Actor, Definition, Row

INK = {"purple": "#8f1fc4", "green": "#16752f", "red": "#cf1a2b", "blue": "#0a58ca"}
_RAISED = str.maketrans("0123456789", "⁰¹²³⁴⁵⁶⁷⁸⁹")


@frozen
class Mark:
    """Colours a row. `meaning` goes in the legend, and `note` beside the row."""

    meaning: str
    color: Literal["purple", "green", "red", "blue"] = field(default="purple", validator=validators.in_(tuple(INK)))
    note: str = ""


Marks = Mapping[tuple[str, str], Mark]
"""By source state and row id."""


@frozen
class Move:
    source: str
    row: Row
    turn: int
    """Its place, from 1, among the rows that its state tries for its trigger; 0 if it shows without a number."""
    fallback: bool
    """It has no guard, and is taken when the guarded rows before it are refused."""
    cause: str
    """What fires it, unless that goes without saying."""
    mark: Mark | None = None

    @property
    def guard(self) -> str:
        """Such as `[paid, not late]²` or `[else]`."""
        conditions = "else" if self.fallback else ", ".join(self.row.conditions)
        return f"[{conditions}]{str(self.turn or '').translate(_RAISED)}" if conditions else ""


def cause_of(row: Row, usual: Iterable[Actor] = ()) -> str:
    """Such as `on refund`, `after 4 turns` or `by caller`. The `usual` actors of a row fired by hand are left out."""
    causes = [f"on {' or '.join(row.on)}"] if row.on else []
    if row.after_turns:
        causes.append(f"after {row.after_turns} turn{'s' * (row.after_turns > 1)}")
    if row.after:
        causes.append(f"after {row.after:.12g} s")
    if set(row.by) != ({Actor.RUNTIME} if causes else set(usual)):
        causes.append(f"by {' or '.join(actor for actor in Actor if actor in row.by)}")
    return " or ".join(causes)


def usual_actors(definition: Definition) -> tuple[Actor, ...]:
    """Who fires the rows that a picture says nothing of: a row's default, or in our own tables the runtime."""
    ours = any(row.by == (Actor.RUNTIME,) and not (row.on or row.timed) for row in definition.rows)
    return (Actor.RUNTIME,) if ours else (Actor.CALLER, Actor.AGENT)


def moves_of(definition: Definition, marks: Marks | None = None) -> list[Move]:
    unused = dict(marks or {})
    usual = usual_actors(definition)
    moves = []
    for row in definition.rows:
        for source in row.source:
            rivals = definition.rows_for(source, row.trigger)
            guarded = [rival for rival in rivals if rival.conditions]
            turn = guarded.index(row) + 1 if row.conditions and len(guarded) > 1 else 0
            fallback = bool(guarded) and not row.conditions
            moves.append(Move(source, row, turn, fallback, cause_of(row, usual), unused.pop((source, row.id), None)))
    for key in unused:
        raise ValueError(f"Machine {definition.name!r} has no row {key!r} to mark. Key marks by (state, row.id).")
    return moves
