"""Reads usage and text from models' replies and stream chunks, in the shapes that their providers give them."""

from typing import Any

from agentfsm.machine.records import Usage

DRAINING = ("until_done", "get_final_message", "get_final_text", "get_final_completion", "get_final_response")
"""The SDKs' methods that read a stream to its end, where no time limit would see its chunks. We read it for them."""

_INPUTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
"""Anthropic counts cached input apart from the rest."""


def _get(value: Any, name: str) -> Any:
    return value.get(name) if isinstance(value, dict) else getattr(value, name, None)


def _number(value: Any, *names: str) -> Any:
    for name in names:
        if isinstance(number := _get(value, name), (int, float)):
            return number
    return None


def _total(counts: Any, *names: str) -> int:
    return sum(_number(counts, name) or 0 for name in names)


def as_usage(counts: Any) -> Usage | None:
    """From a `Usage`, or from token counts as OpenAI, Anthropic, Gemini, LiteLLM or a framework gives them.

    The input includes cached tokens, and the output includes reasoning.
    """
    if counts is None or isinstance(counts, Usage):
        return counts
    cost = _number(counts, "cost")
    if (prompt := _number(counts, "prompt_token_count")) is not None:  # Gemini leaves out a count that is zero.
        inputs = prompt + _total(counts, "tool_use_prompt_token_count")
        return Usage(inputs, _total(counts, "candidates_token_count", "thoughts_token_count"), cost)
    if (prompt := _number(counts, "prompt_tokens")) is not None:  # LiteLLM adds Anthropic's fields, already counted.
        return Usage(prompt, _number(counts, "completion_tokens", "output_tokens"), cost)
    if iterations := _get(counts, "iterations"):  # Anthropic's own totals leave out compaction.
        inputs = sum(_total(each, *_INPUTS) for each in iterations)
        return Usage(inputs, sum(_total(each, "output_tokens") for each in iterations), cost)
    inputs = None if _number(counts, "input_tokens") is None else _total(counts, *_INPUTS)
    return Usage(inputs, _number(counts, "output_tokens", "completion_tokens"), cost)


def reply_usage(reply: Any) -> Usage | None:
    reply = _parsed(reply)
    return as_usage(_get(reply, "usage") or _get(reply, "usage_metadata"))


def _parsed(reply: Any) -> Any:
    """The body of what `with_raw_response` returns, if it has been read. Its own `parse` may be async."""
    response = getattr(reply, "http_response", None)
    if response is not None and response.is_closed and "json" in response.headers.get("content-type", ""):
        return response.json()
    return reply


class StreamCounts:
    """Reads the usage in the chunks of one stream."""

    def __init__(self) -> None:
        self._inputs: dict[str, Any] = {}
        """Anthropic's latest count of each kind of input. An event may leave any of them out."""

    def read(self, chunk: Any) -> Usage | None:
        kind = _get(chunk, "type")
        if kind not in ("message_start", "message_delta"):
            return reply_usage(_get(chunk, "response") or _get(chunk, "chunk") or chunk)
        counts = _get(_get(chunk, "message") or chunk, "usage")
        self._inputs |= {name: count for name in _INPUTS if (count := _number(counts, name)) is not None}
        if kind == "message_start":  # Its output count is only a beginning.
            return as_usage(self._inputs)
        return as_usage(
            {**self._inputs, **{name: _get(counts, name) for name in ("output_tokens", "iterations", "cost")}}
        )


def snapshot_usage(stream: Any) -> Usage | None:
    """For an Anthropic stream whose events its consumer never saw, as with `text_stream`."""
    try:
        message = stream.current_message_snapshot
    except AttributeError, AssertionError:
        return None
    return reply_usage(message) if message.stop_reason else None


def updated(usage: Usage | None, newer: Usage) -> Usage:
    """A stream reports running totals, and not every count each time."""
    if usage is None:
        return newer
    return Usage(
        usage.input_tokens if newer.input_tokens is None else newer.input_tokens,
        usage.output_tokens if newer.output_tokens is None else newer.output_tokens,
        usage.cost if newer.cost is None else newer.cost,
    )


def chunk_text(chunk: Any) -> str | None:
    if isinstance(chunk, str):
        return chunk
    kind = _get(chunk, "type")
    if kind in ("response.output_text.delta", "content.delta"):
        text = _get(chunk, "delta")
    elif kind == "content_block_delta":
        text = _get(_get(chunk, "delta"), "text")
    elif isinstance(choices := _get(chunk, "choices"), list) and choices:
        text = _get(_get(choices[0], "delta"), "content")
    else:
        return None
    return text if isinstance(text, str) else None
