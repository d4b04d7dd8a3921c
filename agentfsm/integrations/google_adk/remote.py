"""ADK's MCP and OpenAPI tools, which pass a lost reply off as a result, and invite the model to try again."""

import sys
from collections.abc import Callable
from typing import Any

import httpx

from agentfsm import NotApplied
from agentfsm.integrations.core import ORDINARY_ERRORS, Call, Result
from agentfsm.integrations.core.refusals import is_decline
from agentfsm.integrations.google_adk import private
from agentfsm.integrations.google_adk.session import as_response


def is_mcp(tool: Any) -> bool:
    return hasattr(tool, "raw_mcp_tool")


def mcp_tool(tool: Any, call: Call, is_write: bool) -> Any:
    """A copy whose step begins after confirmation and sign-in."""
    from agentfsm.integrations import mcp  # ADK works without the MCP package.

    sent = False
    failure: mcp.ToolFailed | None = None
    output: Any = None

    async def send(request: Callable[[Any], Any], arguments: Any, meta: Any) -> Any:
        nonlocal sent, failure
        if is_write:
            mcp.check_arguments(tool.name, tool.raw_mcp_tool.input_schema, arguments)
            meta = mcp.with_key({"meta": meta})["meta"]
        sent = True
        try:
            return await mcp.answer_of(request(meta))
        except mcp.ToolFailed as error:  # The step ends in it, once ADK has worded it for the model.
            failure = error
            return error.result

    async def connect_and_send(run: Callable[[], Any]) -> Any:
        nonlocal failure, output
        try:
            failure = None
            output = await run()
        except Exception as error:
            if sent or isinstance(error, NotApplied):
                raise
            raise NotApplied(f"{tool.name} was not called: {error}") from error
        if failure is not None:
            raise failure
        return output

    async def step(run: Callable[[], Any], arguments: Any) -> Any:
        try:
            return await call.run(lambda: connect_and_send(run), arguments, origin=private.mcp_address(tool))
        except ORDINARY_ERRORS as error:
            return output if error is failure else as_response(Result.of_error(error))

    return private.mcp_copy(tool, around_all=step, around_send=send)


def open_api_tool(tool: Any) -> Any:
    """For a write: a copy that raises its errors. A tool of any other kind is returned as it is."""
    return private.with_error_handler(tool, _raise_error)


def _raise_error(message: str) -> None:
    """ADK calls this while it handles the error. It raises `ValueError` for a request that it would not send."""
    error = sys.exception()
    declined = isinstance(error, httpx.HTTPStatusError) and is_decline(error.response.status_code)
    if error is None or declined or not isinstance(error, httpx.HTTPError):
        raise NotApplied(message) from error
    raise error
