"""Stops a blocked call while every thread is traced, as under a coverage tool or a debugger."""

import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import agentfsm as fsm


def trace(frame, event, value):
    return trace


def receive():
    ours, _theirs = socket.socketpair()
    ours.recv(1)


def time_out(step):
    try:
        fsm.Run(deadline=0.2, grace=0.2).execute_sync(step)
    except fsm.RunTimedOut:
        return True


sys.settrace(trace)
threading.settrace(trace)
assert time_out(fsm.model(receive))
assert time_out(fsm.model(lambda: time.sleep(600)))
assert ThreadPoolExecutor().submit(time_out, fsm.read(receive)).result()
