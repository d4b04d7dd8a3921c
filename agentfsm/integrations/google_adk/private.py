"""Each name of ADK that we use and that it doesn't document."""

from collections.abc import Callable, Iterator
from copy import copy
from typing import Any

from google.adk.tools.base_tool import BaseTool
from google.adk.workflow import FunctionNode, Workflow

from agentfsm.integrations.core.seams import require

VERSIONS = ">=2.15,<2.18"

require(
    "google-adk",
    VERSIONS,
    {
        "google.adk.tools.base_tool:BaseTool": "_defers_response",
        "google.adk.tools._node_tool:NodeTool": "node",
        "google.adk.tools.openapi_tool:RestApiTool": "_format_error_response",
        "google.adk.workflow:FunctionNode": "_func _unwrapped_func",
        "google.adk.workflow._errors": "NodeInterruptedError",
    },
)

from google.adk.tools._node_tool import NodeTool  # noqa: E402
from google.adk.workflow._errors import NodeInterruptedError  # noqa: E402

__all__ = ["NodeInterruptedError", "NodeTool"]


def answers_later(tool: BaseTool) -> bool:
    """ADK hands the conversation over to it, and answers the call when its task ends."""
    return tool._defers_response


def function_of(node: object) -> Any:
    return node._func if isinstance(node, FunctionNode) else None


def with_function(tool: NodeTool, function: Callable[..., Any]) -> NodeTool:
    node: Any = tool.node.model_copy()
    node._func = node._unwrapped_func = function
    tool = copy(tool)
    tool.node = node
    return tool


def nodes_in(node: Any) -> Iterator[Any]:
    yield node
    if isinstance(node, Workflow) and node.graph is not None:
        for child in node.graph.nodes:
            yield from nodes_in(child)
    elif (worked := getattr(node, "_node", None)) is not None:  # A parallel worker.
        yield from nodes_in(worked)


def with_error_handler(tool: Any, handle: Callable[[str], None]) -> Any:
    """A copy of an OpenAPI tool that calls this for each error. A tool of any other kind is returned as it is."""
    if hasattr(tool, "_rest_api_tool"):  # Google's API tools and connectors each hold one.
        tool = copy(tool)
        tool._rest_api_tool = with_error_handler(tool._rest_api_tool, handle)
    elif hasattr(tool, "_format_error_response") and hasattr(tool, "endpoint"):
        tool = copy(tool)
        tool._format_error_response = handle
    return tool


def mcp_copy(tool: Any, *, around_all: Callable[..., Any], around_send: Callable[..., Any]) -> Any:
    """`around_all(run, arguments)` comes after confirmation and sign-in, and `around_send(send, arguments, meta)` once
    there is a session.
    """
    require(
        "google-adk",
        VERSIONS,
        {f"{type(tool).__module__}:{type(tool).__name__}": "_call_tool_on_session _run_async_impl"},
    )
    stepped = copy(tool)

    def send(session: Any, headers: Any, args: Any, progress: Any, meta: Any) -> Any:
        return around_send(lambda meta: tool._call_tool_on_session(session, headers, args, progress, meta), args, meta)

    def run(**request: Any) -> Any:
        return around_all(lambda: type(tool)._run_async_impl(stepped, **request), request["args"])

    stepped._call_tool_on_session, stepped._run_async_impl = send, run
    return stepped


def mcp_address(tool: Any) -> str:
    connection = tool._mcp_session_manager._connection_params
    server = getattr(connection, "server_params", connection)
    return getattr(server, "url", None) or " ".join([server.command, *server.args])
