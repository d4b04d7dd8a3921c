"""Reads a flat `transitions.Machine` as a `Definition`."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from pkgutil import resolve_name
from types import SimpleNamespace
from typing import Any

import transitions

from agentfsm.machine.definition import Definition, Guard, Names, Row, name_of
from agentfsm.machine.validation import InvalidDefinition

_MACHINE_CALLBACKS = (
    *("prepare_event", "before_state_change", "after_state_change"),
    *("finalize_event", "on_exception", "on_final"),
)
_ABSENT = object()


def imported(
    machine: Any, *, name: str | None, final: Names | None, tools: Mapping[Any, Names], ignore_callbacks: bool
) -> Definition:
    if not isinstance(machine, transitions.Machine):
        raise TypeError(f"from_transitions takes a transitions.Machine, not a {type(machine).__name__}.")
    for problem in _problems(machine, ignore_callbacks):
        raise InvalidDefinition(f"This transitions.Machine can't be imported: {problem}")
    names = {key: name_of(state.value) for key, state in machine.states.items()}
    guards = _Guards(machine)
    rows = [row for trigger in machine.events for row in _rows(trigger, _edges(machine, trigger), names, guards)]
    if final is None:
        left = {source for row in rows for source in row.source if row.dest not in (None, source)}
        final = [names[key] for key, state in machine.states.items() if state.final or names[key] not in left]
    return Definition(
        name=name or machine.name.removesuffix(": ") or "phases",
        states=names.values(),
        initial=names[str(machine.initial)],
        final=final,
        rows=rows,
        guards=guards.by_name,
        tools=tools,
    )


def _edges(machine: Any, trigger: str) -> dict[str, list[Any]]:
    """By source, without the library's own `to_STATE` rows. One that the user wrote under such a name stays."""
    prefix = "to_" if machine.model_attribute == "state" else f"to_{machine.model_attribute}_"
    found = {source: list(edges) for source, edges in machine.events[trigger].transitions.items()}
    if machine.auto_transitions and trigger.startswith(prefix):
        for edges in found.values():
            for edge in edges:
                if edge.dest == trigger.removeprefix(prefix) and not edge.conditions:
                    edges.remove(edge)
                    break
    return found


def _problems(machine: Any, ignore_callbacks: bool) -> Iterator[str]:
    if machine.initial is None:
        yield "it has no initial state. Give it one."
    holders = [("the machine", machine, _MACHINE_CALLBACKS)]
    for name, state in machine.states.items():
        if getattr(state, "states", None):
            yield f"state {name!r} has nested states. Flatten them, and name the set in the definition's groups."
        holders.append((f"state {name!r}", state, state.dynamic_methods))
    for trigger in machine.events:
        for edges in _edges(machine, trigger).values():
            for edge in edges:
                place = f"{trigger!r} from {edge.source!r}"
                if edge.conditions and machine.send_event:
                    yield f"the conditions of {place} take an EventData. Use send_event=False and keyword arguments."
                holders.append((place, edge, edge.dynamic_methods))
    for place, holder, kinds in [] if ignore_callbacks else holders:
        for kind in kinds:
            if getattr(holder, kind, None):
                yield (
                    f"{place} has a callback in {kind!r}, and a definition runs none. "
                    "Move that work into the agent, or pass ignore_callbacks=True to import the table alone."
                )


def _rows(trigger: str, by_source: dict[str, list[Any]], names: dict[str, str], guards: _Guards) -> Iterator[Row]:
    """Joins the sources that share a row, keeping the order in which each source tries its rows."""
    sources = defaultdict(list)
    for source, edges in by_source.items():
        tried: list[set[tuple[str, bool]]] = []
        for edge in edges:
            tests = tuple((guards.name_of(test.func, trigger), test.target) for test in edge.conditions)
            # A wildcard often repeats a state's own row, and is then never taken from that state.
            if not any(earlier <= set(tests) for earlier in tried):
                sources[len(tried), names.get(edge.dest, edge.dest), tests].append(names.get(source, source))
                tried.append(set(tests))
    for (_, dest, tests), states in sorted(sources.items(), key=lambda item: item[0][0]):
        passing, failing = ([name for name, target in tests if target is wanted] for wanted in (True, False))
        yield Row(trigger, states, dest, guards=passing, unless=failing)


class _Guards:
    """One guard, with a name of its own, for each distinct condition."""

    def __init__(self, machine: Any) -> None:
        self.model = machine.models[0] if len(machine.models) == 1 else None
        self.by_name: dict[str, Guard] = {}
        self._names: dict[object, str] = {}

    def name_of(self, condition: Any, trigger: str) -> str:
        if condition not in self._names:
            wanted = condition if isinstance(condition, str) else getattr(condition, "__name__", "<lambda>")
            name = stem = f"may_{trigger}" if wanted == "<lambda>" else wanted
            while name in self.by_name:
                name = f"{stem}_{sum(other.startswith(stem) for other in self.by_name) + 1}"
            self._names[condition], self.by_name[name] = name, _guard(name, condition, self.model)
        return self._names[condition]


def _guard(name: str, condition: Any, model: Any) -> Guard:
    def guard(facts: Any) -> object:
        facts = SimpleNamespace(**facts) if isinstance(facts, Mapping) else facts
        found = _resolved(condition, facts, model) if isinstance(condition, str) else condition
        return found(**_arguments(found, facts)) if callable(found) else found

    code = inspect.getattr_static(model, condition, None) if isinstance(condition, str) else condition
    if inspect.iscoroutinefunction(code):
        raise InvalidDefinition(f"The condition {name!r} is async, and a guard can't wait. Make it a plain function.")
    if isinstance(code, partial) and isinstance(getattr(code.func, "__self__", None), transitions.Machine):
        raise InvalidDefinition(
            f"The condition {name!r} reads the model's state, which a run never moves. Use the row's source instead."
        )
    guard.__doc__ = code.__doc__ if inspect.isroutine(code) or isinstance(code, property) else None
    return guard


def _resolved(name: str, facts: Any, model: Any) -> Any:
    for holder in (facts, model):
        if (found := getattr(holder, name, _ABSENT)) is not _ABSENT:
            return found
    if "." in name:
        return resolve_name(name)
    raise AttributeError(f"The condition {name!r} is neither a fact nor on the model. Fire with {name}=True or False.")


def _arguments(condition: Any, facts: Any) -> dict[str, Any]:
    """The facts that the condition has parameters for, whether they came as keywords or as one object."""
    names: list[str] = []
    for parameter in inspect.signature(condition).parameters.values():
        if parameter.kind is parameter.VAR_KEYWORD:
            names += [*getattr(facts, "__dict__", ()), *getattr(facts, "__match_args__", ())]
        elif parameter.kind is not parameter.VAR_POSITIONAL:
            names.append(parameter.name)
    return {name: value for name in names if (value := getattr(facts, name, _ABSENT)) is not _ABSENT}
