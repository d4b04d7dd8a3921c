"""The package installs from its wheel and from a git URL, with its declared dependencies alone."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
UV = (sys.executable, "-m", "uv", "--quiet")
AGENT = """
from importlib.resources import files

import agentfsm as fsm


def main(order):
    fsm.model(print)("thinking")
    data = [(files("agentfsm") / name).is_file() for name in ("py.typed", "diagram/page.html")]
    return fsm.write(lambda order: [order, fsm.__file__, *data], name="refund")(order)
"""


def call(*words, cwd):
    env = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "AGENTFSM_STORE")}
    process = subprocess.run(words, cwd=cwd, env=env, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository of the files as they are now, committed or not."""
    folder = tmp_path_factory.mktemp("source")
    shutil.copytree(ROOT / "agentfsm", folder / "agentfsm")
    for name in ("pyproject.toml", "pytest_agentfsm.py", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    settings = ("-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false")
    for words in (("init",), ("add", "."), (*settings, "commit", "-m", "Test")):
        call("git", *words, cwd=folder)
    return folder


@pytest.mark.timeout(300)
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_it_installs_and_runs_an_agent_outside_the_checkout(source, tmp_path, origin):
    requirement = f"git+{source.as_uri()}"
    if origin == "wheel":
        call(*UV, "build", "--python", sys.executable, "--out-dir", tmp_path / "dist", cwd=source)
        [requirement] = (tmp_path / "dist").glob("*.whl")
    call(*UV, "venv", "--python", sys.executable, "env", cwd=tmp_path)
    call(*UV, "pip", "install", "--python", "env", requirement, cwd=tmp_path)
    (tmp_path / "agent.py").write_text(AGENT)
    command = tmp_path / "env/bin/agentfsm"

    outcome = json.loads(call(command, "run", "agent.py:main", "42", "--json", cwd=tmp_path))

    order, module, *data_files = outcome["answer"]
    assert (order, data_files, outcome["stored"]) == ("42", [True, True], True)
    assert Path(module).is_relative_to(tmp_path / "env")
    assert outcome["run_id"] in call(command, "show", outcome["run_id"], "--html", cwd=tmp_path)
