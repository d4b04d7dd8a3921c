"""The run's stops, drawn around a user's phases. Where each one ends is found by running the run machine."""

from collections import defaultdict

from agentfsm.diagram.picture import Arrow, Box, Line, Node, Picture, node_of, wrapped
from agentfsm.machine.run import ENDS, RUN, RunMachine


def _end_of(*triggers: str, unknown: int = 0) -> str:
    run = RunMachine()
    run.set_facts(unknown=unknown)
    for trigger in (*triggers, "drained", "quiesced", "settle"):
        run.attempt(trigger)
    return run.state


def _ways_out() -> dict[str, str]:
    """The end that each way of leaving the run's first state leads to, if no write is in doubt."""
    stops = [row.trigger for row in RUN.rows if row.path == "stop" and RUN.initial in row.source]
    return {trigger: _end_of(trigger) for trigger in ("finish", *stops)}


def run_overview() -> Picture:
    """The run's working states as one, and an arrow straight to where each stop ends it."""
    working = Node(f"{RUN.name}-working", "working", details=wrapped(", ".join(RUN.groups["working"])))
    lookup, doubt = node_of(RUN, "reconciling"), node_of(RUN, _end_of("cancel", unknown=1))
    triggers = defaultdict(list)
    for trigger, end in _ways_out().items():
        triggers[end].append(Line(trigger))
    ends = {end: node_of(RUN, end) for end in triggers}
    success = ends[_end_of("finish")]
    success.tone = "success"
    arrows = [Arrow(working, end, "normal" if end is success else "stop", triggers[end.name]) for end in ends.values()]
    arrows += _reconciliation(working, lookup, doubt)
    root = Box(f"{RUN.name}--box", "", [working, lookup, *ends.values(), doubt])
    remark = f"Whatever stops it, a run with a write in doubt ends in {doubt.name}."
    return Picture(RUN.name, root, working, arrows, [remark])


def _reconciliation(working: Node | Box, lookup: Node, doubt: Node) -> list[Arrow]:
    return [
        Arrow(working, lookup, None, [Line("uncertain_effect")]),
        Arrow(lookup, working, None, [Line("reconciled")]),
        Arrow(lookup, doubt, "stop", [Line("escalate")]),
    ]


def surround(picture: Picture) -> None:
    root = picture.root
    ends = {state: node_of(RUN, state) for state in ENDS}
    success, doubt = ends.pop(_end_of("finish")), ends.pop(_end_of("cancel", unknown=1))
    success.tone = "success"
    lookup = node_of(RUN, "reconciling")
    if picture.name == RUN.name:
        for node in (*ends.values(), success, doubt, lookup):
            node.id += "--outer"
    phases = Box(f"{root.id}-phases", picture.name, root.members, root.boxes)
    stopped = Box(f"{root.id}-stopped", "stopped, effects known", list(ends.values()))
    leads_to = _ways_out()
    picture.root = Box(root.id, "", [*root.members, lookup, success, *ends.values(), doubt], [phases, stopped])
    picture.arrows += [
        Arrow(phases, success, "normal", [Line(trigger) for trigger, end in leads_to.items() if end not in ends]),
        Arrow(phases, stopped, "stop", [Line(trigger, dest=end) for trigger, end in leads_to.items() if end in ends]),
        Arrow(phases, doubt, "stop", [Line("any of these", "[effects_unknown]")]),
        *_reconciliation(phases, lookup, doubt),
    ]
    picture.remarks.append("Outside the blue box is the run, without draining, stopping, closing and resume.")
