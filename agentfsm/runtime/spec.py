"""What a decorator knows about a function."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from datetime import timedelta
from functools import cached_property, partial
from math import inf
from typing import Any, get_type_hints

from attrs import define

from agentfsm.machine.effects import LAPSE, Effect
from agentfsm.machine.step import StepKind
from agentfsm.machine.validation import takes_one_argument
from agentfsm.runtime.arguments import Parameters
from agentfsm.runtime.limits import count, seconds

_OPTIONS = {
    StepKind.MODEL: ("usage", "text", "first_chunk", "idle"),
    StepKind.READ: ("retries",),
    StepKind.WRITE: ("subject", "reconcile", "compensate", "idempotent", "not_applied", "approve"),
}


@define(slots=False, eq=False)
class Spec:
    function: Callable[..., Any]
    kind: StepKind
    name: str
    identity: str = ""
    """Tells apart functions that happen to share a name."""
    awaits: bool = False
    """It is not `async def`, yet returns something to await."""
    streams: bool = False
    """It is a write that returns a stream, for which no stored result can stand."""
    proven: bool = False
    """A call of this write has returned, and so shown what kind of thing its caller expects."""
    timeout: float = inf
    needs: float = 0.0
    usage: Callable[[Any], Any] | None = None
    text: Callable[[Any], str | None] | None = None
    first_chunk: float = inf
    idle: float = inf
    retries: int = 0
    subject: Callable[..., Any] | None = None
    reconcile: Callable[[Effect], Any] | None = None
    compensate: Callable[[Effect], Any] | None = None
    key_lifetime: float = 0.0
    not_applied: tuple[type[BaseException], ...] = ()
    approve: bool | Callable[..., Any] = False
    hint: str | None = None
    """What the outcome adds if this write is left uncertain."""

    @cached_property
    def parameters(self) -> Parameters:
        return Parameters(self.function, self.name)

    @cached_property
    def result_type(self) -> Any:
        try:
            return get_type_hints(inspect.unwrap(_underlying(self.function))).get("return", Any)
        except (NameError, TypeError):
            return Any


def specify(kind: StepKind, function: Callable[..., Any], options: dict[str, Any]) -> Spec:
    if isinstance(function, (staticmethod, classmethod)):
        raise TypeError(f"Put @{type(function).__name__} above @{kind}, not below it.")
    if not callable(function):
        raise TypeError(f"{kind}() wraps a function, not {function!r}. Give options by keyword: {kind}(name=...).")
    allowed = ("name", "timeout", "needs", *_OPTIONS[kind])
    if unknown := [key for key in options if key not in allowed]:
        raise TypeError(f"{kind}() has no option {unknown[0]!r}. It has: {', '.join(allowed)}.")
    given = {key: _checked(key, value) for key, value in options.items() if value is not None}
    if "idempotent" in given:
        given["key_lifetime"] = given.pop("idempotent")
    if "name" not in given:
        given.update(name=function_name(function), identity=identity_of(function))
    # The async methods of SDK clients hide behind sync wrappers.
    inner = inspect.unwrap(function)
    lazy = inspect.isasyncgenfunction(inner)  # Also under `asynccontextmanager`.
    streams = yields(inner)
    return Spec(function, kind, awaits=is_async(inner) or (lazy and inner is not function), streams=streams, **given)


def _checked(option: str, value: Any) -> Any:
    if option in ("timeout", "needs", "first_chunk", "idle"):
        return seconds(option, value)
    if option == "retries":
        return count(option, value)
    if option == "name":
        return text(option, value)
    if option == "idempotent" and isinstance(value, int | float | timedelta):
        return LAPSE * value if isinstance(value, bool) else seconds(option, value)
    if option == "idempotent":
        raise TypeError(f"idempotent must be True, or how long the service remembers a key, not {value!r}.")
    if option == "not_applied":
        types = tuple(value) if isinstance(value, tuple | list | set | frozenset) else (value,)
        if not all(isinstance(each, type) and issubclass(each, BaseException) for each in types):
            raise TypeError(f"not_applied must be an exception type or a tuple of them, not {value!r}.")
        return types
    if not callable(value) and not (option == "approve" and isinstance(value, bool)):
        raise TypeError(f"{option} must be a function, not {value!r}.")
    if option not in ("reconcile", "compensate") and is_async(value):
        raise TypeError(f"{option} must be a plain function, not an async one.")
    # Otherwise this mistake would show only on the day that a reply is lost.
    if option in ("reconcile", "compensate") and not takes_one_argument(value):
        raise TypeError(f"{option} must take one argument, the fsm.Effect, and {function_name(value)} does not.")
    return value


def text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {value!r}.")
    if not 0 < len(value) <= 512 or "\0" in value:
        raise ValueError(f"{name} must have from 1 to 512 characters, none of them NUL.")
    return value


def _underlying(function: Any) -> Any:
    while isinstance(function, partial):
        function = function.func
    return function


def function_name(function: Any) -> str:
    function = _underlying(function)
    return getattr(function, "__name__", None) or type(function).__name__


def identity_of(function: Any) -> str:
    """Two tools may share a name. A call of one must never be answered with the other's result."""
    return getattr(_underlying(function), "__qualname__", "")


def yields(function: Any) -> bool:
    return inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)


def is_async(function: Any) -> bool:
    function = _underlying(function)
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
