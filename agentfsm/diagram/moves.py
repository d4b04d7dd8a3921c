"""A table taken apart into moves, one for each row and source state, and the marks that a move can carry."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal

from attrs import field, frozen, validators

from agentfsm.machine.definition import Definition, Row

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
    mark: Mark | None = None

    @property
    def guard(self) -> str:
        """Such as `[paid, not late]²` or `[else]`."""
        conditions = "else" if self.fallback else ", ".join(self.row.conditions)
        return f"[{conditions}]{str(self.turn or '').translate(_RAISED)}" if conditions else ""


def moves_of(definition: Definition, marks: Marks | None = None) -> list[Move]:
    unused = dict(marks or {})
    moves = []
    for row in definition.rows:
        for source in row.source:
            rivals = definition.rows_for(source, row.trigger)
            guarded = [rival for rival in rivals if rival.conditions]
            turn = guarded.index(row) + 1 if row.conditions and len(guarded) > 1 else 0
            fallback = bool(guarded) and not row.conditions
            moves.append(Move(source, row, turn, fallback, unused.pop((source, row.id), None)))
    for key in unused:
        raise ValueError(f"Machine {definition.name!r} has no row {key!r} to mark. Key marks by (state, row.id).")
    return moves
