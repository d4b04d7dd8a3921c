"""Turns the words of a command line into limits and an agent's arguments."""

import inspect
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import typer

from agentfsm.cli.errors import refuse

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, None: 1}
_TIME = re.compile(r"(\d{1,9}(?:\.\d*)?|\.\d+) ?(ms|s|m|min|h|d)?")
_WRAPPER = re.compile(r"Optional\[(.*)\]|Annotated\[([^,]*),.*\]", re.DOTALL)


def time_span(word: str) -> float:
    match = _TIME.fullmatch(word)
    if match is None:
        raise typer.BadParameter(f"{word!r} is not a time. Write it like 30, 500ms, 90s, 5m, 2h or 7d.")
    return float(match[1]) * _SECONDS[match[2]]


def time_limit(word: str) -> float | None:
    return None if word.lower() == "none" else time_span(word)


def age(word: str) -> float:
    seconds = time_span(word)
    if seconds and not word[-1].isalpha():  # Whoever means 30 days must not lose all but the last 30 seconds.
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
    try:
        signature = inspect.signature(agent)
    except ValueError:  # Some built-in functions have none.
        return tuple(words)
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
    name = re.sub(r"\b(typing\.|pathlib\.(_local\.)?)|\bNone \| | \| None\b", "", name)
    while wrapped := _WRAPPER.fullmatch(name):
        name = wrapped[1] or wrapped[2]
    try:
        return _CONVERTERS.get(name, str)(word)
    except (ValueError, KeyError):
        refuse(f"The argument {parameter.name} is declared as {name}, and {word!r} is not one.")
