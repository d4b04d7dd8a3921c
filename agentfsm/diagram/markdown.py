"""A definition as Markdown tables. Names go in code spans, where nothing is markup, a link or a mention."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from agentfsm.diagram.guards import code_of, description
from agentfsm.diagram.moves import Marks, cause_of, moves_of
from agentfsm.machine.definition import Definition, Row
from agentfsm.machine.text import printable


def code(*names: str) -> str:
    spans = []
    for name in map(printable, names):
        fence = "`" * (max(map(len, re.findall("`+", name)), default=0) + 1)
        pad = " " if name.strip(" ") and (name != name.strip(" ") or "`" in name) else ""
        spans.append(f"{fence}{pad}{name}{pad}{fence}")
    return ", ".join(spans)


def listing(lines: Iterable[str]) -> str:
    """Lines of code, for one cell of a table."""
    return "<br>".join(code(line) for line in lines if line)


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
    """The rows in their order, then the guards, each phase's tools and instructions, and the groups."""
    marked: dict[Row, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for move in moves_of(definition, marks):
        if move.mark:
            marked[move.row][f"{move.mark.meaning} {move.mark.note}".strip()].append(move.source)
    header = ["From", "Trigger", "Guards", "To", "Fired", "Path"]
    rows = [
        [
            code(*row.source),
            code(row.trigger),
            code(*row.conditions),
            destination(row),
            prose(cause_of(row)),
            row.path or "",
        ]
        for row in definition.rows
    ]
    if any(row.description for row in definition.rows):
        header.append("Description")
        for cells, row in zip(rows, definition.rows, strict=True):
            cells.append(prose(row.description))
    if marked:
        header.append("Mark")
        for cells, row in zip(rows, definition.rows, strict=True):
            cells.append("; ".join(f"{prose(text)} from {code(*sources)}" for text, sources in marked[row].items()))
    ends = f" and ends in {code(*definition.final)}" if definition.final else ""
    return document(
        f"# The {code(definition.name)} machine",
        f"It starts in {code(definition.initial)}{ends}. "
        "For one state and trigger, the first row whose guards pass is taken."
        + " The phase carries over from one run of a conversation to the next."
        * (definition.lasts == "conversation"),
        table(header, rows),
        table(
            ["Guard", "Passes when", "Code"],
            ([code(name), prose(description(g)), listing(code_of(g) or ())] for name, g in definition.guards.items()),
        ),
        table(["Phase", "Tools"], ([code(state), code(*tools) or "none"] for state, tools in definition.tools.items())),
        f"These tools write: {code(*definition.writes)}." if definition.writes else "",
        table(
            ["Phase", "Instructions"], ([code(state), prose(text)] for state, text in definition.instructions.items())
        ),
        table(["Group", "States"], ([code(name), code(*states)] for name, states in definition.groups.items())),
    )
