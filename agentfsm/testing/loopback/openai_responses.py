"""OpenAI's Responses format."""

import itertools
from collections.abc import Iterator
from typing import Any

from .openai_chat import error as error
from .script import Call, Event, Message, Reply, Request, join_turns, sse, text_of


def history(body: dict[str, Any]) -> list[Message]:
    messages = [Message("system", body["instructions"])] if body.get("instructions") else []
    items: Any = [{"role": "user", "content": body["input"]}] if isinstance(body["input"], str) else body["input"]
    for item in items:
        if item.get("type") == "function_call":
            call = Call.from_json(item["name"], item["arguments"], item["call_id"])
            messages.append(Message("assistant", calls=(call,)))
        elif item.get("type") == "function_call_output":
            messages.append(Message("tool", text_of(item["output"]), call_id=item["call_id"]))
        elif "role" in item:
            messages.append(Message(item["role"].replace("developer", "system"), text_of(item["content"])))
    return join_turns(messages)


def tools(body: dict[str, Any]) -> list[str]:
    return [tool.get("name", tool["type"]) for tool in body.get("tools") or ()]


def plain(request: Request, reply: Reply, reply_id: str) -> dict[str, Any]:
    output: list[dict[str, Any]] = []
    if reply.text or not reply.calls:
        part = {"type": "output_text", "text": reply.text, "annotations": [], "logprobs": []}
        output.append({"type": "message", "id": f"msg_{reply_id}", "role": "assistant", "content": [part]})
    for index, call in enumerate(reply.calls):
        item = {"type": "function_call", "id": f"fc_{reply_id}_{index}", "call_id": call.id}
        output.append(item | {"name": call.name, "arguments": call.json})
    status = "incomplete" if reply.cut_off else "completed"
    return {
        "id": reply_id,
        "object": "response",
        "created_at": 1,
        "model": request.model,
        "status": status,
        "output": [item | {"status": status} for item in output],
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": {
            "input_tokens": reply.input_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": reply.output_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": reply.total_tokens,
        },
    }


def stream(request: Request, reply: Reply, reply_id: str) -> Iterator[Event]:
    numbers = itertools.count()

    def event(kind: str, **data: Any) -> str:
        return sse({"type": f"response.{kind}", "sequence_number": next(numbers), **data}, named=True)

    response = plain(request, reply, reply_id)
    for kind in ("created", "in_progress"):
        yield None, event(kind, response=response | {"status": "in_progress", "output": [], "usage": None})
    calls = iter(reply.calls)
    for index, item in enumerate(response["output"]):
        where = {"output_index": index, "item_id": item["id"]}
        empty: dict[str, Any] = {"content": []} if item["type"] == "message" else {"arguments": ""}
        yield None, event("output_item.added", output_index=index, item=item | empty | {"status": "in_progress"})
        if item["type"] == "message":
            where["content_index"] = 0
            yield None, event("content_part.added", **where, part=item["content"][0] | {"text": ""})
            for word in reply.words:
                yield "text", event("output_text.delta", **where, delta=word, logprobs=[])
            yield None, event("output_text.done", **where, text=reply.text, logprobs=[])
            yield None, event("content_part.done", **where, part=item["content"][0])
        else:
            call = next(calls)
            for half in call.halves:
                yield "tool_call", event("function_call_arguments.delta", **where, delta=half)
            yield None, event("function_call_arguments.done", **where, name=call.name, arguments=call.json)
        yield None, event("output_item.done", output_index=index, item=item)
    yield None, event(response["status"], response=response)
