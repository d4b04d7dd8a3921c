"""The colours that all formats share, and what each becomes on a dark screen."""

from agentfsm.diagram.moves import INK
from agentfsm.diagram.picture import Arrow, Box

PAPER, TEXT, QUIET, STOP = "#ffffff", "#1f2328", "#525b66", "#b5441f"
FILL = {"plain": "#fefefe", "end": "#e9ebee", "success": "#d5f0da", "uncertain": "#ffdf99"}
_LIVE_BOX, _ENDS_BOX = ("#eef3fa", "#7f9cc4"), ("#f9fafb", "#9aa2ac")

DARK = {
    PAPER: "#0d1117",
    TEXT: "#e6edf3",
    QUIET: "#a9b3bf",
    STOP: "#ff9868",
    **dict(zip(FILL.values(), ("#1c232d", "#30363d", "#17492a", "#5e4309"), strict=True)),
    **dict(zip((*_LIVE_BOX, *_ENDS_BOX), ("#101d31", "#4c72a8", "#12171e", "#59626d"), strict=True)),
    **dict(zip(INK.values(), ("#dda0ff", "#5fdc78", "#ff7b7b", "#6cb6ff"), strict=True)),
}


def box_colors(box: Box) -> tuple[str, str]:
    """Its fill and its border."""
    return _ENDS_BOX if box.ends_only else _LIVE_BOX


def path_color(arrow: Arrow) -> str:
    return {"normal": TEXT, "stop": STOP, None: QUIET}[arrow.path]


def arrow_color(arrow: Arrow) -> str:
    return INK[arrow.mark.color] if arrow.mark else path_color(arrow)
