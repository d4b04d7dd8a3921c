import json

import pytest
from attrs import evolve

from agentfsm import RUN, Row, diagram
from agentfsm.diagram.difference import Difference
from tests.diagram.machines import DRIVEN, SUPPORT, generated, small
from tests.diagram.test_formats import cells

QUICK, SLOW, APPROVE, REPLY = SUPPORT.rows


def changes(**fields):
    return cells(Difference(SUPPORT, evolve(SUPPORT, **fields)).to_markdown())


def test_how_rows_are_listed_is_no_change():
    rows = [evolve(row, source=source) for row in RUN.rows for source in row.source]
    assert not Difference(RUN, evolve(RUN, rows=sorted(rows, key=lambda row: row.trigger), states=RUN.states[::-1]))
    assert not Difference(RUN, diagram.from_json(diagram.to_json(RUN)))


def test_added_removed_and_changed_rows():
    rows = [
        evolve(QUICK, dest="done"),
        SLOW,
        evolve(APPROVE, trigger="allow"),
        REPLY,
        Row("note", ("triage", "review")),
    ]
    assert changes(rows=rows) == [
        ["changed", "triage", "refund", "if small → refunding", "if small → done"],
        ["added", "review", "allow", "", "→ refunding, fired by caller"],
        ["added", "triage, review", "note", "", "→ (stays)"],
        ["removed", "review", "approve", "→ refunding, fired by caller", ""],
    ]


@pytest.mark.parametrize(
    ("row", "before", "after"),
    [
        (evolve(APPROVE, unless="small"), "→ refunding", "if not small → refunding"),
        (evolve(APPROVE, by="agent"), "→ refunding, fired by caller", "→ refunding, fired by agent"),
        (evolve(APPROVE, path="stop"), "→ refunding, drawn as plain", "→ refunding, drawn as stop"),
    ],
)
def test_a_change_to_any_part_of_a_row(row, before, after):
    assert changes(rows=[QUICK, SLOW, row, REPLY]) == [["changed", "review", "approve", before, after]]


def test_swapping_rival_rows_is_a_change():
    rows = list(RUN.rows)
    first = next(number for number, row in enumerate(rows) if "effects_unknown" in row.guards)
    rows[first : first + 2] = rows[first + 1], rows[first]
    listed = cells(Difference(RUN, evolve(RUN, rows=rows)).to_markdown())
    assert [row[4] for row in listed] == [
        "if by_finish → completed, tried in place 1",
        "if effects_unknown → effect_uncertain, tried in place 2",
    ]


def test_tools_ends_and_guard_descriptions_count():
    assert changes(tools={**SUPPORT.tools, "review": "*"}) == [["state review", "present, tools: none", "present"]]
    assert changes(final=["done", "refunding"]) == [
        ["state refunding", "present, tools: find_order, refund", "final, tools: find_order, refund"]
    ]
    assert changes(guards={"small": lambda facts: small(facts)})[0][0] == "guard small"


def test_the_picture_colours_rows_and_states_of_both():
    rows = [evolve(QUICK, by="agent"), Row("refund", "triage", "declined"), REPLY]
    new = evolve(
        SUPPORT, states=["triage", "refunding", "done", "declined"], final=["done", "declined"], rows=rows, tools={}
    )
    picture = Difference(SUPPORT, new).picture()
    assert {(a.tail.name, a.head.name): a.mark and a.mark.meaning for a in picture.arrows} == {
        ("triage", "refunding"): "changed",
        ("triage", "declined"): "changed",
        ("triage", "review"): "removed",
        ("review", "refunding"): "removed",
        ("refunding", "done"): None,
    }
    states = {node.name: node.mark.meaning for node in picture.root.members if node.mark}
    assert states == dict.fromkeys(["triage", "refunding", "done"], "changed") | {
        "review": "removed",
        "declined": "added",
    }


@pytest.mark.parametrize(
    ("number", "change", "after"),
    [
        (0, {"on": ["find_user", "log_in"]}, "fired on find_user or log_in"),
        (1, {"after_turns": 40}, "fired after 40 turns or after 90 s"),
        (1, {"after": 90.5}, "fired after 4 turns or after 90.5 s"),
        (3, {"by": "agent"}, "fired on refund or by agent"),
        (4, {"description": "At will."}, "described as: At will."),
    ],
)
def test_what_fires_a_row_counts(number, change, after):
    old, rows = evolve(DRIVEN, tools={}), list(DRIVEN.rows)
    rows[number] = evolve(rows[number], **change)
    ((*_, listed),) = cells(Difference(old, evolve(old, rows=rows)).to_markdown())
    assert listed.endswith(after)


@pytest.mark.parametrize(
    "change", [{"lasts": "run"}, {"instructions": {"verify": "Trust them."}}, {"writes": "refund"}]
)
def test_the_rest_of_a_table_counts(change):
    assert len(cells(Difference(DRIVEN, evolve(DRIVEN, **change)).to_markdown())) == 1


def test_the_picture_shows_a_newly_allowed_tool_and_how_a_row_changed():
    def large(facts):
        return facts.cents < 500_000

    rows = [QUICK, SLOW, evolve(APPROVE, by=["caller", "agent"]), REPLY]
    new = evolve(SUPPORT, rows=rows, tools={**SUPPORT.tools, "triage": ["refund"]}, guards={"small": large})
    picture = Difference(SUPPORT, new).picture()
    assert [(mark.color, mark.note) for mark in picture.initial.notes] == [
        ("green", "+ refund"),
        ("red", "- find_order"),
    ]
    assert [note for line in picture.lines for _, note in line.notes] == ["small changed", "was by caller"]
    assert picture.legend[-1].endswith("return facts.cents < 500000")


def test_an_export_of_the_first_release_is_compared_as_far_as_it_can_be():
    export = json.loads(diagram.to_json(SUPPORT)) | {"tools": {"review": []}}
    for key in ("code", "writes", "instructions", "lasts"):
        del export[key]
    new = evolve(SUPPORT, tools=dict.fromkeys(SUPPORT.states, "*") | {"review": []}, writes=[])
    difference = Difference(diagram.from_json(json.dumps(export)), new)
    assert not difference
    assert "no code for `small`, so that was not compared" in difference.to_markdown()


def test_the_changes_turn_any_table_into_any_other():
    def moves(definition):
        return {(source, row.id) for row in definition.rows for source in row.source}

    for seed in range(100):
        old, new = generated(seed), generated(seed + 1)
        difference = Difference(old, new)
        before = {(change.source, change.before.id) for change in difference.changes if change.before}
        after = {(change.source, change.after.id) for change in difference.changes if change.after}
        assert moves(old) - before | after == moves(new)
        assert {node.name for node in difference.picture().root.members} == {*old.states, *new.states}
