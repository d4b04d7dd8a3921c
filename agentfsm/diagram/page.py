"""One run as a page that needs no script, server or other file. Its words are the run's `Account`."""

import html
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from importlib.resources import files
from itertools import groupby
from string import Template

from agentfsm.diagram.dot import dot_of
from agentfsm.diagram.formats import picture_of
from agentfsm.diagram.moves import Mark
from agentfsm.diagram.render import RendererMissing, svg_of
from agentfsm.machine.account import Account, Attempt, Entry, Notice
from agentfsm.machine.definition import Definition
from agentfsm.machine.effects import Effect
from agentfsm.machine.records import Record
from agentfsm.machine.run import RUN
from agentfsm.machine.text import counted, printable

_MOST_NUMBERS = 5
_MOST_UNFOLDED = 12
"""A longer stretch of model calls and reads that went well is folded, so that it doesn't bury the rest."""


def escape(value: object) -> str:
    return "" if value is None else html.escape(printable(str(value)))


def table(header: Sequence[str], rows: Iterable[Iterable[object]]) -> str:
    body = "".join("<tr>" + "".join(f"<td>{escape(cell)}</td>" for cell in row) + "</tr>\n" for row in rows)
    head = "".join(f"<th>{title}</th>" for title in header)
    return f"<table><thead><tr>{head}</tr></thead><tbody>\n{body}</tbody></table>" if body else "<p>None.</p>"


def run_page(
    records: Iterable[Record],
    effects: Iterable[Effect] = (),
    *,
    run_id: str | None = None,
    phases: Definition | None = None,
) -> str:
    """Why a run stopped, its writes, its steps in time and the path that it took. `records` are in the journal's order.

    They may hold its children's too. Without `run_id`, the page is of the run that moved last: the root, once it ends.
    """
    return account_page(Account.of(records, effects, run_id), phases)


def account_page(account: Account, phases: Definition | None = None) -> str:
    path, phase_path, attempts = account.path("run"), account.path("phase"), account.attempts
    return Template(files(__package__).joinpath("page.html").read_text("utf-8")).substitute(
        title=escape(account.title),
        why=escape(account.why),
        notices="".join(map(_notice, account.notices)),
        facts=_labelled(account.facts, account.next_commands),
        writes=table(["Write", "Status", "Key"], account.writes)
        + "".join(_folded(each.text, _labelled(each.facts, {})) for each in account.looked_up),
        steps="".join(_timeline(attempt, titled=len(attempts) > 1) for attempt in attempts) or "<p>None.</p>",
        paths=_path("path", "run's table", path) + _path("phases", "phases", phase_path),
        diagrams=_diagram(RUN, path) + (_diagram(phases, phase_path) if phases else ""),
    )


def _notice(notice: Notice) -> str:
    return f'<div class="notice"><h2>{escape(notice.text)}</h2>{_labelled(notice.facts, notice.commands)}</div>'


def _labelled(facts: Mapping[str, object], commands: Mapping[str, str]) -> str:
    values = {label: escape(fact) for label, fact in facts.items()}
    values |= {label: f"<code>{escape(command)}</code>" for label, command in commands.items()}
    return "<dl>" + "".join(f"<dt>{escape(label)}</dt><dd>{value}</dd>" for label, value in values.items()) + "</dl>"


def _folded(summary: str, content: str, attributes: str = "") -> str:
    return f"<details{attributes}><summary>{escape(summary)}</summary>{content}</details>"


def _timeline(attempt: Attempt, *, titled: bool) -> str:
    """Each attempt has a scale of its own, since days may lie between them."""
    stops = [entry for entry in attempt.entries if entry.kind == "stop"]
    lines = "".join(f'<i style="left:{_percent(stop.at, attempt)}"></i>' for stop in stops)
    parts = [f"<h3>{escape(attempt.title)}</h3>"] if titled else []
    for routine, group in groupby(attempt.entries, _is_routine):
        rows = [_row(entry, attempt, lines) for entry in group]
        if routine and len(rows) > _MOST_UNFOLDED:
            rows[2:-2] = [_folded(f"{len(rows) - 4:,} more model calls and reads that succeeded", "".join(rows[2:-2]))]
        parts += rows
    return "".join(parts)


def _is_routine(entry: Entry) -> bool:
    return entry.kind in ("model", "read") and entry.status == "succeeded"


def _row(entry: Entry, attempt: Attempt, stop_lines: str) -> str:
    kind = entry.kind if entry.child is None else f"{entry.kind} in child {entry.child}"
    extent = f"left:{_percent(entry.at, attempt)};width:{_percent(entry.seconds or 0, attempt)}"
    time = f"at {entry.at:.2f} s" if entry.seconds is None else f"{entry.seconds:.2f} s"
    return (
        f'<div class="entry" data-kind="{escape(entry.kind)}" data-status="{escape(entry.status)}">'
        f'<span class="name">{escape(entry.name)} <small>{escape(kind)}</small></span>'
        f'<span class="lane"><b style="{extent}"></b>{stop_lines}</span>'
        f'<span class="time">{time}</span><span class="result">{escape(entry.result)}</span></div>\n'
    )


def _percent(seconds: float, attempt: Attempt) -> str:
    return f"{min(seconds / attempt.seconds, 1) if attempt.seconds > 0 else 0:.2%}"


def _path(id: str, through: str, path: list[Record]) -> str:
    if not path:
        return ""
    rows = ([f"#{number}", f"{r.at - path[0].at:.3f} s", r.source, r.row] for number, r in enumerate(path, 1))
    summary = f"{counted(len(path), 'row')} taken in the {through}"
    return _folded(summary, table(["", "At", "From", "Row"], rows), f' id="{id}"')


def _diagram(definition: Definition, path: list[Record]) -> str:
    """A row that the definition no longer has is left to the list of rows."""
    numbers = defaultdict(list)
    for number, record in enumerate(path, 1):
        if any(row.id == record.row for row in definition.rows_for(record.source, record.trigger)):
            numbers[record.source, record.row].append(f"#{number}")
    taken = Mark("taken, in the order of the numbers", "blue")
    marks = {move: Mark(taken.meaning, taken.color, _shortened(labels)) for move, labels in numbers.items()}
    picture = picture_of(definition, marks, stops=False)
    visited = {definition.initial, *(record.dest for record in path)}
    for node in picture.root.members:
        node.mark = taken if node.name in visited else None
    try:
        return svg_of(dot_of(picture))
    except RendererMissing as error:
        return f"<p>{escape(error)}</p>"


def _shortened(labels: list[str]) -> str:
    if len(labels) <= _MOST_NUMBERS:
        return " ".join(labels)
    return f"{labels[0]} {labels[1]} … {labels[-1]} ({len(labels)} times)"
