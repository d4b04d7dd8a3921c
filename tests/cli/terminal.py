"""Runs the real command in an empty folder, beside a payment service."""

import json
import os
import pty
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import agentfsm as fsm
from examples.loopback import Payments

COMMAND = Path(sys.executable).with_name("agentfsm")


class Process(subprocess.Popen):
    def finish(self, stdin=None):
        self.out, self.err = self.communicate(stdin, timeout=60)
        return self

    @property
    def data(self):
        return json.loads(self.out)


class Terminal(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.payments = self.enter_context(Payments())
        self.env = {**os.environ, "PAYMENTS": self.payments.url, "TERM": "xterm", "PYTHONUTF8": "1"}
        self.env.pop("AGENTFSM_STORE", None)
        shutil.copy(Path(__file__).with_name("agents.py"), folder)

    def start(self, line, **streams):
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | streams
        words = [COMMAND, *shlex.split(line)]
        process = self.enter_context(Process(words, cwd=self.folder, env=self.env, encoding="utf-8", **streams))
        self.callback(process.kill)
        return process

    def __call__(self, line, code=0, stdin=""):
        process = self.start(line).finish(stdin)
        assert process.returncode == code, process.err
        return process

    def refusal(self, line):
        process = self(line, code=2)
        assert not process.out and "Traceback" not in process.err
        return process.err

    def start_held(self, line, fault="hang", on="order"):
        """Returns once the service is holding the agent's request."""
        self.payments.fail_next(fault, on=on)
        held = self.payments.held.count
        process = self.start(line)
        self.payments.held.wait(held + 1)
        return process

    def on_a_terminal(self, line, until=None):
        """All that it shows. When `until` has been shown, it is told to stop."""
        ours, theirs = pty.openpty()
        process = self.start(line, stdout=theirs, stderr=theirs)
        os.close(theirs)
        shown = b""
        with open(ours, "rb", buffering=0) as screen, suppress(OSError):  # Linux ends a terminal with an error.
            while chunk := screen.read(4096):
                shown += chunk
                if until and until.encode() in shown:
                    until = None
                    process.terminate()
        return shown.decode()

    def store(self):
        return self.enter_context(fsm.open_store(self.folder / ".agentfsm/runs.db"))
