"""Gemini's generateContent format. A streamed tool call comes whole, so its stall is just after it."""

import json
from collections.abc import Iterator
from typing import Any

from .script import Call, Event, Message, Reply, Request, join_turns, sse, text_of


def history(body: dict[str, Any]) -> list[Message]:
    system = body.get("systemInstruction")
    messages = [Message("system", text_of(system["parts"]))] if system else []
    for content in body["contents"]:
        for part in content.get("parts") or ():
            # Ids are optional here: without them, results answer calls by name.
            if call := part.get("functionCall"):
                call = Call(call["name"], call.get("args") or {}, call.get("id") or call["name"])
                messages.append(Message("assistant", calls=(call,)))
            elif result := part.get("functionResponse"):
                call_id = result.get("id") or result["name"]
                messages.append(Message("tool", json.dumps(result.get("response")), call_id=call_id))
            elif "text" in part:
                messages.append(Message("assistant" if content.get("role") == "model" else "user", part["text"]))
    return join_turns(messages)


def tools(body: dict[str, Any]) -> list[str]:
    return [function["name"] for tool in body.get("tools") or () for function in tool.get("functionDeclarations", ())]


def error(status: int, message: str) -> dict[str, Any]:
    return {"error": {"code": status, "message": message, "status": "INVALID_ARGUMENT" if status < 500 else "INTERNAL"}}


def plain(request: Request, reply: Reply, reply_id: str) -> dict[str, Any]:
    text = [{"text": reply.text}] if reply.text or not reply.calls else []
    return _last(_response(request, reply_id, [*text, *map(_call, reply.calls)]), reply)


def stream(request: Request, reply: Reply, reply_id: str) -> Iterator[Event]:
    for word in reply.words:
        yield "text", sse(_response(request, reply_id, [{"text": word}]))
    if reply.calls:
        yield "tool_call", sse(_response(request, reply_id, list(map(_call, reply.calls))))
    yield None, sse(_last(_response(request, reply_id, [{"text": ""}]), reply))


def _call(call: Call) -> dict[str, Any]:
    return {"functionCall": {"id": call.id, "name": call.name, "args": call.arguments}}


def _response(request: Request, reply_id: str, parts: list[dict[str, Any]]) -> dict[str, Any]:
    candidate = {"index": 0, "content": {"role": "model", "parts": parts}}
    return {"responseId": reply_id, "modelVersion": request.model, "candidates": [candidate]}


def _last(response: dict[str, Any], reply: Reply) -> dict[str, Any]:
    usage = {
        "promptTokenCount": reply.input_tokens,
        "candidatesTokenCount": reply.output_tokens,
        "totalTokenCount": reply.total_tokens,
    }
    finish = {"finishReason": "MAX_TOKENS" if reply.cut_off else "STOP"}
    return response | {"candidates": [response["candidates"][0] | finish], "usageMetadata": usage}
