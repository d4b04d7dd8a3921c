"""Serves an agent from Starlette or FastAPI, as AG-UI 1.0 events. Needs `agentfsm[http]`."""

from agentfsm.integrations.ag_ui.endpoint import Endpoint, client_tool

__all__ = ["Endpoint", "client_tool"]
