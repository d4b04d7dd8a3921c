"""A step's options, checked and frozen when its function is decorated."""

import inspect
from collections.abc import Callable, Mapping
from datetime import timedelta
from math import inf
from typing import Any, Literal

from attrs import field, frozen

from agentfsm.machine.effects import Effect
from agentfsm.machine.ledger import FOR_EVER, LAPSE
from agentfsm.machine.signatures import takes_one_argument
from agentfsm.machine.step import StepKind
from agentfsm.runtime.base.functions import function_name, is_async, yields
from agentfsm.runtime.base.limits import ThreadChoice, count, seconds, text, thread_choice

_OPTIONS = {
    StepKind.MODEL: ("usage", "text", "first_chunk", "idle"),
    StepKind.READ: ("retries",),
    StepKind.WRITE: (
        *("subject", "details", "reconcile", "compensate", "idempotent"),
        *("not_applied", "approve", "once", "on_uncertain"),
    ),
}
_LEDGER_OPTIONS = ("once", "reconcile", "compensate", "idempotent")


class Returns:
    """What a function returns, as far as its definition and its calls so far have shown."""

    def __init__(self, function: Callable[..., Any]) -> None:
        inner = inspect.unwrap(function)  # The async methods of SDK clients hide behind sync wrappers.
        self.awaitable = is_async(inner) or (inspect.isasyncgenfunction(inner) and inner is not function)
        self.stream = yields(inner)
        self.is_known = is_async(function) or function_name(function) != "<lambda>"
        """A lambda can't be marked async, so only a call shows whether its caller expects something to await."""

    def saw_awaitable(self) -> None:
        self.awaitable = True

    def saw_value(self, *, is_stream: bool) -> None:
        self.stream, self.is_known = is_stream, True


@frozen(eq=False)
class Spec:
    function: Callable[..., Any]
    kind: StepKind
    returns: Returns
    name: str
    timeout: float = inf
    needs: float = 0.0
    thread: ThreadChoice = None
    usage: Callable[[Any], Any] | None = None
    text: Callable[[Any], str | None] | None = None
    first_chunk: float = inf
    idle: float = inf
    retries: int = 0
    subject: Callable[..., Any] | None = None
    details: Callable[..., Any] | None = None
    reconcile: Callable[[Effect], Any] | None = None
    compensate: Callable[[Effect], Any] | None = None
    idempotent: float = 0.0
    """For how many seconds the service remembers a key."""
    not_applied: tuple[type[BaseException], ...] = ()
    approve: bool | Callable[..., Any] = False
    once: float = 0.0
    on_uncertain: Literal["stop", "tell"] = "stop"
    has_a_time_limit: bool = field(init=False)

    @has_a_time_limit.default
    def _any_time_limit(self) -> bool:
        return min(self.timeout, self.first_chunk, self.idle) != inf


def specify(kind: StepKind, function: Callable[..., Any], options: Mapping[str, Any]) -> Spec:
    if isinstance(function, (staticmethod, classmethod)):
        raise TypeError(f"Put @{type(function).__name__} above @{kind}, not below it.")
    if not callable(function):
        raise TypeError(f"{kind}() wraps a function, not {function!r}. Give options by keyword: {kind}(name=...).")
    allowed = ("name", "timeout", "needs", "thread", *_OPTIONS[kind])
    if unknown := [key for key in options if key not in allowed]:
        raise TypeError(f"{kind}() has no option {unknown[0]!r}. It has: {', '.join(allowed)}.")
    given = {key: _checked(key, value) for key, value in options.items() if value is not None}
    if given.get("on_uncertain") == "tell" and (clash := [key for key in _LEDGER_OPTIONS if given.get(key)]):
        raise ValueError(
            f'A write with on_uncertain="tell" is kept in no ledger, so {clash[0]}= can\'t work. Drop one.'
        )
    if given.get("once") and "subject" not in given:
        raise ValueError("once= needs a subject= that is unique in the store, such as lambda order_id: order_id.")
    return Spec(function, kind, Returns(function), **{"name": function_name(function), **given})


def _checked(option: str, value: Any) -> Any:
    match option:
        case "timeout" | "needs" | "first_chunk" | "idle":
            return seconds(option, value)
        case "retries":
            return count(option, value)
        case "name":
            return text(option, value)
        case "thread":
            return thread_choice(value)
        case "idempotent":
            return _period(option, value, LAPSE, "how long the service remembers a key")
        case "once":
            return min(_period(option, value, FOR_EVER, "for how long no second write is allowed"), FOR_EVER)
        case "on_uncertain" if value not in ("stop", "tell"):
            raise ValueError(f'on_uncertain must be "stop" or "tell", not {value!r}.')
        case "not_applied":
            return _error_types(value)
        case "on_uncertain":
            return value
        case "approve" if isinstance(value, bool):
            return value
    return _function(option, value)


def _period(option: str, value: Any, if_true: float, meaning: str) -> float:
    if not isinstance(value, int | float | timedelta):
        raise TypeError(f"{option} must be True, or {meaning}, not {value!r}.")
    return if_true * value if isinstance(value, bool) else seconds(option, value)


def _error_types(value: Any) -> tuple[type[BaseException], ...]:
    types = tuple(value) if isinstance(value, tuple | list | set | frozenset) else (value,)
    if not all(isinstance(each, type) and issubclass(each, BaseException) for each in types):
        raise TypeError(f"not_applied must be an exception type or a tuple of them, not {value!r}.")
    return types


def _function(option: str, value: Any) -> Any:
    if not callable(value):
        raise TypeError(f"{option} must be a function, not {value!r}.")
    if option in ("reconcile", "compensate"):
        if not takes_one_argument(value):  # Otherwise this mistake would show only on the day that a reply is lost.
            raise TypeError(f"{option} must take one argument, the fsm.Effect, and {function_name(value)} does not.")
    elif option != "details" and is_async(value):
        raise TypeError(f"{option} must be a plain function, not an async one.")
    return value
