import attrs
import pytest

from agentfsm import RUN, Definition, Row
from agentfsm.testing import table_tests

ROWS = [
    Row("pay", "triage", "paid", guards="small"),
    Row("pay", "triage", "review"),
    Row("approve", "review", "paid", by="reviewer"),
    Row("note", ["triage", "review"]),
]
REFUNDS = Definition(
    states=["triage", "review", "paid"],
    initial="triage",
    final="paid",
    guards={"small": lambda facts: facts.cents < 100, "flagged": bool},
    rows=ROWS,
)
NOTES = {(("triage", "review"), "note"): None}
ALLOWED = {("triage", "pay", "small"): "paid", ("triage", "pay"): "review", ("review", "approve"): "paid", **NOTES}

test_the_table = table_tests(REFUNDS, ALLOWED)
test_the_agent_with_a_large_refund = table_tests(
    REFUNDS, {("triage", "pay"): "review", **NOTES}, facts={"cents": 100}, by="agent"
)


def failures(definition, allowed, **options):
    test, found = table_tests(definition, allowed, **options), {}
    for case in test.pytestmark[0].args[1]:
        try:
            test(*case)
        except pytest.fail.Exception as failure:
            found[case] = str(failure)
    return found


def test_there_is_a_named_case_for_every_state_and_trigger():
    names = test_the_table.pytestmark[0].kwargs["ids"]
    assert (len(names), names[0], names[-1]) == (9, "triage-pay", "paid-note")


@pytest.mark.parametrize(
    ("rows", "case"),
    [
        ([*ROWS, Row("pay", "review", "paid")], ("review", "pay")),
        ([*ROWS, Row("note", "paid")], ("paid", "note")),
        ([*ROWS, Row("reopen", "paid", "triage", guards=["small", "flagged"])], ("paid", "reopen")),
        ([Row("pay", "triage", "paid", guards="flagged"), *ROWS], ("triage", "pay")),
        ([attrs.evolve(ROWS[0], unless="flagged"), *ROWS[1:]], ("triage", "pay")),
        ([attrs.evolve(ROWS[0], guards=[], unless="small"), *ROWS[1:]], ("triage", "pay")),
        (ROWS[1:], ("triage", "pay")),
        ([*ROWS[:3], Row("note", "triage")], ("review", "note")),
    ],
)
def test_any_change_of_behaviour_fails_its_own_case_only(rows, case):
    assert list(failures(attrs.evolve(REFUNDS, rows=rows), ALLOWED)) == [case]


def test_rows_that_are_written_differently_and_behave_alike_pass():
    rows = [Row("pay", "triage", "review", unless="small"), Row("pay", "triage", "paid"), *ROWS[2:]]
    assert failures(attrs.evolve(REFUNDS, rows=rows), ALLOWED) == {}


def test_a_failure_prints_the_rows_that_differ():
    assert failures(attrs.evolve(REFUNDS, rows=ROWS[1:]), ALLOWED)["triage", "pay"].splitlines() == [
        "'pay' in state 'triage', when small passes",
        "  expected  triage: pay [small] -> paid",
        "  found     triage: pay -> review",
    ]


@pytest.mark.parametrize(
    ("key", "text"),
    [
        (("triag", "pay"), "has no state 'triag'"),
        (("triage", "pya"), "'pya' is refused"),
        (("paid", "pay", "not smal"), "has no guard 'smal'"),
    ],
)
def test_an_expectation_that_names_nothing_in_the_table_fails(key, text):
    assert text in failures(REFUNDS, ALLOWED | {key: "paid"})[key[:2]]


def test_with_facts_the_real_guard_decides():
    allowed = {("triage", "pay"): "review", **NOTES}
    assert list(failures(REFUNDS, allowed, facts={"cents": 0}, by="agent")) == [("triage", "pay")]


def test_each_phases_tools_can_be_pinned():
    table, pinned = (
        attrs.evolve(REFUNDS, tools={"triage": ["find"], "review": ["find"]}),
        {("triage", "review"): "find"},
    )
    assert failures(table, ALLOWED, tools=pinned) == {}
    wider = attrs.evolve(table, tools={"triage": ["find"], "review": ["find", "refund"], "paid": "*"})
    assert failures(wider, ALLOWED, tools=pinned) == {
        ("review", None): "The tools of 'review'\n  expected  ['find']\n  found     ['find', 'refund']",
        ("paid", None): "The tools of 'paid'\n  expected  []\n  found     ['*']",
    }
    assert len(failures(REFUNDS, ALLOWED, tools={})) == len(REFUNDS.states)


def test_a_key_that_is_not_a_pair_is_refused():
    with pytest.raises(TypeError, match=r"Write \(state, trigger\)"):
        table_tests(REFUNDS, {"triage": {"pay": "paid"}})


def test_a_list_in_place_of_the_dict_is_refused():
    with pytest.raises(TypeError, match="a dict from"):
        table_tests(RUN, [("ready", "cancel", "stopping")])
