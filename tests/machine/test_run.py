"""Every state, trigger and fact of the run, against the rules written out as plain code that doesn't read the table."""

import itertools
from math import inf

import pytest

from agentfsm import RUN, TransitionRefused
from agentfsm.machine.run import RunMachine, RunState

WORKING = {"ready", "calling_model", "running_tools"}
LIVE = WORKING | {"reconciling"}
END_BY_REASON = {
    "finish": "completed",
    "stop": "completed",
    "pause": "paused",
    "cancel": "cancelled",
    "deadline": "timed_out",
    "max_turns": "max_turns",
    "budget": "over_budget",
    "fail": "failed",
    "owner_lost": "failed",
    "escalate": "failed",
}
ENDS = {*END_BY_REASON.values(), "effect_uncertain"}
STATES = sorted(LIVE | ENDS | {"draining", "stopping", "closing"})
FIRED_BY = {
    "pause": ("agent", "caller", "runtime"),
    **dict.fromkeys(["start_model", "start_tool", "start_closing_call", "finish"], ("agent",)),
    **dict.fromkeys(["stop", "cancel"], ("agent", "caller")),
    **dict.fromkeys(["step_ended", "uncertain_effect", "reconciled", "escalate", "drained", "quiesced"], ("runtime",)),
    **dict.fromkeys(["meet_limit", "max_turns", "budget", "deadline", "fail", "owner_lost", "settle"], ("runtime",)),
    "resume": ("caller",),
}
NOW = 10
BINARY_FACTS = {
    "deadline": (inf, NOW),
    "max_turns": (inf, 0),
    "models": (0, 1),
    "tools": (0, 1),
    "lookups": (0, 1),
    "unknown": (0, 1),
    "final": (False, True),
    "limit_met": (False, True),
    "closing_call_left": (False, True),
}
FACTS = [dict(zip(BINARY_FACTS, values, strict=True)) for values in itertools.product(*BINARY_FACTS.values())]


def expected(trigger, run):
    """The next state, or something false for a refusal."""
    state, busy = run.state, run.models or run.tools
    match trigger:
        case "start_model" | "start_tool" | "meet_limit" if run.limit_met:
            return None
        case "meet_limit":
            return state in WORKING and run.closing_call_left and state
        case "start_closing_call" if state in WORKING and run.deadline > NOW:
            return run.limit_met and run.closing_call_left and (state if state == "running_tools" else "calling_model")
        case "start_model" if state in WORKING and run.deadline > NOW and run.max_turns > 0:
            return state if state == "running_tools" else "calling_model"
        case "start_tool" if state in WORKING and run.deadline > NOW:
            return "running_tools"
        case "step_ended" if state in ("calling_model", "running_tools"):
            return "ready" if not busy else state if run.tools else "calling_model"
        case "step_ended" | "uncertain_effect" if state in ("reconciling", "draining", "stopping"):
            return state
        case "uncertain_effect":
            return state == "running_tools" and "reconciling"
        case "reconciled":
            return state == "reconciling" and not run.lookups and "running_tools"
        case "escalate":
            return state in ("reconciling", "draining") and "stopping"
        case "stop" | "pause" | "max_turns" | "budget":
            return state in LIVE and "draining"
        case "cancel" | "deadline" | "fail":
            return (state in LIVE or state == "draining") and "stopping"
        case "finish" if state in LIVE:
            return "closing" if state == "ready" else "stopping"
        case "drained":
            return state == "draining" and not busy and "stopping"
        case "owner_lost":
            return state not in ENDS and "stopping"
        case "quiesced":
            return state == "stopping" and not busy and "closing"
        case "settle" if state == "closing":
            return "effect_uncertain" if run.unknown else END_BY_REASON.get(run.stop_reason)
        case "resume":
            return state in ENDS and state != "completed" and not run.final and "ready"
    return None


def run_in(state, **facts):
    run = RunMachine(state=state, clock=lambda: NOW)
    for name, value in facts.items():
        setattr(run, name, value)
    return run


def snapshot(run):
    return [getattr(run, name) for name in ("state", *RunMachine.__slots__)]


def after(*triggers, **options):
    run = RunMachine(**options)
    for trigger in triggers:
        run.fire(trigger)
    return run


def test_the_rules_here_cover_the_whole_table():
    assert sorted(RUN.states) == sorted(RunState) == STATES
    assert set(RUN.triggers) == set(FIRED_BY)
    assert (RUN.initial, set(RUN.final)) == ("ready", ENDS)


@pytest.mark.parametrize("trigger", FIRED_BY)
@pytest.mark.parametrize("state", STATES)
def test_each_trigger_in_each_state_under_all_facts(state, trigger):
    for facts, reason in itertools.product(FACTS, [None, *END_BY_REASON] if state == "closing" else [None]):
        run = run_in(state, stop_reason=reason, **facts)
        before, wanted = snapshot(run), expected(trigger, run)
        taken = run.attempt(trigger)
        if wanted:
            assert (bool(taken), run.state) == (True, wanted), facts
        else:
            assert (taken, snapshot(run)) == (None, before), facts


@pytest.mark.parametrize("trigger", FIRED_BY)
def test_who_may_fire_each_trigger(trigger):
    assert {tuple(sorted(row.by)) for row in RUN.rows if row.trigger == trigger} == {FIRED_BY[trigger]}


@pytest.mark.parametrize(
    ("facts", "guard"),
    [({"deadline": NOW}, "may_start"), ({"lease_until": NOW}, "may_start"), ({"max_turns": 0}, "turns_left")],
)
def test_a_refusal_names_its_guard(facts, guard):
    with pytest.raises(TransitionRefused, match=guard) as refusal:
        run_in("ready", **facts).fire("start_model")
    assert refusal.value.guards == (guard,)


GRACEFUL, HARD = ["stop", "max_turns", "budget"], ["cancel", "deadline", "fail"]


@pytest.mark.parametrize("second", [*GRACEFUL, *HARD, "finish"])
@pytest.mark.parametrize("first", [*GRACEFUL, *HARD, "finish"])
def test_the_first_reason_wins_unless_a_hard_stop_follows_a_graceful_one(first, second):
    run = after("start_tool", first)
    run.attempt(second)
    assert run.stop_reason == (second if first in GRACEFUL and second in HARD else first)


@pytest.mark.parametrize("first", [*GRACEFUL, *HARD, "finish"])
def test_a_lost_owner_replaces_every_reason_but_a_hard_stop(first):
    assert after(first, "owner_lost").stop_reason == (first if first in HARD else "owner_lost")


def test_overlapping_steps_are_counted():
    run = after("start_model", "start_tool", "start_tool", "start_model")
    states = [run.end_step(model=model) and run.state for model in (True, False, False, True, True)]
    assert states == ["running_tools", "running_tools", "calling_model", "ready", None]
    assert (run.turns, run.models, run.tools) == (2, 0, 0)


def test_work_goes_on_only_after_the_last_lookup():
    run = after("start_tool", "start_tool", "uncertain_effect", "uncertain_effect")
    assert (run.end_lookup(known=True), run.state) == (None, "reconciling")
    assert run.end_lookup(known=True)
    assert (run.end_lookup(known=False), run.state, run.unknown) == (None, "running_tools", 0)


@pytest.mark.parametrize(("stops", "reason"), [([], "escalate"), (["stop"], "escalate"), (["cancel"], "cancel")])
def test_a_lookup_without_an_answer_ends_the_run_uncertain(stops, reason):
    run = after("start_tool", "uncertain_effect", *stops)
    run.end_lookup(known=False)
    run.end_step(model=False)
    run.fire("quiesced")
    run.fire("settle")
    assert (run.state, run.stop_reason) == ("effect_uncertain", reason)


def test_a_resume_clears_the_reason_and_keeps_the_turns():
    run = after("start_model", "deadline")
    run.end_step(model=True)
    for trigger in ("quiesced", "settle", "resume"):
        run.fire(trigger)
    assert (run.state, run.stop_reason, run.turns) == ("ready", None, 1)


@pytest.mark.parametrize("facts", [{"deadline": NOW}, {"lease_until": NOW}, {"stop_reason": "stop"}])
def test_what_bars_a_run_bars_its_grandchild(facts):
    grandchild = RunMachine(parent=RunMachine(parent=run_in("running_tools", **facts)))
    assert grandchild.attempt("start_tool") is None


def test_a_childs_turns_count_against_every_run_around_it():
    root = RunMachine(max_turns=1)
    grandchild = after("start_model", parent=RunMachine(parent=root))
    assert (root.turns, grandchild.attempt("start_model")) == (1, None)
