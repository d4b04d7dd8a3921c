"""Every format of a definition or of a difference, as text or in a file, and whether a file is stale."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path

from agentfsm.diagram.dot import dot_of
from agentfsm.diagram.export import to_json
from agentfsm.diagram.markdown import to_markdown
from agentfsm.diagram.mermaid import mermaid_of
from agentfsm.diagram.moves import Marks, moves_of
from agentfsm.diagram.picture import Picture, compose
from agentfsm.diagram.render import png_of, stamp, svg_of
from agentfsm.diagram.stops import surround
from agentfsm.machine.definition import Definition
from agentfsm.machine.run import RUN
from agentfsm.machine.step import STEP

SUFFIXES = {"dot": ".dot", "svg": ".svg", "png": ".png", "mermaid": ".mmd", "markdown": ".md", "json": ".json"}

DRAWINGS: dict[str, Callable[[Picture], bytes]] = {
    "dot": lambda picture: dot_of(picture).encode(),
    "svg": lambda picture: svg_of(dot_of(picture)).encode(),
    "png": lambda picture: png_of(dot_of(picture)),
    "mermaid": lambda picture: mermaid_of(picture).encode(),
}


def picture_of(definition: Definition, marks: Marks | None = None, stops: bool | None = None) -> Picture:
    picture = compose(definition, moves_of(definition, marks))
    ours = any((definition.name, definition.initial) == (machine.name, machine.initial) for machine in (RUN, STEP))
    if not ours if stops is None else stops:
        surround(picture)
    return picture


def to_dot(definition: Definition, *, marks: Marks | None = None, stops: bool | None = None) -> str:
    """`marks` colours rows. `stops` draws the run's stops around the states: by default, for all but RUN and STEP."""
    return dot_of(picture_of(definition, marks, stops))


def to_mermaid(definition: Definition, *, marks: Marks | None = None, stops: bool | None = None) -> str:
    """The same picture as `to_dot`, as a Mermaid flowchart."""
    return mermaid_of(picture_of(definition, marks, stops))


def to_svg(definition: Definition, *, marks: Marks | None = None, stops: bool | None = None) -> str:
    """`to_dot`, drawn. Give the element `state_id(definition, state)` the class `current` to highlight it."""
    return svg_of(to_dot(definition, marks=marks, stops=stops))


def to_png(definition: Definition, *, marks: Marks | None = None, stops: bool | None = None) -> bytes:
    """`to_dot`, drawn in the light colours."""
    return png_of(to_dot(definition, marks=marks, stops=stops))


def content(definition: Definition, format: str, *, marks: Marks | None = None, stops: bool | None = None) -> bytes:
    if format in DRAWINGS:
        return DRAWINGS[format](picture_of(definition, marks, stops))
    return (to_json(definition) if format == "json" else to_markdown(definition, marks=marks)).encode()


def format_of(path: Path) -> str:
    for format, suffix in SUFFIXES.items():
        if path.suffix.lower() == suffix:
            return format
    raise ValueError(f"The name {path} doesn't tell the format. End it in one of {' '.join(SUFFIXES.values())}.")


def save(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)


def write(
    definition: Definition, path: str | os.PathLike[str], *, marks: Marks | None = None, stops: bool | None = None
) -> None:
    """In the format that the suffix names: .dot, .svg, .png, .mmd, .md or .json."""
    save(Path(path), content(definition, format_of(Path(path)), marks=marks, stops=stops))


def is_fresh(definition: Definition, path: Path, format: str, *, stops: bool | None = None) -> bool:
    """Needs no Graphviz. What an editor or a checkout does to line ends doesn't count as a change."""
    if format in ("svg", "png"):
        return stamp(to_dot(definition, stops=stops)).encode() in path.read_bytes()
    saved, wanted = path.read_text("utf-8-sig", "replace"), content(definition, format, stops=stops).decode()
    return _lines(saved) == _lines(wanted)


def _lines(text: str) -> list[str]:
    return [line.strip() for line in text.strip().splitlines()]
