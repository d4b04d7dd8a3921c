"""The `diagram` and `diff` commands."""

from pathlib import Path

from agentfsm.cli.errors import refuse
from agentfsm.cli.loading import load
from agentfsm.machine.definition import Definition
from agentfsm.machine.run import RUN
from agentfsm.machine.step import STEP
from agentfsm.machine.validation import InvalidDefinition

BUILT_IN = {machine.name: machine for machine in (RUN, STEP)}


def definition(target: str) -> Definition:
    """The machine that `run`, `step`, `FILE.py:NAME` or the path of a JSON export stands for."""
    from agentfsm.diagram.export import from_json

    if target in BUILT_IN:
        return BUILT_IN[target]
    if ".py:" in target or target.endswith(".py"):
        found = load(target)
        if not isinstance(found, Definition):
            refuse(f"{target} is a {type(found).__name__}. Name a Definition.")
        return found
    try:
        return from_json(Path(target).read_bytes())
    except OSError as error:
        refuse(f"{target} can't be read: {error.strerror}. Name run, step, FILE.py:NAME or a JSON export.")
    except InvalidDefinition as error:
        refuse(f"{target}: {error}")
