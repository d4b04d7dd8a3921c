"""A user's machine, with the facts that its guards may meet and the invariants that it must keep."""

from __future__ import annotations

import reprlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from attrs import field, frozen

from agentfsm.diagram.export import description
from agentfsm.machine.definition import Definition, Row
from agentfsm.machine.engine import Machine
from agentfsm.testing.coverage import uncounted
from agentfsm.testing.guards import demands, values_that
from agentfsm.testing.search import Move

Invariant = Callable[..., object]
_brief = reprlib.Repr()
_brief.maxother = _brief.maxstring = 120


def _samples(facts: Iterable[Any]) -> tuple[Any, ...]:
    if not isinstance(facts, Iterable) or isinstance(facts, Mapping | str) or hasattr(facts, "_fields"):
        raise TypeError("facts is a list of the values that guards may be given. Put this one in a list.")
    return tuple(facts)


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
    """Any trigger may be fired with any of these, and the real guards judge. Without them, guards go both ways."""
    update: Callable[[Any, str], Any] | None = field(default=None, kw_only=True)
    """Returns the facts after a trigger was taken. With it, `facts` are only the starting values."""
    invariants: tuple[Invariant, ...] = field(default=(), converter=_invariants, kw_only=True)
    """Functions of a state and the facts that it is reached with, which must always be true."""

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.definition, Definition):
            raise TypeError(f"A {type(self.definition).__name__} can't be checked. Give a Definition.")
        if self.update and not self.facts:
            raise ValueError("update needs facts to start from. Give facts=[...].")


class SpecSpace:
    """A configuration is a state, and the facts if `update` carries them along."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.definition = uncounted(spec.definition)
        self.definitions = [self.definition]
        self.invariants = [_title(test, number) for number, test in enumerate(spec.invariants, 1)]
        self.scope = "with the real guards" if spec.facts else "with each guard both passing and failing"
        self.triggers: dict[str, dict[str, None]] = defaultdict(dict)
        for row in self.definition.rows:
            for source in row.source:
                self.triggers[source][row.trigger] = None

    def state(self, configuration: tuple[str, Any]) -> str:
        return configuration[0]

    def starts(self) -> Iterator[Move]:
        for facts in self.spec.facts or [None]:
            label = f"start with {_brief.repr(facts)}" if self.spec.update else ""
            yield self._arrival(label, self.definition.initial, facts)

    def moves(self, configuration: tuple[str, Any]) -> Iterator[Move]:
        state, carried = configuration
        for trigger in self.triggers[state]:
            if self.spec.facts:
                for facts in [carried] if self.spec.update else self.spec.facts:
                    yield from self._fired(state, trigger, facts)
            else:
                rows = self.definition.rows_for(state, trigger)
                wanted = list(map(demands, rows))
                for place, row in enumerate(rows):
                    if values_that(take=[wanted[place]], skip=wanted[:place]) is not None:
                        yield self._taken(state, row, None)

    def _fired(self, state: str, trigger: str, facts: Any) -> Iterator[Move]:
        try:
            culprit = f"A guard of {trigger!r}"
            edge = Machine(self.definition, state).attempt(trigger, facts)
            culprit = "update"
            after = self.spec.update(facts, trigger) if edge and self.spec.update else facts
        except Exception as error:
            label = f"{state}: {trigger}, with {_brief.repr(facts)}"
            yield Move(label, None, broken=[f"{culprit} raised {error!r}."])
            return
        if edge:
            yield self._taken(state, edge.row, after)

    def _taken(self, source: str, row: Row, facts: Any) -> Move:
        shown = f", {'giving' if self.spec.update else 'with'} {_brief.repr(facts)}" if self.spec.facts else ""
        move = self._arrival(f"{source}: {row.id}{shown}", row.dest or source, facts)
        return move._replace(rows=[(self.definition.name, source, row.id)])

    def _arrival(self, label: str, state: str, facts: Any) -> Move:
        carried = facts if self.spec.update else None
        try:
            hash(carried)
        except TypeError:
            raise TypeError(
                f"With update, facts must be hashable, and {_brief.repr(facts)} is not. Use a NamedTuple."
            ) from None
        return Move(label, (state, carried), broken=list(self._broken(state, facts)))

    def _broken(self, state: str, facts: Any) -> Iterator[str]:
        for title, test in zip(self.invariants, self.spec.invariants, strict=True):
            try:
                if not test(state, facts):
                    yield title
            except Exception as error:
                yield f"{title} (given the state and the facts, it raised {error!r})"
