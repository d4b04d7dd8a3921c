"""For Google's Agent Development Kit: `App(..., plugins=[Guard()])`."""

from agentfsm.integrations.google_adk.plugin import Guard

__all__ = ["Guard"]
