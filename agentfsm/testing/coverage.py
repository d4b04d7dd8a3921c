"""Which rows a process takes. The engine has no hook for this, so that it costs nothing until it is asked for."""

import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import attrs

from agentfsm.diagram import to_json
from agentfsm.machine.definition import Definition
from agentfsm.machine.engine import Edge

Taken = dict[str, set[tuple[str, str]]]
"""For each machine's `table_key`, the source state and id of each row taken. Equal definitions share an entry."""


def table_key(definition: Definition) -> str:
    """Its export without the guards' code, since the values that they read may differ between test processes."""
    return to_json(definition, code=False)


def uncounted(definition: Definition, **changes: Any) -> Definition:
    """A copy whose rows don't count as taken. Trying every row on purpose says nothing of the user's code."""
    copy = attrs.evolve(definition, **changes)
    vars(copy)["_uncounted"] = True
    return copy


@contextmanager
def recording() -> Iterator[Taken]:
    """The result is filled in at the end. It also lists the machines at the top of a module that were never used."""
    edges: set[Edge] = set()
    execute = Edge.execute

    def execute_and_record(edge: Edge, event_data: Any) -> bool:
        passed = execute(edge, event_data)
        if passed and "_uncounted" not in vars(edge.table.definition):
            edges.add(edge)
        return passed

    taken: Taken = {}
    with patch.object(Edge, "execute", execute_and_record):
        yield taken
    by_definition: dict[int, list[Edge]] = defaultdict(list)
    for edge in list(edges):
        by_definition[id(edge.table.definition)].append(edge)
    for group in by_definition.values():
        rows = taken.setdefault(table_key(group[0].table.definition), set())
        rows.update((str(edge.source), edge.row_id) for edge in group)
    for module in list(sys.modules.values()):
        for value in list(getattr(module, "__dict__", {}).values()):
            if type(value) is Definition:
                taken.setdefault(table_key(value), set())
