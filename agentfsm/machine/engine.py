"""Executes a definition with `transitions`. Every state change in agentfsm is made here.

One `transitions.Machine` serves all instances of a definition. It takes no lock: whoever shares an instance between
threads serialises the calls.
"""

import operator
from collections.abc import Callable, Iterable, Mapping
from enum import StrEnum
from typing import Any, ClassVar

import transitions
from transitions.core import EventData, State, Transition

from agentfsm.machine.definition import Actor, Definition, Guard, Name, Row, name_of
from agentfsm.machine.facts import as_facts

Action = Callable[[Any], None]


class TransitionRefused(Exception):
    """No row was taken, and nothing has changed. `guards` names the guards that refused, if any did."""

    def __init__(self, message: str, guards: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.guards = guards


class Edge(Transition):
    """A row, from one of its sources. The library's own `execute` tests its guards and takes it."""

    def __init__(self, source: str, row: Row, table: Table, guards: Mapping[str, Any], action: Action | None) -> None:
        conditions: Any = [guards[name] for name in row.guards]
        super().__init__(table.members[source], row.dest or source, conditions, [guards[name] for name in row.unless])
        self.row = row
        self.row_id = row.id
        self.table = table
        self._target = table.members[row.dest or source]
        on_enter: Any = () if row.dest is None else table.get_state(row.dest).on_enter
        self._actions: tuple[Action, ...] = (*([] if action is None else [action]), *on_enter)

    def _change_state(self, event_data: Any) -> None:
        # The library would look the state up three times, and run exit callbacks, which no state has.
        machine = event_data.model
        machine.state = self._target
        machine.last_trigger = self.row.trigger
        for action in self._actions:
            action(machine)


class _Event(transitions.Event):
    def _trigger(self, event_data: Any) -> Any:
        # This leaves out the machine-wide callback lists, which are empty, and returns the row that was taken.
        for edge in self.transitions.get(event_data.model.state, ()):
            if edge.execute(event_data):
                return edge
        return None


class Table(transitions.Machine):
    """A definition, compiled for one class of machine."""

    event_cls = _Event

    def __init__(self, definition: Definition, cls: type[Machine]) -> None:
        states = [State(name, on_enter=cls.entry_actions.get(name)) for name in definition.states]
        super().__init__(model=None, states=states, initial=None, auto_transitions=False)
        self.definition = definition
        self.members = {name: name if cls.state_type is None else cls.state_type(name) for name in definition.states}
        guards = {name: guard if cls.state_type else _exact(guard) for name, guard in definition.guards.items()}
        self.events_of: dict[Actor | None, dict[str, Any]] = {None: self.events} | {actor: {} for actor in Actor}
        """By actor, the events that it has a row for."""
        for row in definition.rows:
            # One source at a time, since the library reads a state named "*" or "=" as a wildcard.
            event = self.events.setdefault(row.trigger, self._create_event(row.trigger, self))
            for source in row.source:
                event.add_transition(Edge(source, row, self, guards, cls.trigger_actions.get(row.trigger)))
            for actor in row.by:
                self.events_of[actor][row.trigger] = event

    # The library calls these for each row. Here there is never a queue or a callback, and no guard is given by name.
    before_state_change = after_state_change = ()  # type: ignore[assignment]
    _process: Any = operator.call

    def callbacks(self, funcs: Any, event_data: Any) -> None:
        pass

    def resolve_callable(self, func: Any, event_data: Any) -> Any:  # type: ignore[override]
        return func


def _exact(guard: Guard) -> Guard:
    """`transitions` compares a guard's value with `True`, and a user's guard may return any truthy value."""
    return lambda facts: bool(guard(facts))


class Machine:
    """One instance of a definition, driven synchronously."""

    __slots__ = ("_table", "last_trigger", "state")

    state_type: ClassVar[type[StrEnum] | None] = None
    """A built-in machine's states are members of this enum."""
    trigger_actions: ClassVar[Mapping[str, Action]] = {}
    """By trigger: a method that keeps the machine's facts when one of that trigger's rows is taken."""
    entry_actions: ClassVar[Mapping[str, Action]] = {}
    """By state: a method that is called after that, when a row leads there. It may fire the next trigger."""

    def __init__(self, definition: Definition, state: Name | None = None) -> None:
        tables, cls = definition.compiled, type(self)
        table: Table = tables.get(cls) or tables.setdefault(cls, Table(definition, cls))
        self._table = table
        self.last_trigger: str | None = None
        try:
            self.state: str = table.members[definition.initial if state is None else name_of(state)]
        except KeyError:
            known = list(definition.states)
            raise ValueError(f"Machine {definition.name!r} has no state {state!r}. It has {known}.") from None

    @property
    def definition(self) -> Definition:
        return self._table.definition

    def fire(self, trigger: Name, facts: Any = None, *, by: Actor | str | None = None) -> Row:
        """Take the first row whose guards pass on `facts` (by default this machine), or raise `TransitionRefused`.

        With `by`, the row must also be one that this actor may fire.
        """
        trigger = name_of(trigger)
        facts = self if facts is None else as_facts(facts)
        rows = self.definition.rows_for(self.state, trigger)
        refusal = f"{trigger!r} is refused in state {str(self.state)!r}"
        if not rows:
            possible = [name for name in self.definition.triggers if self.definition.rows_for(self.state, name)]
            raise TransitionRefused(f"{refusal}: no row has it. Rows from here have {possible or 'no trigger'}.")
        if by is not None and any(by not in row.by for row in rows):
            # An actor with no row here is refused whatever the guards say, now or a moment later.
            passing = (row for row in rows if not self._objections(row, facts))
            chosen = next(passing, None) if any(by in row.by for row in rows) else rows[0]
            if chosen is not None and by not in chosen.by:
                raise TransitionRefused(f"{refusal}: it is fired by the {' or '.join(chosen.by)}, not by the {by}.")
        if edge := self.attempt(trigger, facts):
            return edge.row
        guards = tuple(dict.fromkeys(guard for row in rows for guard in self._objections(row, facts)[:1]))
        raise TransitionRefused(f"{refusal} by the guard {' and '.join(map(repr, guards))}.", guards)

    def attempt(self, trigger: str, facts: Any = None, by: Actor | None = None) -> Edge | None:
        """Like `fire`, but a refusal is `None`. With `by`, the trigger must be one that this actor has a row for."""
        event = self._table.events_of[by].get(trigger)
        return None if event is None else event.trigger(self, self if facts is None else facts)

    def take_first(self, rows: Iterable[Row], facts: Any) -> Edge | None:
        """Takes the first of these rows, which start from the current state, whose guards pass."""
        for edge in [self.edge(self.state, row) for row in rows]:
            if edge.execute(EventData(None, None, self._table, self, args=(facts,), kwargs={})):
                return edge
        return None

    def restore(self, state: str) -> None:
        """Goes back to a stored state. This is no transition: the row that led there was taken before."""
        self.state = self._table.members[state]

    def edge(self, source: str, row: Row) -> Edge:
        edges: Any = self._table.events[row.trigger].transitions[source]
        return next(edge for edge in edges if edge.row is row)  # type: ignore[no-any-return]

    def _objections(self, row: Row, facts: Any) -> list[str]:
        guards = self.definition.guards
        failed = [name for name in row.guards if not guards[name](facts)]
        return failed + [f"not {name}" for name in row.unless if guards[name](facts)]

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.definition.name!r} in {str(self.state)!r}>"
