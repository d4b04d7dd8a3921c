"""For a hand-written loop over Anthropic's Messages API."""

from collections.abc import Iterable
from typing import Any

from agentfsm.integrations.core import Answered, Asked, Result
from agentfsm.integrations.core.content import shown
from agentfsm.integrations.core.jobs import Request
from agentfsm.integrations.core.loop import Loop, Results, part
from agentfsm.integrations.core.offers import no_arguments


class Tools(Loop):
    """The functions that the model may call. `run` takes the reply, which is a message."""

    def _requests(self, reply: Any, messages: list[Any]) -> list[Request]:
        if part(reply, "role") != "assistant":
            raise TypeError(f"Give run the model's whole message, not {type(reply).__name__}.")
        # The SDK makes a valid dict of half a call's arguments. A message without `type` is the user's own copy.
        reason = part(reply, "stop_reason") or (part(reply, "type") is None and "end_turn")
        requests: list[Request] = []
        for block in _blocks(reply):
            if part(block, "type") == "tool_use":
                requests.append(_request(block, cut_off=reason not in ("tool_use", "end_turn")))
            elif part(block, "type") == "fallback":  # The model that made the calls so far has declined.
                # In a reply that can be resumed, the API expects no results for them.
                resumable = part(reply, "incomplete_content") is not None
                requests = [] if resumable else [request._replace(cut_off=True) for request in requests]
        if reason == "tool_use" and not requests:
            raise ValueError("The model waits for a tool, and its reply has no tool_use block that Tools could run.")
        return requests

    def _is_paused(self, reply: Any) -> bool:
        return part(reply, "stop_reason") in ("pause_turn", "compaction")

    def _name_in(self, schema: Any) -> str:
        return str(part(schema, "name") or part(schema, "type").partition("_toolset")[0])

    def _trigger(self, name: str, description: str, schemas: list[Any]) -> Any:
        return {"name": name, "description": description, "input_schema": no_arguments()}

    def _messages(self, results: Results) -> list[Any]:
        return [{"role": "user", "content": [_result(request, result) for request, result in results]}]

    def _last_turn(self, messages: list[Any]) -> tuple[list[Request], int]:
        ends_in_results = bool(messages) and {part(block, "type") for block in _blocks(messages[-1])} == {"tool_result"}
        position = len(messages) - ends_in_results
        blocks = _blocks(messages[position - 1]) if position else []
        return [_request(block, cut_off=False) for block in blocks if part(block, "type") == "tool_use"], position

    def _merged(self, earlier: list[Any], results: Results) -> list[Any]:
        replaced = {request.id for request, _ in results}
        blocks = (block for message in earlier for block in _blocks(message))
        kept = [block for block in blocks if part(block, "tool_use_id") not in replaced]
        return [{"role": "user", "content": [*kept, *(_result(request, result) for request, result in results)]}]

    def _history(self, messages: list[Any]) -> Iterable[Asked | Answered]:
        for message in messages:
            for block in _blocks(message):
                if part(block, "type") == "tool_use":
                    request = _request(block, cut_off=False)
                    yield Asked(request.id, request.name, request.arguments)
                elif part(block, "type") == "tool_result":
                    yield Answered(part(block, "tool_use_id"), part(block, "content"), bool(part(block, "is_error")))


def _request(block: Any, *, cut_off: bool) -> Request:
    request = Request(part(block, "id"), part(block, "name"), part(block, "input"), cut_off=cut_off)
    if toolset := part(block, "toolset_name"):
        return request._replace(name=f"{toolset}.{request.name}", copied={"toolset_name": toolset}, series=toolset)
    return request


def _result(request: Request, result: Result) -> dict[str, Any]:
    content = shown(
        result.value,
        lambda text: {"type": "text", "text": text},
        lambda kind, data: {"type": "image", "source": {"type": "base64", "media_type": kind, "data": data}},
    )
    block = {"type": "tool_result", "tool_use_id": request.id, "content": content, "is_error": result.is_error}
    return {**block, **request.copied}


def _blocks(message: Any) -> list[Any]:
    content = part(message, "content")
    return [] if isinstance(content, str) else list(content or ())
