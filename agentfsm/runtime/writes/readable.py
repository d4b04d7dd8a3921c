"""Turns the user's values into JSON data that is equal for equal values, in any process.

When in doubt, two values must not come out equal: mistaking two calls for one would drop a write, while the other
mistake only costs an `AlreadyApplied`.
"""

import inspect
import json
import os
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from enum import Enum
from functools import cached_property, partial
from math import inf
from typing import Any
lazy import hashlib

import attrs

from agentfsm.machine.codec import is_pydantic, to_data

_DEEPEST_OBJECT = 4
_MOST_IN_OBJECTS = 5000
"""How many values are read in a call's `self` and context objects. One that holds more is equal to nothing."""

_RESOURCES = frozenset(
    (
        *("_thread", "threading", "queue", "_queue", "asyncio", "_asyncio", "trio", "anyio", "concurrent", "weakref"),
        *("socket", "ssl", "selectors", "sqlite3", "logging", "_contextvars"),
    )
)
"""The packages of locks, loops and connections. As an object's attributes, these say nothing of what a call acts on."""

_encode = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode


class Unreadable(Exception):
    """The value has no data by which it could be told from another."""


class _Reading:
    """One pass over a call's arguments. Any part of them that can't be read makes the whole unreadable."""

    left: float = inf

    def data(self, value: Any, depth: int = 0) -> Any:
        self.left -= 1
        if self.left < 0:
            raise Unreadable
        if value is None or type(value) in (str, int, bool):
            return value
        if isinstance(value, float):
            return int(value) if value.is_integer() else float(value)
        if isinstance(value, list | tuple):
            return [self.data(each, depth) for each in value]
        if isinstance(value, Mapping):
            return {self._key(key, depth): self.data(each, depth) for key, each in list(value.items())}
        if isinstance(value, set | frozenset):
            return sorted((self.data(each, depth) for each in list(value)), key=_encode)
        if isinstance(value, bytes | bytearray | memoryview):
            return sha256(value)
        if isinstance(value, Iterator | AsyncIterator):
            return self.opaque(value)
        if hasattr(type(value), "get_secret_value"):
            return digest(value.get_secret_value())
        return self.object_data(value, depth)

    def _key(self, key: Any, depth: int) -> str:
        return key if type(key) is str else _encode(self.data(key, depth))

    def opaque(self, value: Any) -> Any:
        raise Unreadable

    def object_data(self, value: Any, depth: int) -> Any:
        if is_pydantic(type(value)):  # Its dump would leave fields out, and mask secrets.
            return self.data(dict(value), depth)
        converted = _data_or_itself(value)
        return self.by_state(value, depth) if converted is value else self.data(converted, depth)

    def by_state(self, value: Any, depth: int) -> Any:
        cls: Any = type(value)
        if isinstance(value, str | int):
            return value
        if depth > _DEEPEST_OBJECT:
            return self.opaque(value)
        if isinstance(value, type) or inspect.ismodule(value):
            return [getattr(value, "__module__", None), getattr(value, "__qualname__", value.__name__)]
        if inspect.isfunction(value) or inspect.ismethod(value):
            return [value.__module__, value.__qualname__, self.data(captured_by(value), depth + 1)]
        if hasattr(cls, "tolist"):  # An array's `repr` leaves out its middle.
            return self.data(value.tolist(), depth + 1)
        state = attributes(value)
        if not state and cls.__repr__ is not object.__repr__:
            return self.opaque(value) if " at 0x" in (shown := repr(value)) else shown
        if state is None:
            return self.opaque(value)
        data = {name: each for name, each in state.items() if not _is_resource(each)}
        if depth and len(data) < len(state):  # It is a client or a pool, whose collections change as it is used.
            data = {name: each for name, each in data.items() if isinstance(each, str | int | float | bytes | Enum)}
        return [cls.__qualname__, self.data(data, depth + 1)]


class _ObjectReading(_Reading):
    """One pass over a call's `self` and context objects, of which only the readable data counts."""

    left = _MOST_IN_OBJECTS

    def opaque(self, value: Any) -> Any:
        return type(value).__qualname__

    def object_data(self, value: Any, depth: int) -> Any:
        if _is_resource(value):
            return self.opaque(value)
        has_state = getattr(value, "__dict__", None) and not isinstance(value, Enum)
        return (
            self.by_state(value, depth) if has_state else [type(value).__qualname__, super().object_data(value, depth)]
        )


def _data_or_itself(value: Any) -> Any:
    try:
        return to_data(value)
    except Exception:  # A dataclass may have a field with no JSON form.
        return value


def _is_resource(value: Any) -> bool:
    return str(type(value).__module__).partition(".")[0] in _RESOURCES


def attributes(value: Any) -> dict[str, Any] | None:
    """An object's attributes, less those that only cache a property. `None` if it keeps its state out of sight."""
    try:
        state: Any = object.__getstate__(value)
    except TypeError:
        return None
    if state is None and not hasattr(value, "__dict__") and not hasattr(type(value), "__slots__"):
        return None
    named = {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else dict(state or {})
    return {
        name: each for name, each in named.items() if not isinstance(getattr(type(value), name, None), cached_property)
    }


def captured_by(function: Any) -> list[Any]:
    """What the function behind any decorators was given: a partial's arguments, a method's object or a closure's."""
    if not inspect.ismethod(function):
        function = inspect.unwrap(function, stop=inspect.ismethod)
    if isinstance(function, partial):
        return [*function.args, *captured_by(function.func)]
    return [function.__self__] if inspect.ismethod(function) else _variables_of(function)


def captured_by_decorators(function: Any) -> list[Any]:
    inner = getattr(function, "__wrapped__", None)
    if inner is None:
        return []
    return [each for each in _variables_of(function) if each is not inner] + captured_by_decorators(inner)


def _variables_of(function: Any) -> list[Any]:
    values = []
    for cell in getattr(function, "__closure__", None) or ():
        with suppress(ValueError):  # The variable has no value yet.
            values.append(cell.cell_contents)
    return values


def record_classes(value: Any) -> list[str]:
    """The classes of the records in a readable value. `canonical` keeps only their fields, which two may share."""
    if isinstance(value, Mapping):
        value = [value[key] for key in sorted(value, key=str)]
    if isinstance(value, list | tuple):
        return [name for each in value if type(each) not in (str, int) for name in record_classes(each)]
    if is_pydantic(cls := type(value)):
        return [cls.__qualname__, *record_classes(dict(value))]
    return [cls.__qualname__, *record_classes(attributes(value))] if is_dataclass(cls) or attrs.has(cls) else []


def canonical(value: Any) -> Any:
    """Raises `Unreadable`."""
    return _read(_Reading(), value)


def target_digest(objects: Any) -> str:
    """A digest of the readable data in objects that a call acts on."""
    try:
        return digest_of_data(_read(_ObjectReading(), objects))
    except Unreadable:
        return equal_to_nothing()


def equal_to_nothing() -> str:
    return os.urandom(16).hex()


def _read(reading: _Reading, value: Any) -> Any:
    try:
        return reading.data(value)
    except Exception:  # It is cyclic or too deep, another thread has changed it, or its own code has failed.
        raise Unreadable from None


def digest(*values: Any) -> str:
    """Equal for equal values, in any process. Raises `Unreadable`."""
    return digest_of_data(canonical(values))


def digest_of_data(data: Any) -> str:
    try:
        return sha256(_encode(data).encode())[:32]
    except RecursionError:
        raise Unreadable from None


def sha256(data: bytes | bytearray | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()


def payload(value: Any) -> Any:
    """A copy of the data in a value, for `is_intact`. A client's own state is no part of that."""
    try:
        return _payload(value)
    except RecursionError:
        return object()


def _payload(value: Any) -> Any:
    if isinstance(value, Iterator | AsyncIterator):
        return object()
    if isinstance(value, Mapping):
        return {key: _payload(each) for key, each in value.items()}
    if isinstance(value, list | tuple | set):
        return [_payload(each) for each in value]
    if isinstance(value, str | int | float | bytes | bytearray):
        return canonical(value)
    converted = _data_or_itself(value)
    return type(value) if converted is value else _payload(converted)


def is_intact(before: Any, after: Any) -> bool:
    """Whether a payload can be sent again. A call may have added entries to it, such as its key."""
    if isinstance(before, dict) and isinstance(after, dict):
        return all(key in after and is_intact(each, after[key]) for key, each in before.items())
    return bool(before == after)
