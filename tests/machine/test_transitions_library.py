"""What the engine assumes of `transitions`, so that an upgrade which changes it is noticed."""

from types import SimpleNamespace

import transitions
from transitions.core import Transition


def library_machine(**options):
    return transitions.Machine(model=None, states=["a", "b", "c"], initial=None, auto_transitions=False, **options)


def test_a_machine_without_a_model_has_only_the_states_and_events_it_is_given():
    machine = library_machine()
    assert (machine.models, list(machine.states), dict(machine.events)) == ([], ["a", "b", "c"], {})
    assert machine.get_state("b").value == "b"


def test_events_are_made_from_event_cls_and_keep_transitions_by_source_in_order():
    class Event(transitions.Event):
        pass

    class Machine(transitions.Machine):
        event_cls = Event

    machine = Machine(model=None)
    event = machine._create_event("go", machine)
    rows = [Transition("a", "c"), Transition("a", "b")]
    for row in rows:
        event.add_transition(row)
    assert (type(event), dict(event.transitions)) == (Event, {"a": rows})


def test_conditions_come_before_unless_and_keep_their_function_and_target():
    conditions = Transition("a", "b", [min], [max]).conditions
    assert [(condition.func, condition.target) for condition in conditions] == [(min, True), (max, False)]


def test_a_true_value_other_than_true_fails_the_librarys_own_guard():
    machine, model = library_machine(), SimpleNamespace(state="a")
    machine.add_transition("go", "a", "b", conditions=lambda: ["true"])
    assert (machine.events["go"].trigger(model), model.state) == (False, "a")


def test_the_library_reads_a_star_as_every_state_and_accepts_a_mistyped_destination():
    machine = library_machine()
    machine.add_transition("go", "*", "nowhere")
    assert list(machine.events["go"].transitions) == ["a", "b", "c"]
