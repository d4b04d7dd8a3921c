import gc
import weakref
from enum import Enum

import pytest

from agentfsm import Definition, Machine, Row, TransitionRefused


def refunds():
    return Definition(
        states=["triage", "review", "paid"],
        initial="triage",
        final="paid",
        guards={"small": lambda order: order["cents"] < 100, "flagged": lambda order: order.get("flags")},
        rows=[
            Row("pay", "triage", "paid", guards="small", unless="flagged"),
            Row("pay", "triage", "review", guards="flagged"),
            Row("pay", "review", "paid", by="reviewer"),
            Row("note", ["triage", "review"]),
        ],
    )


REFUNDS = refunds()


@pytest.mark.parametrize(("order", "state"), [({"cents": 5}, "paid"), ({"cents": 5, "flags": ["new"]}, "review")])
def test_the_first_row_whose_guards_pass_is_taken_and_any_true_value_passes(order, state):
    machine = Machine(REFUNDS)
    assert machine.fire("pay", order).dest == machine.state == state


def test_a_row_without_a_destination_stays():
    machine = Machine(REFUNDS, "review")
    assert (machine.fire("note"), machine.state) == (REFUNDS.rows[3], "review")


def test_a_refusal_names_the_guard_of_each_row_and_changes_nothing():
    machine = Machine(REFUNDS)
    with pytest.raises(TransitionRefused, match="'small' and 'flagged'") as refusal:
        machine.fire("pay", {"cents": 500})
    assert (refusal.value.guards, machine.state) == (("small", "flagged"), "triage")


@pytest.mark.parametrize(
    ("state", "trigger", "hint"), [("paid", "pay", "no trigger"), ("triage", "pya", "'pay', 'note'")]
)
def test_a_trigger_without_a_row_is_refused_with_those_that_have_one(state, trigger, hint):
    machine = Machine(REFUNDS, state)
    with pytest.raises(TransitionRefused, match=hint):
        machine.fire(trigger)
    assert machine.state == state


def test_an_actor_takes_only_its_own_rows():
    machine = Machine(REFUNDS, "review")
    with pytest.raises(TransitionRefused, match="fired by the reviewer, not by the agent"):
        machine.fire("pay", by="agent")
    assert machine.state == "review"
    assert machine.fire("pay", by="reviewer").dest == "paid"


def test_a_guard_that_changes_its_mind_gives_no_actor_anothers_row():
    answers = iter([False, True, True])
    definition = Definition(
        states=["review", "paid"],
        initial="review",
        final="paid",
        guards={"due": lambda _: next(answers)},
        rows=[Row("pay", "review", "paid", guards="due", by="reviewer")],
    )
    machine = Machine(definition)
    with pytest.raises(TransitionRefused):
        machine.fire("pay", by="agent")
    assert machine.state == "review"


def test_a_guard_that_raises_changes_nothing():
    machine = Machine(REFUNDS)
    with pytest.raises(KeyError):
        machine.fire("pay", {})
    assert machine.state == "triage"


def test_instances_are_independent_and_take_enums():
    first, second = Machine(REFUNDS), Machine(REFUNDS)
    first.fire(Enum("Trigger", "pay").pay, {"cents": 1})
    assert (first.state, second.state) == ("paid", "triage")


def test_an_unknown_starting_state_is_refused():
    with pytest.raises(ValueError, match="no state 'lost'"):
        Machine(REFUNDS, "lost")


@pytest.mark.parametrize("name", ["*", "=", "state", "trigger", "a.b", "a_b", 'say "é"'])
def test_no_name_means_anything_special(name):
    rows = [Row("in", "first", name), Row(name, name, "last")]
    machine = Machine(Definition(states=["first", name, "last"], initial="first", final="last", rows=rows))
    assert machine.attempt(name) is None
    assert [machine.fire(trigger) and machine.state for trigger in ("in", name)] == [name, "last"]


def test_neither_a_machine_nor_its_definition_is_kept_alive():
    class Watched(Machine):
        pass

    machine = Watched(refunds())
    machine.fire("note")
    instance, definition = weakref.ref(machine), weakref.ref(machine.definition)
    kept = machine.definition
    del machine
    assert instance() is None
    del kept
    gc.collect()
    assert definition() is None
