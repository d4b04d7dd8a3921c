"""For a hand-written loop over OpenAI's Chat Completions or Responses API."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from agentfsm.integrations.core import Result
from agentfsm.integrations.core.loop import Loop, Request, part


class _Item(Request):
    """A call of the Responses API."""


class Tools(Loop):
    """The functions that the model may call. `run` takes a completion, its message, or a response."""

    def _requests(self, reply: Any) -> list[Request]:
        if (items := part(reply, "output")) is not None:
            return [_item(item) for item in items if part(item, "type") in ("function_call", "custom_tool_call")]
        cut_off = False
        if choices := part(reply, "choices"):
            reply = part(choices[0], "message")
            cut_off = part(choices[0], "finish_reason") in (None, "length", "content_filter")
        if part(reply, "role") != "assistant":
            raise TypeError(f"Give run a whole completion, its message, or a response, not {type(reply).__name__}.")
        calls = list(part(reply, "tool_calls") or ())
        return [_chat_call(call, cut_off and call is calls[-1]) for call in calls]

    def _messages(self, results: list[tuple[Request, Result]]) -> list[Any]:
        return [_message(request, result.text) for request, result in results]

    def _history(self, messages: list[Any]) -> Iterable[tuple[str, Any]]:
        for message in messages:
            if part(message, "role") == "tool":
                yield part(message, "tool_call_id"), part(message, "content")
            elif part(message, "type") in ("function_call_output", "custom_tool_call_output"):
                yield part(message, "call_id"), part(message, "output")


def _chat_call(call: Any, cut_off: bool) -> Request:
    freeform = part(call, "type") == "custom"
    tool = part(call, "custom" if freeform else "function")
    arguments = part(tool, "input" if freeform else "arguments")
    return Request(part(call, "id"), part(tool, "name"), arguments, freeform, cut_off)


def _item(item: Any) -> Request:
    freeform = part(item, "type") == "custom_tool_call"
    arguments = part(item, "input" if freeform else "arguments")
    cut_off = part(item, "status") in ("in_progress", "incomplete")
    return _Item(part(item, "call_id"), part(item, "name"), arguments, freeform, cut_off)


def _message(request: Request, text: str) -> dict[str, Any]:
    if not isinstance(request, _Item):
        return {"role": "tool", "tool_call_id": request.id, "content": text}
    kind = "custom_tool_call_output" if request.freeform else "function_call_output"
    return {"type": kind, "call_id": request.id, "output": text}
