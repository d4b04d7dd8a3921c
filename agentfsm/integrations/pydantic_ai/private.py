"""Each name of Pydantic AI that we use and that it doesn't document."""

from collections.abc import Iterator
from typing import Any

from pydantic_ai.toolsets import AbstractToolset, CombinedToolset, DynamicToolset, ToolsetTool, WrapperToolset

from agentfsm.integrations.core.seams import require

require(
    "pydantic-ai-slim",
    ">=2.82",
    {
        "pydantic_ai._function_schema:FunctionSchema": "call function is_async",
        "pydantic_ai.toolsets.combined:_CombinedToolsetTool": "source_toolset source_tool",
        "pydantic_ai.toolsets.function:FunctionToolsetTool": "call_func",
        "pydantic_ai.toolsets:DynamicToolset": "_toolset",
    },
)

from pydantic_ai._function_schema import FunctionSchema  # noqa: E402

__all__ = ["FunctionSchema", "function_of", "toolsets_on_the_way"]


def function_of(tool: ToolsetTool[Any]) -> Any:
    """The function that `FunctionSchema.call` runs for a tool. A remote tool has none."""
    while source := getattr(tool, "source_tool", None):
        tool = source
    call: Any = getattr(tool, "call_func", None)
    return call.__self__.function if getattr(call, "__func__", None) is FunctionSchema.call else None


def toolsets_on_the_way(toolset: AbstractToolset[Any] | None, tool: Any) -> Iterator[AbstractToolset[Any]]:
    """Those that a call of `tool` passes through, from `toolset` to the one that has it."""
    while toolset is not None:
        yield toolset
        if isinstance(toolset, CombinedToolset) and hasattr(tool, "source_tool"):
            toolset, tool = tool.source_toolset, tool.source_tool
        elif isinstance(toolset, DynamicToolset):
            toolset = toolset._toolset
        else:
            toolset = toolset.wrapped if isinstance(toolset, WrapperToolset) else None
