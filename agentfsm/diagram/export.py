"""A definition to and from JSON. An export has each guard's code as text, to compare and never to run."""

import json

import attrs

from agentfsm.diagram.guards import ExportedGuard, code_of, description
from agentfsm.machine.definition import Definition, Row
from agentfsm.machine.validation import ALL_TOOLS, InvalidDefinition


def to_json(definition: Definition, *, code: bool = True) -> str:
    """The whole table, which `from_json` reads back. `code` includes the guards' code and the constants they read."""
    data = {
        **attrs.asdict(definition, recurse=False),
        "rows": [attrs.asdict(row, filter=lambda _, value: bool(value)) for row in definition.rows],
        "guards": {name: description(guard) for name, guard in definition.guards.items()},
        "code": {name: code_of(guard) for name, guard in definition.guards.items() if code},
    }
    return json.dumps(data, indent=2, ensure_ascii=False, default=dict) + "\n"


def from_json(text: str | bytes) -> Definition:
    """A definition to draw or compare. Its guards raise `InvalidDefinition` if they are called."""
    try:
        data = json.loads(text)
        rows = [Row(**row) for row in data["rows"]]
        if "code" not in data and data.get("tools"):  # In an export from 0.1, an unlisted phase allows all tools.
            data["tools"] = dict.fromkeys(data["states"], ALL_TOOLS) | data["tools"]
        code = {name: tuple(map(str, lines)) for name, lines in data.pop("code", {}).items() if lines is not None}
        guards = {
            name: ExportedGuard(name, doc.strip(), code.get(name)) for name, doc in data.get("guards", {}).items()
        }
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
