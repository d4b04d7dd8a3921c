"""agentfsm beside two libraries that also guard a tool's effect, each in a process of its own, against one service.

The two are installed in a virtual environment that only this benchmark uses.
"""

import json
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from benchmarks.guards.service import LEASE
from benchmarks.measure import folder_on_disk, table
from examples.loopback import Payments

ROOT = Path(__file__).parents[1]
VENV = ROOT / ".venv-ledgers"
PEERS = {"ctrlrun": "ctrlrun==0.12.2", "mycelium": "mycelium-runtime==1.38.5"}


class Trial:
    """One order, a fresh ledger, and a service that ignores keys."""

    def __init__(self, library, folder, payments, stack):
        self.library, self.folder, self.payments, self._stack = library, folder, payments, stack

    def start(self, *, lookup=True):
        python = VENV / "bin/python" if self.library in PEERS else sys.executable
        command = [python, "-m", "benchmarks.guards", self.library, self.folder, str(int(lookup))]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.worker = self._stack.enter_context(subprocess.Popen(command, cwd=ROOT, **pipes))
        self._stack.callback(self.worker.kill)

    def send(self, *, chat="first", url=None, order="42"):
        print(json.dumps([url or self.payments.url, order, chat]), file=self.worker.stdin, flush=True)

    def answer(self):
        return json.loads(self.worker.stdout.readline())

    def ask(self, **request):
        self.send(**request)
        return self.answer()

    def verdict(self, answer):
        return f"{len(self.payments.refunds)}; {answer}"

    def hang(self):
        self.payments.fail_next("hang_after_landing")
        self.send()
        while not self.payments.held.count:
            assert self.worker.poll() is None, "The worker has died."
            time.sleep(0.01)


@contextmanager
def trial(library, **options):
    with folder_on_disk() as folder, Payments() as payments, ExitStack() as stack:
        (started := Trial(library, folder, payments, stack)).start(**options)
        yield started


def lost_reply(library, **options):
    with trial(library, **options) as t:
        t.payments.fail_next("lose_reply")
        first = t.ask()
        return t.verdict(f"{first} at once" if first == "the refund" else t.ask())


def crash(library):
    with trial(library) as t:
        t.hang()
        t.worker.kill()
        time.sleep(LEASE + 1)
        t.start()
        return t.verdict(t.ask())


def stop(library):
    with trial(library) as t:
        t.hang()
        began = time.monotonic()
        t.worker.send_signal(signal.SIGINT)
        t.answer()
        seconds = time.monotonic() - began
        return t.verdict(f"{t.ask()}; stops in {seconds:.1f} s")


def repeat(library, chat="first"):
    with trial(library) as t:
        t.ask()
        return t.verdict(t.ask(chat=chat))


def refused(library):
    with trial(library) as t, socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        t.ask(url=f"http://127.0.0.1:{unheard.getsockname()[1]}")
        return t.verdict(t.ask())


def cost(library):
    with trial(library) as t:
        return f"{t.ask(order=None) * 1000:.1f} ms"


ROWS = {
    "a lost reply": lost_reply,
    "a lost reply, with no lookup": lambda library: lost_reply(library, lookup=False),
    "`kill -9` before the reply": crash,
    "Ctrl-C in a hung call": stop,
    "the same call again": repeat,
    "the same call from another chat": lambda library: repeat(library, "second"),
    "a refused connection": refused,
    "a durable write": cost,
}


def install():
    if not VENV.exists():
        subprocess.run([sys.executable, "-m", "venv", VENV], check=True)
    subprocess.run([VENV / "bin/pip", "install", "-q", "--disable-pip-version-check", *PEERS.values()], check=True)


def main():
    install()
    header = ["refunds made; what the retry gets", "agentfsm", *(pin.replace("==", " ") for pin in PEERS.values())]
    table(header, ([title, *map(scenario, ("ours", *PEERS))] for title, scenario in ROWS.items()))
