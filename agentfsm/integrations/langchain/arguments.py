"""What tells one call of a tool from another, among the arguments that the model gives and those that are injected."""

from collections.abc import Callable, Mapping
from typing import Any

from langchain.agents.middleware import ToolCallRequest
from langchain.tools import ToolRuntime
from langchain_core.callbacks import BaseCallbackManager
from langchain_core.callbacks.manager import BaseRunManager
from langchain_core.tools import StructuredTool, Tool
from langgraph.store.base import BaseStore

from agentfsm.extension import context_object
from agentfsm.integrations.core.functions import by_name
from agentfsm.integrations.langchain.private import config_parameter


class _Config(dict[str, Any]):
    """A `RunnableConfig`, which is a plain dict and so could not be declared a context object."""


class _State(dict[str, Any]):
    """The same, for the graph's state."""


def arguments_of(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], request: ToolCallRequest
) -> dict[str, Any]:
    """From those of the tool's `_run`, which is `function` or else calls it."""
    kwargs = dict(kwargs)
    config = kwargs.pop("config", None) if isinstance(request.tool, StructuredTool | Tool) else None
    if name := config_parameter(function):
        kwargs[name] = _Config(kwargs.get(name) or config or {})
    arguments = {}
    for name, value in by_name(function, args, kwargs).items():
        if name in request.tool_call["args"]:
            arguments[name] = value
        elif type(value) is dict and value.keys() == _as_dict(request.state).keys():
            arguments[name] = _State(value)
        elif not (isinstance(value, str) and value == request.tool_call["id"]):
            arguments[name] = value
    return arguments


def _as_dict(state: Any) -> Mapping[str, Any]:
    return state if isinstance(state, Mapping) else getattr(state, "__dict__", {})


def _in_state(state: Any) -> dict[str, Any]:
    """The messages differ for every call."""
    return {name: value for name, value in _as_dict(state).items() if name != "messages"}


def _in_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """What the user has set, without LangGraph's own entries."""
    entries = config.get("configurable", {}).items()
    return {name: value for name, value in entries if not name.startswith(("__", "checkpoint_"))}


context_object(ToolRuntime, lambda runtime: (runtime.context, _in_state(runtime.state), _in_config(runtime.config)))
context_object(_Config, _in_config)
context_object(_State, _in_state)
for _plumbing in (BaseStore, BaseRunManager, BaseCallbackManager):
    context_object(_plumbing, lambda _: None)
