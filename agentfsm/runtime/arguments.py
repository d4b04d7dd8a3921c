"""A write's arguments: bound to their names, and digested so that the same call is recognised in any process."""

from __future__ import annotations

import inspect
import json
import re
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from agentfsm.machine.codec import is_pydantic, to_data
from agentfsm.runtime.targets import Targets, captured

_PLAIN = (str, int, float, bool, type(None), list, tuple, dict)
_CONTEXT_NAMES = frozenset(("ctx", "context", "tool_context", "run_context", "runtime", "run_manager"))
_CONTEXT_TYPE = re.compile(r"(Run|Tool|Callback|Invocation)Context|ToolRuntime|RunnableConfig|Injected[A-Z]")
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_OPAQUE_DEPTH = 3


class Parameters:
    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self._name = name
        try:
            self._signature = inspect.signature(function)
        except ValueError:  # Some built-in functions have none.
            self._signature = inspect.signature(lambda *args, **kwargs: None)
        parameters = list(self._signature.parameters.values())
        self._keywords = next((p.name for p in parameters if p.kind is p.VAR_KEYWORD), None)
        self._injected = {p.name for p in parameters if _CONTEXT_TYPE.search(str(p.annotation))}
        self._receiver = [p.name for p in parameters[:1] if p.name in ("self", "cls")]
        self._injected.update(self._receiver)
        self._captured = captured(function)

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> inspect.BoundArguments:
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self._name}() was not called: {error}") from None
        bound.apply_defaults()
        return bound

    def _by_name(self, bound: inspect.BoundArguments) -> dict[str, Any]:
        named = dict(bound.arguments)
        if self._keywords:
            named.update(named.pop(self._keywords))
        return named

    def chosen(self, bound: inspect.BoundArguments) -> dict[str, Any]:
        """The arguments that the caller chose, without `self` and what a framework injects."""
        named = self._by_name(bound).items()
        return {name: value for name, value in named if name not in self._injected and not _is_context(name, value)}

    def targets(self, bound: inspect.BoundArguments) -> Targets | None:
        objects = (*(bound.arguments[name] for name in self._receiver), *self._captured)
        return Targets(objects) if objects else None

    def ask(self, function: Callable[..., Any], bound: inspect.BoundArguments) -> Any:
        """Calls a `subject=` or `approve=` with the arguments that it names, or else as the write was called."""
        named, wanted = self._by_name(bound), _keyword_names(function)
        if wanted is not None and all(name in named for name in wanted):
            return function(**{name: named[name] for name in wanted})
        return function(*bound.args, **bound.kwargs)


@lru_cache(maxsize=1024)
def _keyword_names(function: Callable[..., Any]) -> list[str] | None:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return None
    plain = all(p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) for p in parameters)
    return [p.name for p in parameters] if plain else None


def _is_context(name: str, value: Any) -> bool:
    if isinstance(value, _PLAIN):
        return False
    if _CONTEXT_TYPE.search(type(value).__name__):
        return True
    # A dataclass or model called `context` may well be the model's own choice.
    return name in _CONTEXT_NAMES and (name != "context" or to_data(value) is value)


def canonical(value: Any, depth: int = _OPAQUE_DEPTH) -> Any:
    """JSON data that is equal for equal values.

    An object with no JSON form stands for its state: mistaking two calls for one would drop a write in silence, while
    the other mistake only gives `AlreadyApplied`.
    """
    if value is None or type(value) in (str, int, bool):
        return value
    if isinstance(value, float):
        return int(value) if value.is_integer() else float(value)
    if isinstance(value, list | tuple):
        return [canonical(each, depth) for each in value]
    if isinstance(value, Mapping):
        return {_key(key, depth): canonical(each, depth) for key, each in value.items()}
    if isinstance(value, set | frozenset):
        return sorted((canonical(each, depth) for each in value), key=_encode)
    if isinstance(value, bytes | bytearray | memoryview):
        return _sha256(value)
    if depth < 0:
        return type(value).__qualname__
    if is_pydantic(type(value)):  # Its dump would leave fields out, and mask secrets.
        return canonical(dict(value), depth)
    if hasattr(type(value), "get_secret_value"):
        return digest(value.get_secret_value())
    try:
        data = to_data(value)
    except Exception:  # A model or dataclass with an opaque field.
        data = value
    if data is not value:
        return canonical(data, depth)
    if isinstance(value, str | int):
        return value
    if hasattr(value, "tolist"):  # An array's `repr` leaves out its middle.
        return canonical(value.tolist(), depth - 1)
    if _has_own_repr(type(value)) and not getattr(value, "__dict__", None):
        return _ADDRESS.sub("", repr(value))
    return [type(value).__qualname__, canonical(object.__getstate__(value), depth - 1)]


def loosely(subject: Any) -> Any:
    """Canonical data, less what a model varies when it asks again: "42", " 42" and 42 are one subject."""
    if isinstance(subject, list):
        return [loosely(each) for each in subject]
    if isinstance(subject, dict):
        return {key: loosely(each) for key, each in subject.items()}
    return None if subject is None else str(subject).strip().casefold()


def payload(value: Any) -> Any:
    """A copy of the data in it, for `is_intact`. A client's own state is no part of that."""
    if isinstance(value, Iterator | AsyncIterator):
        return object()
    if isinstance(value, Mapping):
        return {key: payload(each) for key, each in value.items()}
    if isinstance(value, list | tuple | set):
        return [payload(each) for each in value]
    if isinstance(value, str | int | float | bytes | bytearray):
        return canonical(value)
    with suppress(Exception):
        if (data := to_data(value)) is not value:
            return payload(data)
    return type(value)


def is_intact(before: Any, after: Any) -> bool:
    """Whether a payload can be sent again. A call may have added entries to it, such as its key."""
    if isinstance(before, dict) and isinstance(after, dict):
        return all(key in after and is_intact(each, after[key]) for key, each in before.items())
    return bool(before == after)


def _has_own_repr(cls: Any) -> bool:
    return cls.__repr__ is not object.__repr__


def _key(key: Any, depth: int) -> str:
    return key if type(key) is str else _encode(canonical(key, depth))


_encode = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode


def digest(*values: Any) -> str:
    return _sha256(_encode(canonical(values)).encode())[:32]


def _sha256(data: bytes | bytearray | memoryview) -> str:
    import hashlib  # It loads OpenSSL, which a run with no write never needs.

    return hashlib.sha256(data).hexdigest()
