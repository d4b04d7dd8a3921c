"""A definition as Markdown tables. Names go in code spans, where nothing is markup, a link or a mention."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from agentfsm.diagram.export import description
from agentfsm.diagram.moves import Marks, moves_of
from agentfsm.machine.definition import Definition, Row
from agentfsm.machine.text import printable


def code(*names: str) -> str:
    spans = []
    for name in map(printable, names):
        fence = "`" * (max(map(len, re.findall("`+", name)), default=0) + 1)
        pad = " " if name.strip(" ") and (name != name.strip(" ") or "`" in name) else ""
        spans.append(f"{fence}{pad}{name}{pad}{fence}")
    return ", ".join(spans)


def prose(text: str) -> str:
    """Keeps a docstring's code spans, and shows the rest as it is written."""
    parts = re.split(r"`([^`]+)`(?!`)", printable(text))
    return "".join(
        code(part) if n % 2 else re.sub(r"[\\`*_~<>\[\]&$]", r"\\\g<0>", part) for n, part in enumerate(parts)
    )


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Nothing, if it has no rows."""
    lines = [header, ["---"] * len(header), *rows]
    text = "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)
    return text if len(lines) > 2 else ""


def document(*blocks: str) -> str:
    return "\n\n".join(filter(None, blocks)) + "\n"


def destination(row: Row) -> str:
    return code(row.dest) if row.dest else "(stays)"


def to_markdown(definition: Definition, *, marks: Marks | None = None) -> str:
    """The rows in their order, then the guards, each phase's tools and the groups."""
    marked: dict[Row, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for move in moves_of(definition, marks):
        if move.mark:
            marked[move.row][f"{move.mark.meaning} {move.mark.note}".strip()].append(move.source)
    header = ["From", "Trigger", "Guards", "To", "Fired by", "Path"]
    rows = [
        [
            code(*row.source),
            code(row.trigger),
            code(*row.conditions),
            destination(row),
            ", ".join(row.by),
            row.path or "",
        ]
        for row in definition.rows
    ]
    if marked:
        header.append("Mark")
        for cells, row in zip(rows, definition.rows, strict=True):
            cells.append("; ".join(f"{prose(text)} from {code(*sources)}" for text, sources in marked[row].items()))
    ends = f" and ends in {code(*definition.final)}" if definition.final else ""
    return document(
        f"# The {code(definition.name)} machine",
        f"It starts in {code(definition.initial)}{ends}. "
        "For one state and trigger, the first row whose guards pass is taken.",
        table(header, rows),
        table(["Guard", "Passes when"], ([code(n), prose(description(g))] for n, g in definition.guards.items())),
        table(["Phase", "Tools"], ([code(state), code(*tools) or "none"] for state, tools in definition.tools.items())),
        table(["Group", "States"], ([code(name), code(*states)] for name, states in definition.groups.items())),
    )
