"""ADK's MCP and OpenAPI tools, which pass a lost reply off as a result, and invite the model to try again."""

from __future__ import annotations

import sys
from copy import copy
from typing import Any

import httpx

from agentfsm import NotApplied
from agentfsm.integrations.core import ORDINARY_ERRORS, Call, Result
from agentfsm.integrations.core.refusals import is_decline
from agentfsm.integrations.google_adk.session import as_response


def is_mcp(tool: Any) -> bool:
    return hasattr(tool, "raw_mcp_tool")


def mcp_tool(tool: Any, call: Call, is_write: bool) -> Any:
    """A copy whose step begins after confirmation and sign-in."""
    from agentfsm.integrations import mcp  # ADK works without the MCP package.

    stepped, sent = copy(tool), False

    async def send(session: Any, headers: Any, args: Any, progress: Any, meta: Any) -> Any:
        nonlocal sent
        if is_write:
            mcp.check_arguments(tool.name, tool.raw_mcp_tool.input_schema, args)
            meta = mcp.with_key({"meta": meta})["meta"]
        sent = True
        return await mcp.answer_of(tool._call_tool_on_session(session, headers, args, progress, meta))

    async def connect_and_send(**request: Any) -> Any:
        try:
            return await type(tool)._run_async_impl(stepped, **request)
        except Exception as error:
            if sent or isinstance(error, NotApplied):
                raise
            raise NotApplied(f"{tool.name} was not called: {error}") from error

    async def step(**request: Any) -> Any:
        try:
            return await call.run(
                lambda: connect_and_send(**request), request["args"], origin=str(id(tool._mcp_session_manager))
            )
        except ORDINARY_ERRORS as error:
            return as_response(Result.of_error(error))

    stepped._call_tool_on_session, stepped._run_async_impl = send, step
    return stepped


def open_api_tool(tool: Any) -> Any:
    """For a write: a copy that raises its errors. A tool of any other kind is returned as it is."""
    if hasattr(tool, "_rest_api_tool"):  # Google's API tools and connectors each hold one.
        tool = copy(tool)
        tool._rest_api_tool = open_api_tool(tool._rest_api_tool)
    elif hasattr(tool, "_format_error_response") and hasattr(tool, "endpoint"):
        tool = copy(tool)
        tool._format_error_response = _raise_error
    return tool


def _raise_error(message: str) -> None:
    """ADK calls this while it handles the error. It raises `ValueError` for a request that it would not send."""
    error = sys.exception()
    declined = isinstance(error, httpx.HTTPStatusError) and is_decline(error.response.status_code)
    if error is None or declined or not isinstance(error, httpx.HTTPError):
        raise NotApplied(message) from error
    raise error
