"""Reads usage and text from models' replies and stream chunks, in the shapes that OpenAI and Anthropic give them."""

from __future__ import annotations

from typing import Any

from agentfsm.machine.records import Usage

DRAINING = ("until_done", "get_final_message", "get_final_text", "get_final_completion", "get_final_response")
"""The SDKs' methods that read a stream to its end, where no time limit would see its chunks. We read it for them."""


def _get(value: Any, name: str) -> Any:
    return value.get(name) if isinstance(value, dict) else getattr(value, name, None)


def _number(value: Any, *names: str) -> Any:
    for name in names:
        if isinstance(number := _get(value, name), (int, float)):
            return number
    return None


def as_usage(counts: Any) -> Usage | None:
    """From a `Usage`, or from an object or dict of token counts."""
    if counts is None or isinstance(counts, Usage):
        return counts
    inputs = _number(counts, "input_tokens", "prompt_tokens")
    if inputs is not None:  # Anthropic counts cached input apart from the rest.
        inputs += _number(counts, "cache_read_input_tokens") or 0
        inputs += _number(counts, "cache_creation_input_tokens") or 0
    return Usage(inputs, _number(counts, "output_tokens", "completion_tokens"), _number(counts, "cost"))


def reply_usage(reply: Any) -> Usage | None:
    return as_usage(_get(reply, "usage"))


def chunk_usage(chunk: Any) -> Usage | None:
    if _get(chunk, "type") == "message_start":  # Its output count is only a beginning.
        usage = reply_usage(_get(chunk, "message"))
        return usage and Usage(usage.input_tokens)
    return reply_usage(_get(chunk, "response") or _get(chunk, "chunk") or chunk)


def snapshot_usage(stream: Any) -> Usage | None:
    """For an Anthropic stream whose events its consumer never saw, as with `text_stream`."""
    try:
        message = stream.current_message_snapshot
    except (AttributeError, AssertionError):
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
