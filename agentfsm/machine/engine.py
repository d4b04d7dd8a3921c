"""Executes a definition with `transitions`. Every state change in agentfsm is made here.

One `transitions.Machine` serves all instances of a definition. It takes no lock: whoever shares an instance between
threads serialises the calls.
"""

from __future__ import annotations

from typing import Any

import transitions
from transitions.core import Transition

from agentfsm.machine.definition import Actor, Definition, Name, Row, name_of


class TransitionRefused(Exception):
    """No row was taken, and nothing has changed. `guards` names the guards that refused, if any did."""

    def __init__(self, message: str, guards: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.guards = guards


class Edge(Transition):
    """A row, from one of its sources. Rows have no callbacks, so this leaves out the library's dispatch of them."""

    def __init__(self, *args: Any, row: Row, table: Table, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.row = row
        self.row_id = row.id
        self.table = table
        self.target = row.dest
        self.tests: list[tuple[Any, bool]] = [(condition.func, condition.target) for condition in self.conditions]

    def execute(self, model: Any, facts: Any) -> bool:  # type: ignore[override]
        for guard, wanted in self.tests:
            if (not guard(facts)) is wanted:
                return False
        if self.target is not None:
            self.table.set_state(self.target, model)
        return True


class _Event(transitions.Event):
    def trigger(self, model: Any, facts: Any) -> Any:
        edges: Any = self.transitions.get(model.state, ())
        for edge in edges:
            if edge.execute(model, facts):
                return edge
        return None


class Table(transitions.Machine):
    """A definition, compiled."""

    event_cls = _Event
    transition_cls = Edge

    def __init__(self, definition: Definition) -> None:
        super().__init__(model=None, states=list(definition.states), initial=None, auto_transitions=False)
        self.definition = definition
        for row in definition.rows:
            conditions: Any = [definition.guards[name] for name in row.guards]
            unless: Any = [definition.guards[name] for name in row.unless]
            # One source at a time, since the library reads a state named "*" or "=" as a wildcard.
            event = self.events.setdefault(row.trigger, self._create_event(row.trigger, self))
            for source in row.source:
                event.add_transition(Edge(source, row.dest or source, conditions, unless, row=row, table=self))

    @staticmethod
    def of(definition: Definition) -> Table:
        # Kept on the definition, as `cached_property` would, so that the two are collected together.
        table: Table | None = vars(definition).get("_table")
        return table or vars(definition).setdefault("_table", Table(definition))

    def set_state(self, state: Any, model: Any = None) -> None:
        model.state = state


class Machine:
    """One instance of a definition, driven synchronously."""

    __slots__ = ("_events", "definition", "state")

    def __init__(self, definition: Definition, state: Name | None = None) -> None:
        self.definition = definition
        self._events = Table.of(definition).events
        self.state = definition.initial if state is None else name_of(state)
        if state is not None and self.state not in definition.states:
            raise ValueError(f"Machine {definition.name!r} has no state {state!r}. It has {list(definition.states)}.")

    def fire(self, trigger: Name, facts: Any = None, *, by: Actor | str | None = None) -> Row:
        """Take the first row whose guards pass on `facts` (by default this machine), or raise `TransitionRefused`.

        With `by`, the row must also be one that this actor may fire.
        """
        trigger = name_of(trigger)
        facts = self if facts is None else facts
        rows = self.definition.rows_for(self.state, trigger)
        refusal = f"{trigger!r} is refused in state {self.state!r}"
        if not rows:
            possible = [name for name in self.definition.triggers if self.definition.rows_for(self.state, name)]
            raise TransitionRefused(f"{refusal}: no row has it. Rows from here have {possible or 'no trigger'}.")
        if by is not None and any(by not in row.by for row in rows):
            # An actor with no row here is refused whatever the guards say, now or a moment later.
            fallback = None if any(by in row.by for row in rows) else rows[0]
            chosen = next((row for row in rows if not self._objections(row, facts)), fallback)
            if chosen is not None and by not in chosen.by:
                raise TransitionRefused(f"{refusal}: it is fired by the {' or '.join(chosen.by)}, not by the {by}.")
        if edge := self.attempt(trigger, facts):
            return edge.row
        guards = tuple(dict.fromkeys(guard for row in rows for guard in self._objections(row, facts)[:1]))
        raise TransitionRefused(f"{refusal} by the guard {' and '.join(map(repr, guards))}.", guards)

    def attempt(self, trigger: str, facts: Any = None) -> Edge | None:
        """Like `fire`, but a refusal is `None`."""
        return self._events[trigger].trigger(self, self if facts is None else facts)  # type: ignore[return-value]

    def edge(self, source: str, row: Row) -> Edge:
        edges: Any = self._events[row.trigger].transitions[source]
        return next(edge for edge in edges if edge.row is row)  # type: ignore[no-any-return]

    def _objections(self, row: Row, facts: Any) -> list[str]:
        guards = self.definition.guards
        failed = [name for name in row.guards if not guards[name](facts)]
        return failed + [f"not {name}" for name in row.unless if guards[name](facts)]

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.definition.name!r} in {self.state!r}>"
