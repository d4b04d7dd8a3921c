"""How definitions and outcomes show themselves in a notebook."""

from agentfsm.diagram.formats import to_svg
from agentfsm.diagram.markdown import to_markdown
from agentfsm.diagram.page import escape, table
from agentfsm.diagram.render import RendererMissing
from agentfsm.machine.definition import Definition
from agentfsm.machine.records import Outcome


def notebook_display(value: Definition | Outcome) -> dict[str, str]:
    """By MIME type. Without Graphviz, a definition shows as its table."""
    if isinstance(value, Outcome):
        steps = ([step.name, step.kind, step.status, step.effect_status, f"{step.seconds:.3f}"] for step in value.steps)
        summary = "<br>".join(map(escape, str(value).splitlines()))
        listing = table(["Step", "Kind", "Status", "Effect", "Seconds"], steps) if value.steps else ""
        return {"text/html": f"<p>{summary}</p>{listing}", "text/plain": str(value)}
    try:
        return {"image/svg+xml": to_svg(value)}
    except RendererMissing:
        return {"text/markdown": to_markdown(value)}
