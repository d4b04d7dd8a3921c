"""For a hand-written loop over Anthropic's Messages API."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from agentfsm.integrations.core import Result
from agentfsm.integrations.core.loop import Loop, Request, part


class Tools(Loop):
    """The functions that the model may call. `run` takes the reply, which is a message."""

    def _requests(self, reply: Any) -> list[Request]:
        if part(reply, "role") != "assistant":
            raise TypeError(f"Give run the model's whole message, not {type(reply).__name__}.")
        blocks = _blocks(reply)
        # The SDK makes a valid dict of half a call's arguments. A message without `type` is the user's own copy.
        cut_off = part(reply, "type") == "message" and part(reply, "stop_reason") not in ("tool_use", "end_turn")
        return [
            Request(part(b, "id"), part(b, "name"), part(b, "input"), cut_off=cut_off and b is blocks[-1])
            for b in blocks
            if part(b, "type") == "tool_use"
        ]

    def _messages(self, results: list[tuple[Request, Result]]) -> list[Any]:
        blocks = [
            {"type": "tool_result", "tool_use_id": request.id, "content": result.text, "is_error": result.is_error}
            for request, result in results
        ]
        return [{"role": "user", "content": blocks}]

    def _history(self, messages: list[Any]) -> Iterable[tuple[str, Any]]:
        for message in messages:
            for block in _blocks(message):
                if part(block, "type") == "tool_result":
                    yield part(block, "tool_use_id"), part(block, "content")


def _blocks(message: Any) -> list[Any]:
    content = part(message, "content")
    return [] if isinstance(content, str) else list(content or ())
