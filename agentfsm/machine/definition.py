"""A state machine as a frozen value, which the runtime, the diagrams and the test kit all read."""

from collections.abc import Callable, Iterable, Mapping
from enum import Enum, StrEnum
from functools import cached_property
from math import inf
from typing import Any, Literal

from attrs import Converter, Factory, evolve, field, frozen
lazy import transitions

from agentfsm.machine.validation import ALL_TOOLS, InvalidDefinition, reachable, validate
lazy from agentfsm.diagram import notebook_display
lazy from agentfsm.machine.importing import imported

Guard = Callable[[Any], object]
"""A pure test of the facts that a trigger is fired with. Its docstring is its description."""

Name = str | Enum
Names = Name | Iterable[Name]


class Actor(StrEnum):
    """Who fires a trigger."""

    CALLER = "caller"
    AGENT = "agent"
    MODEL = "model"
    RUNTIME = "runtime"
    REVIEWER = "reviewer"


class _MemberName(str):
    """The name of an enum member that is no string itself. It is equal to the member as well as to the text."""

    def __new__(cls, member: Enum) -> _MemberName:
        return super().__new__(cls, member.name)

    def __init__(self, member: Enum) -> None:
        self._member = member

    def __eq__(self, other: object) -> bool:
        return other is self._member or super().__eq__(other) is True

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str(self),)  # Whoever unpickles an outcome need not have the enum.


def name_of(value: Name) -> str:
    """The text of a state or trigger: a `StrEnum` member stands for its value, any other member for its name."""
    if isinstance(value, Enum):
        return value.value if isinstance(value, str) else _MemberName(value)
    return value


def _optional_name(value: Name | None) -> str | None:
    return None if value is None else name_of(value)


def names_of(value: Names) -> tuple[str, ...]:
    single = isinstance(value, str | Enum) or not isinstance(value, Iterable)
    names = map(name_of, [value] if single else value)  # type: ignore[arg-type]
    # A set's order differs between processes, and committed diagrams would go stale at random.
    return tuple(sorted(names, key=str) if isinstance(value, set | frozenset) else names)


def _texts(value: Names) -> tuple[str, ...]:
    for name in (names := names_of(value)):
        if not isinstance(name, str):
            raise InvalidDefinition(f"{name!r} is not a name. List tools and states by their names, as strings.")
    return names


def _actors(value: Names) -> tuple[Actor, ...]:
    for name in (names := names_of(value)):
        if name not in list(Actor):
            raise InvalidDefinition(
                f"by={name!r} is unknown. Use 'agent' (code inside the run), 'caller' (code outside it) or 'model'."
            )
    return tuple(map(Actor, names))


def name_lists(value: Mapping[Any, Names]) -> Mapping[str, tuple[str, ...]]:
    if not isinstance(value, Mapping):
        raise InvalidDefinition(f"Give a dict of lists, as in {{'triage': ['find']}}, not {value!r}.")
    return frozendict({name_of(key): _texts(names) for key, names in value.items()})


def _guards(value: Mapping[str, Guard] | Iterable[Guard]) -> Mapping[str, Guard]:
    if isinstance(value, Mapping):
        return frozendict(value)
    named: dict[str, Guard] = {}
    for guard in value if isinstance(value, Iterable) else [value]:
        name = getattr(guard, "__name__", "<lambda>")
        if name == "<lambda>" or named.setdefault(name, guard) != guard:
            raise InvalidDefinition(f"The guard {guard!r} has no name of its own. Write guards={{'name': function}}.")
    return frozendict(sorted(named.items()) if isinstance(value, set | frozenset) else named)


def _with_groups(convert: Callable[[Any, Any], Any]) -> Any:
    """A converter that is also given the definition, whose states and groups are set by then.

    attrs evaluates a converter's annotations before that class exists, so they name it in quotes.
    """
    return Converter(convert, takes_self=True)


def _states_named(name: str, definition: Definition) -> tuple[str, ...]:
    """A state's name stands for that state, even if a group has the same name. Validation reports unknown names."""
    if isinstance(name, str) and name not in definition.states and name in definition.groups:
        return definition.groups[name]
    return (name,)


def _tools(value: Mapping[Any, Names], definition: "Definition") -> Mapping[str, tuple[str, ...]]:  # noqa: UP037
    allowed: dict[str, tuple[str, ...]] = {}
    for key, tools in name_lists({} if value is None else value).items():
        for state in _states_named(key, definition):
            merged = dict.fromkeys((*allowed.get(state, ()), *tools))
            allowed[state] = (ALL_TOOLS,) if ALL_TOOLS in merged else tuple(merged)
    return frozendict(allowed)


def _instructions(value: Mapping[Any, str], definition: "Definition") -> Mapping[str, str]:  # noqa: UP037
    if not isinstance(value, Mapping) or not all(isinstance(text, str) for text in value.values()):
        raise InvalidDefinition(f"instructions is a dict of texts, as in {{'triage': 'Be brief.'}}, not {value!r}.")
    texts: dict[str, list[str]] = {}
    for key, text in value.items():
        for state in _states_named(name_of(key), definition):
            texts.setdefault(state, []).append(text)
    return frozendict({state: "\n\n".join(paragraphs) for state, paragraphs in texts.items()})


def _rows(value: Iterable[Row], definition: "Definition") -> tuple[Row, ...]:  # noqa: UP037
    if isinstance(value, set | frozenset) or not isinstance(value, Iterable):
        raise InvalidDefinition(f"rows are tried in order, so give them as a list, not as a {type(value).__name__}.")
    return tuple(_without_groups(row, definition) if isinstance(row, Row) else row for row in value)


def _without_groups(row: Row, definition: Definition) -> Row:
    sources: list[str] = []
    for name in row.source:
        sources += [state for state in _states_named(name, definition) if state not in sources]
    return row if tuple(sources) == row.source else evolve(row, source=sources)


def _default_actors(row: Row) -> tuple[Actor, ...]:
    return (Actor.RUNTIME,) if row.on or row.timed else (Actor.CALLER, Actor.AGENT)


@frozen
class Row:
    """On `trigger`, go from any `source` to `dest` (`None` stays) if all `guards` pass and none in `unless` does."""

    trigger: str = field(converter=name_of)
    source: tuple[str, ...] = field(converter=names_of)
    dest: str | None = field(default=None, converter=_optional_name)
    guards: tuple[str, ...] = field(default=(), converter=names_of, kw_only=True)
    unless: tuple[str, ...] = field(default=(), converter=names_of, kw_only=True)
    on: tuple[str, ...] = field(default=(), converter=_texts, kw_only=True)
    """The row fires when one of these tools is known to have succeeded. Its guards read `facts.result`."""
    after: float | None = field(default=None, kw_only=True)
    """The row fires once the phase has lasted this many seconds."""
    after_turns: int | None = field(default=None, kw_only=True)
    """The row fires before the next model call, once the phase has had this many."""
    by: tuple[Actor, ...] = field(default=Factory(_default_actors, takes_self=True), converter=_actors, kw_only=True)
    """Who may fire it. By default that is the caller and the agent, but neither if the row fires by itself."""
    description: str = field(default="", kw_only=True)
    """When the row applies. For `by="model"`, the model reads this."""
    path: Literal["normal", "stop"] | None = field(default=None, kw_only=True)
    """How diagrams draw the row: the normal path bold, a stop dashed."""

    @property
    def timed(self) -> bool:
        return self.after is not None or self.after_turns is not None

    def is_due(self, turns: int, seconds: float) -> bool:
        """Whether a phase that has lasted so long has reached one of this row's limits."""
        return turns >= (self.after_turns or inf) or seconds >= (self.after or inf)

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
    states: tuple[str, ...] = field(converter=names_of)
    initial: str = field(converter=name_of)
    final: tuple[str, ...] = field(default=(), converter=names_of)
    groups: Mapping[str, tuple[str, ...]] = field(factory=dict, converter=name_lists, hash=False)
    """Named sets of states. One given as a row's source, or as a key below, is replaced by its states."""
    rows: tuple[Row, ...] = field(converter=_with_groups(_rows))  # type: ignore[misc]
    guards: Mapping[str, Guard] = field(default=(), converter=_guards, hash=False)
    """By name, or a list of functions, which go by their own names."""
    tools: Mapping[str, tuple[str, ...]] = field(factory=dict, converter=_with_groups(_tools), hash=False)  # type: ignore[misc]
    """The tools that each phase allows, or `"*"` for all."""
    writes: tuple[str, ...] = field(default=(), converter=_texts)
    """Which of the tools write, for diagrams and proofs. If it is given, a run holds each tool to it."""
    instructions: Mapping[str, str] = field(factory=dict, converter=_with_groups(_instructions), hash=False)  # type: ignore[misc]
    """What the model is told in each phase."""
    lasts: Literal["run", "conversation"] = "run"
    """With `"conversation"`, a run begins in the phase where the conversation's last one left off."""

    def __attrs_post_init__(self) -> None:
        validate(self)

    @staticmethod
    def from_transitions(
        machine: transitions.Machine,
        *,
        name: str | None = None,
        final: Names | None = None,
        ignore_callbacks: bool = False,
        **fields: Any,
    ) -> Definition:
        """The table of a `transitions.Machine`. Unless `final` is given, states with no way out are ends too.

        A definition runs no callbacks, so a machine that has some is refused unless `ignore_callbacks` is set.
        `fields` are those of a definition that such a machine lacks: `tools`, `writes`, `instructions` and `lasts`.
        """
        return imported(machine, name=name, final=final, ignore_callbacks=ignore_callbacks, **fields)

    @cached_property
    def triggers(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(row.trigger for row in self.rows))

    def rows_for(self, state: str, trigger: str) -> list[Row]:
        """The rows that `trigger` may take from `state`, in the order in which they are tried."""
        return self._index.get((state, trigger), [])

    def state_named(self, name: str) -> str:
        """The name as `states` has it, which is equal to the enum member that it was given as."""
        return self.states[self.states.index(name)]

    def timed_rows(self, state: str) -> list[Row]:
        return [row for row in self.rows if row.timed and state in row.source]

    def rows_from(self, state: str) -> list[Row]:
        return [row for row in self.rows if state in row.source]

    def rows_on(self, state: str, tool: str) -> list[Row]:
        """The rows that a success of `tool` may take from `state`, in the order in which they are tried."""
        return [row for row in self.rows if tool in row.on and state in row.source]

    def allows(self, state: str, tool: str, *, write: bool) -> bool:
        """Whether a tool may be called in a phase. Without `tools` all may, and in an unlisted end only reads."""
        if (listed := self.tools.get(state)) is None:
            return not (self.tools and write)
        return tool in listed or ALL_TOOLS in listed

    def may_come_to_allow(self, state: str, write: str) -> bool:
        """Whether this phase, or one that rows lead to from it, allows the write."""
        return any(self.allows(phase, write, write=True) for phase in reachable(self, state))

    @cached_property
    def firing_tools(self) -> frozenset[str]:
        return frozenset(tool for row in self.rows for tool in row.on)

    @cached_property
    def model_triggers(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(str(row.trigger) for row in self.rows if Actor.MODEL in row.by))

    @cached_property
    def tool_names(self) -> tuple[str, ...]:
        """Each tool that the table names."""
        lists = (*self.tools.values(), *(row.on for row in self.rows), self.writes)
        return tuple(dict.fromkeys(tool for tools in lists for tool in tools if tool != ALL_TOOLS))

    @cached_property
    def compiled(self) -> dict[type, Any]:
        """The engine's tables, by class of machine. They are kept here so that they are collected with it."""
        return {}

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
        return notebook_display(self)
