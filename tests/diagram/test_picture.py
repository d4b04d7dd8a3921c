"""Bundled arrows expand to exactly the table."""

import re
from collections import defaultdict

import pygraphviz
import pytest

from agentfsm import RUN, STEP, diagram
from agentfsm.diagram.formats import picture_of
from agentfsm.diagram.picture import MOST_ARROWS, Box, states_in
from tests.diagram.machines import DRIVEN, SUPPORT, generated

LINE = re.compile(r"(↻ )?(\w+)(?: \[(.*)\]([¹²³⁴⁵⁶⁷⁸]?))?(?: → (\w+))?(?: by [a-z ]+?)?(?: \(not from (.*)\))?")


def read_back(picture):
    """The table, as someone would read it who has only the picture's text and its legend."""
    found = defaultdict(list)
    holders = [(arrow.tail, arrow.head, arrow.lines) for arrow in picture.arrows]
    holders += [(holder, None, holder.lines) for holder in (*picture.root.members, *picture.root.descendants())]
    for tail, head, lines in holders:
        for line in lines:
            stays, trigger, guard, turn, dest, excepted = LINE.fullmatch(line.text).groups("")
            assert stays or dest or not isinstance(head, Box)
            for source in {node.name for node in states_in(tail)} - set(excepted.split(", ")):
                order = 99 if guard == "else" else "¹²³⁴⁵⁶⁷⁸".find(turn)
                conditions = "" if guard == "else" else guard
                found[source, trigger].append((order, conditions, source if stays else dest or head.name))
    return {cell: [row[1:] for row in sorted(rows)] for cell, rows in found.items()}


def table_of(definition):
    table = defaultdict(list)
    for row in definition.rows:
        for source in row.source:
            table[source, row.trigger].append((", ".join(row.conditions), row.dest or source))
    return table


@pytest.mark.parametrize("definition", [RUN, STEP, SUPPORT], ids=repr)
def test_the_picture_reads_back_as_the_table(definition):
    assert read_back(picture_of(definition, stops=False)) == table_of(definition)


def test_generated_pictures_read_back_as_their_tables():
    for seed in range(500):
        definition = generated(seed)
        assert read_back(picture_of(definition, stops=False)) == table_of(definition), seed


def test_a_large_machine_keeps_every_row_and_draws_only_a_tree():
    definition = generated(1, size=200, extra=900)
    picture = picture_of(definition, stops=False)
    assert read_back(picture) == table_of(definition)
    assert len(picture.arrows) == 199 > MOST_ARROWS
    assert diagram.to_svg(definition).count('class="node state"') == 200 + 9


def test_dot_puts_each_state_in_its_boxes_and_points_each_arrow_the_right_way():
    for definition in (RUN, STEP, *map(generated, range(60))):
        picture = picture_of(definition, stops=False)
        graph = pygraphviz.AGraph(string=diagram.to_dot(definition, stops=False))
        states = {node.id for node in picture.root.members}
        pending = [(graph, picture.root)]
        for cluster, box in pending:
            assert states & set(cluster) == {node.id for node in box.members}
            pending += [(cluster.get_subgraph(f"cluster_{inner.id}"), inner) for inner in box.boxes]
        for number, arrow in enumerate(picture.arrows):
            label = f"{graph.name}-label{number}"
            (above,), (below,) = graph.in_edges(label), graph.out_edges(label)
            ends = [above.attr["ltail"] or above[0], below.attr["lhead"] or below[1]]
            upward = "none" if above.attr["arrowtail"] == "dot" else above.attr["dir"]
            step = {("none", "forward"): 1, ("back", "none"): -1}[upward, below.attr["dir"]]
            assert [end.removeprefix("cluster_") for end in ends[::step]] == [arrow.tail.id, arrow.head.id]
            assert all(line.trigger in graph.get_node(label).attr["label"] for line in arrow.lines)


def test_the_run_is_bundled():
    arrows = {(a.tail.name, a.head.name, a.path): [line.text for line in a.lines] for a in picture_of(RUN).arrows}
    assert arrows["live", "stopping", "stop"] == ["cancel by caller or agent", "deadline", "fail", "owner_lost"]
    assert arrows["live", "draining", "stop"] == [
        *("stop by caller or agent", "pause by caller or agent or runtime", "max_turns", "budget")
    ]
    assert len(arrows) < sum(len(row.source) for row in RUN.rows) / 3


def test_phases_are_drawn_inside_the_stops():
    leaving = {
        a.head.name: {line.text for line in a.lines} for a in picture_of(SUPPORT).arrows if a.tail.name == "support"
    }
    assert leaving == {
        "completed": {"finish", "stop"},
        "stopped, effects known": {
            *("cancel → cancelled", "deadline → timed_out", "max_turns → max_turns"),
            *("budget → over_budget", "fail → failed", "owner_lost → failed", "pause → paused"),
        },
        "effect_uncertain": {"any of these [effects_unknown]"},
        "reconciling": {"uncertain_effect"},
    }


def test_a_picture_says_what_fires_each_row_and_what_each_phase_allows():
    picture = picture_of(DRIVEN, stops=False)
    assert [line.text for line in picture.lines] == [
        *("verified on find_user", "give_up after 4 turns or after 90 s", "ask"),
        *("refunded on refund", "escalate by model"),
    ]
    assert "Unless it says otherwise, a row is fired by the caller or agent." in picture.legend
    assert [node.details for node in picture_of(SUPPORT, stops=False).root.members] == [
        ("reads: find_order",),
        ("tools: none",),
        ("reads: find_order", "writes: refund"),
        ("reads only",),
    ]


def ways(picture):
    return {(a.tail.name, line.trigger, a.head.name) for a in picture.arrows for line in a.lines}


def test_the_runs_overview_leads_from_each_stop_to_its_end():
    assert ways(picture_of(RUN, overview=True)) >= {
        ("working", "cancel", "cancelled"),
        ("working", "deadline", "timed_out"),
        ("working", "max_turns", "max_turns"),
        ("working", "uncertain_effect", "reconciling"),
        ("reconciling", "escalate", "effect_uncertain"),
    }


def test_an_overview_has_each_move_that_leaves_a_group():
    for definition in (DRIVEN, STEP, *map(generated, range(200))):
        overview = picture_of(definition, stops=False, overview=True)
        groups = [node.name for node in overview.root.members if node.name in definition.groups]
        shown = {state: group for group in groups for state in definition.groups[group]}
        moves = {
            (shown.get(source, source), row.trigger, shown.get(row.dest, row.dest))
            for row in definition.rows
            for source in row.source
            if row.dest
        }
        assert ways(overview) == {move for move in moves if move[0] != move[2]}
        assert groups or not definition.groups


def test_a_mark_on_part_of_a_bundle_names_its_states():
    marks = {("ready", "cancel -> stopping"): diagram.Mark("never taken")}
    assert "cancel by caller or agent (from ready)" in diagram.to_mermaid(RUN, marks=marks)
    assert "purple: never taken" in diagram.to_dot(RUN, marks=marks)
    assert "never taken from `ready`" in diagram.to_markdown(RUN, marks=marks)


def test_a_mark_on_no_row_is_refused():
    with pytest.raises(ValueError, match=r"no row \('ready', 'cancel'\)"):
        diagram.to_dot(RUN, marks={("ready", "cancel"): diagram.Mark("never taken")})
