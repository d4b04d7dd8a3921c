import attrs
import pytest

from agentfsm.machine import codec
from agentfsm.machine.effects import Effect
from agentfsm.machine.records import Outcome, Record, StepRecord, Usage
from agentfsm.machine.run import GRACEFUL_STOPS, HARD_STOPS, RunState
from agentfsm.machine.step import EffectStatus, StepKind, StepStatus

SECRET = "card 4242"


def step(name="find", **fields):
    known = {"kind": StepKind.READ, "status": StepStatus.SUCCEEDED, "effect_status": EffectStatus.NONE}
    return StepRecord(id="1", name=name, **known, **fields)


def outcome(**fields):
    return Outcome(**{"run_id": "r", "state": RunState.CANCELLED, "stop_reason": "cancel"} | fields)


def test_a_sum_with_an_unknown_part_is_unknown():
    assert Usage(1, 2, 0.5) + Usage(10, 20, 0.25) == Usage(11, 22, 0.75)
    assert Usage(1, 2, 0.5) + Usage(10) == Usage(11, None, None)
    assert (Usage(1, 2).total_tokens, Usage(1).total_tokens, Usage(0, 0).total_tokens) == (3, None, 0)


@pytest.mark.parametrize("show", [str, repr, codec.dumps])
def test_an_outcome_shows_no_payload(show):
    steps = (step(result=SECRET, text=SECRET, error=ValueError(SECRET)),)
    shown = show(outcome(stop_reason="fail", steps=steps, cause=SECRET, error=ValueError(SECRET)))
    assert "find" in shown
    assert SECRET not in shown


def test_each_stop_reason_has_words_of_its_own():
    reasons = [*GRACEFUL_STOPS, *HARD_STOPS, "finish", "owner_lost"]
    assert len({str(outcome(stop_reason=reason)) for reason in reasons}) == len(reasons)


def test_an_outcome_says_what_may_have_happened():
    effect = Effect(idempotency_key="k1", tool_name="refund", subject="42")
    text = str(outcome(uncertain=(effect,), still_running=("refund",), stored=False, steps=(step(), step())))
    for part in (
        "find succeeded (2)",
        "May have happened: refund for 42, key k1",
        "Still running: refund",
        "not be stored",
    ):
        assert part in text


def test_a_long_run_prints_its_last_steps():
    text = str(outcome(steps=tuple(step(f"tool{number}") for number in range(1000))))
    assert len(text) < 500
    assert "tool999" in text


def test_a_name_forges_no_line_and_drives_no_terminal():
    text = str(outcome(run_id="é\n\x1b[2J"))
    assert text.isprintable()
    assert "é" in text


def test_records_come_back_from_data():
    record = Record(run_id="r", at=1.5, machine="step", trigger="t", source="a", dest="b", row="t -> b")
    for value in (attrs.evolve(record, kind=StepKind.WRITE), outcome(steps=(step(usage=Usage(1)),))):
        assert codec.from_data(codec.to_data(value), type(value)) == value
