import pytest
from attrs import evolve

from agentfsm import RUN, Row, diagram
from agentfsm.diagram.difference import Difference
from tests.diagram.machines import SUPPORT, generated, small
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
        ["added", "review", "allow", "", "→ refunding"],
        ["added", "triage, review", "note", "", "→ (stays)"],
        ["removed", "review", "approve", "→ refunding", ""],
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
    assert changes(tools={"triage": ["find_order"]}) == [["state review", "present, tools: none", "present"]]
    assert changes(final=["done", "refunding"]) == [["state refunding", "present", "final"]]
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
    assert states == {"triage": "changed", "review": "removed", "declined": "added"}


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
