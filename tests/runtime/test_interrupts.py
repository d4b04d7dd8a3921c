import subprocess
import sys

LOOKING = """
import gc, threading
from agentfsm.concurrency.interrupts import Call

def look():
    return Call(look.__code__).top_frame()

gc.callbacks.append(lambda *_: threading.local())  # Freeing one takes the lock of the interpreter's list of threads.
for threshold in range(1, 20):
    gc.set_threshold(threshold)
    for _ in range(20):
        kept = [look(), []]
assert gc.isenabled()
gc.disable()
look()
assert not gc.isenabled()
"""


def test_looking_at_a_thread_does_not_deadlock_with_the_collector():
    subprocess.run([sys.executable, "-c", LOOKING], check=True, timeout=30)
