"""Reads a `transitions.Machine` as a `Definition`. A state that has children becomes a group of them."""

import inspect
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from pkgutil import resolve_name
from types import MethodType, SimpleNamespace
from typing import Any, NamedTuple

import transitions
from transitions.core import listify

from agentfsm.machine.definition import Definition, Guard, Names, Row, name_of
from agentfsm.machine.signatures import signature_of
from agentfsm.machine.validation import InvalidDefinition

_MACHINE_CALLBACKS = (
    *("prepare_event", "before_state_change", "after_state_change"),
    *("finalize_event", "on_exception", "on_final"),
)
_ABSENT = sentinel("_ABSENT")


_Path = tuple[str, ...]
"""The names that lead to a state, outermost first. The machine itself has the empty path."""


class _Edge(NamedTuple):
    conditions: list[Any]
    dest: _Path | None


def imported(machine: Any, *, name: str | None, final: Names | None, ignore_callbacks: bool, **rest: Any) -> Definition:
    if not isinstance(machine, transitions.Machine):
        raise TypeError(f"from_transitions takes a transitions.Machine, not a {type(machine).__name__}.")
    tree, guards = _Tree(machine), _Guards(machine)
    for problem in _problems(machine, tree, ignore_callbacks):
        raise InvalidDefinition(f"This transitions.Machine can't be imported: {problem}")
    initial = tree.entered((), str(machine.initial))
    dests = {initial, *(edge.dest for t in tree.triggers for path in tree.states for edge in tree.edges(path, t))}
    phases = [path for path, state in tree.states.items() if path in dests or not getattr(state, "states", None)]
    rows = [row for trigger in tree.triggers for row in _rows(tree, phases, trigger, guards)]
    if final is None:
        left = {source for row in rows for source in row.source if row.dest not in (None, source)}
        final = [tree.name(path) for path in phases if tree.states[path].final or tree.name(path) not in left]
    parents = dict.fromkeys(path[:depth] for path in phases for depth in range(1, len(path)))
    return Definition(
        name=name or machine.name.removesuffix(": ") or "phases",
        states=map(tree.name, phases),
        initial=tree.name(initial),
        final=final,
        groups={tree.name(top): [tree.name(path) for path in phases if path[: len(top)] == top] for top in parents},
        rows=rows,
        guards=guards.by_name,
        **rest,
    )


class _Tree:
    """A machine's states by their paths. A flat machine is a tree of one level."""

    def __init__(self, machine: Any) -> None:
        self._machine = machine
        self._separator: str | None = getattr(machine.state_cls, "separator", None)
        self.states: dict[_Path, Any] = dict(self._below((), machine))
        self.scopes: dict[_Path, Any] = {(): machine} | {p: s for p, s in self.states.items() if hasattr(s, "events")}
        """What has rows of its own, which name states from there down."""
        self.triggers = list(dict.fromkeys(trigger for scope in self.scopes.values() for trigger in scope.events))

    def _below(self, path: _Path, holder: Any) -> Iterator[tuple[_Path, Any]]:
        for name, state in getattr(holder, "states", {}).items():
            yield (*path, name), state
            yield from self._below((*path, name), state)

    def name(self, path: _Path) -> str:
        return name_of(self.states[path].value) if len(path) == 1 and path in self.states else self._joined(path)

    def _joined(self, path: _Path) -> str:
        return (self._separator or "").join(path)

    def entered(self, scope: _Path, dest: str) -> _Path:
        """Where the machine comes to rest, since it goes on into a state's initial child."""
        path = (*scope, *(dest.split(self._separator) if self._separator else [dest]))
        while children := _initial_children(self.states.get(path)):
            path = (*path, children[0])
        return path

    def edges(self, path: _Path, trigger: str) -> Iterator[_Edge]:
        """In the library's order: an inner scope before an outer one, and within a scope a child before its parent."""
        for depth in reversed(range(len(path))):
            scope = path[:depth]
            for length in range(len(path), depth, -1):
                for edge in self.written(scope, trigger, self._joined(path[depth:length])):
                    yield _Edge(edge.conditions, edge.dest and self.entered(scope, edge.dest))

    def written(self, scope: _Path, trigger: str, source: str) -> list[Any]:
        """Without the library's own `to_STATE` rows. A flat machine keeps the user's rows of that name."""
        machine, events = self._machine, self.scopes[scope].events
        edges = list(events[trigger].transitions.get(source, ())) if trigger in events else []
        prefix = "to_" if machine.model_attribute == "state" or self._separator else f"to_{machine.model_attribute}_"
        if machine.auto_transitions and not scope:
            automatic = [edge for edge in edges if trigger == f"{prefix}{edge.dest}" and not edge.conditions]
            for edge in automatic if self._separator else automatic[:1]:
                edges.remove(edge)
        return edges


def _initial_children(state: Any) -> list[str]:
    children: Any = listify(getattr(state, "initial", None))
    return [getattr(child, "name", child) for child in children]


def _problems(machine: Any, tree: _Tree, ignore_callbacks: bool) -> Iterator[str]:
    if machine.initial is None:
        yield "it has no initial state. Give it one."
    holders = [("the machine", machine, _MACHINE_CALLBACKS)]
    for path, state in tree.states.items():
        if len(_initial_children(state)) > 1:
            yield f"state {tree.name(path)!r} has parallel children, and a run is in one phase at a time."
        holders.append((f"state {tree.name(path)!r}", state, state.dynamic_methods))
    for scope, holder in tree.scopes.items():
        for trigger, event in holder.events.items():
            for edge in (edge for source in event.transitions for edge in tree.written(scope, trigger, source)):
                place = f"{trigger!r} from {edge.source!r}"
                if not scope and tree.entered(scope, edge.source) not in tree.states:
                    yield f"{place} leaves an unknown state. Correct it, or add it to states."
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


def _rows(tree: _Tree, phases: list[_Path], trigger: str, guards: _Guards) -> Iterator[Row]:
    """Joins the sources that share a row, keeping the order in which each source tries its rows."""
    sources = defaultdict(list)
    for path in phases:
        tried: list[set[tuple[str, bool]]] = []
        for conditions, dest in tree.edges(path, trigger):
            tests = tuple((guards.name_of(test.func, trigger), test.target) for test in conditions)
            # A wildcard or a parent often repeats a state's own row, and is then never taken from that state.
            if not any(earlier <= set(tests) for earlier in tried):
                sources[len(tried), dest and tree.name(dest), tests].append(tree.name(path))
                tried.append(set(tests))
    for (_, dest_name, tests), states in sorted(sources.items(), key=lambda item: item[0][0]):
        passing, failing = ([name for name, target in tests if target is wanted] for wanted in (True, False))
        yield Row(trigger, states, dest_name or None, guards=passing, unless=failing)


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
    vars(guard)["__wrapped__"] = _reviewed(condition, code, model)
    return guard


def _reviewed(condition: Any, code: Any, model: Any) -> Any:
    """What `diff` should read of a condition: its function, or only its name if it is a plain fact."""
    if isinstance(code, property) and code.fget:
        return MethodType(code.fget, model)
    if isinstance(condition, str) and (callable(code) or isinstance(code, classmethod)):
        return getattr(model, condition)
    return condition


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
    for parameter in signature_of(condition).parameters.values():
        if parameter.kind is parameter.VAR_KEYWORD:
            names += [*getattr(facts, "__dict__", ()), *getattr(facts, "__match_args__", ())]
        elif parameter.kind is not parameter.VAR_POSITIONAL:
            names.append(parameter.name)
    return {name: value for name in names if (value := getattr(facts, name, _ABSENT)) is not _ABSENT}
