"""What changed between two definitions, as Markdown or as one picture of both."""

from collections import defaultdict
from collections.abc import Iterator
from difflib import SequenceMatcher
from functools import cached_property
from textwrap import shorten

from attrs import evolve, frozen

from agentfsm.diagram.guards import code_of, description
from agentfsm.diagram.markdown import code, destination, document, listing, prose, table
from agentfsm.diagram.moves import Mark, Move, cause_of, moves_of
from agentfsm.diagram.picture import Picture, compose, node_of, tools_in_words, wrapped
from agentfsm.machine.definition import Actor, Definition, Row
from agentfsm.machine.validation import ALL_TOOLS

Lines = tuple[str, ...]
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
        others = [[key, old.get(key, ""), new.get(key, "")] for key in new | old if old.get(key) != new.get(key)]
        return others + [[f"code of {code(name)}", *map(listing, sides)] for name, sides in self._edits.items()]

    @cached_property
    def _code(self) -> dict[str, tuple[Lines | None, Lines | None]]:
        old, new = self.old.guards, self.new.guards
        return {name: (code_of(old[name]), code_of(new[name])) for name in new if name in old}

    @cached_property
    def _edits(self) -> dict[str, tuple[Lines, Lines]]:
        """For each guard whose code has changed, the lines that it lost and those that it gained."""
        return {name: _edit(old, new) for name, (old, new) in self._code.items() if old and new and old != new}

    def to_markdown(self) -> str:
        unread = [name for name, sides in self._code.items() if None in sides]
        caveat = f"An export has no code for {code(*unread)}, so that was not compared." if unread else ""
        if not self:
            return document(f"No change to the {code(self.new.name)} machine.", caveat)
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
            caveat,
        )

    def picture(self) -> Picture:
        """The new machine, and in red what only the old one had."""
        marks = {
            (source, row.id): evolve(_CHANGED, note=f"{' and '.join(edited)} changed")
            for row in self.new.rows
            for source in row.source
            if (edited := [name for name in (*row.guards, *row.unless) if name in self._edits])
        }
        marks |= {(c.source, c.after.id): _mark(c) for c in self.changes if c.after}
        gone = {(c.source, c.before.id) for c in self.changes if c.before} - marks.keys()
        moves: list[Move] = moves_of(self.new, marks)
        moves += [evolve(move, mark=_REMOVED) for move in moves_of(self.old) if (move.source, move.row.id) in gone]
        lost = [evolve(node_of(self.old, s), mark=_REMOVED) for s in self.old.states if s not in self.new.states]
        picture = compose(self.new, moves, lost)
        for node in picture.root.members:
            if node.name not in self.old.states:
                node.mark = _ADDED
            elif not node.mark and _about(self.old, node.name) != _about(self.new, node.name):
                node.mark, node.notes = _CHANGED, list(_news(self.old, self.new, node.name))
        for name, (lost_lines, gained_lines) in self._edits.items():
            before, after = ("; ".join(map(str.strip, lines)) or "(nothing)" for lines in (lost_lines, gained_lines))
            picture.remarks += [shorten(f"{name} had: {before}", 100), shorten(f"{name} has: {after}", 100)]
        return picture


def _edit(old: Lines, new: Lines) -> tuple[Lines, Lines]:
    spans = [span for tag, *span in SequenceMatcher(None, old, new).get_opcodes() if tag != "equal"]
    return sum((old[a:b] for a, b, _, _ in spans), ()), sum((new[a:b] for _, _, a, b in spans), ())


def _mark(change: Change) -> Mark:
    """For the row as it is now. Its note says what it was, but for a former destination, which has its own arrow."""
    before, after = change.before, change.after
    if before is None or after is None:
        return _ADDED
    was = [f"[{', '.join(before.conditions) or 'no guard'}]"] * (set(before.conditions) != set(after.conditions))
    was += [cause_of(before)] * (cause_of(before) != cause_of(after))
    was += [f"tried in place {change.turns[0]}"] if change.turns else []
    return evolve(_CHANGED, note=f"was {' '.join(was)}") if was else _CHANGED


def _news(old: Definition, new: Definition, state: str) -> Iterator[Mark]:
    """What a phase now allows that it did not, and the reverse."""
    if state in old.tools and state in new.tools and (ALL_TOOLS,) not in (old.tools[state], new.tools[state]):
        yield from (evolve(_ADDED, note=f"+ {tool}") for tool in new.tools[state] if tool not in old.tools[state])
        yield from (evolve(_REMOVED, note=f"- {tool}") for tool in old.tools[state] if tool not in new.tools[state])
    elif _tools(old, state) != _tools(new, state):
        was = "; ".join(tools_in_words(old, state)) or "tools: all"
        yield from (evolve(_CHANGED, note=line) for line in wrapped(f"was {was}"))
    if old.instructions.get(state) != new.instructions.get(state):
        yield evolve(_CHANGED, note="instructions changed")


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
    return set(row.conditions), row.dest, cause_of(evolve(row, on=sorted(row.on))), row.path, row.description


def _side(change: Change, side: int) -> str:
    row, other = (change.after, change.before) if side else (change.before, change.after)
    if row is None:
        return ""
    parts = [f"{f'if {code(*row.conditions)} ' if row.conditions else ''}→ {destination(row)}"]
    if other and cause_of(row) != cause_of(other):
        parts.append(f"fired {prose(cause_of(row))}")
    if not other and (cause := cause_of(row, (Actor.CALLER, Actor.AGENT))):
        parts.append(f"fired {prose(cause)}")
    if row.description and (not other or row.description != other.description):
        parts.append(f"described as: {prose(row.description)}")
    if other and row.path != other.path:
        parts.append(f"drawn as {row.path or 'plain'}")
    if change.turns:
        parts.append(f"tried in place {change.turns[side]}")
    return ", ".join(parts)


def _tools(definition: Definition, state: str) -> str:
    if (tools := definition.tools.get(state)) is None:
        return "reads only" if definition.tools else "all"
    return "all" if ALL_TOOLS in tools else code(*sorted(tools)) or "none"


def _about(definition: Definition, state: str) -> tuple[str, str, str | None]:
    roles = ["initial"] * (state == definition.initial) + ["final"] * (state in definition.final)
    return ", ".join(roles) or "present", _tools(definition, state), definition.instructions.get(state)


def _properties(definition: Definition) -> dict[str, str]:
    found = {"name": code(definition.name), "lasts": definition.lasts, "writes": code(*sorted(definition.writes))}
    for state in definition.states:
        role, tools, instructions = _about(definition, state)
        found[f"state {code(state)}"] = role if tools == "all" else f"{role}, tools: {tools}"
        if instructions:
            found[f"instructions of {code(state)}"] = prose(instructions)
    found |= {
        f"guard {code(name)}": prose(description(guard)) or "present" for name, guard in definition.guards.items()
    }
    return found | {f"group {code(name)}": code(*sorted(states)) for name, states in definition.groups.items()}
