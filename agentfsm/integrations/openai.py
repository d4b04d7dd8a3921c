"""For a hand-written loop over OpenAI's Chat Completions or Responses API."""

from collections.abc import Iterable
from itertools import takewhile
from typing import Any

from agentfsm.extension import is_pydantic
from agentfsm.integrations.core import Answered, Asked
from agentfsm.integrations.core.content import shown
from agentfsm.integrations.core.jobs import Request
from agentfsm.integrations.core.loop import Loop, Results, part
from agentfsm.integrations.core.offers import no_arguments

_CALLS = ("function_call", "custom_tool_call")


class _Item(Request):
    """A call of the Responses API."""


class Tools(Loop):
    """The functions that the model may call. `run` takes a completion, its message, or a response."""

    def _requests(self, reply: Any, messages: list[Any]) -> list[Request]:
        if (items := part(reply, "output")) is not None:
            _check_answered(items, messages)
            # Without `object`, it is the user's own copy, which need not keep the status.
            status = part(reply, "status") or (part(reply, "object") is None and "completed")
            return [_item(item, status != "completed") for item in items if part(item, "type") in _CALLS]
        cut_off = False
        if choices := part(reply, "choices"):
            reply = part(choices[0], "message")
            cut_off = part(choices[0], "finish_reason") not in ("tool_calls", "stop")
        if part(reply, "role") != "assistant":
            raise TypeError(f"Give run a whole completion, its message, or a response, not {type(reply).__name__}.")
        if part(reply, "function_call") and not part(reply, "tool_calls"):
            raise ValueError("Tools can't run a function_call. Ask the model with tools=, not functions=.")
        return [_chat_call(call, cut_off) for call in part(reply, "tool_calls") or ()]

    def _name_in(self, schema: Any) -> str:
        kind = part(schema, "type")
        return str(part(part(schema, kind) or schema, "name") or kind)

    def _trigger(self, name: str, description: str, schemas: list[Any]) -> Any:
        function = {"name": name, "description": description, "parameters": no_arguments()}
        is_chat = all(part(schema, "function") or part(schema, "custom") for schema in schemas)
        return {"type": "function", "function": function} if is_chat else {"type": "function", **function}

    def _messages(self, results: Results) -> list[Any]:
        return [_message(request, result.flagged) for request, result in results]

    def _last_turn(self, messages: list[Any]) -> tuple[list[Request], int]:
        position = len(messages)
        while position and _answered_call(messages[position - 1]) is not None:
            position -= 1
        requests: list[Request] = []
        for message in takewhile(_is_of_a_reply, reversed(messages[:position])):
            if calls := part(message, "tool_calls"):
                return [_chat_call(call, False) for call in calls], position
            if part(message, "type") in _CALLS:
                requests.insert(0, _item(message, False))
        return requests, position

    def _merged(self, earlier: list[Any], results: Results) -> list[Any]:
        replaced = {request.id for request, _ in results}
        return [message for message in earlier if _answered_call(message) not in replaced] + self._messages(results)

    def _history(self, messages: list[Any]) -> Iterable[Asked | Answered]:
        for message in messages:
            calls = [_chat_call(call, False) for call in part(message, "tool_calls") or ()]
            if part(message, "type") in ("function_call", "custom_tool_call"):
                calls = [_item(message, False)]
            yield from (Asked(call.id, call.name, call.arguments) for call in calls)
            if part(message, "role") == "tool":
                yield Answered(part(message, "tool_call_id"), part(message, "content"))
            elif part(message, "type") in ("function_call_output", "custom_tool_call_output"):
                yield Answered(part(message, "call_id"), part(message, "output"))


def _answered_call(message: Any) -> str | None:
    """The id of the call, if the message is a result."""
    is_output = str(part(message, "type")).endswith("_output")
    call_id: str | None = part(message, "call_id" if is_output else "tool_call_id")
    return call_id


def _is_of_a_reply(message: Any) -> bool:
    return part(message, "role") in ("assistant", None) and _answered_call(message) is None


def _chat_call(call: Any, cut_off: bool) -> Request:
    kind = part(call, "type") or "function"
    if kind not in ("function", "custom"):
        raise ValueError(
            f"Tools can't run a call of the type {kind!r}. Offer the model only function and custom tools."
        )
    tool, freeform = part(call, kind), kind == "custom"
    arguments = part(tool, "input" if freeform else "arguments")
    return Request(part(call, "id"), part(tool, "name"), arguments, freeform, cut_off)


def _item(item: Any, cut_off: bool) -> Request:
    freeform = part(item, "type") == "custom_tool_call"
    name, namespace, caller = part(item, "name"), part(item, "namespace"), part(item, "caller")
    if caller is not None and is_pydantic(type(caller)):
        caller = caller.model_dump(mode="json", exclude_none=True)
    return _Item(
        part(item, "call_id"),
        name if namespace in (None, "", name) else f"{namespace}.{name}",  # A deferred tool is its own namespace.
        part(item, "input" if freeform else "arguments"),
        freeform,
        cut_off or part(item, "status") not in (None, "completed"),
        copied={"caller": caller} if caller else {},
    )


def _check_answered(items: list[Any], messages: list[Any]) -> None:
    """A call that we can't run would otherwise end the loop, as if it were the model's answer."""
    for item in items:
        if (awaited := _awaits(item)) and awaited not in map(_answers, [*items, *messages]):
            raise ValueError(
                f"Tools can't answer a {part(item, 'type')}. Append its output to messages yourself, and then call run."
            )


def _awaits(item: Any) -> str | None:
    """The id under which the client must answer an item that is no call of a function."""
    kind = str(part(item, "type"))
    if kind in _CALLS or part(item, "execution") == "server":
        return None
    awaited: str | None = part(item, "id" if kind == "mcp_approval_request" else "call_id")
    return awaited if kind.endswith(("_call", "_request")) else None


def _answers(item: Any) -> Any:
    if str(part(item, "type")).endswith("_output"):
        return part(item, "call_id") or part(item, "id")
    return part(item, "approval_request_id")


def _message(request: Request, value: Any) -> dict[str, Any]:
    if not isinstance(request, _Item):
        return {"role": "tool", "tool_call_id": request.id, "content": shown(value)}
    output = shown(
        value,
        lambda text: {"type": "input_text", "text": text},
        lambda kind, data: {"type": "input_image", "image_url": f"data:{kind};base64,{data}"},
    )
    kind = "custom_tool_call_output" if request.freeform else "function_call_output"
    return {"type": kind, "call_id": request.id, "output": output, **request.copied}
