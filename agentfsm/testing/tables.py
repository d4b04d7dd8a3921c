"""One pytest case for each state and trigger of a definition."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from itertools import product
from operator import methodcaller
from typing import Any

from agentfsm.machine.definition import Actor, Definition, Name, Names, Row, name_of, names_of
from agentfsm.machine.engine import Machine, TransitionRefused
from agentfsm.machine.facts import as_facts
from agentfsm.machine.text import printable
from agentfsm.machine.validation import ALL_TOOLS
from agentfsm.testing.coverage import uncounted
from agentfsm.testing.guards import Values, demands, in_words, values_that


def table_tests(
    definition: Definition,
    allowed: Mapping[tuple[Any, ...], Name | None],
    *,
    facts: Any = None,
    by: Actor | str | None = None,
    tools: Mapping[Any, Names] | None = None,
) -> Callable[..., None]:
    """A pytest test, to be given a name that starts with `test_`. Whatever `allowed` doesn't list must be refused.

    `allowed` maps `(state, trigger, *guards)` to the next state. The state may be a tuple of states, a guard may be
    `"not name"`, and the first entry whose guards pass counts. Guards are tried both ways, unless `facts` is given for
    the real ones to judge. With `by`, triggers are fired as that actor. `tools` pins what each phase allows.
    """
    import pytest

    if not isinstance(allowed, Mapping):
        raise TypeError("Give table_tests a dict from (state, trigger) to the next state.")
    expected: dict[tuple[str, str], list[Row]] = defaultdict(list)
    for row in map(_expectation, allowed, allowed.values(), strict=True):
        for state in row.source:
            expected[state, row.trigger].append(row)
    stand_ins = {name: methodcaller("get", name) for name in definition.guards}
    subject = uncounted(definition, guards=stand_ins if facts is None else definition.guards)
    actor = None if by is None else Actor(by)
    cases: list[tuple[str, str | None]] = [
        *dict.fromkeys([*product(definition.states, definition.triggers), *expected])
    ]
    pinned = {state: names_of(names) for states, names in (tools or {}).items() for state in names_of(states)}
    if tools is not None:
        cases += [(state, None) for state in dict.fromkeys([*definition.states, *pinned])]

    @pytest.mark.parametrize(("state", "trigger"), cases, ids=[f"{state}-{name or 'tools'}" for state, name in cases])
    def test(state: str, trigger: str | None) -> None:
        if state not in definition.states:
            difference = [f"{definition.name!r} has no state {state!r}. It has {list(definition.states)}."]
        elif trigger is None:
            difference = _tools_difference(definition, state, pinned.get(state, ()))
        else:
            difference = _difference(subject, state, trigger, expected[state, trigger], as_facts(facts), actor)
        if difference:
            pytest.fail("\n".join(map(printable, difference)), pytrace=False)

    return test


def _expectation(key: tuple[Any, ...], dest: Name | None) -> Row:
    if not isinstance(key, tuple) or len(key) < 2:
        raise TypeError(f"{key!r} can't be a key of `allowed`. Write (state, trigger), or (state, trigger, guard).")
    states, trigger, *conditions = key
    guards = [name for name in map(name_of, conditions) if not name.startswith("not ")]
    unless = [name.removeprefix("not ") for name in map(name_of, conditions) if name not in guards]
    return Row(trigger, states, dest, guards=guards, unless=unless)


def _tools_difference(definition: Definition, state: str, expected: tuple[str, ...]) -> list[str]:
    found = definition.tools.get(state, ()) if definition.tools else (ALL_TOOLS,)
    if set(found) == set(expected):
        return []
    return [f"The tools of {state!r}", f"  expected  {sorted(expected)}", f"  found     {sorted(found)}"]


def _difference(
    definition: Definition, state: str, trigger: str, expected: list[Row], facts: Any, by: Actor | None
) -> list[str]:
    named = [guard for row in expected for guard in demands(row)]
    for name in named:
        if name not in definition.guards:
            return [f"{definition.name!r} has no guard {name!r}. It has {list(definition.guards)}."]
    rows = definition.rows_for(state, trigger)
    judged = None if facts is None else {guard: bool(definition.guards[guard](facts)) for guard in named}
    for values in _telling_values(rows, expected) if judged is None else [judged]:
        wanted = next((row for row in expected if demands(row).items() <= values.items()), None)
        machine, taken = Machine(definition, state), None
        try:
            taken = machine.fire(trigger, values if facts is None else facts, by=by)
        except TransitionRefused as refusal:
            found = str(refusal)
        else:
            found = f"{state}: {taken.id}"
        if (wanted and (wanted.dest or state)) != (taken and machine.state):
            return [
                f"{trigger!r} in state {state!r}{f', when {in_words(values)}' if values else ''}",
                f"  expected  {f'{state}: {wanted.id}' if wanted else 'a refusal'}",
                f"  found     {found}",
            ]
    return []


def _telling_values(rows: list[Row], expected: list[Row]) -> Iterator[Values]:
    """Guard values for each pair of a row (or none) of the table and a row (or none) of the expectation."""
    ours, theirs = [*map(demands, rows), {}], [*map(demands, expected), {}]
    for row, entry in product(range(len(ours)), range(len(theirs))):
        values = values_that(take=(ours[row], theirs[entry]), skip=ours[:row] + theirs[:entry])
        if values is not None:
            yield values
