"""A picture as a Mermaid flowchart. Mermaid's state diagrams have no bold or dashed arrows."""

import re
from collections.abc import Iterable, Iterator

from agentfsm.diagram import style
from agentfsm.diagram.moves import INK
from agentfsm.diagram.picture import Box, Line, Node, Picture
from agentfsm.machine.text import printable

_HEAD = "---\nconfig:\n  flowchart:\n    wrappingWidth: 420\n---\nflowchart TB\n"
_ARROWS = {"normal": "==>", "stop": "-.->", None: "-->"}
# Entities keep out HTML, Markdown, formulas, icons, comments and directives. An underscore within a word is harmless.
_SPECIAL = re.compile(r"""[!"#$%&*+\-;<>\\`{|}~]|:(?! )|(?<![^\W_])_|_(?![^\W_])|(?<=\d)[.)](?= )|\](?=[(:])""")


def mermaid_of(picture: Picture) -> str:
    """Arrows and boxes keep the theme's colours, so that they suit a light or a dark page."""
    ids = _ids([*picture.root.members, *picture.root.descendants()])
    lines = ["start(( ))", *_contents(picture.root, ids), f"start --> {ids[picture.initial]}"]
    for arrow in picture.arrows:
        lines.append(f"{ids[arrow.tail]} {_ARROWS[arrow.path]}|{_label(_texts(arrow.lines))}| {ids[arrow.head]}")
    for number, arrow in enumerate(picture.arrows, 1):
        if arrow.mark or arrow.path == "stop":
            lines.append(f"linkStyle {number} stroke:{style.arrow_color(arrow)},stroke-width:2px")
    legend = [*picture.legend, *(f"{mark.color}: {mark.meaning}" for mark in picture.marks)]
    if legend:
        lines += [f"legend[{_label(legend)}]", "style legend fill:none,stroke:none"]
    lines.append(f"style start fill:{style.QUIET},stroke:{style.QUIET}")
    if picture.code_digest:
        lines.append(f"%% guards {picture.code_digest}")
    return _HEAD + "".join(f"  {line}\n" for line in lines)


def _ids(ends: list[Node | Box]) -> dict[Node | Box, str]:
    """Made from names, so that a small change to a machine is a small change to its file. No keyword has the prefix."""
    ids: dict[str, Node | Box] = {}
    for end in ends:
        name = ("s_" if isinstance(end, Node) else "b_") + re.sub(r"[^A-Za-z0-9]", "_", end.name)
        ids[f"n{len(ids)}_{name}" if name in ids else name] = end
    return {end: name for name, end in ids.items()}


def _label(texts: Iterable[str]) -> str:
    escaped = (_SPECIAL.sub(lambda match: f"#{ord(match[0])};", printable(text)) for text in texts)
    return f'"{"<br>".join(escaped).strip() or " "}"'


def _texts(lines: list[Line]) -> list[str]:
    return [line.text + "".join(f" ({note or mark.meaning})" for mark, note in line.notes) for line in lines]


def _contents(box: Box, ids: dict[Node | Box, str]) -> Iterator[str]:
    for node in box.nodes:
        label = _label([node.name, *node.details, *(mark.note for mark in node.notes), *_texts(node.lines)])
        yield f"{ids[node]}[[{label}]]" if node.final else f"{ids[node]}({label})"
        border = INK[node.mark.color] if node.mark else style.QUIET
        yield f"style {ids[node]} fill:{style.FILL[node.tone]},stroke:{border},color:{style.TEXT}"
    for inner in box.boxes:
        yield f"subgraph {ids[inner]}[{_label(filter(None, [inner.name, *_texts(inner.lines)]))}]"
        yield from (f"  {line}" for line in _contents(inner, ids))
        yield "end"
        border = style.box_colors(inner)[1]
        yield f"style {ids[inner]} fill:{border}22,stroke:{border}"
