"""Finds a write's result in a conversation's history, which shows that the model has seen it."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from agentfsm import Effect
from agentfsm.integrations.core.results import as_text

History = Callable[[], Iterable[tuple[str | None, Any]]]
"""Gives the call id and content of each tool result, the oldest first. It is called rarely, and on any thread."""

_NOTATION = re.compile(r"\\[nrt]|\b\w+\(")
_FILLERS = {"none", "null", "result", "type", "text", "input_text"}


def has_result(history: History, effect: Effect) -> bool:
    """That the call has an answer is not enough: it may be a timeout's, or belong to an older call with this id."""
    answers = [content for call_id, content in history() if call_id == effect.call_id]
    if not answers or effect.call_id is None or effect.result is None:
        return False
    return _words(answers[-1]) == _words(json.loads(effect.result))


def _words(content: Any) -> set[str]:
    """What is left of a value however a framework shows it: as JSON, a `repr`, a text part, or under `result`."""
    if isinstance(content, str):
        with suppress(ValueError, RecursionError):
            content = json.loads(content)
    return set(re.findall(r"\w+", _NOTATION.sub(" ", as_text(content)).lower())) - _FILLERS
