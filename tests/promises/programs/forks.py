"""Forks again and again while threads run agents. Each child must finish one run, and stop another at its deadline."""

import multiprocessing
import threading
import time

import agentfsm as fsm

ask, note = fsm.model(str), fsm.write(str)


def agent(turns):
    return [note(ask(turn)) for turn in range(turns)]


def serve():
    while True:
        fsm.Run().execute_sync(agent, 20)


def child():
    assert fsm.Run().execute_sync(agent, 1) == ["0"]
    try:
        fsm.Run(deadline=0.01, grace=0.05).execute_sync(fsm.model(time.sleep), 60)
    except fsm.RunTimedOut:
        return
    raise AssertionError("It wasn't stopped.")


for _ in range(4):
    threading.Thread(target=serve, daemon=True).start()
for _ in range(40):
    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(20)
    assert process.exitcode == 0, f"A child ended with {process.exitcode}."
