import itertools
from typing import NamedTuple

import attrs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from agentfsm import RUN, STEP, Definition, Row, diagram
from agentfsm.cli import app
from agentfsm.testing import CheckFailed, Spec, check, contract
from agentfsm.testing.guards import values_that
from agentfsm.testing.search import search


def refunds(*extra):
    return Definition(
        states=["triage", "review", "paying", "done"],
        initial="triage",
        final="done",
        guards={"small": lambda order: order.cents < 100},
        rows=[
            Row("pay", "triage", "paying", guards="small"),
            Row("pay", "triage", "review", unless="small"),
            Row("approve", "review", "paying"),
            Row("paid", "paying", "done"),
            *extra,
        ],
    )


class Order(NamedTuple):
    cents: int
    payments: int = 0


def count_payments(order, trigger):
    return order._replace(payments=order.payments + (trigger in ("paid", "again")))


def paid_once(state, order):
    """An order is paid at most once."""
    return order.payments <= 1


def problems(target):
    with pytest.raises(CheckFailed) as failure:
        check(target)
    return failure.value.report.problems


def test_a_sound_machine_passes():
    report = check(Spec(refunds(), facts=[Order(5), Order(500)], update=count_payments, invariants=[paid_once]))
    assert (report.complete, report.configurations) == (True, 7)
    assert "Holds: An order is paid at most once." in str(report)


def test_a_row_that_earlier_rows_cover_between_them_is_never_taken():
    (problem,) = problems(refunds(Row("pay", "triage", "done")))
    assert problem.message == "Never taken: phases: triage: pay -> done"


def test_the_real_guards_judge_the_given_facts():
    found = problems(Spec(refunds(), facts=[Order(5)]))
    assert [problem.message.split(": ")[2] for problem in found] == ["triage", "review"]


def test_a_broken_invariant_comes_with_a_shortest_path():
    spec = Spec(
        refunds(Row("again", "paying", "triage")),
        facts=[Order(500), Order(5)],
        update=count_payments,
        invariants=[paid_once],
    )
    (problem,) = problems(spec)
    assert problem.message == "Broken: An order is paid at most once."
    assert [move.split(",")[0] for move in problem.path] == [
        "start with Order(cents=5",
        "triage: pay [small] -> paying",
        "paying: again -> triage",
        "triage: pay [small] -> paying",
        "paying: paid -> done",
    ]


@pytest.mark.parametrize("final", [["done"], []])
def test_a_guard_that_can_never_pass_makes_a_dead_end(final):
    rows = [Row("open", "new", "stuck"), Row("close", "stuck", "done", guards="never"), Row("reopen", "done", "new")]
    stuck = Definition(states=["new", "stuck", "done"], initial="new", final=final, rows=rows, guards={"never": bool})
    dead_ends = [problem for problem in problems(Spec(stuck, facts=[0])) if "Dead end" in problem.message]
    assert [("'stuck'" in end.message, end.path) for end in dead_ends] == [(True, ("new: open -> stuck, with 0",))]


def test_a_guard_that_raises_is_a_problem():
    assert "raised AttributeError" in problems(Spec(refunds(), facts=[{}]))[0].message


def test_an_invariant_or_update_that_raises_is_a_problem_with_its_path():
    (problem,) = problems(Spec(refunds(), invariants=lambda state, facts: state != "paying" or facts.cents))
    assert problem.message.startswith("Broken: invariant 1 (given the state and the facts, it raised AttributeError")
    assert problem.path[-1].endswith("-> paying")
    (problem,) = problems(Spec(refunds(), facts=[Order(5)], update=lambda facts, trigger: 1 / 0))
    assert ("update raised ZeroDivisionError" in problem.message, len(problem.path)) == (True, 2)


def test_a_search_that_reaches_its_bound_says_so():
    spec = Spec(refunds(Row("again", "paying", "triage")), facts=[Order(5)], update=count_payments)
    report = check(spec, bound=50)
    assert (report.complete, report.configurations) == (False, 50)
    assert "no proof" in str(report)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"facts": {"cents": 5}}, "Put this one in a list"),
        ({"facts": Order(5)}, "Put this one in a list"),
        ({"update": count_payments}, "update needs facts"),
        ({"facts": [{"lines": []}], "update": count_payments}, "must be hashable"),
    ],
)
def test_a_bad_spec_is_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        check(Spec(refunds(), **options))


def support(*extra, refunded=(), **tools):
    return Definition(
        states=["verify", "serve", "paid", "human"],
        initial="verify",
        final=["paid", "human"],
        tools={"verify": ["find_user"], "serve": ["find_order", "refund"], **tools},
        guards={"found": lambda facts: facts.result is not None},
        rows=[
            Row("verified", "verify", "serve", on="find_user", guards="found"),
            Row("give_up", "verify", "human", after_turns=4),
            Row("refunded", "serve", "paid", on="refund", guards=refunded),
            Row("escalate", "serve", "human", by="model"),
            *extra,
        ],
    )


VERIFIED, REFUNDED = "verify: find_user succeeds: verified [found] -> serve", "serve: refund succeeds: refunded -> paid"


@pytest.mark.parametrize("facts", [[], [{"result": None}, {"result": "ada"}]])
def test_claims_about_tools_are_proved(facts):
    report = check(Spec(support(), facts=facts, requires={"refund": ["verified", "serve"]}, at_most={"refund": 1}))
    assert str(report).splitlines()[2:] == [
        "Holds: refund is allowed only after verified.",
        "Holds: refund is allowed only after serve.",
        "Holds: refund is allowed at most once.",
    ]


@pytest.mark.parametrize(
    ("table", "path"),
    [
        (support(Row("skip", "verify", "serve")), ("verify: skip -> serve", "serve: refund is allowed")),
        (support(verify="*"), ("verify: refund is allowed",)),
        (attrs.evolve(support(), writes="find_user"), ("verify: give_up -> human", "human: refund is allowed")),
    ],
)
def test_a_tool_that_is_allowed_too_early_comes_with_a_shortest_path(table, path):
    (problem,) = problems(Spec(table, requires={"refund": "verified"}))
    assert (problem.message, problem.path) == ("Broken: refund is allowed only after verified.", path)


@pytest.mark.parametrize(
    ("table", "path"),
    [
        (support(Row("more", "paid", "serve")), (REFUNDED, "paid: more -> serve", "serve: refund is allowed")),
        (support(paid=["refund"]), (REFUNDED, "paid: refund is allowed")),
        (support(refunded="found"), ("serve: refund succeeds", "serve: refund is allowed")),
    ],
)
def test_a_write_that_is_allowed_too_often_comes_with_a_shortest_path(table, path):
    (problem,) = problems(Spec(table, at_most={"refund": 1}))
    assert (problem.message, problem.path) == ("Broken: refund is allowed at most once.", (VERIFIED, *path))


def test_rows_on_one_tool_are_rivals_whatever_their_triggers():
    rows = [Row("unknown", "verify", "human", on="find_user", unless="found"), Row("odd", "verify", on="find_user")]
    assert [problem.message for problem in problems(support(*rows))] == ["Never taken: phases: verify: odd -> (stays)"]


@pytest.mark.parametrize(
    ("claims", "message"),
    [
        ({"requires": {"refnd": "verified"}}, "no tool 'refnd'. Did you mean 'refund'"),
        ({"at_most": {"refnd": 1}}, "no tool 'refnd'"),
        ({"requires": {"refund": "verifed"}}, "no trigger or phase 'verifed'. Did you mean 'verified'"),
        ({"at_most": {"refund": "1"}}, "Give a whole number"),
        ({"at_most": {"find_order": 1}}, "it is not in writes"),
    ],
)
def test_a_claim_that_would_prove_nothing_is_refused(claims, message):
    with pytest.raises(ValueError, match=message):
        Spec(attrs.evolve(support(), writes="refund"), **claims)


def test_a_dict_of_facts_is_read_as_attributes_and_can_be_carried_along():
    def count(facts, trigger):
        return {**facts, "items": facts.items + (trigger == "again")}

    table = refunds(Row("again", "paying", "triage"))
    spec = Spec(table, facts=[{"cents": 5, "items": 0}], update=count, invariants=lambda _, facts: facts["items"] < 2)
    assert problems(spec)[0].path[-1] == "paying: again -> triage, giving {'cents': 5, 'items': 2}"


DEMANDS = st.lists(st.dictionaries(st.sampled_from("abcd"), st.booleans(), max_size=3), max_size=5)


@settings(derandomize=True, deadline=None, database=None)
@given(take=DEMANDS, skip=DEMANDS)
def test_guard_values_are_found_exactly_when_trying_them_all_finds_some(take, skip):
    def fits(values):
        met = [wanted.items() <= values.items() for wanted in (*take[:2], *skip)]
        return met == [True] * len(take[:2]) + [False] * len(skip)

    every = [dict(zip("abcd", values, strict=True)) for values in itertools.product((False, True), repeat=4)]
    found = values_that(take=take[:2], skip=skip)
    assert (found is not None) == any(map(fits, every))
    assert found is None or all(fits(values | found) for values in every)


def test_our_own_tables_keep_the_contract():
    report = check(RUN)
    assert (report.name, report.complete, len(report.invariants)) == ("run and step", True, 7)


def with_row(definition, row):
    return attrs.evolve(definition, rows=[row, *definition.rows])


def with_guard(definition, **guards):
    return attrs.evolve(definition, guards={**definition.guards, **guards})


def without(definition, trigger, source):
    def remaining(row):
        return attrs.evolve(row, source=[state for state in row.source if (row.trigger, state) != (trigger, source)])

    return attrs.evolve(definition, rows=map(remaining, definition.rows))


SABOTAGE = {
    "a tool starts while draining": (contract.NO_START, 2, with_row(RUN, Row("start_tool", "draining"))),
    "the guard ignores the clock": (contract.NO_START, 1, with_guard(RUN, may_start=lambda run: True)),
    "a pending step ignores its run": (contract.NO_START, 2, with_guard(STEP, run_allows=lambda step: True)),
    "the turns are not counted": (contract.TURNS, 1, with_guard(RUN, turns_left=lambda run: True)),
    "the closing call repeats": (contract.CLOSING, 4, with_guard(RUN, closing_call_left=lambda run: True)),
    "a second hard stop wins": (contract.FIRST_REASON, 2, with_row(RUN, Row("deadline", "stopping"))),
    "a cancel after the return wins": (contract.FIRST_REASON, 2, with_row(RUN, Row("cancel", "closing"))),
    "a graceful stop blocks a cancel": (contract.FIRST_REASON, 2, without(RUN, "cancel", "draining")),
    "an uncertain write is hidden": (contract.HONEST_RUN, 6, with_guard(RUN, effects_unknown=lambda run: False)),
    "a cancelled run completes": (contract.HONEST_RUN, 3, with_guard(RUN, by_finish=lambda run: True)),
    "a write that raises has failed": (contract.HONEST_STEP, 3, with_guard(STEP, sent=lambda step: False)),
    "the run closes on an open step": (contract.NOTHING_LOST, 3, with_guard(RUN, idle=lambda run: True)),
    "a step's end has no row": (contract.NOTHING_LOST, 3, without(RUN, "step_ended", "draining")),
}


@pytest.mark.parametrize("fault", SABOTAGE)
def test_each_break_of_the_contract_is_caught_by_a_shortest_path(fault):
    invariant, length, broken = SABOTAGE[fault]
    report = search(contract.Contract(**{broken.name: broken}, steps=1), 10_000)
    assert {problem.message: len(problem.path) for problem in report.problems}[f"Broken: {invariant}"] == length


def test_a_run_that_can_never_settle_is_a_dead_end():
    report = search(contract.Contract(with_guard(RUN, by_cancel=lambda run: False), steps=1), 10_000)
    assert report.problems[0].message == "Dead end: 'stopping' can't reach an end."
    assert report.problems[0].path == ("cancel (run ready: cancel -> stopping)",)


MODULE = """
from agentfsm import Definition, Row
from agentfsm.testing import Spec

FLOW = Definition(states=["a", "b\\x1b[2J"], initial="a", final="b\\x1b[2J", rows=[Row("go", "a", "b\\x1b[2J")])
STRICT = Spec(FLOW, invariants=[lambda state, facts: state == "a"])
NUMBER = 3
"""


@pytest.mark.parametrize(
    ("target", "status", "text"),
    [
        ("flow.py:FLOW", 0, "searched all 2 configurations"),
        ("flow.py:STRICT", 1, "1. a: go -> b\\x1b[2J"),
        ("flow.py:NUMBER", 2, "Give a Definition"),
        ("FLOW.PY:STRICT", 1, "Broken: invariant 1"),
        ("missing.json", 2, "can't be read"),
        ("run.json", 0, "both passing and failing"),
    ],
)
def test_the_command(tmp_path, monkeypatch, target, status, text):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("flow.py", "FLOW.PY"):
        (tmp_path / name).write_text(MODULE)
    (tmp_path / "run.json").write_text(diagram.to_json(RUN))
    result = CliRunner().invoke(app, ["check", target])
    assert (result.exit_code, text in result.output) == (status, True), result.output
