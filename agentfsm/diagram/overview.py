"""A machine at a glance: each outermost group is one state, and guards and the rows that stay are left out."""

from collections import defaultdict

from attrs import evolve

from agentfsm.diagram.picture import Arrow, Box, Line, Node, Picture, states_in, wrapped


def collapsed(picture: Picture) -> Picture:
    """A group has each row that any of its states has, so this shows what may happen and not from where."""
    shown = {node: evolve(node, lines=[]) for node in picture.root.members}
    for box in _outermost_groups(picture.root):
        names = wrapped(", ".join(node.name for node in box.members))
        group = Node(box.id, box.name, box.ends_only, "end" if box.ends_only else "plain", names)
        shown |= dict.fromkeys(box.members, group)
    by_name = {node.name: stand_in for node, stand_in in shown.items()}
    triggers: dict[tuple[Node, Node, str | None], dict[str, None]] = defaultdict(dict)
    holders: list[Node | Box] = [*picture.root.members, *picture.root.descendants()]
    listed = [Arrow(holder, holder, None, holder.lines) for holder in holders]
    for arrow in (*picture.arrows, *listed):
        for line in arrow.lines:
            head = by_name[line.dest] if line.dest else shown[states_in(arrow.head)[0]]
            for source in states_in(arrow.tail):
                if shown[source] is not head and source.name not in line.excepted:
                    triggers[shown[source], head, arrow.path][line.trigger] = None
    arrows = [Arrow(*ends, [Line(trigger) for trigger in names]) for ends, names in triggers.items()]
    root = Box(picture.root.id, "", list(dict.fromkeys(shown.values())))
    return Picture(picture.name, root, shown[picture.initial], arrows)


def _outermost_groups(box: Box) -> list[Box]:
    return [group for inner in box.boxes for group in ([inner] if inner.name else _outermost_groups(inner))]
