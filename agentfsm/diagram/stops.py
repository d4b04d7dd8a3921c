"""The run's stops, drawn around a user's phases. Where each one ends is found by running the run machine."""

from __future__ import annotations

from agentfsm.diagram.picture import Arrow, Box, Line, Picture, node_of
from agentfsm.machine.run import ENDS, RUN, RunMachine


def _end_of(*triggers: str, unknown: int = 0) -> str:
    run = RunMachine()
    run.unknown = unknown
    for trigger in (*triggers, "drained", "quiesced", "settle"):
        run.attempt(trigger)
    return run.state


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
    stops = [row.trigger for row in RUN.rows if row.path == "stop" and RUN.initial in row.source]
    leads_to = {trigger: _end_of(trigger) for trigger in ("finish", *stops)}
    picture.root = Box(root.id, "", [*root.members, lookup, success, *ends.values(), doubt], [phases, stopped])
    picture.arrows += [
        Arrow(phases, success, "normal", [Line(trigger) for trigger, end in leads_to.items() if end not in ends]),
        Arrow(phases, stopped, "stop", [Line(trigger, dest=end) for trigger, end in leads_to.items() if end in ends]),
        Arrow(phases, doubt, "stop", [Line("any of these", "[effects_unknown]")]),
        Arrow(phases, lookup, None, [Line("uncertain_effect")]),
        Arrow(lookup, phases, None, [Line("reconciled")]),
        Arrow(lookup, doubt, "stop", [Line("escalate")]),
    ]
    picture.remarks.append("Outside the blue box is the run, without draining, stopping, closing and resume.")
