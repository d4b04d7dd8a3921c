"""The `agentfsm` command on a postgresql:// URL, with no Temporal."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from typer.main import get_command

import agentfsm as fsm
from agentfsm.cli import app
from agentfsm.store import postgres as postgres_store
from tests.scale.fleet import ROOT
from tests.servers import free_port

pytestmark = pytest.mark.scale
AGENT = f"{ROOT}/tests/scale/agents.py:by_command"


class Shell(ExitStack):
    def __init__(self, url, password, folder):
        super().__init__()
        self.url, self.password, self.folder = url, password, folder

    def start(self, *words, by_variable=False):
        command = [Path(sys.executable).with_name("agentfsm"), *words, *(() if by_variable else ("--store", self.url))]
        environment = os.environ | ({"AGENTFSM_STORE": self.url} if by_variable else {})
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL, "text": True}
        process = self.enter_context(subprocess.Popen(command, cwd=self.folder, env=environment, **streams))
        self.callback(process.kill)
        return process

    def finish(self, process, code=0):
        out, errors = process.communicate()
        assert self.password not in out + errors
        assert process.returncode == code, out + errors
        return out + errors if code else out

    def __call__(self, *words, code=0, **options):
        return self.finish(self.start(*words, **options), code)


@pytest.fixture
def shell(postgres, postgres_url, tmp_path):
    with Shell(postgres_url, postgres.password, tmp_path) as shell:
        yield shell
    assert not list(tmp_path.iterdir())


def test_a_run_is_reviewed_resolved_resumed_shown_and_pruned(shell, payments):
    payments.fail_next("lose_reply")
    assert "agentfsm review --store URL" in shell("run", AGENT, payments.url, "false", "--id", "job", code=7)
    [key] = payments.keys

    assert f"agentfsm resolve {key} --applied --store URL" in shell("review")
    assert "effect_uncertain" in shell("runs", by_variable=True)
    assert "uncertain" in shell("show", "job")
    assert "confirmed" in shell("resolve", key[:8], "--applied", "--result", '{"id": "re_1", "amount": "19.99"}')
    assert shell("resume", "job", AGENT, payments.url, "false") == "re_1\n"
    assert payments.keys == [key]

    assert json.loads(shell("show", "job", "--json"))["attempt"] == 2
    assert key in shell("show", "job", "--html")
    assert shell("prune", "--older-than", "0") == "Removed 1 run.\n"


def test_a_cancel_reaches_a_step_in_another_process(shell, payments):
    payments.fail_next("hang", on="order")
    worker = shell.start("run", AGENT, payments.url, "--id", "job")
    payments.held.wait()
    assert "has ended: cancelled" in shell("cancel", "job", "--wait")
    shell.finish(worker, 3)
    assert payments.calls == {"order": 1}


def test_a_process_is_killed_in_a_write_and_a_resume_does_not_repeat_it(shell, payments):
    payments.fail_next("hang_after_landing")
    worker = shell.start("run", AGENT, payments.url, "--id", "job")
    payments.held.wait()
    worker.kill()
    assert shell("resume", "job", AGENT, payments.url) == "re_1\n"
    assert payments.calls == {"order": 2, "refund": 1, "lookup": 1}


def test_processes_that_start_at_once_on_an_empty_database_and_one_conversation_send_once(shell, payments):
    payments.fail_next("hang_before_landing", on="order", times=4)
    workers = [shell.start("run", AGENT, payments.url, "--conversation", "chat") for _ in range(4)]
    payments.held.wait(4, timeout=90)
    payments.release()
    assert [shell.finish(worker) for worker in workers] == ["re_1\n"] * 4
    assert len(payments.keys) == 1


@pytest.mark.parametrize("trouble", ["a wrong password", "no server"])
def test_no_command_shows_the_password_of_a_store_that_it_cannot_open(shell, postgres, payments, trouble):
    if trouble == "no server":
        shell.url, cause = shell.url.replace(f":{postgres.port}/", f":{free_port()}/"), "Connection refused"
    else:
        shell.url, cause = shell.url.replace(shell.password, f"{shell.password}x"), "password authentication failed"
    agent = [AGENT, payments.url]
    words = {"run": agent, "resume": ["job", *agent], "show": ["job"], "cancel": ["job"], "resolve": ["k", "--applied"]}
    words |= {"pause": ["job"], "answer": ["q", "--yes"], "reconcile": [AGENT.partition(":")[0]]}
    commands = get_command(app).commands
    names = [name for name, command in commands.items() if any("--store" in each.opts for each in command.params)]
    assert len(names) >= 8

    for name in names:
        assert cause in shell(name, *words.get(name, ()), code=2)
    assert "--store" in shell("runs", "--help", by_variable=True)
    assert not payments.calls


def test_a_cancel_is_heard_by_its_notification_and_not_by_polling(shell, monkeypatch):
    with fsm.open_store(shell.url) as store:
        while store.await_cancels(0.01):  # Until it is listening.
            monkeypatch.setattr(postgres_store, "_SWEEP", float("inf"))
        assert not store.await_cancels(0.6)
        shell("cancel", "job")
        assert store.await_cancels(30)
