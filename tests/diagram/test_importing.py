import random
from collections import namedtuple
from enum import Enum, StrEnum
from types import SimpleNamespace

import pytest
import transitions
from transitions.extensions import HierarchicalMachine

from agentfsm import Definition, Machine, TransitionRefused
from agentfsm.machine.validation import InvalidDefinition


def theirs(rows, *, states=("a", "b"), kind=transitions.Machine, **options):
    return kind(states=list(states), transitions=rows, **{"initial": states[0], **options})


def test_an_import_takes_the_same_path_as_the_original():
    rng = random.Random(4)
    states, triggers = ["a", "b", "c", "d"], ["x", "y", "z"]
    for _ in range(100):
        rows = [["next", state, states[number - 1]] for number, state in enumerate(states)]
        for _ in range(8):
            tests = rng.sample(["p", "q"], 2)
            source, dest = rng.choice(["*", *states, states[:2]]), rng.choice(["=", None, *states])
            rows.append([rng.choice(triggers), source, dest, tests[: rng.randint(0, 1)], tests[1 : rng.randint(1, 2)]])
        model = SimpleNamespace()
        original = theirs(rows, states=states, model=model, ignore_invalid_triggers=True)
        ours = Machine(Definition.from_transitions(original))
        for _ in range(40):
            model.p, model.q = rng.random() < 0.5, rng.random() < 0.5
            trigger = rng.choice(ours.definition.triggers)
            assert (bool(ours.attempt(trigger)), ours.state) == (model.trigger(trigger), model.state)


def nested(rng, names, depth):
    """States that may have children, an initial child and rows of their own, and the names of all of them."""
    states, paths = [], []
    for name in names:
        children, below = nested(rng, "uv", depth - 1) if depth and rng.random() < 0.6 else ([], [])
        initial = rng.choice([None, "u", "v"]) if children else None
        states.append({"name": name, "children": children, "initial": initial, "transitions": random_rows(rng, below)})
        paths += [name, *(f"{name}_{path}" for path in below)]
    return states, paths


def random_rows(rng, states):
    return [
        [rng.choice("xyz"), rng.choice(["*", *states]), rng.choice(["=", None, *states]), rng.choice([None, "p", "q"])]
        for _ in states
    ]


def test_a_nested_import_takes_the_same_path_as_the_original():
    rng = random.Random(5)
    for _ in range(60):
        states, paths = nested(rng, "abc", 2)
        rows = [*random_rows(rng, paths), *([f"jump{n}", "*", path] for n, path in enumerate(paths))]
        model = SimpleNamespace()
        options = {"initial": "a", "model": model, "ignore_invalid_triggers": True}
        ours = Machine(Definition.from_transitions(theirs(rows, states=states, kind=HierarchicalMachine, **options)))
        triggers = [name for name in ours.definition.triggers for _ in range(1 if "jump" in name else len(paths))]
        assert not any(name.startswith("to_") for name in triggers)
        for _ in range(60):
            model.p, model.q = rng.random() < 0.5, rng.random() < 0.5
            trigger = rng.choice(triggers)
            ours.attempt(trigger)
            model.trigger(trigger)
            assert ours.state == model.state


def test_nesting_becomes_groups():
    states = [{"name": "open", "children": ["ask", "pay"], "initial": "ask"}, "shut"]
    rows = [["next", "open_ask", "open_pay"], ["close", "open", "shut"]]
    machine = theirs(rows, states=states, initial="open", kind=HierarchicalMachine)
    definition = Definition.from_transitions(machine, tools={"open": ["find"]})
    assert (definition.initial, definition.groups) == ("open_ask", {"open": ("open_ask", "open_pay")})
    assert str(definition.rows[1]) == "open_ask, open_pay: close -> shut"
    assert list(definition.tools) == ["open_ask", "open_pay"]


def test_a_wildcard_is_one_row_and_automatic_triggers_are_left_out():
    rows = [["go", "a", "b"], ["to_end", "b", "c"], ["note", "*", None]]
    definition = Definition.from_transitions(theirs(rows, states="abc", name="flow"), tools={"a": ["find"], "b": []})
    assert list(map(str, definition.rows)) == ["a: go -> b", "b: to_end -> c", "a, b, c: note -> (stays)"]
    assert (definition.name, definition.final, definition.tools) == ("flow", ("c",), {"a": ("find",), "b": ()})


@pytest.mark.parametrize(("base", "names"), [(Enum, ("OPEN", "SHUT")), (StrEnum, ("open", "shut"))])
def test_enums(base, names):
    door = base("Door", ["OPEN", "SHUT"])
    definition = Definition.from_transitions(theirs([["shut", door.OPEN, door.SHUT]], states=list(door)))
    assert definition.states == names
    assert Machine(definition, door.OPEN).fire("shut").dest == names[1]


def test_conditions_get_the_facts_that_they_ask_for():
    class Shop:
        def small(self, cents):
            """Under the limit."""
            return cents < 50

    rows = [["go", "a", "b", ["small", lambda **facts: facts["paid"], lambda: True], "banned"]]
    definition = Definition.from_transitions(theirs(rows, model=Shop()))
    assert definition.rows[0].conditions == ("small", "may_go", "may_go_2", "not banned")
    assert definition.guards["small"].__doc__ == "Under the limit."
    with pytest.raises(TransitionRefused, match="'small'"):
        Machine(definition).fire("go", SimpleNamespace(cents=70, paid=True, banned=False))
    with pytest.raises(AttributeError, match="'banned' is neither a fact nor on the model"):
        Machine(definition).fire("go", SimpleNamespace(cents=7, paid=True))
    assert Machine(definition).fire("go", SimpleNamespace(cents=7, paid=True, banned=False)).dest == "b"


def test_any_true_value_passes():
    definition = Definition.from_transitions(theirs([["go", "a", "b", "lines"]]))
    assert Machine(definition).fire("go", {"lines": ["one"]}).dest == "b"


def test_a_row_of_the_users_may_be_named_like_an_automatic_one():
    rows = [["go", "a", "b"], ["to_c", "a", "c"], ["to_c", "b", "c", "paid"]]
    definition = Definition.from_transitions(theirs(rows, states="abc"))
    assert set(map(str, definition.rows)) == {"a: go -> b", "a: to_c -> c", "b: to_c [paid] -> c"}


@pytest.mark.parametrize("kind", [SimpleNamespace, dict, namedtuple("Order", "cents")])
@pytest.mark.parametrize("large", [lambda cents=0: cents > 50, lambda **facts: facts.get("cents", 0) > 50])
def test_facts_that_come_as_one_object_reach_a_condition_with_defaults(kind, large):
    definition = Definition.from_transitions(theirs([["go", "a", "b", None, large]]))
    assert [bool(Machine(definition).attempt("go", kind(cents=cents))) for cents in (7, 70)] == [True, False]


async def waits():
    return False


GO = ["go", "a", "b"]


@pytest.mark.parametrize(
    ("machine", "message"),
    [
        (theirs([GO], states=["a", {"name": "b", "parallel": ["c", "d"]}], kind=HierarchicalMachine), "parallel"),
        (theirs([GO, ["oops", "typo", "a"]]), "'oops' from 'typo' leaves an unknown state"),
        (theirs([GO], states=["a", {"name": "b", "on_enter": "pay"}]), "state 'b' has a callback in 'on_enter'"),
        (theirs([[*GO, None, None, "pay"]]), "'go' from 'a' has a callback in 'before'"),
        (theirs([GO], after_state_change="save"), "the machine has a callback"),
        (theirs([[*GO, "ok"]], send_event=True), "EventData"),
        (theirs([[*GO, waits]]), "'waits' is async"),
        (theirs([GO, ["note", "*", None, "is_b"]]), "'is_b' reads the model's state"),
        (theirs([GO], initial=None, model=None), "no initial state"),
        (theirs([GO, ["oops", "a", "typo"]]), "unknown state 'typo'"),
    ],
)
def test_what_has_no_place_in_a_table_is_refused(machine, message):
    with pytest.raises(InvalidDefinition, match=message):
        Definition.from_transitions(machine)


def test_callbacks_can_be_left_behind():
    machine = theirs([GO], after_state_change="save")
    assert Definition.from_transitions(machine, ignore_callbacks=True).triggers == ("go",)
