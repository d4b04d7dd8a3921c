"""One run as a page that needs no script, server or other file. Like the journal, it holds no payloads."""

from __future__ import annotations

import html
from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from importlib.resources import files
from string import Template

from agentfsm.diagram.dot import dot_of
from agentfsm.diagram.formats import picture_of
from agentfsm.diagram.moves import Mark
from agentfsm.diagram.render import RendererMissing, svg_of
from agentfsm.machine.definition import Definition
from agentfsm.machine.effects import Effect
from agentfsm.machine.records import Record
from agentfsm.machine.run import RUN
from agentfsm.machine.step import OPEN_STATUSES
from agentfsm.machine.text import printable

_STOPS = {row.id for row in RUN.rows if row.path == "stop"}
_MOST_NUMBERS = 5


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
    """The path that the run took, its steps in time, and its effects. `records` are in the journal's order.

    They may hold its children's too. Without `run_id`, the page is of the run that moved last: the root, once it ends.
    """
    journal = list(records)
    if not journal:
        raise ValueError("A run's page needs at least one record, and this run has none.")
    first = journal[0]
    run_id = run_id or next((record for record in reversed(journal) if record.machine == "run"), first).run_id
    path, phase_path = ([r for r in journal if (r.machine, r.run_id) == (m, run_id)] for m in ("run", "phase"))
    state, reason = (path[-1].dest, path[-1].stop_reason) if path else (RUN.initial, None)
    # A reviewer's verdict may come days later, and would squash the timeline.
    end = max(record.at for record in (journal if state not in RUN.final else path))
    began = f"{datetime.fromtimestamp(first.at, UTC):%Y-%m-%d %H:%M:%S} UTC"
    summary = [f"Stop reason: {reason}." if reason else "", "" if state in RUN.final else "It has not ended."]
    phase_diagram = _diagram(phases, phase_path) if phases else ""
    return Template(files(__package__).joinpath("page.html").read_text("utf-8")).substitute(
        id=escape(run_id),
        state=escape(state),
        summary=escape(f"Began {began}, {end - first.at:.3f} s recorded. {' '.join(filter(None, summary))}"),
        diagram=_diagram(RUN, path) + phase_diagram,
        timeline=_timeline(journal, [record for record in path if record.row in _STOPS], end),
        effects=table(
            ["Tool", "Subject", "Status", "Idempotency key"],
            ([effect.tool_name, effect.subject, effect.status, effect.idempotency_key] for effect in effects),
        ),
        path=_path(path, first.at),
        phases=f'<section id="phases"><h2>Phases</h2>{_path(phase_path, first.at)}</section>' if phase_path else "",
    )


def _path(path: list[Record], start: float) -> str:
    rows = ([f"#{number}", f"{r.at - start:.3f} s", r.source, r.row] for number, r in enumerate(path, 1))
    return table(["", "At", "From", "Row"], rows)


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


def _timeline(journal: list[Record], stops: list[Record], end: float) -> str:
    start = journal[0].at

    def percent(at: float) -> float:
        return round(100 * min(max((at - start) / (end - start), 0), 1), 2) if end > start else 0

    steps = defaultdict(list)
    for record in journal:
        if record.machine == "step":
            steps[record.run_id, record.step_id].append(record)
    lines = "".join(f'<i class="stop" style="left:{percent(stop.at)}%"></i>' for stop in stops)
    rows = []
    for history in steps.values():
        begin, last = history[0].at, history[-1]
        finish = next((record.at for record in history if record.dest not in OPEN_STATUSES), end)
        ending = " → ".join(record.dest for record in history if record.dest not in OPEN_STATUSES) or last.dest
        verdict = f" (by {last.by})" if last.by else ""
        extent = f"left:{percent(begin)}%;width:{max(percent(finish) - percent(begin), 0):.2f}%"
        rows.append(
            f"<tr><td>{escape(last.tool_name)} <small>{escape(last.kind)}</small></td>"
            f'<td class="lane"><b class="bar {escape(last.dest)}" style="{extent}"></b>{lines}</td>'
            f"<td>{finish - begin:.3f} s</td><td>{escape(ending + verdict)}</td></tr>\n"
        )
    moments = ", ".join(f"{stop.trigger} at {stop.at - start:.3f} s" for stop in stops)
    caption = f'<p class="stops">Dashed: {escape(moments)}</p>' if stops else ""
    return (f"<table>{''.join(rows)}</table>" if rows else "<p>None.</p>") + caption
