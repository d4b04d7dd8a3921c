"""What makes a definition bad: one small check for each rule."""

from __future__ import annotations

import inspect
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from agentfsm.machine.definition import Definition, Row

Node = TypeVar("Node")


class InvalidDefinition(ValueError):
    """The definition can't work as a machine."""


def validate(definition: Definition) -> None:
    # Each check may assume that the ones before it have passed.
    for check in (_names, _unknown_states, _guards, _guard_functions, _shadowed_rows, _unreachable_states, _dead_ends):
        for problem in check(definition):
            raise InvalidDefinition(f"Machine {definition.name!r}: {problem}")


def _numbered(definition: Definition) -> Iterator[tuple[str, Row]]:
    return ((f"row {number} ({row})", row) for number, row in enumerate(definition.rows, 1))


def _names(definition: Definition) -> Iterator[str]:
    if not isinstance(definition.name, str):
        yield "its name must be a string."
    for number, row in enumerate(definition.rows, 1):
        if not hasattr(row, "trigger"):
            yield f"{row!r} is not a Row. Write Row(trigger, source, dest)."
        if any(map(callable, (*row.guards, *row.unless))):
            yield f"row {number} has a function for a guard. Give the row its name, and list the function in guards."
        for guard in (*row.guards, *row.unless):
            if not isinstance(guard, str):
                yield f"row {number} has {guard!r} for a guard. Give a guard's name, or leave it out."
    for name in (*definition.states, *(row.trigger for row in definition.rows)):
        if not isinstance(name, str) or not name:
            yield f"{name!r} can't name a state or a trigger. Use a string that isn't empty, or an enum member."
    for state, count in Counter(definition.states).items():
        if count > 1:
            yield f"state {state!r} is listed {count} times. List it once."
    for place, row in _numbered(definition):
        if not row.source or not row.by:
            yield f"{place} can never be taken. Give it a source state and someone who may fire it."
        if row.path not in ("normal", "stop", None):
            yield f"{place} has path={row.path!r}. Use 'normal', 'stop' or None."


def _unknown_states(definition: Definition) -> Iterator[str]:
    known = set(definition.states)
    mentions: list[tuple[str, Iterable[str]]] = [
        ("initial", [definition.initial]),
        ("final", definition.final),
        ("tools", definition.tools),
        *((f"group {name!r}", states) for name, states in definition.groups.items()),
        *((place, row.source if row.dest is None else (*row.source, row.dest)) for place, row in _numbered(definition)),
    ]
    for place, states in mentions:
        for state in states:
            if not isinstance(state, str) or state not in known:
                mend = "There is no wildcard: list the states." if state == "*" else "Correct it, or add it to states."
                yield f"{place} names the unknown state {state!r}. {mend}"


def _guards(definition: Definition) -> Iterator[str]:
    for place, row in _numbered(definition):
        for guard in (*row.guards, *row.unless):
            if not callable(definition.guards.get(guard)):
                mend = "Negate it with unless=." if guard.startswith("not ") else "Add it, as a function, to guards."
                yield f"{place} names the unknown guard {guard!r}. {mend}"
        for guard in row.guards:
            if guard in row.unless:
                yield f"{place} needs {guard!r} both to pass and to fail. Remove one of the two."


def _guard_functions(definition: Definition) -> Iterator[str]:
    defers = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
    for name, guard in definition.guards.items():
        if any(test(function) for test in defers for function in (guard, type(guard).__call__)):
            yield f"guard {name!r} would always pass, since it is async or yields. Make it a plain function."
        if not takes_one_argument(guard):
            yield f"guard {name!r} must take one argument: the facts that the trigger is fired with."


def takes_one_argument(function: Any) -> bool:
    try:
        inspect.signature(function, follow_wrapped=False).bind(None)
    except TypeError:
        return False
    except ValueError:  # some built-in functions have no signature
        pass
    return True


def _shadowed_rows(definition: Definition) -> Iterator[str]:
    earlier: dict[tuple[str, str], list[tuple[str, set[str]]]] = defaultdict(list)
    for place, row in _numbered(definition):
        conditions = set(row.conditions)
        for source in row.source:
            for other_place, other_conditions in earlier[source, row.trigger]:
                if other_conditions <= conditions:
                    yield (
                        f"{place} is never taken from {source!r}, since {other_place} always comes first. "
                        "Swap them, or give the earlier row a guard."
                    )
            earlier[source, row.trigger].append((place, conditions))


def _moves(definition: Definition) -> list[tuple[str, str]]:
    return [(source, row.dest) for row in definition.rows if row.dest for source in row.source]


def spread(reached: set[Node], starts: Iterable[Node], onward: Mapping[Node, Iterable[Node]]) -> set[Node]:
    """Adds to `reached` all that `starts` lead to."""
    frontier = list(starts)
    reached.update(frontier)
    while frontier:
        for node in onward.get(frontier.pop(), ()):
            if node not in reached:
                reached.add(node)
                frontier.append(node)
    return reached


def _reach(starts: Iterable[str], moves: Iterable[tuple[str, str]]) -> set[str]:
    onward = defaultdict(list)
    for source, dest in moves:
        onward[source].append(dest)
    return spread(set(), starts, onward)


def _unreachable_states(definition: Definition) -> Iterator[str]:
    reached = _reach([definition.initial], _moves(definition))
    for state in definition.states:
        if state not in reached:
            yield f"state {state!r} is unreachable from {definition.initial!r}. Add a row that leads to it."


def _dead_ends(definition: Definition) -> Iterator[str]:
    moves = _moves(definition)
    if definition.final:
        fine = _reach(definition.final, ((dest, source) for source, dest in moves))
    else:  # A machine with no end cycles for ever, so each state only needs a way out.
        fine = {source for source, dest in moves if source != dest}
    for state in definition.states:
        if state not in fine:
            way_in = next((f", entered by {place}," for place, row in _numbered(definition) if row.dest == state), "")
            yield f"state {state!r}{way_in} is a dead end. Add a row that leads on to an end, or list it in final."
