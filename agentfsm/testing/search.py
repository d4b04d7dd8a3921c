"""A breadth-first search of every reachable configuration, so that the first path to a violation is a shortest one."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from attrs import frozen

from agentfsm.machine.definition import Definition
from agentfsm.machine.text import printable
from agentfsm.machine.validation import spread

RowKey = tuple[str, str, str]
"""The name of a machine, a source state, and the id of a row."""


def row_keys(definition: Definition) -> list[RowKey]:
    return [(definition.name, source, row.id) for row in definition.rows for source in row.source]


class Move(NamedTuple):
    label: str
    to: Hashable
    rows: Sequence[RowKey] = ()
    broken: Sequence[str] = ()


class Space(Protocol):
    """What there is to search."""

    @property
    def definitions(self) -> Sequence[Definition]: ...

    @property
    def scope(self) -> str:
        """What was tried, in words."""

    @property
    def invariants(self) -> Sequence[str]: ...

    def starts(self) -> Iterable[Move]: ...

    def moves(self, configuration: Any) -> Iterable[Move]: ...

    def state(self, configuration: Any) -> str: ...


@frozen
class Problem:
    message: str
    path: tuple[str, ...] = ()
    """The fewest moves that lead to it."""

    def __str__(self) -> str:
        return "\n".join(map(printable, [self.message, *(f"  {n}. {move}" for n, move in enumerate(self.path, 1))]))


@frozen(kw_only=True)
class Report:
    """What `check` searched, and what it found."""

    name: str
    scope: str
    configurations: int
    complete: bool
    """False if the search stopped at its bound."""
    invariants: tuple[str, ...]
    problems: tuple[Problem, ...]

    def __str__(self) -> str:
        extent = "all" if self.complete else "only the first"
        lines = [f"{self.name}: searched {extent} {self.configurations:,} configurations, {self.scope}."]
        if not self.complete:
            lines.append("The bound was reached, so this is no proof, and rows never taken are not listed.")
        if not self.problems:
            lines.append("No dead end. Every row can be taken." if self.complete else "No dead end so far.")
            lines += [f"Holds: {invariant}" for invariant in self.invariants]
        return "\n".join([*map(printable, lines), *map(str, self.problems)])


class _Search:
    def __init__(self, space: Space, bound: int) -> None:
        self.space = space
        self.bound = bound
        self.complete = True
        self.came_from: dict[Hashable, tuple[Hashable, str]] = {}
        self.queue: list[Hashable] = []
        self.onward: dict[Hashable, set[Hashable]] = defaultdict(set)
        self.cut_short: set[Hashable] = set()
        self.taken: set[RowKey] = set()
        self.broken: dict[str, Problem] = {}

    def explore(self) -> None:
        self.follow(None, self.space.starts())
        for configuration in self.queue:
            self.follow(configuration, self.space.moves(configuration))

    def follow(self, source: Hashable, moves: Iterable[Move]) -> None:
        for label, to, rows, broken in moves:
            self.taken.update(rows)
            if broken:
                self.cut_short.add(source)
                for invariant in broken:
                    if invariant not in self.broken:
                        self.broken[invariant] = Problem(f"Broken: {invariant}", self.path(source, label))
            elif to in self.came_from:
                self.onward[source].add(to)
            elif len(self.queue) < self.bound:
                self.onward[source].add(to)
                self.came_from[to] = source, label
                self.queue.append(to)
            else:
                self.cut_short.add(source)
                self.complete = False

    def path(self, configuration: Hashable, last: str = "") -> tuple[str, ...]:
        labels = [last]
        while configuration is not None:
            configuration, label = self.came_from[configuration]
            labels.append(label)
        return tuple(filter(None, reversed(labels)))

    def dead_ends(self) -> list[Problem]:
        state, final = self.space.state, set(self.space.definitions[0].final)
        if final:
            exits = [configuration for configuration in self.queue if state(configuration) in final]
        else:  # A machine with no end cycles for ever, so each state only needs a way out.
            exits = [here for here in self.queue if any(state(to) != state(here) for to in self.onward[here])]
        backward: dict[Hashable, list[Hashable]] = defaultdict(list)
        for source, targets in self.onward.items():
            for to in targets:
                backward[to].append(source)
        fine = {*exits, *self.cut_short}
        # What only leads into a dead end is stuck too. The second pass leaves the places where the machine ends up.
        stuck = [here for here in _not_leading_to_earlier([*fine, *self.queue], backward) if here not in fine]
        first = {state(here): here for here in _not_leading_to_earlier(reversed(stuck), backward)}
        goal = "reach an end" if final else "leave"
        return [Problem(f"Dead end: {name!r} can't {goal}.", self.path(at)) for name, at in reversed(first.items())]

    def rows_never_taken(self) -> list[Problem]:
        rows = (key for definition in self.space.definitions for key in row_keys(definition))
        return [Problem("Never taken: {}: {}: {}".format(*key)) for key in rows if key not in self.taken]


def _not_leading_to_earlier(nodes: Iterable[Hashable], backward: dict[Hashable, list[Hashable]]) -> Iterator[Hashable]:
    covered: set[Hashable] = set()
    for node in nodes:
        if node not in covered:
            yield node
            spread(covered, [node], backward)


def search(space: Space, bound: int) -> Report:
    """It goes no further than a broken invariant, and then says nothing of the rows that may lie beyond."""
    found = _Search(space, bound)
    found.explore()
    problems = [*found.broken.values(), *found.dead_ends()]
    if found.complete and not found.broken:
        problems += found.rows_never_taken()
    return Report(
        name=" and ".join(definition.name for definition in space.definitions),
        scope=space.scope,
        configurations=len(found.queue),
        complete=found.complete,
        invariants=tuple(space.invariants),
        problems=tuple(problems),
    )
