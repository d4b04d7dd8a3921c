import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from agentfsm import RUN, diagram
from agentfsm.cli import app

FLOW = """
from agentfsm import Definition, Row
print("loading")
FLOW = Definition(name="shop", states=["a", "é"], initial="a", final="é", rows=[Row({trigger}, "a", "é")])
"""


def agentfsm(line):
    return CliRunner().invoke(app, shlex.split(line))


def write_flow(trigger, path="flow.py"):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(FLOW.format(trigger=trigger), "utf-8")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    write_flow("'go'")


@pytest.mark.parametrize(
    ("format", "start"),
    {
        "dot": b"digraph",
        "svg": b"<svg",
        "png": b"\x89PNG",
        "mermaid": b"---\nconfig",
        "markdown": b"# ",
        "json": b"{",
    }.items(),
)
def test_stdout_holds_the_diagram_alone(format, start):
    result = agentfsm(f"diagram flow.py:FLOW --format {format}")
    assert result.exit_code == 0
    assert result.stdout_bytes.startswith(start)


def test_the_default_is_the_run_as_dot():
    assert agentfsm("diagram").stdout == diagram.to_dot(RUN)


def test_a_transitions_machine_is_drawn_and_checked_as_it_is():
    rows = [["send", "draft", "sent", None, None, "notify"]]
    source = f"MAIL = transitions.Machine(states=['draft', 'sent'], initial='draft', transitions={rows})"
    Path("mail.py").write_text(f"import transitions\n{source}")
    assert "| `draft` | `send` |  | `sent` |" in agentfsm("diagram mail.py:MAIL -f markdown").stdout
    assert "No dead end" in agentfsm("check mail.py:MAIL").stdout


def test_an_overview_has_files_of_its_own():
    agentfsm("diagram flow.py:FLOW --overview -f dot -o docs/")
    assert os.listdir("docs") == ["shop-overview.dot"]
    assert agentfsm("diagram flow.py:FLOW --overview --check docs").exit_code == 0
    assert "An overview is a picture" in agentfsm("diagram --overview -f json").stderr


def test_text_is_the_same_in_every_process():
    script = "from agentfsm.cli import main; main()"
    for seed in "12":
        command = [sys.executable, "-c", script, "diagram", "--check", str(Path(__file__).parents[2] / "diagrams")]
        done = subprocess.run(command, env={**os.environ, "PYTHONHASHSEED": seed}, capture_output=True, text=True)
        assert done.stdout.endswith(" files are up to date.\n"), done.stderr


def test_check_names_every_stale_file_and_a_command_that_mends_them():
    agentfsm("diagram flow.py:FLOW --no-stops -o 'my docs/'")
    check = "diagram flow.py:FLOW --no-stops --check 'my docs'"
    assert agentfsm(check).stdout == "6 files are up to date.\n"
    write_flow("'proceed'")
    result = agentfsm(check)
    assert (result.exit_code, result.stderr.count("is stale")) == (1, 6)
    agentfsm(result.stderr.partition("To update: agentfsm ")[2])
    assert agentfsm(check).exit_code == 0


def test_check_notices_an_edit_but_not_line_ends():
    agentfsm("diagram step -o step.mmd")
    path = Path("step.mmd")
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n").rstrip())
    assert agentfsm("diagram --check step.mmd").exit_code == 0
    path.write_bytes(path.read_bytes().replace(b"replay", b"repeat"))
    assert agentfsm("diagram --check step.mmd").exit_code == 1


def test_without_graphviz_images_can_be_checked_and_nothing_is_half_written(monkeypatch):
    agentfsm("diagram -o run.svg")
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    monkeypatch.setenv("PATH", "")
    assert agentfsm("diagram --check run.svg").exit_code == 0
    result = agentfsm("diagram -o out/")
    assert (result.exit_code, "agentfsm[render]" in result.stderr, Path("out").exists()) == (2, True, False)


def test_diff_exits_1_only_for_a_difference():
    agentfsm("diagram flow.py:FLOW -o old.json")
    assert agentfsm("diff old.json flow.py:FLOW").exit_code == 0
    write_flow("'proceed'")
    result = agentfsm("diff old.json flow.py:FLOW")
    assert result.exit_code == 1
    assert "| added | `a` | `proceed` |  | → `é` |" in result.stdout
    assert agentfsm("diff old.json flow.py:FLOW -o diff.svg").exit_code == 1
    assert "green: added" in Path("diff.svg").read_text("utf-8")


def test_each_side_of_a_diff_imports_its_own_neighbours():
    for side in ("old", "new"):
        write_flow("__import__('flow_names').TRIGGER", f"{side}/flow.py")
        Path(side, "flow_names.py").write_text(f"TRIGGER = {side!r}")
    assert "| removed | `a` | `old` |" in agentfsm("diff old/flow.py:FLOW new/flow.py:FLOW").stdout


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("diagram rnu", "Name run, step, "),
        ("diagram flow.py", "Write FILE.py:NAME"),
        ("diagram flow.py:Row", "Name a Definition"),
        ("diagram list.json", "not a machine's export"),
        ("diagram -o run.gif", "End it in one of"),
        ("diagram -o flow.py/run.dot", "flow.py"),
        ("diagram --check missing", "There is no missing"),
        ("diagram --check .", "no diagram named run.*"),
        ("diagram --check . -o .", "either --check or --output"),
        ("diff run step --format json", "no JSON form"),
        ("diff run broken.py:FLOW", "ZeroDivisionError"),
    ],
)
def test_bad_input_exits_2_with_the_cause(line, message):
    Path("list.json").write_text("[]")
    write_flow("1 / 0", "broken.py")
    result = agentfsm(line)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
