import functools
import pickle
import re
from enum import Enum, StrEnum

import pytest
from attrs.exceptions import FrozenInstanceError

from agentfsm import Definition, Machine, Row, TransitionRefused
from agentfsm.machine.validation import InvalidDefinition

GO = Row("go", "a", "b")
GUARDED = Row("go", "a", "b", guards="ok")


def define(**changes):
    return Definition(
        **{"states": ["a", "b"], "initial": "a", "final": "b", "rows": [GO], "guards": {"ok": bool}} | changes
    )


async def asks(facts):
    return False


def yields(facts):
    yield False


class Asks:
    async def __call__(self, facts):
        return False


def under(limit):
    def small(facts):
        return facts.cents < limit

    return small


BAD = {
    "is not a Row": {"rows": [("go", "a", "b")]},
    "'' can't name": {"states": ["a", "b", ""]},
    "3 can't name": {"rows": [Row(3, "a", "b")]},
    "'a' is listed 2 times": {"states": ["a", "b", "a"]},
    "row 2 (: no -> b) can never be taken": {"rows": [GO, Row("no", [], "b")]},
    "row 1 (a: go -> b) can never be taken": {"rows": [Row("go", "a", "b", by=[])]},
    "path='bold'": {"rows": [Row("go", "a", "b", path="bold")]},
    "initial names the unknown state 'c'": {"initial": "c"},
    "final names the unknown state 'c'": {"final": "c"},
    "tools names the unknown state 'c'": {"tools": {"c": ["refund"]}},
    "group 'g' names the unknown state 'c'": {"groups": {"g": ["a", "c"]}},
    "row 1 (a: go -> c) names the unknown state 'c'": {"rows": [Row("go", "a", "c")]},
    "row 2 (c: go -> b) names the unknown state 'c'": {"rows": [GO, Row("go", "c", "b")]},
    "row 1 (a: go -> ['b']) names the unknown state": {"rows": [Row("go", "a", ["b"])]},
    "unknown guard 'no'": {"rows": [Row("go", "a", "b", unless="no")]},
    "unknown guard 'ok'": {"rows": [GUARDED], "guards": {"ok": True}},
    "row 1 has a function for a guard": {"rows": [Row("go", "a", "b", guards=[yields])]},
    "row 1 has None for a guard": {"rows": [Row("go", "a", "b", guards=None)]},
    "Negate it with unless=": {"rows": [Row("go", "a", "b", guards="not ok")]},
    "There is no wildcard": {"rows": [Row("go", "*", "b")]},
    "as a list, not as a Row": {"rows": GO},
    "as a list, not as a set": {"rows": {GO}},
    "Give a dict of lists": {"tools": ["refund"]},
    "guard 'ok' has no name of its own": {"guards": ["ok"]},
    "has no name of its own": {"guards": [under(50), under(500)]},
    "both to pass and to fail": {"rows": [Row("go", "a", "b", guards="ok", unless="ok")]},
    "row 2 (a: go [ok] -> b) is never taken from 'a', since row 1": {"rows": [GO, GUARDED]},
    "row 2 (a: go -> b) is never taken": {"rows": [GO, GO]},
    "tools doesn't list the phase 'a'": {"tools": {"b": ["refund"]}},
    "lasts='chat' is unknown": {"lasts": "chat"},
    "instructions names the unknown state 'c'": {"instructions": {"c": "Be brief."}},
    "instructions is a dict of texts": {"instructions": {"a": ["Be brief."]}},
    "unknown state 'aa'. Did you mean 'a'?": {"initial": "aa"},
    "A group can't stand here": {"groups": {"g": ["b"]}, "rows": [Row("go", "a", "g")]},
    "3 for a description": {"rows": [Row("go", "a", "b", description=3)]},
    "after=0. Give a number of seconds": {"rows": [Row("go", "a", "b", after=0)]},
    "after=nan": {"rows": [Row("go", "a", "b", after=float("nan"))]},
    "after='5'": {"rows": [Row("go", "a", "b", after="5")]},
    "after_turns=1.5. Give a whole number": {"rows": [Row("go", "a", "b", after_turns=1.5)]},
    "after_turns=True": {"rows": [Row("go", "a", "b", after_turns=True)]},
    "both on= and a time limit": {"rows": [Row("go", "a", "b", on="pay", after=1)]},
    "but stays in its phase": {"rows": [GO, Row("nag", "a", after=1)]},
    "has on='*'": {"rows": [Row("go", "a", "b", on="*")]},
    "fires on 'refnd', which its phase doesn't allow. Did you mean 'refund'?": {
        "tools": {"a": ["refund"]},
        "rows": [Row("go", "a", "b", on="refnd")],
    },
    "writes names 'refnd', which no phase allows. Did you": {"tools": {"a": ["refund"]}, "writes": ["refnd"]},
    "named 'hand over', which providers refuse": {"rows": [Row("hand over", "a", "b", by="model")]},
    "a tool has that name already": {"tools": {"a": ["go"]}, "rows": [Row("go", "a", "b", by="model")]},
    "row 2 (a: leave -> b) is never taken from 'a' on 'pay'": {
        "rows": [Row("go", "a", "b", on="pay"), Row("leave", "a", "b", on="pay")]
    },
    "row 2 (a: go -> b) differs in on=": {"rows": [Row("go", "a", "b", on="pay", guards="ok"), GO]},
    "'c' is unreachable from 'a'": {"states": ["a", "b", "c"], "rows": [GO, Row("go", "c", "b")]},
    "'c', entered by row 2 (a: stray -> c), is a dead end": {
        "states": ["a", "b", "c", "d"],
        "rows": [GO, Row("stray", "a", "c"), Row("on", "c", "d"), Row("on", "d", "c")],
    },
    "'b', entered by row 1 (a: go -> b), is a dead end": {"final": [], "rows": [GO, Row("go", "b", "b")]},
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_definition_is_refused_with_its_cause(message):
    with pytest.raises(InvalidDefinition, match=re.escape(message)):
        define(**BAD[message])


@pytest.mark.parametrize("guard", [asks, functools.partial(asks), Asks(), yields])
def test_a_guard_whose_result_would_always_be_true_is_refused(guard):
    with pytest.raises(InvalidDefinition, match="'ok' would always pass"):
        define(rows=[GUARDED], guards={"ok": guard})


@pytest.mark.parametrize("guard", [lambda: True, lambda facts, more: True])
def test_a_guard_must_take_the_facts(guard):
    with pytest.raises(InvalidDefinition, match="'ok' must take one argument"):
        define(rows=[GUARDED], guards={"ok": guard})


def test_a_guarded_row_may_come_before_its_fallback():
    assert define(rows=[GUARDED, GO]).rows_for("a", "go") == [GUARDED, GO]


def test_a_machine_without_an_end_may_cycle():
    assert define(final=[], rows=[GO, Row("back", "b", "a")]).triggers == ("go", "back")


@pytest.mark.parametrize("states", [Enum("States", "a b"), StrEnum("States", "A B")])
def test_enum_members_stand_for_their_names(states):
    first, second = states
    assert define(states=states, initial=first, final=second, rows=[Row("go", first, second)]) == define()


def test_a_phase_is_equal_to_the_member_that_it_was_given_as():
    first, second = states = Enum("States", "a b")
    initial, final = define(states=states).states
    assert (initial, initial, {first: 1}[initial]) == (first, "a", 1)
    assert initial != second and not (final != second)  # noqa: SIM202
    assert pickle.loads(pickle.dumps(initial)) == "a"


def test_a_group_stands_for_its_states():
    definition = define(
        states=["a", "b", "c"],
        final="c",
        groups={"open": ["a", "b"]},
        rows=[GO, Row("quit", ["a", "open"], "c")],
        tools={"open": ["find"], "b": ["find", "pay"]},
        instructions={"open": "Be brief.", "b": "Pay."},
    )
    assert definition.rows[1].source == ("a", "b")
    assert definition.tools == {"a": ("find",), "b": ("find", "pay")}
    assert definition.instructions == {"a": "Be brief.", "b": "Be brief.\n\nPay."}


@pytest.mark.parametrize(
    ("tools", "state", "allowed"),
    [
        ({}, "b", ["find", "pay"]),
        ({"a": "*"}, "a", ["find", "pay"]),
        ({"a": ["pay"]}, "a", ["pay"]),
        ({"a": "*"}, "b", ["find"]),
        ({"a": "*", "b": []}, "b", []),
    ],
)
def test_what_a_phase_allows(tools, state, allowed):
    assert [tool for tool in ("find", "pay") if define(tools=tools).allows(state, tool, write=tool == "pay")] == allowed


@pytest.mark.parametrize("cause", [{"on": "pay"}, {"after": 0.5}, {"after_turns": 2}])
def test_a_row_that_fires_by_itself_is_not_for_the_agent_to_fire(cause):
    with pytest.raises(TransitionRefused, match="not by the agent"):
        Machine(define(rows=[Row("go", "a", "b", **cause)])).fire("go", by="agent")


def test_a_definition_is_a_frozen_value():
    rows = [GO]
    definition = define(rows=rows)
    rows.clear()
    assert {definition, define()} == {definition}
    with pytest.raises(FrozenInstanceError):
        definition.initial = "b"
    with pytest.raises(TypeError):
        definition.guards["ok"] = int


def test_a_row_is_named_by_what_it_does():
    assert Row("go", "a", guards=["x", "y"], unless="z").id == "go [x, y, not z] -> (stays)"


def test_an_unknown_actor_is_told_the_known_ones():
    with pytest.raises(InvalidDefinition, match=r"by='user' is unknown\. Use 'agent'"):
        Row("go", "a", "b", by="user")


def test_sets_have_the_same_order_in_every_process():
    names = [f"s{number}" for number in range(10)]
    rows = [*(Row(name, "s0", name) for name in names[1:]), Row("note", set(names))]
    tests = [abs, all, any, bool, callable, len]
    listed = define(states=set(names), initial="s0", final=set(names), rows=rows, tools={"s0": set(names)})
    assert listed.states == listed.final == listed.rows[-1].source == listed.tools["s0"] == tuple(names)
    assert list(define(guards=set(tests)).guards.values()) == tests
