"""The time limits hold in processes that are patched, forked or killed."""

import os
import select
import shlex
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

PROGRAMS = Path(__file__).with_name("programs")


@contextmanager
def python(*arguments, **options):
    with subprocess.Popen([sys.executable, *arguments], **options) as process:
        try:
            yield process
        finally:
            process.terminate()


@pytest.mark.parametrize("preload", [["--preload"], []], ids=["patched after the import", "patched before it"])
def test_runs_answer_and_time_out_under_gevent(preload):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url, descriptor = f"http://127.0.0.1:{listener.getsockname()[1]}", listener.fileno()
        options = [
            f"--bind=fd://{descriptor}",
            f"--pythonpath={PROGRAMS}",
            "--no-control-socket",
            "--graceful-timeout=1",
        ]

        def ask(seconds):
            return httpx.get(f"{url}?{seconds}", timeout=20, trust_env=False).text

        with python("-m", "gunicorn", "-k", "gevent", *preload, *options, "wsgi:app", pass_fds=[descriptor]):
            assert ask(0) == "answered"
            with ThreadPoolExecutor(4) as pool:
                assert list(pool.map(ask, [60, 0.01, 60, 0.01])) == ["timed_out", "answered"] * 2


def test_a_child_that_is_forked_while_threads_run_agents_can_run_its_own():
    with python(PROGRAMS / "forks.py") as process:
        assert process.wait(100) == 0


def test_blocked_calls_are_stopped_under_a_coverage_tool_or_a_debugger():
    with python(PROGRAMS / "traced.py") as process:
        assert process.wait(30) == 0


def test_a_command_and_its_children_die_when_their_parent_is_killed(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    # It goes on only once its parent reads its output, which is more than a pipe holds.
    command = f"head -c 500000 /dev/zero; exec >{shlex.quote(str(pipe))}; sleep 30 & echo began; wait"
    with python(PROGRAMS / "command.py", command) as parent, pipe.open() as output:
        assert output.readline() == "began\n"
        parent.kill()
        # The pipe ends when the last process that holds it has gone.
        assert select.select([output], [], [], 10)[0] and output.read() == ""
