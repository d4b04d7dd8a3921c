"""Limits and other options as users give them, and the meter that a budget is checked against."""

from collections.abc import Callable
from datetime import timedelta
from math import inf
from typing import Any, Literal

from attrs import frozen

from agentfsm.machine.records import Usage
from agentfsm.store.protocol import Spending

Duration = float | timedelta | None
ThreadChoice = Literal["caller", "own"] | None


def amount(name: str, value: Any, unit: str = "a number") -> float:
    """A limit as a number, which is infinite for `None`."""
    if value is None:
        return inf
    if type(value) is bool or not isinstance(value, (int, float)):
        raise TypeError(f"{name} must be {unit}, or None for no limit, not {value!r}.")
    if not value >= 0:
        raise ValueError(f"{name} must be zero or more, or None for no limit, not {value!r}.")
    return value


def seconds(name: str, value: Duration) -> float:
    number = value.total_seconds() if isinstance(value, timedelta) else value
    return amount(name, number, "a number of seconds or a timedelta")


def count(name: str, value: int | None) -> float:
    if isinstance(value, float):
        raise (TypeError if value >= 0 else ValueError)(f"{name} must be a whole number, not {value!r}.")
    return amount(name, value, "a whole number")


def text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {value!r}.")
    if not 0 < len(value) <= 512 or "\0" in value:
        raise ValueError(f"{name} must have from 1 to 512 characters, none of them NUL.")
    return value


def thread_choice(value: Any) -> ThreadChoice:
    if value not in ("caller", "own", None):
        raise ValueError(f'thread must be "caller" or "own", not {value!r}.')
    return value  # type: ignore[no-any-return]


@frozen(kw_only=True)
class Budget:
    """What a run and its children may spend. The first step asked for at a limit ends the run gracefully."""

    time: Duration = None
    """Working time, which leaves out waiting for an answer."""
    tool_calls: int | None = None
    tokens: int | None = None
    cost: float | None = None
    repeats: int | None = None
    """How many times in a row an agent may get the same result from the same tool call."""
    price: Callable[[Usage], float] | None = None
    """The cost of a model call whose usage has tokens but no cost."""
    on_limit: Literal["raise", "stop"] = "raise"
    """`stop` makes `execute` return the last model output instead of raising `BudgetExceeded`."""

    def __attrs_post_init__(self) -> None:
        seconds("time", self.time)
        count("tool_calls", self.tool_calls)
        count("tokens", self.tokens)
        amount("cost", self.cost)
        if count("repeats", self.repeats) < 2:
            raise ValueError(f"repeats must be 2 or more, as one call repeats nothing, not {self.repeats!r}.")
        if self.price is not None and not callable(self.price):
            raise TypeError(f"price must be a function from a call's Usage to its cost, not {self.price!r}.")
        if self.on_limit not in ("raise", "stop"):
            raise ValueError(f'on_limit must be "raise" or "stop", not {self.on_limit!r}.')

    def reached(self, meter: Meter, now: float, *, tool: bool) -> str | None:
        """The limit that leaves no room for one more step."""
        if self.tokens is not None and meter.tokens >= self.tokens:
            return "tokens"
        if self.cost is not None and meter.cost >= self.cost:
            return "cost"
        if tool and self.tool_calls is not None and meter.tool_calls >= self.tool_calls:
            return "tool_calls"
        if self.repeats is not None and meter.longest_streak >= self.repeats:
            return "repeats"
        if self.time is not None and meter.worked(now) >= seconds("time", self.time):
            return "time"
        return None

    def cannot_count(self, usage: Usage) -> str | None:
        """Why this usage can't be set against the budget, and the mend."""
        if self.tokens is not None and usage.total_tokens is None:
            return (
                "tokens. Give the model `usage=`. Read a stream to its end, and ask a Chat stream for "
                "stream_options={'include_usage': True}"
            )
        if self.cost is not None and usage.cost is None:
            return "cost. Give the budget `price=`, or give the model a `usage=` that returns the cost"
        return None


NO_USAGE = Usage(0, 0, 0.0)
UNKNOWN_USAGE = Usage()


class Meter:
    """What a run and its children have spent. `tokens` and `cost` add up what is known; `usage` may be unknown."""

    tool_calls = 0
    tokens = 0
    cost = 0.0
    usage = NO_USAGE
    earlier_seconds = 0.0
    working_since = inf
    longest_streak = 0
    _streak = 0
    _last_exchange = ""

    def count_tool_call(self) -> None:
        self.tool_calls += 1

    def extend_streak(self, exchange: str) -> int:
        """How many times in a row the run's own agent has now made this call and got this result."""
        self._streak = self._streak + 1 if exchange == self._last_exchange else 1
        self._last_exchange = exchange
        return self._streak

    def note_streak(self, streak: int) -> None:
        self.longest_streak = max(self.longest_streak, streak)

    def restore(self, spent: Spending) -> None:
        """Goes on from what the run's earlier attempts have spent."""
        self.tool_calls, self.tokens, self.cost = spent.tool_calls, spent.tokens, spent.cost
        self.usage, self.earlier_seconds = spent.usage, spent.seconds

    def add(self, usage: Usage) -> None:
        if usage is UNKNOWN_USAGE:
            self.usage = usage
            return
        self.usage += usage
        self.tokens += (usage.input_tokens or 0) + (usage.output_tokens or 0)
        self.cost += usage.cost or 0.0

    def worked(self, now: float) -> float:
        return self.earlier_seconds + max(0.0, now - self.working_since)

    def set_working(self, working: bool, now: float) -> None:
        self.earlier_seconds = self.worked(now)
        self.working_since = now if working else inf
