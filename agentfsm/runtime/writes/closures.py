"""What a function's closure says about which function it is, as for two tools from one factory.

A closure holds what the function was made for, such as a customer, and also its state, such as a list that it appends
to. So each object in it counts as it was when it was first seen in a step's closure.
"""

import inspect
import sys
from enum import Enum
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, finalize

from agentfsm.runtime.writes.readable import (
    attributes,
    captured_by,
    captured_by_decorators,
    digest_of_data,
    target_digest,
)

_MOST_REMEMBERED = 256
_ONLY_OURS = 2
"""The references to an object that nobody else holds: the one in `_pinned`, and the argument of `getrefcount`."""


class Closure(NamedTuple):
    labels: Any
    """Functions with other labels don't settle each other's writes."""
    digest: str
    """Functions with another digest are not given each other's results."""


_closures: WeakKeyDictionary[Any, Closure] = WeakKeyDictionary()
_first_seen: dict[int, Closure] = {}
"""By `id`. An entry is removed before its object's `id` can pass to another."""
_pinned: dict[int, Any] = {}
"""Those that allow no weak reference, such as a list. Each is let go, once unused, when the next closure is read."""


def closure_of(function: Any) -> Closure:
    if not inspect.isfunction(function):
        return Closure([], "")
    if function not in _closures:
        own, around = captured_by(function), captured_by_decorators(function)
        # A decorator's objects give no labels: a tracer's may hold an id that is new in each process.
        labels = [_as_first_seen(value).labels for value in own] + [each for each in around if isinstance(each, str)]
        parts = [_as_first_seen(value) for value in own + around]
        texts_now = labels_of(own + around)  # An object that has been given another text may be another customer.
        _closures[function] = Closure(labels, digest_of_data([parts, texts_now]) if parts else "")
        _forget_unused()
    return _closures[function]


def _as_first_seen(value: Any) -> Closure:
    key = id(value)
    if (known := _first_seen.get(key)) is None:
        known = _first_seen[key] = Closure(labels_of([value]), target_digest(value))
        try:
            finalize(value, _first_seen.pop, key, None)
        except TypeError:
            _pinned[key] = value
    return known


def _forget_unused() -> None:
    for age, key in enumerate(reversed(list(_pinned))):
        if age >= _MOST_REMEMBERED or sys.getrefcount(_pinned.get(key)) <= _ONLY_OURS:
            last_reference = _pinned.pop(key, None)
            _first_seen.pop(key, None)
            del last_reference


def labels_of(objects: list[Any]) -> list[Any]:
    """The texts and whole numbers among these objects, and the texts in the others. Use doesn't change a label."""
    labels: list[Any] = []
    for each in objects:
        if isinstance(each, str | int | Enum):
            labels.append(str(each))
        elif not isinstance(each, type) and not inspect.isroutine(each) and not inspect.ismodule(each):
            named = each.copy() if isinstance(each, dict | frozendict) else attributes(each) or {}
            labels += sorted([str(name), str(text)] for name, text in named.items() if isinstance(text, str | Enum))
    return labels
