"""Finds a write's result in a conversation's history, which shows that the model has been given it.

Models reuse ids, so a call is known by its id, its tool and its arguments. Its mark also counts the identical calls
that had a result before it was made, so that none of those can be taken for its own.
"""

import json
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from agentfsm.extension import digest
from agentfsm.integrations.core.results import is_notice


class Asked(NamedTuple):
    """A tool call, as the history has it."""

    id: str | None
    name: str
    arguments: Any
    """Data, or its JSON text."""


class Answered(NamedTuple):
    """What the history shows for the latest call with this id."""

    id: str | None
    content: Any
    is_error: bool = False


History = Callable[[], Iterable[Asked | Answered]]
"""Gives the calls and results, the oldest first. It is called only for writes, and on any thread."""


def mark_of(call: Asked, history: History) -> str:
    identity = _identity(call)
    earlier = sum(each.id == call.id and _identity(each) == identity for each in _with_results(history))
    return f"{identity}:{earlier}"


def results_in(history: History) -> Counter[str]:
    return Counter(map(_identity, _with_results(history)))


def holds_result(results: Counter[str], mark: str | None) -> bool:
    if mark is None:
        return False
    identity, _, earlier = mark.partition(":")
    return results[identity] > int(earlier)


def _with_results(history: History) -> list[Asked]:
    calls: list[Asked] = []
    latest: dict[str | None, int] = {}
    answers: dict[int, Answered] = {}
    for entry in history():
        if isinstance(entry, Asked):
            latest[entry.id] = len(calls)
            calls.append(entry)
        elif entry.id in latest:
            answers[latest[entry.id]] = entry
    return [calls[at] for at, answer in answers.items() if not answer.is_error and not is_notice(answer.content)]


def _identity(call: Asked) -> str:
    arguments = call.arguments
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    return digest(call.id, call.name, arguments or {})
