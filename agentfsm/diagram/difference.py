"""What changed between two definitions, as Markdown or as one picture of both."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property

from attrs import evolve, frozen

from agentfsm.diagram.export import description
from agentfsm.diagram.markdown import code, destination, document, prose, table
from agentfsm.diagram.moves import Mark, Move, moves_of
from agentfsm.diagram.picture import Picture, compose, node_of
from agentfsm.machine.definition import Definition, Row

_ADDED, _REMOVED = Mark("added", "green", "added"), Mark("removed", "red", "removed")
_CHANGED = Mark("changed", "blue", "changed")


@frozen
class Change:
    """To one row, from one state. `turns` are its places among that state's rows for the trigger, if it moved."""

    source: str
    before: Row | None
    after: Row | None
    turns: tuple[int, int] | None = None

    @property
    def kind(self) -> str:
        return "changed" if self.before and self.after else "added" if self.after else "removed"


@frozen(slots=False)
class Difference:
    """True if the two behave or are described differently. How rows are split or listed makes no difference."""

    old: Definition
    new: Definition

    def __bool__(self) -> bool:
        return bool(self.changes or self._others())

    @cached_property
    def changes(self) -> list[Change]:
        rows = (*self.new.rows, *self.old.rows)
        cells = dict.fromkeys((source, row.trigger) for row in rows for source in row.source)
        return [c for cell in cells for c in _changes(cell[0], self.old.rows_for(*cell), self.new.rows_for(*cell))]

    def _others(self) -> list[list[str]]:
        old, new = _properties(self.old), _properties(self.new)
        return [[key, old.get(key, ""), new.get(key, "")] for key in new | old if old.get(key) != new.get(key)]

    def to_markdown(self) -> str:
        if not self:
            return f"No change to the {code(self.new.name)} machine.\n"
        sources = defaultdict(list)
        for change in self.changes:
            row = change.after or change.before
            assert row is not None
            sources[change.kind, code(row.trigger), _side(change, 0), _side(change, 1)].append(change.source)
        return document(
            f"### Changes to the {code(self.new.name)} machine",
            table(
                ["Row", "From", "Trigger", "Before", "After"],
                ([kind, code(*states), *cells] for (kind, *cells), states in sources.items()),
            ),
            table(["What", "Before", "After"], self._others()),
        )

    def picture(self) -> Picture:
        """The new machine, and in red what only the old one had."""
        marks = {(c.source, c.after.id): _CHANGED if c.before else _ADDED for c in self.changes if c.after}
        gone = {(c.source, c.before.id) for c in self.changes if c.before} - marks.keys()
        moves: list[Move] = moves_of(self.new, marks)
        moves += [evolve(move, mark=_REMOVED) for move in moves_of(self.old) if (move.source, move.row.id) in gone]
        lost = [evolve(node_of(self.old, s), mark=_REMOVED) for s in self.old.states if s not in self.new.states]
        picture = compose(self.new, moves, lost)
        for node in picture.root.members:
            if node.name not in self.old.states:
                node.mark = _ADDED
            elif not node.mark and _about(self.old, node.name) != _about(self.new, node.name):
                node.mark = _CHANGED
        return picture


def _changes(source: str, old: list[Row], new: list[Row]) -> Iterator[Change]:
    """Pairs the rows of one state and trigger by their guards, and what is left by its destination."""
    pairs: dict[int, int] = {}
    for same in (lambda a, b: set(a.conditions) == set(b.conditions), lambda a, b: a.dest == b.dest):
        for now, after in enumerate(new):
            for then, before in enumerate(old):
                if now not in pairs and then not in pairs.values() and same(before, after):
                    pairs[now] = then
    for now, after in enumerate(new):
        if now not in pairs:
            yield Change(source, None, after)
            continue
        then = pairs[now]
        moved = any((other < now) != (its < then) for other, its in pairs.items())
        if moved or _meaning(old[then]) != _meaning(after):
            yield Change(source, old[then], after, (then + 1, now + 1) if moved else None)
    yield from (Change(source, before, None) for then, before in enumerate(old) if then not in pairs.values())


def _meaning(row: Row) -> object:
    return set(row.conditions), row.dest, set(row.by), row.path


def _side(change: Change, side: int) -> str:
    row, other = (change.after, change.before) if side else (change.before, change.after)
    if row is None:
        return ""
    parts = [f"{f'if {code(*row.conditions)} ' if row.conditions else ''}→ {destination(row)}"]
    if other and set(row.by) != set(other.by):
        parts.append(f"fired by {' or '.join(row.by)}")
    if other and row.path != other.path:
        parts.append(f"drawn as {row.path or 'plain'}")
    if change.turns:
        parts.append(f"tried in place {change.turns[side]}")
    return ", ".join(parts)


def _about(definition: Definition, state: str) -> tuple[str, str]:
    roles = ["initial"] * (state == definition.initial) + ["final"] * (state in definition.final)
    tools = code(*sorted(definition.tools[state])) or "none" if state in definition.tools else "all"
    return ", ".join(roles) or "present", tools


def _properties(definition: Definition) -> dict[str, str]:
    found = {"name": code(definition.name)}
    for state in definition.states:
        role, tools = _about(definition, state)
        found[f"state {code(state)}"] = role + (f", tools: {tools}" if state in definition.tools else "")
    found |= {
        f"guard {code(name)}": prose(description(guard)) or "present" for name, guard in definition.guards.items()
    }
    return found | {f"group {code(name)}": code(*sorted(states)) for name, states in definition.groups.items()}
