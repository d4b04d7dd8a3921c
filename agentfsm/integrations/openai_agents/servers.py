"""The SDK's MCP servers, which pass an error off as the tool's output, and may send a call again by themselves.

A server is changed in place, since the SDK knows it by identity. The changes act only inside a guarded call.
"""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any

from attrs import define

from agentfsm.integrations import mcp
from agentfsm.integrations.core import ORDINARY_ERRORS
from agentfsm.integrations.core.seams import setting


@define
class _Request:
    server: Any
    is_write: bool
    failure: Exception | None = None


_REQUEST: ContextVar[_Request | None] = ContextVar("agentfsm.mcp_request", default=None)


class WordedFailure(mcp.ToolFailed):
    """The server has answered with `isError`, and the SDK has made `output` of that for the model."""

    def __init__(self, result: Any, output: Any) -> None:
        super().__init__(result)
        self.output = output


async def request_to(server: Any, invoke: Callable[[], Awaitable[Any]], *, is_write: bool) -> Any:
    if not hasattr(server.call_tool, "is_watched"):
        server.call_tool = _watched(server, server.call_tool)
        if "max_retry_attempts" in vars(server):
            server.__class__ = _sending_writes_once(type(server))  # type: ignore[arg-type]
    request = _Request(server, is_write)
    try:
        with setting(_REQUEST, request):
            output = await invoke()
    except Exception:
        if request.failure is not None:  # The SDK has wrapped it.
            raise request.failure from None
        raise
    if isinstance(request.failure, mcp.ToolFailed):
        raise WordedFailure(request.failure.result, output)
    return output


def _request_to(server: Any) -> _Request | None:
    request = _REQUEST.get()
    return request if request is not None and request.server is server else None


def _watched(server: Any, call_tool: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(call_tool)
    async def watched(*args: Any, **options: Any) -> Any:
        if (request := _request_to(server)) is None:
            return await call_tool(*args, **options)
        try:
            return await mcp.answer_of(call_tool(*args, **mcp.with_key(options) if request.is_write else options))
        except ORDINARY_ERRORS as failure:
            request.failure = failure
            if isinstance(failure, mcp.ToolFailed):
                return failure.result
            raise

    watched.is_watched = True  # type: ignore[attr-defined]
    return watched


@cache
def _sending_writes_once(cls: type) -> type:
    def get(server: Any) -> Any:
        request = _request_to(server)
        return 0 if request is not None and request.is_write else vars(server)["max_retry_attempts"]

    def put(server: Any, attempts: int) -> None:
        vars(server)["max_retry_attempts"] = attempts

    return type(cls.__name__, (cls,), {"max_retry_attempts": property(get, put)})
