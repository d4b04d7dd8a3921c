"""A picture as DOT. Users' text goes only into HTML labels, escaped.

Labels are nodes that an arrow passes through, since Graphviz keeps lines and boxes clear of nodes but not of labels.
"""

import html
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby

import graphviz
from attrs import evolve

from agentfsm.diagram import style
from agentfsm.diagram.moves import INK
from agentfsm.diagram.picture import Arrow, Box, Line, Node, Picture, slug, states_in
from agentfsm.machine.text import printable

_FONT = "Helvetica,Arial,sans-serif"
_WIDE = 16
"""Characters past which an arrow's guard and cause go under its trigger."""
_SHELF = 3
"""Ends side by side in a box."""


def dot_of(picture: Picture) -> str:
    graph = graphviz.Digraph(
        slug(picture.name) + "--diagram", comment=picture.code_digest and f"guards {picture.code_digest}"
    )
    graph.attr(id=graph.name, compound="true", newrank="true", nodesep="0.25", ranksep="0.28", pad="0.25")
    graph.attr(bgcolor=style.PAPER, fontname=_FONT, fontsize="12", labeljust="l")
    graph.attr("node", shape="plain", fontname=_FONT, fontsize="12")
    graph.attr("edge", arrowsize="0.8")
    labels: dict[Box, dict[str, Arrow]] = defaultdict(dict)
    ids = {arrow: f"{graph.name}-label{number}" for number, arrow in enumerate(picture.arrows)}
    place = {node: number for number, node in enumerate(picture.root.members)}
    ports: dict[Node | Box, list[str]] = defaultdict(list)
    for arrow, label in ids.items():
        labels[_home(arrow, picture.root)][label] = arrow
        ports[_ends(arrow, place)[0]].append(_port(label))
    _contents(graph, picture.root, labels, ports)
    for end, count in Counter(end for arrow in picture.arrows for end in (arrow.tail, arrow.head)).items():
        if isinstance(end, Node) and count > 4:  # Room to keep its arrows apart.
            graph.node(end.id, width="2.2", height="0.55")

    # Edges stay outside the clusters, since one inside would pull its nodes in.
    start = f"{graph.name}-start"
    graph.node(start, "", id=start, shape="point", width="0.14", color=style.TEXT)
    graph.edge(start, picture.initial.id, color=style.TEXT, weight="20")
    for arrow, label in ids.items():
        _edges(graph, arrow, label, place)
    for box in picture.root.descendants():
        _sink(graph, box, ports[box])
        if box.ends_only and any(arrow.head is box for arrow in picture.arrows):
            _shelve(graph, box)
        if box.name and not box.ends_only:
            _level(graph, [f"{box.id}-name", box.members[0].id])

    legend = [_font(text, style.QUIET) for text in picture.legend]
    legend += [_font(f"{mark.color}: {mark.meaning}", INK[mark.color], bold=True) for mark in picture.marks]
    if legend:
        graph.attr(label=_table(legend, padding=8))
    return str(graph.source)


def _font(text: str, color: str, *, bold: bool = False, size: int | None = None) -> str:
    # Graphviz expands \N and its like even in HTML labels.
    text = html.escape(printable(text)).replace("\\", "\\\\")
    point_size = f' POINT-SIZE="{size}"' if size else ""
    return f'<FONT COLOR="{color}"{point_size}>{f"<B>{text}</B>" if bold else text}</FONT>'


def _table(lines: Iterable[str], *, heading: str = "", padding: int, align: str = "LEFT") -> str:
    body = "".join(f'{line}<BR ALIGN="{align}"/>' for line in lines)
    rows = (f"<TR><TD>{heading}</TD></TR>" if heading else "") + f"<TR><TD>{body}</TD></TR>"
    return f'<<TABLE BORDER="0" CELLSPACING="0" CELLPADDING="{padding}">{rows}</TABLE>>'


def _written(line: Line, color: str, size: int | None = None, *, alone: bool = False) -> list[str]:
    """Among other rows a cause stays beside its trigger, where it can't be taken for another's."""
    texts = [line.text]
    if (line.guard or (line.cause and alone)) and len(line.text) > _WIDE and not line.dest and not line.loops:
        texts = list(filter(None, [line.trigger, line.guard, evolve(line, trigger="", guard="").text]))
    ink = INK[line.marks[0][0].color] if line.marks else color
    written = [_font(text, ink, bold=bool(line.marks), size=size) for text in texts]
    notes = [_font(f" {note}", INK[mark.color], size=size) for mark, note in line.notes if note]
    return ["".join(written + notes)] if line.loops or line.dest else written + notes


def _packed(lines: list[Line]) -> Iterator[Line]:
    """Bare triggers go two to a line."""
    for bare, neighbours in groupby(lines, key=lambda line: line == Line(line.trigger) and len(lines) > 2):
        run = list(neighbours)
        pairs = (run[start : start + 2] for start in range(0, len(run), 2))
        yield from (Line(", ".join(line.trigger for line in pair)) for pair in pairs) if bare else run


def _home(arrow: Arrow, box: Box) -> Box:
    """The innermost box that has both ends of the arrow within it."""
    ends = {*states_in(arrow.tail), *states_in(arrow.head)}
    return next((_home(arrow, inner) for inner in box.boxes if ends <= set(inner.members)), box)


def _contents(
    graph: graphviz.Digraph, box: Box, labels: dict[Box, dict[str, Arrow]], ports: dict[Node | Box, list[str]]
) -> None:
    for node in box.nodes:
        _node(graph, node)
    for inner in box.boxes:
        fill, border = style.box_colors(inner)
        caption = [_font(inner.name, style.QUIET, bold=True)] if inner.name else []
        caption += [text for line in inner.lines for text in _written(line, style.QUIET)]
        with graph.subgraph(name=f"cluster_{inner.id}") as cluster:
            cluster.attr(id=inner.id, style="rounded,filled", fillcolor=fill, color=border, margin="12")
            cluster.attr(label=_table(caption, padding=1) if caption and inner.ends_only else "", labelloc="b")
            if caption and not inner.ends_only:
                cluster.node(f"{inner.id}-name", _table(caption, padding=1), id=f"{inner.id}-name")
            for port in ports[inner]:
                cluster.node(port, "", shape="box", style="invis", width="0.9", height="0.01")
            _contents(cluster, inner, labels, ports)
    for label, arrow in labels[box].items():
        color, alone = style.path_color(arrow), len(arrow.lines) == 1
        lines = [text for line in _packed(arrow.lines) for text in _written(line, color, alone=alone)]
        align = "LEFT" if isinstance(arrow.head, Box) else "CENTER"
        graph.node(label, _table(lines, padding=2, align=align), id=label, **_classes("label", arrow.mark))


def _classes(kind: str, mark: object) -> dict[str, str]:
    return {"class": f"{kind} marked" if mark else kind}


def _node(graph: graphviz.Digraph, node: Node) -> None:
    ink = INK[node.mark.color] if node.mark else style.TEXT
    name = _font(node.name, ink, size=15)
    details = [_font(text, style.QUIET, size=11) for text in node.details]
    details += [_font(mark.note, INK[mark.color], bold=True, size=11) for mark in node.notes]
    details += [text for line in node.lines for text in _written(line, style.QUIET, 11)]
    looks = {"shape": "box", "style": "rounded,filled", "color": ink, "fillcolor": style.FILL[node.tone]}
    looks |= _classes("state", node.mark)
    if node.final:
        looks["peripheries"] = "2"
    if node.mark:
        looks["penwidth"] = "2"
    label = _table(details, heading=name, padding=1) if details else f"<{name}>"
    graph.node(node.id, label, id=node.id, width="1.3", height="0.42", **looks)


def _ends(arrow: Arrow, place: dict[Node, int]) -> list[Node | Box]:
    """The upper one, then the lower."""
    return sorted((arrow.tail, arrow.head), key=lambda end: place[states_in(end)[0]])


def _port(label: str) -> str:
    """An unseen node at the foot of a box, for one arrow. Tied to a state, the arrow would seem to be that state's."""
    return f"{label}-port"


def _sink(graph: graphviz.Digraph, box: Box, ports: list[str]) -> None:
    """Keeps a box's ports level with each other, and below all of its states."""
    if ports:
        _level(graph, ports)
        for node in box.members:
            graph.edge(node.id, ports[0], style="invis", weight="0")


def _edges(graph: graphviz.Digraph, arrow: Arrow, label: str, place: dict[Node, int]) -> None:
    """Written from the upper end to the lower, so that a cycle can't turn the picture over."""
    upper, lower = _ends(arrow, place)
    looks = {"color": style.arrow_color(arrow), **_classes("arrow", arrow.mark)}
    if arrow.path == "stop":
        looks |= {"style": "dashed", "penwidth": "1.4"}
    if arrow.path == "normal" or arrow.mark:
        looks["penwidth"] = "2.2"
    first = {"dir": "back" if upper is arrow.head else "none"}
    second = {"dir": "forward" if lower is arrow.head else "none"}
    weight = 4 if arrow.path == "normal" else 2
    first["weight"], second["weight"] = str(weight + 1), str(weight)  # The label stays near the upper end.
    if isinstance(upper, Box):
        first |= {"ltail": f"cluster_{upper.id}", "minlen": "2"}
        if upper is arrow.tail:
            first |= {"dir": "back", "arrowtail": "dot"}
    entrance = states_in(lower)[0]
    if isinstance(lower, Box):
        second |= {"lhead": f"cluster_{lower.id}", "minlen": "2"}
        entrance = lower.members[:2][-1] if lower.ends_only else entrance
    graph.edge(_port(label) if isinstance(upper, Box) else upper.id, label, **first, **looks)
    graph.edge(label, entrance.id, **second, **looks)


def _level(graph: graphviz.Digraph, ids: list[str]) -> None:
    with graph.subgraph(graph_attr={"rank": "same"}) as level:
        for node in ids:
            level.node(node)


def _shelve(graph: graphviz.Digraph, box: Box) -> None:
    """Ends that no arrow of their own leads to would float to the top. This sets them in rows."""
    ids = [node.id for node in box.members]
    _level(graph, ids[:_SHELF])
    for above, below in zip(ids, ids[_SHELF:], strict=False):
        graph.edge(above, below, style="invis")
