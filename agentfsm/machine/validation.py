"""What makes a definition bad: one small check for each rule."""

import inspect
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from difflib import get_close_matches
from math import inf

from agentfsm.machine.signatures import takes_one_argument
lazy from agentfsm.machine.definition import Definition, Row

ALL_TOOLS = "*"
_TOOL_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")
"""What the OpenAI, Anthropic and Gemini APIs all take as the name of a tool."""


class InvalidDefinition(ValueError):
    """The definition can't work as a machine."""


def validate(definition: Definition) -> None:
    # Each check may assume that the ones before it have passed.
    for check in (
        *(_names, _unknown_states, _guards, _guard_functions),
        *(_time_limits, _tool_rows, _model_rows, _shadowed_rows, _mixed_causes),
        *(_unreachable_states, _dead_ends, _unlisted_phases),
    ):
        for problem in check(definition):
            raise InvalidDefinition(f"Machine {definition.name!r}: {problem}")


def nearest(name: object, known: Iterable[str]) -> str:
    """A sentence that suggests the known name most like this one, after a space. Nothing, if none is like it."""
    return "".join(f" Did you mean {match!r}?" for match in get_close_matches(str(name), list(known), n=1))


def _numbered(definition: Definition) -> Iterator[tuple[str, Row]]:
    return ((f"row {number} ({row})", row) for number, row in enumerate(definition.rows, 1))


def _names(definition: Definition) -> Iterator[str]:
    if not isinstance(definition.name, str):
        yield "its name must be a string."
    if definition.lasts not in ("run", "conversation"):
        yield f"lasts={definition.lasts!r} is unknown. Use 'run' or 'conversation'."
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
        if not isinstance(row.description, str):
            yield f"{place} has {row.description!r} for a description. Give a string."


def _unknown_states(definition: Definition) -> Iterator[str]:
    known = set(definition.states)
    mentions: list[tuple[str, Iterable[str]]] = [
        ("initial", [definition.initial]),
        ("final", definition.final),
        *((f"group {name!r}", states) for name, states in definition.groups.items()),
        ("tools", definition.tools),
        ("instructions", definition.instructions),
        *((place, row.source if row.dest is None else (*row.source, row.dest)) for place, row in _numbered(definition)),
    ]
    for place, states in mentions:
        for state in states:
            if not isinstance(state, str) or state not in known:
                mend = nearest(state, known) or " Correct it, or add it to states."
                if state == "*":
                    mend = " There is no wildcard for states: list them, or name a group."
                elif str(state) in definition.groups:
                    mend = " A group can't stand here: name a state."
                yield f"{place} names the unknown state {state!r}.{mend}"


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


def _time_limits(definition: Definition) -> Iterator[str]:
    for place, row in _numbered(definition):
        if row.after is not None and not (type(row.after) in (int, float) and 0 < row.after < inf):
            yield f"{place} has after={row.after!r}. Give a number of seconds above 0."
        if row.after_turns is not None and not (type(row.after_turns) is int and row.after_turns > 0):
            yield f"{place} has after_turns={row.after_turns!r}. Give a whole number of model calls above 0."
        if row.timed and row.on:
            yield f"{place} has both on= and a time limit. Write a row for each."
        if row.timed and (row.dest is None or row.dest in row.source):
            yield f"{place} has a time limit, but stays in its phase. Give it another phase to go to."


def _tool_rows(definition: Definition) -> Iterator[str]:
    for place, row in _numbered(definition):
        for tool in row.on:
            if tool in ("", ALL_TOOLS):
                yield f"{place} has on={tool!r}. List the tools by name."
            if not any(definition.allows(source, tool, write=tool in definition.writes) for source in row.source):
                allowed = [name for source in row.source for name in definition.tools.get(source, ())]
                mend = nearest(tool, allowed) or " Add it to tools."
                yield f"{place} fires on {tool!r}, which its phase doesn't allow.{mend}"
    listed = {tool for tools in definition.tools.values() for tool in tools}
    for tool in definition.writes:
        if listed and not listed & {tool, ALL_TOOLS}:
            yield f"writes names {tool!r}, which no phase allows.{nearest(tool, listed) or ' Add it to tools.'}"


def _model_rows(definition: Definition) -> Iterator[str]:
    for place, row in _numbered(definition):
        if "model" in row.by:
            offered = f"{place} is offered to the model as a tool named {row.trigger!r}"
            if not _TOOL_NAME.fullmatch(row.trigger):
                yield f"{offered}, which providers refuse. Use up to 64 of A-Z, a-z, 0-9, _ and -, a letter first."
            if row.trigger in definition.tool_names:
                yield f"{offered}, and a tool has that name already. Rename the trigger, or use on={row.trigger!r}."


def _shadowed_rows(definition: Definition) -> Iterator[str]:
    """Rows are rivals if they share a source, and either a trigger or a tool in `on`."""
    earlier: dict[tuple[str, str, str], list[tuple[str, set[str]]]] = defaultdict(list)
    for place, row in _numbered(definition):
        conditions = set(row.conditions)
        for source in row.source:
            for kind, name in [("by", row.trigger), *(("on", tool) for tool in dict.fromkeys(row.on))]:
                for other_place, other_conditions in earlier[source, kind, name]:
                    if other_conditions <= conditions:
                        yield (
                            f"{place} is never taken from {source!r}{f' on {name!r}' if kind == 'on' else ''}, since "
                            f"{other_place} always comes first. Swap them, or give the earlier row a guard."
                        )
                earlier[source, kind, name].append((place, conditions))


def _mixed_causes(definition: Definition) -> Iterator[str]:
    """Rival rows are tried together, whatever fires their trigger, so one cause must hold for them all."""
    for place, row in _numbered(definition):
        for source in row.source:
            first = definition.rows_for(source, row.trigger)[0]
            if (set(first.on), first.after, first.after_turns) != (set(row.on), row.after, row.after_turns):
                yield (
                    f"{place} differs in on=, after= or after_turns= from an earlier {row.trigger!r} row of "
                    f"{source!r}. Give both the same, or give each a trigger of its own."
                )


def _moves(definition: Definition) -> list[tuple[str, str]]:
    return [(source, row.dest) for row in definition.rows if row.dest for source in row.source]


def spread[Node](reached: set[Node], starts: Iterable[Node], onward: Mapping[Node, Iterable[Node]]) -> set[Node]:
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


def reachable(definition: Definition, state: str) -> set[str]:
    """The state, and all that rows lead to from it."""
    return _reach([state], _moves(definition))


def _unreachable_states(definition: Definition) -> Iterator[str]:
    reached = reachable(definition, definition.initial)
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


def _unlisted_phases(definition: Definition) -> Iterator[str]:
    for state in definition.states if definition.tools else ():
        if state not in definition.tools and state not in definition.final:
            yield f"tools doesn't list the phase {state!r}. Give it its tools, [] for none, or '*' for all."
