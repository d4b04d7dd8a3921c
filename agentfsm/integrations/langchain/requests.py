"""What a model is sent: a valid history, and what the run offers."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from langchain.agents.middleware import ModelRequest
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, SystemMessage, convert_to_messages
from langchain_core.prompt_values import ChatPromptValue
from langchain_core.tools import BaseTool

from agentfsm.integrations.core import CUT_OFF, Offering, Policy, no_arguments
from agentfsm.integrations.langchain.messages import messages_of
from agentfsm.integrations.langchain.threads import Thread

_ABOUT_TOOLS = ("tools", "tool_choice", "parallel_tool_calls")


class ChatRequest(NamedTuple):
    """A call of a model that no middleware sees."""

    model: object
    input: Any
    options: dict[str, Any]
    """Those that are bound to it. Its tools are among them, in its provider's form."""


def prepared(request: Any, thread: Thread, policy: Policy, known: Mapping[str, BaseTool]) -> Any:
    """`known` has the tools of the guard's own tool nodes."""
    if isinstance(request, ChatRequest):
        return _chat_request(request, thread, policy, known)
    thread.asking(messages_of(request.state))
    request = request.override(messages=_valid(request.messages, thread))
    offering = Offering(policy, _writes(request.tools, policy, known))
    if not offering.changes_anything:
        return request
    tools = [*_kept(request.tools, offering), *_triggers(offering)]
    system = _with_instructions(request.system_message, offering)
    is_choosable = tools and not offering.withholds(_name(request.tool_choice))
    return request.override(
        tools=tools, system_message=system, tool_choice=request.tool_choice if is_choosable else None
    )


def _chat_request(request: ChatRequest, thread: Thread, policy: Policy, known: Mapping[str, BaseTool]) -> ChatRequest:
    model, input, options = request
    if isinstance(input, list | ChatPromptValue):
        thread.asking(messages := input if isinstance(input, list) else input.messages)
        input = _valid(messages, thread)
    offering = Offering(policy, _writes(options.get("tools") or (), policy, known), known)
    if offering.instructions and isinstance(input, list | str):
        first, *rest = convert_to_messages([input] if isinstance(input, str) else input)
        is_system = isinstance(first, SystemMessage)
        input = [_with_instructions(first if is_system else None, offering), *([] if is_system else [first]), *rest]
    if offering.changes_anything and options.get("tools") and isinstance(model, BaseChatModel):
        triggers = getattr(model.bind_tools(_triggers(offering)), "kwargs", {})["tools"] if offering.triggers else []
        options = {**options, "tools": [*_kept(options["tools"], offering), *triggers]}
        if offering.withholds(_name(options.get("tool_choice"))):
            del options["tool_choice"]
        if not options["tools"]:
            options = {name: value for name, value in options.items() if name not in _ABOUT_TOOLS}
    return ChatRequest(model, input, options)


def _valid(messages: Sequence[Any], thread: Thread) -> list[Any]:
    """A graph that is resumed asks for a reply again, and must not have the model go on from the one that broke off."""
    is_resumed = bool(messages) and isinstance(messages[-1], AIMessage) and messages[-1].text.endswith(CUT_OFF)
    return thread.answered(messages[:-1] if is_resumed else messages)


def _name(tool: Any) -> str | None:
    """Of a tool, or of the one that a `tool_choice` forces. `None` for one that the provider hosts."""
    if isinstance(tool, BaseTool | str):
        return tool if isinstance(tool, str) else tool.name
    is_ours = isinstance(tool, dict) and tool.get("type", "function") in ("function", "custom", "tool")
    return tool.get("function", tool).get("name") if is_ours else None


def _writes(tools: Sequence[Any], policy: Policy, known: Mapping[str, BaseTool]) -> dict[str, bool]:
    named = {name: known.get(name, tool) for tool in tools if (name := _name(tool)) is not None}
    return {name: policy.is_write(name, _function(tool)) for name, tool in named.items()}


def _function(tool: Any) -> Any:
    return getattr(tool, "coroutine", None) or getattr(tool, "func", None) or getattr(tool, "_run", None)


def _kept(tools: Sequence[Any], offering: Offering) -> list[Any]:
    return [tool for tool in tools if offering.keeps(_name(tool))]


def _triggers(offering: Offering) -> list[dict[str, Any]]:
    return [
        {"type": "function", "function": {"name": name, "description": description, "parameters": no_arguments()}}
        for name, description in offering.triggers.items()
    ]


def _with_instructions(system: Any, offering: Offering) -> Any:
    if not offering.instructions:
        return system
    system = system or SystemMessage("")
    if isinstance(system.content, str):
        return system.model_copy(update={"content": offering.after(system.content)})
    return system.model_copy(update={"content": [*system.content, {"type": "text", "text": offering.instructions}]})


def described(request: ModelRequest[Any] | ChatRequest) -> dict[str, str]:
    """For spans. Each provider's models are in a package that is named after it."""
    package = type(request.model).__module__.partition(".")[0]
    if not package.startswith("langchain_") or package == "langchain_core":
        return {}
    name = getattr(request.model, "model_name", None) or getattr(request.model, "model", None)
    return {"provider": package.removeprefix("langchain_"), **({"model": name} if isinstance(name, str) else {})}
