"""A state machine as a frozen value, which the runtime, the diagrams and the test kit all read."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from enum import Enum, StrEnum
from functools import cached_property
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal

from attrs import field, frozen

from agentfsm.machine.validation import InvalidDefinition, validate

if TYPE_CHECKING:
    import transitions

Guard = Callable[[Any], object]
"""A pure test of the facts that a trigger is fired with. Its docstring is its description."""

Name = str | Enum
Names = Name | Iterable[Name]


class Actor(StrEnum):
    """Who fires a trigger."""

    CALLER = "caller"
    AGENT = "agent"
    RUNTIME = "runtime"
    REVIEWER = "reviewer"


def name_of(value: Name) -> str:
    """The text of a state or trigger: a `StrEnum` member stands for its value, any other member for its name."""
    if isinstance(value, Enum):
        return value.value if isinstance(value, str) else value.name
    return value


def _optional_name(value: Name | None) -> str | None:
    return None if value is None else name_of(value)


def _names(value: Names) -> tuple[str, ...]:
    single = isinstance(value, str | Enum) or not isinstance(value, Iterable)
    names = map(name_of, [value] if single else value)  # type: ignore[arg-type]
    # A set's order differs between processes, and committed diagrams would go stale at random.
    return tuple(sorted(names, key=str) if isinstance(value, set | frozenset) else names)


def _texts(value: Names) -> tuple[str, ...]:
    for name in (names := _names(value)):
        if not isinstance(name, str):
            raise InvalidDefinition(f"{name!r} is not a name. List tools and states by their names, as strings.")
    return names


def _actors(value: Names) -> tuple[Actor, ...]:
    for name in (names := _names(value)):
        if name not in list(Actor):
            raise InvalidDefinition(f"by={name!r} is unknown. Use 'agent' (inside the run) or 'caller' (outside it).")
    return tuple(map(Actor, names))


def _name_lists(value: Mapping[Any, Names]) -> Mapping[str, tuple[str, ...]]:
    if not isinstance(value, Mapping):
        raise InvalidDefinition(f"tools and groups are dicts of lists, as in {{'triage': ['find']}}, not {value!r}.")
    return MappingProxyType({name_of(key): _texts(names) for key, names in value.items()})


def _guards(value: Mapping[str, Guard] | Iterable[Guard]) -> Mapping[str, Guard]:
    if isinstance(value, Mapping):
        return MappingProxyType(dict(value))
    named: dict[str, Guard] = {}
    for guard in value if isinstance(value, Iterable) else [value]:
        name = getattr(guard, "__name__", "<lambda>")
        if name == "<lambda>" or named.setdefault(name, guard) != guard:
            raise InvalidDefinition(f"The guard {guard!r} has no name of its own. Write guards={{'name': function}}.")
    return MappingProxyType(dict(sorted(named.items())) if isinstance(value, set | frozenset) else named)


def _rows(value: Iterable[Row]) -> tuple[Row, ...]:
    if isinstance(value, set | frozenset) or not isinstance(value, Iterable):
        raise InvalidDefinition(f"rows are tried in order, so give them as a list, not as a {type(value).__name__}.")
    return tuple(value)


@frozen
class Row:
    """On `trigger`, go from any `source` to `dest` (`None` stays) if all `guards` pass and none in `unless` does."""

    trigger: str = field(converter=name_of)
    source: tuple[str, ...] = field(converter=_names)
    dest: str | None = field(default=None, converter=_optional_name)
    guards: tuple[str, ...] = field(default=(), converter=_names, kw_only=True)
    unless: tuple[str, ...] = field(default=(), converter=_names, kw_only=True)
    by: tuple[Actor, ...] = field(default=(Actor.CALLER, Actor.AGENT), converter=_actors, kw_only=True)
    path: Literal["normal", "stop"] | None = field(default=None, kw_only=True)
    """How diagrams draw the row: the normal path bold, a stop dashed."""

    @property
    def conditions(self) -> tuple[str, ...]:
        return (*self.guards, *(f"not {guard}" for guard in self.unless))

    @property
    def id(self) -> str:
        """With a source state, this names the row in a journal. Adding or moving other rows doesn't change it."""
        conditions = f" [{', '.join(self.conditions)}]" if self.conditions else ""
        return f"{self.trigger}{conditions} -> {self.dest or '(stays)'}"

    def __str__(self) -> str:
        return f"{', '.join(map(str, self.source))}: {self.id}"


@frozen(kw_only=True, slots=False, repr=False)
class Definition:
    """States, rows and named guards. For one state and trigger, the first row whose guards pass is taken."""

    name: str = "phases"
    states: tuple[str, ...] = field(converter=_names)
    initial: str = field(converter=name_of)
    final: tuple[str, ...] = field(default=(), converter=_names)
    rows: tuple[Row, ...] = field(converter=_rows)
    guards: Mapping[str, Guard] = field(default=(), converter=_guards, hash=False)
    """By name, or a list of functions, which go by their own names."""
    tools: Mapping[str, tuple[str, ...]] = field(factory=dict, converter=_name_lists, hash=False)
    """The tools that a phase allows. A phase that isn't listed allows all."""
    groups: Mapping[str, tuple[str, ...]] = field(factory=dict, converter=_name_lists, hash=False)
    """Named sets of states, which diagrams draw as boxes."""

    def __attrs_post_init__(self) -> None:
        validate(self)

    @staticmethod
    def from_transitions(
        machine: transitions.Machine,
        *,
        name: str | None = None,
        final: Names | None = None,
        tools: Mapping[Any, Names] | None = None,
        ignore_callbacks: bool = False,
    ) -> Definition:
        """The table of a flat `transitions.Machine`. Unless `final` is given, states with no way out are ends too.

        A definition runs no callbacks, so a machine that has some is refused unless `ignore_callbacks` is set.
        """
        from agentfsm.machine.importing import imported

        return imported(machine, name=name, final=final, tools=tools or {}, ignore_callbacks=ignore_callbacks)

    @cached_property
    def triggers(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(row.trigger for row in self.rows))

    def rows_for(self, state: str, trigger: str) -> list[Row]:
        """The rows that `trigger` may take from `state`, in the order in which they are tried."""
        return self._index.get((state, trigger), [])

    @cached_property
    def _index(self) -> dict[tuple[str, str], list[Row]]:
        index: dict[tuple[str, str], list[Row]] = {}
        for row in self.rows:
            for source in row.source:
                index.setdefault((source, row.trigger), []).append(row)
        return index

    def __repr__(self) -> str:
        return f"<Definition {self.name!r}: {len(self.states)} states, {len(self.rows)} rows>"

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        from agentfsm.diagram import notebook_display

        return notebook_display(self)
