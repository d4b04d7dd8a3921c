"""A tool's result in MCP's form, a list of content blocks, as the text and images that a provider takes."""

from collections.abc import Callable, Mapping
from typing import Any

from agentfsm.integrations.core.results import as_text

_IMAGES = ("image/png", "image/jpeg", "image/gif", "image/webp")
"""Both providers refuse a request with any other kind."""


def as_content(blocks: list[dict[str, Any]]) -> str | list[dict[str, Any]]:
    """Text, if nothing is lost by that."""
    return blocks if any(map(_binary, blocks)) else "\n".join(map(_described, blocks))


def shown(
    value: Any, text: Callable[[str], Any] = str, image: Callable[[str, str], Any] | None = None
) -> str | list[Any]:
    """Text, unless it has an image and `image(media_type, base64)` can show it. Other binary data is only named."""
    if not isinstance(value, list) or not any(map(_binary, value)):
        return as_text(value)
    if image is None:
        return "\n".join(map(_described, value))
    return [
        image(*binary) if (binary := _binary(block)) and binary[0] in _IMAGES else text(_described(block))
        for block in value
    ]


def _binary(block: Any) -> tuple[str, str] | None:
    match block:
        case {"type": "image" | "audio", "mimeType": str(kind), "data": str(data)}:
            return kind, data
        case {"type": "resource", "resource": {"blob": str(data)} as resource}:
            return resource.get("mimeType") or "application/octet-stream", data
    return None


def _described(block: Any) -> str:
    if binary := _binary(block):
        return f"[The tool returned {binary[0]} data, which can't be shown here.]"
    return as_text(block["text"] if isinstance(block, Mapping) and block.get("type") == "text" else block)
