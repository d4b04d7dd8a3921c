"""Sync code that holds the caller's thread is interrupted within `grace`. If it can't be, the run ends without it."""

import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

import agentfsm as fsm
from tests.promises.kit import SLACK

DEADLINE, GRACE = 0.1, 0.3
BOUND = DEADLINE + GRACE + SLACK


def spin():
    until = time.monotonic() + 20
    while time.monotonic() < until:
        pass


def sleep():
    time.sleep(20)


def wait():
    threading.Event().wait(20)


def time_out(agent):
    run, began = fsm.Run(deadline=DEADLINE, grace=GRACE), time.monotonic()
    with pytest.raises(fsm.RunStopped):
        run.execute_sync(agent)
    assert time.monotonic() - began < BOUND
    assert fsm.Run().execute_sync(fsm.read(lambda: time.sleep(0.05) or "usable")) == "usable"
    return run.outcome


places = pytest.mark.parametrize(
    ("place", "state"),
    [(lambda code: code, "timed_out"), (fsm.read, "timed_out"), (fsm.write, "effect_uncertain")],
    ids=["agent", "read", "write"],
)


@places
@pytest.mark.parametrize("code", [spin, sleep, wait])
def test_code_on_the_main_thread_is_interrupted(code, place, state):
    assert time_out(place(code)).state == state


@places
def test_python_code_on_another_thread_is_interrupted(place, state):
    with ThreadPoolExecutor() as pool:
        assert pool.submit(time_out, place(spin)).result().state == state


def test_a_cleanup_that_holds_the_thread_is_interrupted_and_the_others_run():
    cleaned = []

    def agent():
        fsm.current_run().on_dispose(lambda: cleaned.append(threading.current_thread()))
        fsm.current_run().on_dispose(sleep)

    began = time.monotonic()
    fsm.Run(grace=2).execute_sync(agent)
    assert time.monotonic() - began < 2 + SLACK and cleaned == [threading.current_thread()]


@pytest.mark.parametrize("handled", ["the usual signals", "every signal"])
def test_the_applications_signal_handlers_are_neither_called_nor_replaced(handled):
    usual = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM}
    every = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD}
    numbers, heard = every if handled == "every signal" else usual, []

    def handler(number, frame):
        heard.append(number)

    def agent():
        assert {signal.getsignal(number) for number in numbers} == {handler}
        spin()

    before = {number: signal.signal(number, handler) for number in numbers}
    try:
        assert time_out(agent).state == "timed_out"
    finally:
        after = {signal.signal(number, old or signal.SIG_DFL) for number, old in before.items()}
    assert (after, heard) == ({handler}, [])


def test_a_run_whose_code_cannot_be_reached_still_ends_within_grace():
    store, stuck = fsm.open_store(":memory:"), threading.Lock()
    run = fsm.Run(store=store, deadline=DEADLINE, grace=GRACE)

    async def outcome():
        with anyio.fail_after(BOUND):
            return await run.wait()

    with ThreadPoolExecutor() as pool, stuck:
        caller = pool.submit(run.execute_sync, fsm.read(lambda: stuck.acquire(), name="stuck"))
        ended = anyio.run(outcome)
        assert (ended.state, ended.stored) == ("timed_out", True) and "stuck" in ended.still_running
        assert fsm.Run.resume(run.id, store=store).execute_sync(lambda: "resumed") == "resumed"
        assert not caller.done()
    assert isinstance(caller.exception(), fsm.RunTimedOut)
