"""A definition to and from JSON. An export holds each guard's name and description, never its code."""

from __future__ import annotations

import inspect
import json
from typing import Any, NoReturn

import attrs

from agentfsm.machine.definition import Definition, Guard, Row
from agentfsm.machine.validation import InvalidDefinition


def description(guard: Guard) -> str:
    """The first paragraph of its docstring, on one line."""
    text = guard.__doc__ if inspect.isroutine(guard) else None
    return " ".join(inspect.cleandoc(text or "").split("\n\n")[0].split())


def to_json(definition: Definition) -> str:
    """Everything but the guards' code, which `from_json` reads back."""
    data = {
        **attrs.asdict(definition, recurse=False),
        "rows": [attrs.asdict(row, filter=lambda _, value: bool(value)) for row in definition.rows],
        "guards": {name: description(guard) for name, guard in definition.guards.items()},
    }
    return json.dumps(data, indent=2, ensure_ascii=False, default=dict) + "\n"


def from_json(text: str | bytes) -> Definition:
    """A definition to draw or compare. Its guards have no code, and raise `InvalidDefinition` if called."""
    try:
        data = json.loads(text)
        rows = [Row(**row) for row in data["rows"]]
        guards = {name: _described(name, doc) for name, doc in data.get("guards", {}).items()}
        return Definition(**{**data, "rows": rows, "guards": guards})
    except InvalidDefinition:
        raise
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        cause = (
            f"it has no {error}"
            if isinstance(error, KeyError)
            else error.args[0]
            if isinstance(error, TypeError)
            else error
        )
        raise InvalidDefinition(
            f"This is not a machine's export ({cause}). Write one with `agentfsm diagram --format json`."
        ) from error


def _described(name: str, doc: str) -> Guard:
    def guard(facts: Any) -> NoReturn:
        raise InvalidDefinition(f"The guard {name!r} came from JSON, which holds no code. Use the Python definition.")

    guard.__doc__ = doc.strip()
    return guard
