"""Tables, times and JSON, as the commands print them."""

import json
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Annotated, Any

import typer

from agentfsm.machine.effects import Effect
from agentfsm.machine.text import printable

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]

_UNITS = (("d", 86400), ("h", 3600), ("min", 60))
_EFFECT_FIELDS = ("idempotency_key", "tool_name", "subject", "status", "run_id", "step_id", "conversation", "sent_at")


def say(*lines: str) -> None:
    typer.echo("\n".join(map(printable, lines)))


def say_json(data: Any) -> None:
    typer.echo(json.dumps(data))


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    """Lines that are never wrapped or cut, so that ids can be copied. A column with nothing in it is left out."""
    from rich.cells import cell_len

    cells = [header, *(["" if cell is None else printable(str(cell)) for cell in row] for row in rows)]
    columns = []
    for column in zip(*cells, strict=True):
        if any(column[1:]):
            width = max(map(cell_len, column))
            columns.append([cell + " " * (width - cell_len(cell)) for cell in column])
    return ["  ".join(line).rstrip() for line in zip(*columns, strict=True)]


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def ago(at: float, now: float) -> str:
    seconds = max(0.0, now - at)
    unit, size = next(((unit, size) for unit, size in _UNITS if seconds >= 2 * size), ("s", 1))
    return f"{seconds // size:.0f} {unit} ago"


def moment(at: float) -> str:
    return f"{datetime.fromtimestamp(at).astimezone():%Y-%m-%d %H:%M:%S %Z}"


def effect_data(effect: Effect) -> dict[str, Any]:
    """Without its result, which is a payload, and the ledger's bookkeeping."""
    return {name: getattr(effect, name) for name in _EFFECT_FIELDS}


def write_of(effect: Effect) -> str:
    return effect.tool_name if effect.subject is None else f"{effect.tool_name} for {effect.subject}"
