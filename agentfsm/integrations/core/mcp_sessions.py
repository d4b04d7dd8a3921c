"""For a framework's MCP tool that keeps its session to itself, and words the server's errors in its own way.

It needs the `mcp` extra, so import it only for such a tool.
"""

from collections.abc import Awaitable, Callable, Mapping
from contextvars import ContextVar
from typing import Any

from attrs import define
from mcp import ClientSession

from agentfsm.integrations import mcp
from agentfsm.integrations.core.seams import Method, intercept, setting


@define
class _Write:
    tool_name: str
    key: dict[str, Any]
    """The entry of `_meta` that carries it."""
    failure: Exception | None = None
    """The server's own answer, if that is an error."""

    async def send(self, call_tool: Method, *args: Any, meta: Any = None, **options: Any) -> Any:
        self.failure = None
        with setting(_WRITE, None):  # A server in this process may call others.
            try:
                return await mcp.answer_of(call_tool(*args, meta={**(meta or {}), **self.key}, **options))
            except mcp.ToolFailed as failure:
                self.failure = failure
                return failure.result


_WRITE: ContextVar[_Write | None] = ContextVar("agentfsm.mcp_write", default=None)


async def send_write(
    invoke: Callable[[], Awaitable[Any]], name: str, schema: Mapping[str, Any], arguments: Mapping[str, Any]
) -> Any:
    """Call it in the write's step. It checks the arguments, and gives the server the key."""
    mcp.check_arguments(name, schema, arguments)
    intercept(ClientSession, "call_tool", _call_tool)
    write = _Write(name, mcp.with_key({})["meta"])
    try:
        with setting(_WRITE, write):
            return await invoke()
    except Exception as error:
        if write.failure is not None:  # The error is judged by its cause, and reaches the framework as it would alone.
            error.__cause__ = error.__context__ = write.failure
        raise


def _call_tool(call_tool: Method, session: ClientSession, name: str, *args: Any, **options: Any) -> Any:
    write = _WRITE.get()
    if write is None or not write.tool_name.endswith(name):  # A framework may add a prefix to the server's name for it.
        return call_tool(session, name, *args, **options)
    return write.send(call_tool, session, name, *args, **options)
