"""Every format of a definition or of a difference, as text or in a file, and whether a file is stale."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TypedDict, Unpack

from agentfsm.diagram.dot import dot_of
from agentfsm.diagram.export import to_json
from agentfsm.diagram.markdown import to_markdown
from agentfsm.diagram.mermaid import mermaid_of
from agentfsm.diagram.moves import Marks, moves_of
from agentfsm.diagram.overview import collapsed
from agentfsm.diagram.picture import Picture, compose
from agentfsm.diagram.render import png_of, stamp, svg_of
from agentfsm.diagram.stops import run_overview, surround
from agentfsm.machine.built_in import BUILT_IN
from agentfsm.machine.definition import Definition
from agentfsm.machine.run import RUN

SUFFIXES = {"dot": ".dot", "svg": ".svg", "png": ".png", "mermaid": ".mmd", "markdown": ".md", "json": ".json"}

DRAWINGS: dict[str, Callable[[Picture], bytes]] = {
    "dot": lambda picture: dot_of(picture).encode(),
    "svg": lambda picture: svg_of(dot_of(picture)).encode(),
    "png": lambda picture: png_of(dot_of(picture)),
    "mermaid": lambda picture: mermaid_of(picture).encode(),
}


class View(TypedDict, total=False):
    """How to draw a definition."""

    marks: Marks | None
    """Colours rows."""
    stops: bool | None
    """Draws the run's stops around the states. By default that is done for all tables but our own."""
    overview: bool
    """Draws each group as one state, and leaves out guards and the rows that stay."""


def picture_of(
    definition: Definition, marks: Marks | None = None, stops: bool | None = None, overview: bool = False
) -> Picture:
    if overview and definition is RUN:
        return run_overview()
    picture = compose(definition, moves_of(definition, marks))
    if overview:
        picture = collapsed(picture)
    ours = definition.name in BUILT_IN and definition.initial == BUILT_IN[definition.name].initial
    if not ours if stops is None else stops:
        surround(picture)
    return picture


def to_dot(definition: Definition, **view: Unpack[View]) -> str:
    """The picture for Graphviz."""
    return dot_of(picture_of(definition, **view))


def to_mermaid(definition: Definition, **view: Unpack[View]) -> str:
    """The same picture as `to_dot`, as a Mermaid flowchart."""
    return mermaid_of(picture_of(definition, **view))


def to_svg(definition: Definition, **view: Unpack[View]) -> str:
    """`to_dot`, drawn. Give the element `state_id(definition, state)` the class `current` to highlight it."""
    return svg_of(to_dot(definition, **view))


def to_png(definition: Definition, **view: Unpack[View]) -> bytes:
    """`to_dot`, drawn in the light colours."""
    return png_of(to_dot(definition, **view))


def content(definition: Definition, format: str, **view: Unpack[View]) -> bytes:
    if format in DRAWINGS:
        return DRAWINGS[format](picture_of(definition, **view))
    if view.get("overview"):
        raise ValueError(f"An overview is a picture, so it has no {format} form. Use {', '.join(DRAWINGS)}.")
    return (to_json(definition) if format == "json" else to_markdown(definition, marks=view.get("marks"))).encode()


def format_of(path: Path) -> str:
    for format, suffix in SUFFIXES.items():
        if path.suffix.lower() == suffix:
            return format
    raise ValueError(f"The name {path} doesn't tell the format. End it in one of {' '.join(SUFFIXES.values())}.")


def save(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)


def write(definition: Definition, path: str | os.PathLike[str], **view: Unpack[View]) -> None:
    """In the format that the suffix names: .dot, .svg, .png, .mmd, .md or .json."""
    save(Path(path), content(definition, format_of(Path(path)), **view))


def is_fresh(definition: Definition, path: Path, format: str, **view: Unpack[View]) -> bool:
    """Needs no Graphviz. What an editor or a checkout does to line ends doesn't count as a change."""
    if format in ("svg", "png"):
        return stamp(to_dot(definition, **view)).encode() in path.read_bytes()
    saved, wanted = path.read_text("utf-8-sig", "replace"), content(definition, format, **view).decode()
    return _lines(saved) == _lines(wanted)


def _lines(text: str) -> list[str]:
    return [line.strip() for line in text.strip().splitlines()]
