"""Tables, notices and JSON, as the commands print them."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any

import typer
lazy from rich.cells import cell_len

from agentfsm import Effect, Question
from agentfsm.machine.account import Notice
from agentfsm.machine.text import printable

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Check = Annotated[bool, typer.Option("--check", help="Exit with 1 if there is one, for alerts.")]
WAITING = 1
"""The exit code of `--check` while something waits for a person."""

_EFFECT_FIELDS = ("idempotency_key", "tool_name", "subject", "status", "run_id", "step_id", "conversation", "sent_at")
_QUESTION_FIELDS = ("id", "run_id", "conversation", "name", "approval", "subject", "details", "content", "asked_at")


def say(*lines: str) -> None:
    typer.echo("\n".join(map(printable, lines)))


def say_json(data: Any) -> None:
    typer.echo(json.dumps(data))


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    """Lines that are never wrapped or cut, so that ids can be copied. A column with nothing in it is left out."""
    cells = [header, *(["" if cell is None else printable(str(cell)) for cell in row] for row in rows)]
    columns = []
    for column in zip(*cells, strict=True):
        if any(column[1:]):
            width = max(map(cell_len, column))
            columns.append([cell + " " * (width - cell_len(cell)) for cell in column])
    return ["  ".join(line).rstrip() for line in zip(*columns, strict=True)]


def labelled(*mappings: Mapping[str, object]) -> list[str]:
    return [f"  {label:<13} {value}" for mapping in mappings for label, value in mapping.items()]


def notice_lines(notice: Notice) -> list[str]:
    return [notice.text, *labelled(notice.facts, notice.commands)]


def say_paragraphs(*paragraphs: Sequence[str]) -> None:
    say(*[line for paragraph in paragraphs if paragraph for line in ("", *paragraph)][1:])


def effect_data(effect: Effect) -> dict[str, Any]:
    """Without its result, which is a payload, and the ledger's bookkeeping."""
    data = {name: getattr(effect, name) for name in (*_EFFECT_FIELDS, "details", "error")}
    return {**data, "lookups": [lookup._asdict() for lookup in effect.lookups]}


def question_data(question: Question) -> dict[str, Any]:
    return {name: getattr(question, name) for name in _QUESTION_FIELDS}
