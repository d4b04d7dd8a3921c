"""OpenAI's Chat Completions format."""

from collections.abc import Iterator
from typing import Any

from .script import Call, Event, Message, Reply, Request, sse, text_of


def history(body: dict[str, Any]) -> list[Message]:
    return [
        Message(
            message["role"].replace("developer", "system"),
            text_of(message.get("content")),
            tuple(
                Call.from_json(call["function"]["name"], call["function"]["arguments"], call["id"])
                for call in message.get("tool_calls") or ()
            ),
            message.get("tool_call_id"),
        )
        for message in body["messages"]
    ]


def tools(body: dict[str, Any]) -> list[str]:
    return [tool["function"]["name"] for tool in body.get("tools") or ()]


def error(status: int, message: str) -> dict[str, Any]:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": None}}


def plain(request: Request, reply: Reply, reply_id: str) -> dict[str, Any]:
    message: dict[str, Any] = {"role": "assistant", "content": reply.text or (None if reply.calls else "")}
    if reply.calls:
        message["tool_calls"] = [_call(call, call.json) for call in reply.calls]
    choice = {"index": 0, "message": message, "finish_reason": _finish(reply)}
    return _envelope(request, reply_id, "chat.completion") | {"choices": [choice], "usage": _usage(reply)}


def stream(request: Request, reply: Reply, reply_id: str) -> Iterator[Event]:
    envelope = _envelope(request, reply_id, "chat.completion.chunk")

    def chunk(finish: str | None = None, **delta: Any) -> str:
        return sse(envelope | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]})

    yield None, chunk(role="assistant", content="" if reply.text else None)
    for word in reply.words:
        yield "text", chunk(content=word)
    for index, call in enumerate(reply.calls):
        yield None, chunk(tool_calls=[{"index": index, **_call(call, "")}])
        for half in call.halves:
            yield "tool_call", chunk(tool_calls=[{"index": index, "function": {"arguments": half}}])
    yield None, chunk(_finish(reply))
    if (request.body.get("stream_options") or {}).get("include_usage"):
        yield None, sse(envelope | {"choices": [], "usage": _usage(reply)})
    yield None, "data: [DONE]\n\n"


def _envelope(request: Request, reply_id: str, kind: str) -> dict[str, Any]:
    return {"id": reply_id, "object": kind, "created": 1, "model": request.model}


def _call(call: Call, arguments: str) -> dict[str, Any]:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def _finish(reply: Reply) -> str:
    return "length" if reply.cut_off else "tool_calls" if reply.calls else "stop"


def _usage(reply: Reply) -> dict[str, int]:
    return {
        "prompt_tokens": reply.input_tokens,
        "completion_tokens": reply.output_tokens,
        "total_tokens": reply.total_tokens,
    }
