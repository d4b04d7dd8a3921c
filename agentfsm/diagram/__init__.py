"""Diagrams, tables and pages, all made from a `Definition`. No arrow is drawn by hand."""

from agentfsm.diagram.export import from_json, to_json
from agentfsm.diagram.formats import to_dot, to_mermaid, to_png, to_svg, write
from agentfsm.diagram.markdown import to_markdown
from agentfsm.diagram.moves import Mark
from agentfsm.diagram.notebook import notebook_display
from agentfsm.diagram.page import account_page, run_page
from agentfsm.diagram.picture import state_id
from agentfsm.diagram.render import RendererMissing

__all__ = [
    "Mark",
    "RendererMissing",
    "account_page",
    "from_json",
    "notebook_display",
    "run_page",
    "state_id",
    "to_dot",
    "to_json",
    "to_markdown",
    "to_mermaid",
    "to_png",
    "to_svg",
    "write",
]
