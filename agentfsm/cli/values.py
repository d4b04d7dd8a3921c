"""Turns the words of a command line into limits and an agent's arguments."""

import inspect
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import typer

from agentfsm.cli.errors import refuse
from agentfsm.extension import signature_of

_UNITS = {
    0.001: "ms msec millisecond milliseconds",
    1: "s sec secs second seconds",
    60: "m min mins minute minutes",
    3600: "h hr hrs hour hours",
    86400: "d day days",
    604800: "w week weeks",
}
_SECONDS = {name: seconds for seconds, names in _UNITS.items() for name in names.split()}
_NUMBER = r"\d{1,9}(?:\.\d*)?|\.\d+"
_PART = re.compile(rf"({_NUMBER})\s*([a-z]+)[\s,]*")
_WRAPPER = re.compile(r"Optional\[(.*)\]|Annotated\[([^,]*),.*\]", re.DOTALL)


def time_span(word: str) -> float:
    """Seconds, or numbers that each have a unit, such as `1h30m` or `7 days`."""
    text = word.strip().lower()
    if re.fullmatch(_NUMBER, text):
        return float(text)
    parts = _PART.findall(text)
    if not parts or _PART.sub("", text) or any(unit not in _SECONDS for _, unit in parts):
        raise typer.BadParameter(f"{word!r} is not a time. Write it like 30, 500ms, 90s, 1h30m or '7 days'.")
    return sum(float(number) * _SECONDS[unit] for number, unit in parts)


def time_limit(word: str) -> float | None:
    return None if word.strip().lower() == "none" else time_span(word)


def age(word: str) -> float:
    seconds = time_span(word)
    if seconds and not _PART.search(word.lower()):  # Whoever means 30 days must not lose all but the last 30 seconds.
        raise typer.BadParameter(f"{word} has no unit. Write {word}d for days, or use h, m or s.")
    return seconds


def count_limit(word: str) -> int | None:
    if not re.fullmatch(r"(?i)\d{1,18}|none", word):
        raise typer.BadParameter(f"{word!r} is not a count. Write a whole number, or none for no limit.")
    return int(word) if word.isdecimal() else None


def _truth(word: str) -> bool:
    return {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}[word.lower()]


_CONVERTERS: dict[str, Callable[[str], Any]] = {"int": int, "float": float, "bool": _truth, "Path": Path}


def arguments(agent: Callable[..., Any], words: Sequence[str], target: str) -> tuple[Any, ...]:
    """Each is text, unless its parameter is declared as one of a few plain types."""
    signature = signature_of(agent)
    try:
        bound = signature.bind(*words)
    except TypeError as error:
        names = ", ".join(signature.parameters) or "no arguments"
        refuse(f"{target} can't be called: {error}. It takes {names}. Put quotes around an argument with spaces.")
    for name, given in bound.arguments.items():
        parameter = signature.parameters[name]
        values = tuple(_converted(word, parameter) for word in (given if isinstance(given, tuple) else [given]))
        bound.arguments[name] = values if isinstance(given, tuple) else values[0]
    return bound.args


def _converted(word: str, parameter: inspect.Parameter) -> Any:
    # By its name, since an annotation may be a string that can't be evaluated.
    declared = parameter.annotation
    name = declared if isinstance(declared, str) else inspect.formatannotation(declared)
    name = re.sub(r"\b(typing\.|pathlib\.)|\bNone \| | \| None\b", "", name)
    while wrapped := _WRAPPER.fullmatch(name):
        name = wrapped[1] or wrapped[2]
    try:
        return _CONVERTERS.get(name, str)(word)
    except ValueError, KeyError:
        refuse(f"The argument {parameter.name} is declared as {name}, and {word!r} is not one.")
