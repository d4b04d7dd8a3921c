from datetime import timedelta

import anyio
import pytest

import agentfsm as fsm
from agentfsm.testing import FakeService, Hang, LostReply, VirtualClock
from tests.runtime.kit import running


async def outcome_of(run, agent, meanwhile):
    async def execute():
        with pytest.raises((fsm.RunStopped, fsm.StepTimedOut)):
            await run.execute(agent)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(execute)
        await meanwhile()
    return run.outcome


@pytest.mark.parametrize(
    ("timeout", "state", "status"), [(None, "timed_out", "cancelled"), (1800, "failed", "timed_out")]
)
async def test_hours_pass_at_once(timeout, state, status):
    hang = Hang()

    async def meanwhile():
        await hang.entered()
        clock.advance(timedelta(minutes=20))
        await anyio.wait_all_tasks_blocked()
        assert not hang.interrupted
        clock.advance(timeout or 3 * 3600)

    with VirtualClock() as clock:
        run = fsm.Run(deadline=7200)
    outcome = await outcome_of(run, fsm.read(hang, timeout=timeout), meanwhile)
    assert (outcome.state, outcome.steps[0].status, outcome.still_running) == (state, status, ())
    assert hang.interrupted


def test_it_also_ticks_and_a_blocked_thread_is_released():
    hang = Hang()
    with VirtualClock(), pytest.raises(fsm.StepTimedOut):
        fsm.Run().execute_sync(fsm.read(hang.sync, timeout=0.01))
    hang.entered_sync()
    hang.release("late")
    assert (hang.sync(), hang.interrupted) == ("late", False)


def test_the_pauses_between_retries_are_skipped():
    def broken():
        raise OSError

    with VirtualClock() as clock, pytest.raises(OSError):
        fsm.Run().execute_sync(fsm.read(broken, retries=20))
    assert clock.skipped > 5


def test_a_run_made_outside_keeps_real_time():
    with VirtualClock() as clock:
        pass
    assert fsm.Run(deadline=60).execute_sync(lambda: clock.advance(600) or "in time") == "in time"


@pytest.mark.parametrize("seconds", [-1, float("nan"), float("inf")])
def test_it_only_goes_forward(seconds):
    with pytest.raises(ValueError, match="forward"):
        VirtualClock().advance(seconds)


@pytest.mark.parametrize(("honour_keys", "applied"), [(False, 4), (True, 3)])
def test_the_service_applies_a_write_and_loses_its_reply(honour_keys, applied):
    service, effect = FakeService(honour_keys=honour_keys), fsm.Effect(idempotency_key="k", tool_name="refund")
    assert isinstance(service.lookup(effect), fsm.NotApplied)
    service.lose_next_reply()
    with pytest.raises(LostReply):
        service.apply("refund", key="k")
    assert service.lookup(effect) == fsm.Applied({"id": 1, "request": "refund"})
    for key in ("k", None, None):
        service.apply("refund", key=key)
    assert len(service.applied) == applied


@pytest.mark.parametrize("inside_a_step", [False, True])
async def test_waiting_for_a_hang_fails_if_its_step_is_refused(inside_a_step):
    hang = Hang()

    async def ask():
        await hang()

    async with running(fsm.Run(max_turns=0), fsm.model(ask if inside_a_step else hang)):
        with pytest.raises(AssertionError, match=r"never entered: .* was refused"):
            await hang.entered()


def test_waiting_for_a_hang_that_nothing_calls_times_out():
    with pytest.raises(AssertionError, match=r"0\.01 s have passed"):
        Hang().entered_sync(timeout=0.01)
