"""What a write acts on besides its arguments: `self`, a partial's arguments, a closure's variables.

No digest holds these, as they can't be recognised in another process. Within an attempt they tell `a.credit(5)` from
`b.credit(5)`, though a new client for each try looks much the same.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from contextlib import suppress
from enum import IntEnum
from functools import partial
from types import CellType
from typing import Any

_LABELS = (str, int, bytes)
"""A flag or a float, such as a time, is more likely to be a client's state than a target's name."""
_LARGEST_RECORD = 64
"""A larger dict is a collection, which would be costly to copy at each call."""


class Likeness(IntEnum):
    SAME = 0
    UNSURE = 1
    DIFFERENT = 2


def captured(function: Any) -> tuple[Any, ...]:
    if isinstance(function, partial):
        return (*function.args, *captured(function.func))
    if inspect.ismethod(function):
        return (function.__self__,)
    if not inspect.isroutine(function):
        return (function,)
    return getattr(inspect.unwrap(function), "__closure__", None) or ()


class Targets:
    """Each object with its attributes as they were when the call was made."""

    def __init__(self, objects: Iterable[Any]) -> None:
        self._objects = [(target := _unwrapped(each), _attributes(target)) for each in objects]

    def likeness(self, other: Targets) -> Likeness:
        likeness = Likeness.SAME if len(self._objects) == len(other._objects) else Likeness.UNSURE
        for (one, ours), (another, theirs) in zip(self._objects, other._objects, strict=False):
            if one is not another:
                both = ours.keys() & theirs.keys()
                pairs = [(ours[name], theirs[name]) for name in both] or [(one, another)]
                likeness = max(likeness, *(_compare(*pair) for pair in pairs), Likeness(ours.keys() != theirs.keys()))
        return likeness


def _unwrapped(target: Any) -> Any:
    if isinstance(target, CellType):
        try:
            target = target.cell_contents
        except ValueError:  # The variable has no value yet.
            return None
    return target.__self__ if inspect.ismethod(target) else target


def _attributes(target: Any) -> dict[Any, Any]:
    if isinstance(target, dict):
        return dict(target) if len(target) <= _LARGEST_RECORD else {}
    with suppress(TypeError):
        state = object.__getstate__(target)
        return {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else dict(state or {})  # type: ignore[call-overload]
    return {}


def _compare(one: Any, another: Any) -> Likeness:
    with suppress(Exception):
        if one is another or one == another:
            return Likeness.SAME
    is_label = type(one) in _LABELS or type(one).__name__ == "UUID"
    return Likeness.DIFFERENT if is_label else Likeness.UNSURE
