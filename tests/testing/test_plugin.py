"""The plugin, in a pytest process of its own, found through its entry point."""

import os
import subprocess
import sys

import pytest

SUITE = """
from agentfsm import Definition, Machine, Row
from agentfsm.testing import Spec, check, table_tests

DOOR = Definition(
    name="door", states=["shut", "open"], initial="shut",
    rows=[Row("push", "shut", "open"), Row("pull", ["open", "shut"], "shut")],
)

def test_push():
    assert Machine(DOOR).fire("push")

def test_pull():
    assert Machine(DOOR, "open").fire("pull")

def test_trying_every_row_on_purpose_counts_for_nothing():
    assert check(Spec(DOOR, facts=[1]))

test_table = table_tests(DOOR, {("shut", "push"): "open", (("open", "shut"), "pull"): "shut"})
"""


@pytest.fixture
def run_pytest(tmp_path):
    def run(*options, suite=SUITE):
        (tmp_path / "test_it.py").write_text(suite)
        return subprocess.run(
            [sys.executable, "-m", "pytest", "-q", "-p", "agentfsm", *options],
            cwd=tmp_path,
            env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    return run


def test_unused_it_imports_nothing_of_ours(run_pytest):
    suite = "import sys\ndef test(): assert [m for m in sys.modules if 'agentfsm' in m] == ['pytest_agentfsm']"
    result = run_pytest(suite=suite)
    assert (result.returncode, "rows" in result.stdout) == (0, False), result.stdout


@pytest.mark.parametrize("workers", [[], ["-p", "xdist", "-n", "2"]])
def test_it_lists_the_rows_never_taken(run_pytest, workers):
    result = run_pytest("--fsm-cov", *workers)
    assert result.returncode == 0, result.stdout
    assert "door: 2 of 3 rows (66%)\n  never taken  shut: pull -> shut\n" in result.stdout
    assert result.stdout.count(" rows (") == 1


@pytest.mark.parametrize(("percent", "status"), [("66", 0), ("67", 1), ("101", 4)])
def test_the_threshold_sets_the_exit_status(run_pytest, percent, status):
    assert run_pytest("--fsm-cov-fail-under", percent).returncode == status


def test_a_machine_that_no_test_used_counts_too(run_pytest):
    result = run_pytest("--fsm-cov-fail-under=1", "-k", "table")
    assert (result.returncode, "door: 0 of 3 rows" in result.stdout) == (1, True)


def test_a_machine_that_is_named_and_missing_fails(run_pytest):
    result = run_pytest("--fsm-cov-machine=dor")
    assert (result.returncode, "No machine is named 'dor'" in result.stdout) == (1, True)


def test_each_named_machine_gets_a_diagram(run_pytest, tmp_path):
    run_pytest("--fsm-cov-machine=door", "--fsm-cov-machine=step", "--fsm-cov-diagram=out/rows.dot")
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["rows-door.dot", "rows-step.dot"]
    assert "never taken" in (tmp_path / "out/rows-door.dot").read_text()
