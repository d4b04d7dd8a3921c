"""What a diagram shows, whatever draws it.

Invariant: each move of the table is in exactly one line of the picture, so bundling never adds or loses a row.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from textwrap import wrap

from attrs import define, evolve, field, frozen

from agentfsm.diagram.guards import code_digest
from agentfsm.diagram.moves import Mark, Move, usual_actors
from agentfsm.machine.definition import Definition
from agentfsm.machine.text import printable
from agentfsm.machine.validation import ALL_TOOLS

MOST_ARROWS = 60
"""More are unreadable, and Graphviz's time grows much faster than their number."""
_LONGEST_NAME = 500


@frozen
class Line:
    """One row, as an arrow or a state lists it."""

    trigger: str
    guard: str = ""
    dest: str | None = None
    """Where it leads, if no arrow head says so."""
    loops: bool = False
    excepted: tuple[str, ...] = ()
    """The states of the arrow's box that don't have the row."""
    marks: tuple[tuple[Mark, tuple[str, ...]], ...] = ()
    """Each with the source states that it is on, unless it is on all."""
    cause: str = ""

    @property
    def text(self) -> str:
        parts = ["↻" if self.loops else "", self.trigger, self.guard, f"→ {self.dest}" if self.dest else "", self.cause]
        return " ".join(filter(None, [*parts, f"(not from {', '.join(self.excepted)})" if self.excepted else ""]))

    @property
    def notes(self) -> list[tuple[Mark, str]]:
        return [
            (mark, " ".join(filter(None, [mark.note, f"from {', '.join(sources)}" if sources else ""])))
            for mark, sources in self.marks
        ]


@define(eq=False)
class Node:
    id: str
    name: str
    final: bool = False
    tone: str = "plain"
    """A key of `style.FILL`."""
    details: tuple[str, ...] = ()
    lines: list[Line] = field(factory=list)
    mark: Mark | None = None
    notes: list[Mark] = field(factory=list)
    """Each one's note is a line in the state, in its colour."""


@define(eq=False)
class Box:
    id: str
    name: str
    members: list[Node]
    """All the states inside, at any depth."""
    boxes: list[Box] = field(factory=list)
    lines: list[Line] = field(factory=list)

    @property
    def nodes(self) -> list[Node]:
        """The states that are in no inner box."""
        inner = {node for box in self.boxes for node in box.members}
        return [node for node in self.members if node not in inner]

    @property
    def ends_only(self) -> bool:
        return all(node.final for node in self.members)

    def descendants(self) -> Iterator[Box]:
        for box in self.boxes:
            yield box
            yield from box.descendants()


@define(eq=False)
class Arrow:
    tail: Node | Box
    head: Node | Box
    path: str | None
    lines: list[Line]

    @property
    def mark(self) -> Mark | None:
        return next((mark for line in self.lines for mark, _ in line.marks), None)


@define
class Picture:
    name: str
    root: Box
    """Its members are in reading order: an arrow to an earlier one goes back."""
    initial: Node
    arrows: list[Arrow]
    remarks: list[str] = field(factory=list)
    code_digest: str = ""
    """Of the guards. Each format carries it unseen, so that a committed file goes stale when a guard changes."""

    @property
    def lines(self) -> list[Line]:
        holders: list[Arrow | Node | Box] = [*self.arrows, *self.root.members, *self.root.descendants()]
        return [line for holder in holders for line in holder.lines]

    @property
    def marks(self) -> list[Mark]:
        marks = [mark for line in self.lines for mark, _ in line.marks]
        marks += [node.mark for node in self.root.members if node.mark]
        return list(dict.fromkeys(Mark(mark.meaning, mark.color) for mark in marks))

    @property
    def legend(self) -> list[str]:
        """Only what this picture uses."""
        paths, lines = {arrow.path for arrow in self.arrows}, self.lines
        signs = {
            "bold: normal path": "normal" in paths,
            "dashed: stop": "stop" in paths,
            "double border: end": any(node.final for node in self.root.members),
            "[guard]": any(line.guard for line in lines),
            "¹ ²: order of trying": any(line.guard.endswith("²") for line in lines),
            "↻: stays": any(line.loops for line in lines),
        }
        boxed = any(isinstance(arrow.tail, Box) for arrow in self.arrows)
        rule = "An arrow from a box applies to every state inside it." if boxed else ""
        return list(filter(None, [" · ".join(sign for sign, used in signs.items() if used), rule, *self.remarks]))


def states_in(end: Node | Box) -> list[Node]:
    return end.members if isinstance(end, Box) else [end]


def slug(text: str) -> str:
    """Different texts get different slugs, which hold only letters, digits, `_` and `-`."""
    return re.sub(r"[^A-Za-z0-9_]", lambda match: f"--{ord(match[0]):x}-", text)


def state_id(definition: Definition, state: str) -> str:
    """The id of a state's element in the SVG, such as `run-calling_model`."""
    return f"{slug(definition.name)}-{slug(state)}"


def node_of(definition: Definition, state: str) -> Node:
    final = state in definition.final
    tone = "uncertain" if state in ("effect_uncertain", "reconciling") else "end" if final else "plain"
    return Node(state_id(definition, state), state, final, tone, wrapped(*tools_in_words(definition, state)))


def wrapped(*texts: str) -> tuple[str, ...]:
    return tuple(line for text in texts for line in wrap(printable(text), 40, break_long_words=False))


def tools_in_words(definition: Definition, state: str) -> list[str]:
    """What a phase allows, with reads and writes apart if the table tells which are which."""
    if (tools := definition.tools.get(state)) is None:
        return ["reads only"] if definition.tools else []
    if ALL_TOOLS in tools or not tools or not definition.writes:
        return [f"tools: {'all' if ALL_TOOLS in tools else ', '.join(tools) or 'none'}"]
    writes = [tool for tool in tools if tool in definition.writes]
    kinds = {"reads": [tool for tool in tools if tool not in writes], "writes": writes}
    return [f"{kind}: {', '.join(names)}" for kind, names in kinds.items() if names]


def compose(definition: Definition, moves: Sequence[Move], extra: Iterable[Node] = ()) -> Picture:
    """`extra` has the states that `moves` name and the definition lacks, as a diff's do."""
    for name in (definition.name, *definition.states, *definition.triggers, *definition.guards, *definition.groups):
        if len(name) > _LONGEST_NAME:
            raise ValueError(f"The name {name[:30]!r}... is too long to draw. Keep it to {_LONGEST_NAME} characters.")
    nodes = {node.name: node for node in (*(node_of(definition, state) for state in definition.states), *extra)}
    for move in moves:
        if move.row.path == "normal" and move.row.dest and nodes[move.row.dest].final:
            nodes[move.row.dest].tone = "success"
    bundles: dict[object, list[Move]] = defaultdict(list)
    for move in moves:
        if move.row.dest in (None, move.source):
            nodes[move.source].lines.append(_line([move], loops=True))
        else:
            bundles[move.row.trigger, move.guard, move.cause, move.row.dest, move.row.path].append(move)

    order = _reading_order(definition.initial, nodes, [move for bundle in bundles.values() for move in bundle])
    root = Box(f"{slug(definition.name)}--box", "", order)
    picture = Picture(definition.name, root, nodes[definition.initial], [], code_digest=code_digest(definition))
    if not all(move.cause for move in moves):
        picture.remarks.append(
            f"Unless it says otherwise, a row is fired by the {' or '.join(usual_actors(definition))}."
        )
    if definition.lasts == "conversation":
        picture.remarks.append("The phase carries over from one run of a conversation to the next.")
    for name, states in definition.groups.items():
        _enclose(root, name, set(states))
    for bundle in sorted(bundles.values(), key=len, reverse=True):
        if len(bundle) > 2 and not _box_for(bundle, root):
            _enclose(root, "", {move.source for move in bundle})
    picture.arrows = _merged(arrow for bundle in bundles.values() for arrow in _arrows(bundle, root, nodes))
    for box in root.descendants():
        if box.ends_only:
            picture.arrows = _merged(_gathered(picture.arrows, box))
    if len(picture.arrows) > MOST_ARROWS:
        _keep_ways_in(picture, bundles.values(), nodes)
    return picture


def _reading_order(initial: str, nodes: dict[str, Node], moves: list[Move]) -> list[Node]:
    """Reverse postorder, in which only the moves that close a cycle go back. Ends come last."""
    place = {name: number for number, name in enumerate(nodes)}
    onward = defaultdict(list)
    for move in sorted(moves, key=lambda move: place[str(move.row.dest)]):
        onward[move.source].append(str(move.row.dest))
    seen, finished = {initial}, []
    stack = [(initial, iter([*onward[initial], *nodes]))]
    while stack:
        dest = next((dest for dest in stack[-1][1] if dest not in seen), None)
        if dest is None:
            finished.append(nodes[stack.pop()[0]])
        else:
            seen.add(dest)
            stack.append((dest, iter([] if nodes[dest].final else onward[dest])))
    finished.reverse()
    return sorted(finished, key=lambda node: place[node.name] + 1 if node.final else 0)


def _names(box: Box) -> set[str]:
    return {node.name for node in box.members}


def _enclose(root: Box, name: str, states: set[str]) -> None:
    """Adds a box, unless it would cut through another."""
    parent = root
    while outer := next((box for box in parent.boxes if states <= _names(box)), None):
        parent = outer
    inner = [box for box in parent.boxes if states & _names(box)]
    if states and all(_names(box) < states for box in inner):
        members = [node for node in parent.members if node.name in states]
        box = Box(f"{root.id}{len(list(root.descendants()))}", name, members, inner)
        parent.boxes = [*(other for other in parent.boxes if other not in inner), box]


def _box_for(bundle: list[Move], root: Box) -> Box | None:
    """The box whose one arrow stands for most of these moves. It may hold one state in four, two at most, besides."""
    sources, best, most = {move.source for move in bundle}, None, 1
    for box in root.descendants() if len(bundle) > 1 else ():
        names = _names(box)
        covered, spare = len(names & sources), len(names - sources)
        if covered > most and spare <= min(2, covered // 3) and bundle[0].row.dest not in names:
            best, most = box, covered
    return best


def _arrows(bundle: list[Move], root: Box, nodes: dict[str, Node]) -> Iterator[Arrow]:
    row = bundle[0].row
    head = nodes[str(row.dest)]
    while box := _box_for(bundle, root):
        names, sources = _names(box), {move.source for move in bundle}
        excepted = tuple(node.name for node in box.members if node.name not in sources)
        yield Arrow(box, head, row.path, [_line([move for move in bundle if move.source in names], excepted=excepted)])
        bundle = [move for move in bundle if move.source not in names]
    for move in bundle:
        yield Arrow(nodes[move.source], head, row.path, [_line([move])])


def _line(moves: list[Move], *, dest: str | None = None, loops: bool = False, excepted: tuple[str, ...] = ()) -> Line:
    marked = defaultdict(list)
    for move in moves:
        if move.mark:
            marked[move.mark].append(move.source)
    marks = tuple((mark, () if len(sources) == len(moves) else tuple(sources)) for mark, sources in marked.items())
    return Line(moves[0].row.trigger, moves[0].guard, dest, loops, excepted, marks, moves[0].cause)


def _merged(arrows: Iterable[Arrow]) -> list[Arrow]:
    merged: dict[object, Arrow] = {}
    for arrow in arrows:
        key = arrow.tail, arrow.head, arrow.path
        merged.setdefault(key, Arrow(*key, [])).lines.extend(arrow.lines)
    return list(merged.values())


def _gathered(arrows: list[Arrow], ends: Box) -> Iterator[Arrow]:
    """A fan of arrows into a box of ends becomes one, and the box lists its ways back, which would span the page."""
    inside = set(ends.members)
    fans = Counter((a.tail, a.path) for a in arrows if a.head in inside and inside.isdisjoint(states_in(a.tail)))
    for arrow in arrows:
        lines = [evolve(line, dest=line.dest or arrow.head.name) for line in arrow.lines]
        if arrow.tail is ends:
            ends.lines += lines
        elif arrow.head in inside and fans[arrow.tail, arrow.path] > 2:
            yield Arrow(arrow.tail, ends, arrow.path, lines)
        else:
            yield arrow


def _keep_ways_in(picture: Picture, bundles: Iterable[list[Move]], nodes: dict[str, Node]) -> None:
    """Draws a shortest way into each state, a tree that is laid out at once, and lists other rows in their states."""
    onward = defaultdict(list)
    for bundle in bundles:
        for move in bundle:
            onward[move.source].append(move)
    picture.root.boxes, picture.arrows = [], []
    picture.remarks.append("Arrows show one shortest way into each state. Each state lists its other rows.")
    depth = {picture.initial.name: 0}
    queue = [picture.initial.name]
    for source in queue:
        for move in onward.pop(source, ()):
            dest = str(move.row.dest)
            if dest in depth:
                nodes[source].lines.append(_line([move], dest=dest))
            else:
                depth[dest] = len(queue)
                queue.append(dest)
                picture.arrows.append(Arrow(nodes[source], nodes[dest], move.row.path, [_line([move])]))
    for source, moves in onward.items():
        nodes[source].lines.extend(_line([move], dest=move.row.dest) for move in moves)
    picture.root.members.sort(key=lambda node: depth.get(node.name, len(queue)))
