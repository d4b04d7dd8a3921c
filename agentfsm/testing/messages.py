"""Reads OpenAI's and Anthropic's messages, from a file or from a live agent, into one form."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from attrs import evolve, field, frozen

_SPACE = re.compile(r"\s*")


def _name(value: Any) -> str:
    if not value or not isinstance(value, str):
        raise ValueError(f"A call's name is {value!r:.60}.")
    return value


@frozen
class Call:
    id: str
    name: str = field(converter=_name)
    arguments: Any
    """JSON data, or the model's own text if that is no JSON."""
    result: str | None = None


@frozen
class Reply:
    text: str = ""
    calls: tuple[Call, ...] = ()


def conversations_in(path: Path) -> list[list[Any]]:
    """The file's values, or those of its one array, are either messages or whole conversations."""
    values = list(_json_values(path))
    if len(values) == 1 and isinstance(values[0], list):
        values = values[0]
    conversations: list[Any] = [value.get("messages") if isinstance(value, dict) else value for value in values]
    return conversations if values and all(isinstance(each, list) for each in conversations) else [values]


def _json_values(path: Path) -> Iterator[Any]:
    """A JSON file has one value, and a JSON Lines file has one on each line."""
    data, decoder, end = path.read_bytes(), json.JSONDecoder(), 0
    try:
        text = data.decode(json.detect_encoding(data)).rstrip()
        while end < len(text):
            space = _SPACE.match(text, end)
            assert space is not None
            value, end = decoder.raw_decode(text, space.end())
            yield value
    except (ValueError, RecursionError) as error:
        raise ValueError(f"It is not JSON or JSON Lines in UTF-8: {error}.") from None


def exchanges(messages: Iterable[Any]) -> list[str | Reply]:
    """What the user and the model said, in order. Each call has its result, and system messages are left out."""
    said: list[str | Reply] = []
    for number, message in enumerate(messages, 1):
        try:
            for part in _parts(message):
                _add(said, part)
        except (KeyError, TypeError, ValueError) as error:
            problem = f"It has no {error}." if isinstance(error, KeyError) else str(error)
            raise ValueError(f"Message {number} is not in OpenAI's or Anthropic's format. {problem}") from None
    return said


@frozen
class _Result:
    call_id: str
    text: str


def _add(said: list[str | Reply], part: str | Reply | _Result) -> None:
    last = said[-1] if said else None
    if isinstance(part, _Result):
        said[-1] = _answered(last, part)
    elif isinstance(part, Reply) and isinstance(last, Reply) and all(call.result is None for call in last.calls):
        said[-1] = Reply(last.text + part.text, last.calls + part.calls)  # One reply may come as several items.
    elif isinstance(part, str) and isinstance(last, str):
        said[-1] = f"{last}\n\n{part}"
    else:
        said.append(part)


def _answered(reply: str | Reply | None, result: _Result) -> Reply:
    """Models reuse ids, so a result belongs to the reply directly before it."""
    if isinstance(reply, Reply):
        for index, call in enumerate(reply.calls):
            if call.id == result.call_id and call.result is None:
                answered = evolve(call, result=result.text)
                return evolve(reply, calls=(*reply.calls[:index], answered, *reply.calls[index + 1 :]))
    raise ValueError(f"Its result for {result.call_id!r} answers no call of the reply before it.")


def _parts(message: Any) -> Iterator[str | Reply | _Result]:
    message = _fields(message)
    kind = message.get("role") or message.get("type")
    content = message.get("content") or message.get("refusal") or ""
    blocks = [_fields(block) for block in content] if isinstance(content, list) else []
    match kind:
        case "user":
            results = [block for block in blocks if block.get("type") == "tool_result"]
            yield from (_Result(block["tool_use_id"], _text(block.get("content"))) for block in results)
            if not results:
                yield _text(content)
        case "assistant":
            if message.get("function_call"):
                raise ValueError("It has `function_call`, which OpenAI has replaced with `tool_calls`.")
            calls = [Call(b["id"], b["name"], b["input"]) for b in blocks if b.get("type") == "tool_use"]
            calls += [_call(c["id"], _fields(c["function"])) for c in map(_fields, message.get("tool_calls") or ())]
            yield Reply(_text(content), tuple(calls))
        case "tool":
            yield _Result(message["tool_call_id"], _text(message["content"]))
        case "function_call":
            yield Reply(calls=(_call(message["call_id"], message),))
        case "function_call_output":
            yield _Result(message["call_id"], _text(message["output"]))
        case "system" | "developer" | "reasoning":
            pass
        case _:
            raise ValueError(f"Its role is {kind!r:.60}, and not system, user, assistant or tool.")


def _fields(value: Any) -> Mapping[str, Any]:
    """An agent's history may hold the SDKs' own objects."""
    if not isinstance(value, Mapping) and not hasattr(value, "model_dump"):
        raise TypeError(f"{value!r:.60} should be an object.")
    return value if isinstance(value, Mapping) else _fields(value.model_dump())


def _call(id: str, function: Mapping[str, Any]) -> Call:
    arguments = function["arguments"]
    with suppress(TypeError, ValueError, RecursionError):
        arguments = json.loads(arguments or "{}")
    return Call(id, function["name"], arguments)


def _text(content: Any) -> str:
    """Some logs keep a tool's result as the data that it returned, and not as text."""
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list) and all(not isinstance(block, dict) or "type" in block for block in content):
        with suppress(TypeError):
            return "".join(_fields(block).get("text") or "" for block in content)
    return json.dumps(content, ensure_ascii=False)
