"""A user's machine, with the facts that its guards may meet and the invariants that it must keep."""

import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from attrs import field, frozen

from agentfsm.diagram.guards import description
from agentfsm.machine.definition import Actor, Definition, Row, name_lists
from agentfsm.machine.engine import Machine
from agentfsm.machine.facts import as_facts
from agentfsm.testing.claims import Claims, History, may_write
from agentfsm.testing.coverage import uncounted
from agentfsm.testing.guards import demands, values_that
from agentfsm.testing.search import Move

Invariant = Callable[..., object]
_brief = reprlib.Repr()
_brief.maxother = _brief.maxstring = 120


def _samples(facts: Iterable[Any]) -> tuple[Any, ...]:
    if not isinstance(facts, Iterable) or isinstance(facts, Mapping | str) or hasattr(facts, "_fields"):
        raise TypeError("facts is a list of the values that guards may be given. Put this one in a list.")
    return tuple(map(as_facts, facts))


def _invariants(invariants: Iterable[Invariant]) -> tuple[Invariant, ...]:
    return tuple(invariants) if isinstance(invariants, Iterable) else (invariants,)


def _title(invariant: Invariant, number: int) -> str:
    name = getattr(invariant, "__name__", "<lambda>")
    return description(invariant) or (f"invariant {number}" if name == "<lambda>" else name)


@frozen(eq=False)
class Spec:
    """What `check` should assume of a definition, and what it should prove."""

    definition: Definition
    facts: tuple[Any, ...] = field(default=(), converter=_samples, kw_only=True)
    """Any trigger may be fired with any of these dicts or objects. Without them, each guard goes both ways."""
    update: Callable[[Any, str], Any] | None = field(default=None, kw_only=True)
    """Returns the facts after a trigger was taken. With it, `facts` are only the starting values."""
    invariants: tuple[Invariant, ...] = field(default=(), converter=_invariants, kw_only=True)
    """Functions of a state and the facts that it is reached with, which must always be true."""
    requires: Mapping[str, tuple[str, ...]] = field(factory=dict, converter=name_lists, kw_only=True)
    """For a tool, the triggers or phases that every path must have passed before it allows that tool."""
    at_most: Mapping[str, int] = field(factory=dict, converter=dict, kw_only=True)
    """For a write, the most times that any path may let it succeed."""

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.definition, Definition):
            raise TypeError(f"A {type(self.definition).__name__} can't be checked. Give a Definition.")
        if self.update and not self.facts:
            raise ValueError("update needs facts to start from. Give facts=[...].")
        Claims(self.definition, self.requires, self.at_most)  # Refuses a name that the table doesn't have.


def _possible(rows: list[Row]) -> Iterator[Row | None]:
    """Each of these rivals that some guard values would choose, and `None` if some would choose none."""
    wanted = list(map(demands, rows))
    for place, row in enumerate([*rows, None]):
        if values_that(take=wanted[place : place + 1], skip=wanted[:place]) is not None:
            yield row


class _Configuration(NamedTuple):
    state: str
    facts: Any
    """`None`, unless `update` carries them along."""
    history: History


class SpecSpace:
    """From each configuration, any trigger may be fired, and any tool that the phase allows may succeed."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.definition = uncounted(spec.definition)
        self.definitions = [self.definition]
        self.claims = Claims(spec.definition, spec.requires, spec.at_most)
        self.titles = [_title(test, number) for number, test in enumerate(spec.invariants, 1)]
        self.invariants = [*self.titles, *self.claims.titles]
        self.scope = "with the real guards" if spec.facts else "with each guard both passing and failing"
        if self.claims.tools and not self.definition.writes:
            self.scope += f", and with {' and '.join(self.claims.tools)} taken to write"
        self.rows = {state: self.definition.rows_from(state) for state in self.definition.states}

    def state(self, configuration: _Configuration) -> str:
        return configuration.state

    def starts(self) -> Iterator[Move]:
        initial = self.definition.initial
        for facts in self.spec.facts or [None]:
            label = f"start with {_brief.repr(facts)}" if self.spec.update else ""
            yield self._arrival(label, initial, facts, self.claims.after_passing({initial}, History()))

    def moves(self, here: _Configuration) -> Iterator[Move]:
        state, rows = here.state, self.rows[here.state]
        for trigger in dict.fromkeys(row.trigger for row in rows if not row.on or row.by != (Actor.RUNTIME,)):
            yield from self._tries(here, self.definition.rows_for(state, trigger), trigger)
        for tool in dict.fromkeys([*(tool for row in rows for tool in row.on), *self.claims.tools]):
            if not self.definition.allows(state, tool, write=may_write(self.definition, tool)):
                continue
            if broken := list(self.claims.broken_by(tool, here.history)):
                yield Move(f"{state}: {tool} is allowed", None, broken=broken)
            else:
                called = here._replace(history=self.claims.after_call(tool, here.history))
                yield from self._tries(called, self.definition.rows_on(state, tool), f"{tool} succeeds", stays=True)

    def _tries(self, here: _Configuration, rows: list[Row], event: str, *, stays: bool = False) -> Iterator[Move]:
        """Each way in which rival rows can decide. With `stays`, the event is a move even if it takes none of them."""
        for facts in [here.facts] if self.spec.update else self.spec.facts or [None]:
            culprit = f"A guard of {event!r}"
            try:
                taken = [self._judged(here.state, rows, facts)] if self.spec.facts else list(_possible(rows))
                culprit = "update"
                if taken[0] and self.spec.update:
                    facts = as_facts(self.spec.update(facts, taken[0].trigger))
            except Exception as error:
                label = f"{here.state}: {event}, with {_brief.repr(facts)}"
                yield Move(label, None, broken=[f"{culprit} raised {error!r}."])
                continue
            for row in taken:
                if row:
                    yield self._taken(here, row, facts, f"{event}: " if stays else "")
                elif stays:
                    yield Move(f"{here.state}: {event}", here)

    def _judged(self, state: str, rows: list[Row], facts: Any) -> Row | None:
        edge = Machine(self.definition, state).take_first(rows, facts)
        return None if edge is None else edge.row

    def _taken(self, here: _Configuration, row: Row, facts: Any, cause: str) -> Move:
        shown = f", {'giving' if self.spec.update else 'with'} {_brief.repr(facts)}" if self.spec.facts else ""
        dest = row.dest or here.state
        history = self.claims.after_passing({row.trigger, dest}, here.history)
        move = self._arrival(f"{here.state}: {cause}{row.id}{shown}", dest, facts, history)
        return move._replace(rows=[(self.definition.name, here.state, row.id)])

    def _arrival(self, label: str, state: str, facts: Any, history: History) -> Move:
        carried = facts if self.spec.update else None
        try:
            hash(carried)
        except TypeError:
            raise TypeError(
                f"With update, facts must be hashable, and {_brief.repr(facts)} is not. Use tuples for its lists."
            ) from None
        return Move(label, _Configuration(state, carried, history), broken=list(self._broken(state, facts)))

    def _broken(self, state: str, facts: Any) -> Iterator[str]:
        for title, test in zip(self.titles, self.spec.invariants, strict=True):
            try:
                if not test(state, facts):
                    yield title
            except Exception as error:
                yield f"{title} (given the state and the facts, it raised {error!r})"
