"""Anthropic's Messages format."""

from collections.abc import Iterator
from typing import Any

from .script import Call, Event, Message, Rejected, Reply, Request, join_turns, sse, text_of


def history(body: dict[str, Any]) -> list[Message]:
    messages = [Message("system", text_of(body["system"]))] if body.get("system") else []
    for message in body["messages"]:
        content = message["content"]
        if not content:
            raise Rejected("A message has no content.")
        for block in [{"type": "text", "text": content}] if isinstance(content, str) else content:
            if block["type"] == "tool_use":
                messages.append(Message("assistant", calls=(Call(block["name"], block["input"], block["id"]),)))
            elif block["type"] == "tool_result":
                text = text_of(block.get("content"))
                messages.append(Message("tool", text, (), block["tool_use_id"], bool(block.get("is_error"))))
            elif block["type"] == "text":
                messages.append(Message(message["role"], block["text"]))
    return join_turns(messages)


def tools(body: dict[str, Any]) -> list[str]:
    return [tool["name"] for tool in body.get("tools") or ()]


def error(status: int, message: str) -> dict[str, Any]:
    kind = "invalid_request_error" if status < 500 else "api_error"
    return {"type": "error", "error": {"type": kind, "message": message}}


def plain(request: Request, reply: Reply, reply_id: str) -> dict[str, Any]:
    text = [{"type": "text", "text": reply.text}] if reply.text else []
    calls = [{"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments} for call in reply.calls]
    return {
        "id": reply_id,
        "type": "message",
        "role": "assistant",
        "model": request.model,
        "content": text + calls,
        "stop_reason": "max_tokens" if reply.cut_off else "tool_use" if calls else "end_turn",
        "stop_sequence": None,
        "usage": {"input_tokens": reply.input_tokens, "output_tokens": reply.output_tokens},
    }


def stream(request: Request, reply: Reply, reply_id: str) -> Iterator[Event]:
    def event(kind: str, **data: Any) -> str:
        return sse({"type": kind, **data}, named=True)

    message = plain(request, reply, reply_id)
    begun = {"content": [], "stop_reason": None, "usage": message["usage"] | {"output_tokens": 1}}
    yield None, event("message_start", message=message | begun)
    calls = iter(reply.calls)
    for index, block in enumerate(message["content"]):
        empty: dict[str, Any] = {"text": ""} if block["type"] == "text" else {"input": {}}
        yield None, event("content_block_start", index=index, content_block=block | empty)
        if block["type"] == "text":
            for word in reply.words:
                yield "text", event("content_block_delta", index=index, delta={"type": "text_delta", "text": word})
        else:
            for half in next(calls).halves:
                delta = {"type": "input_json_delta", "partial_json": half}
                yield "tool_call", event("content_block_delta", index=index, delta=delta)
        yield None, event("content_block_stop", index=index)
    ending = {"stop_reason": message["stop_reason"], "stop_sequence": None}
    yield None, event("message_delta", delta=ending, usage={"output_tokens": reply.output_tokens})
    yield None, event("message_stop")
