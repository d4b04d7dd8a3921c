"""Every status, trigger and fact of a step, against the rules written out as plain code that doesn't read the table."""

import itertools

import pytest

from agentfsm import STEP
from agentfsm.machine.run import RunMachine
from agentfsm.machine.step import StepKind, StepMachine

ENDS = {"succeeded", "failed", "cancelled", "timed_out", "skipped", "effect_uncertain"}
STATES = sorted(ENDS | {"pending", "awaiting_input", "running"})
FIRED_BY = {
    **dict.fromkeys(["start", "skip", "replay", "ask", "succeed", "decline", "fail"], ("runtime",)),
    **dict.fromkeys(["cancel", "time_out", "compensate"], ("runtime",)),
    **dict.fromkeys(["confirm", "rule_out"], ("reviewer", "runtime")),
    "answer": ("caller",),
}
BARS = [None, ("stop_reason", "stop"), ("deadline", 0), ("lease_until", 0)]


def expected(state, trigger, *, write, started, barred):
    """The next status, or something false for a refusal."""
    sent = write and started
    match state, trigger:
        case "pending", "start":
            return not barred and "running"
        case "pending", "skip":
            return "skipped"
        case ("pending", "replay") | ("running", "succeed") | ("effect_uncertain", "confirm"):
            return "succeeded"
        case "pending" | "running", "ask":
            return not barred and "awaiting_input"
        case "awaiting_input", "answer":
            return not barred and ("running" if started else "pending")
        case "awaiting_input", "skip":
            return not started and "cancelled"
        case "awaiting_input", "succeed":
            return "effect_uncertain" if sent else "cancelled"
        case "running" | "awaiting_input", "decline":
            return sent and "failed"
        case "running" | "awaiting_input", "fail":
            return "effect_uncertain" if sent else "failed"
        case "running" | "awaiting_input", "cancel":
            return "effect_uncertain" if sent else "cancelled"
        case "running" | "awaiting_input", "time_out":
            return "effect_uncertain" if sent else "timed_out"
        case "effect_uncertain", "rule_out" | "compensate":
            return "failed"
    return None


def test_the_rules_here_cover_the_whole_table():
    assert (sorted(STEP.states), set(STEP.triggers)) == (STATES, set(FIRED_BY))
    assert (STEP.initial, set(STEP.final)) == ("pending", ENDS)


@pytest.mark.parametrize("trigger", FIRED_BY)
@pytest.mark.parametrize("state", STATES)
def test_each_trigger_in_each_state_under_all_facts(state, trigger):
    for facts in itertools.product(StepKind, (False, True), BARS):
        kind, started, bar = facts
        run = RunMachine()
        if bar:
            setattr(run, *bar)
        step = StepMachine(kind, run, state=state)
        step.started = started
        wanted = expected(state, trigger, write=kind == "write", started=started, barred=bool(bar))
        found = (bool(step.attempt(trigger)), step.state, step.last_trigger, step.started)
        if wanted:
            assert found == (True, wanted, trigger, started or trigger == "start"), facts
        else:
            assert found == (False, state, None, started), facts


@pytest.mark.parametrize("trigger", FIRED_BY)
def test_who_may_fire_each_trigger(trigger):
    assert {tuple(sorted(row.by)) for row in STEP.rows if row.trigger == trigger} == {FIRED_BY[trigger]}


@pytest.mark.parametrize(
    ("triggers", "status"),
    [
        ("", "not_started"),
        ("skip", "not_started"),
        ("ask", "not_started"),
        ("ask cancel", "not_started"),
        ("ask time_out", "not_started"),
        ("replay", "confirmed"),
        ("start", "in_flight"),
        ("start ask", "in_flight"),
        ("start succeed", "confirmed"),
        ("start decline", "not_applied"),
        ("start fail", "uncertain"),
        ("start cancel", "uncertain"),
        ("start ask time_out", "uncertain"),
        ("start fail confirm", "confirmed"),
        ("start fail rule_out", "not_applied"),
        ("start fail compensate", "compensated"),
    ],
)
def test_the_effect_status_of_a_write(triggers, status):
    write, read = StepMachine(StepKind.WRITE, RunMachine()), StepMachine(StepKind.READ, RunMachine())
    for trigger in triggers.split():
        write.fire(trigger)
        read.attempt(trigger)
    assert (write.effect_status, read.effect_status) == (status, "none")
