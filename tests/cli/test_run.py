"""`agentfsm run`, as a process."""

import os
import re
import signal
import time

import pytest


def test_the_answer_goes_to_stdout_and_plain_progress_to_stderr(cli):
    process = cli("run agents.py:echo 'größe 42' --id job --deadline 5m")
    assert process.out == "größe 42\n"
    assert re.search(r"calling_model +think started, [45]:\d\d left", process.err)
    assert "Run job: completed after 1 turn" in process.err
    assert "\x1b" not in process.err and "größe" not in process.err
    assert cli("run agents.py:echo hi --quiet").err == ""


@pytest.mark.parametrize(
    ("line", "code", "state"),
    [
        ("fail", 1, "failed"),
        ("wait --deadline 0.2", 4, "timed_out"),
        ("loop --max-turns 2", 5, "max_turns"),
        ("loop --max-tool-calls 2", 6, "over_budget"),
        ("refund", 7, "effect_uncertain"),
    ],
)
def test_each_ending_has_its_exit_code(cli, line, code, state):
    cli.payments.fail_next("lose_reply")
    data = cli(f"run agents.py:{line} --json", code).data
    assert (data["state"], data["answer"], data["resumable"]) == (state, None, True)
    assert [effect["idempotency_key"] for effect in data["uncertain"]] == cli.payments.keys


def test_json_is_all_that_stdout_gets(cli):
    process = cli("run agents.py:noisy --json")
    assert process.data["answer"] == {"total": 3}
    assert "from the agent" in process.err and "from its child" in process.err


def test_an_error_comes_with_the_agents_own_traceback_as_text(cli):
    err = cli("run agents.py:fail", 1).err
    assert 'agents.py", line' in err and "agentfsm/runtime" not in err
    assert r"ValueError: no \x1b[31mluck" in err


def test_a_cause_and_the_errors_of_a_group_come_without_our_frames_too(cli):
    err = cli("run agents.py:fail_in_a_group", 1).err
    assert "ZeroDivisionError" in err and "agentfsm/runtime" not in err


def test_an_answer_in_bytes_is_printed_as_text(cli):
    assert cli("run agents.py:encode größe").out == "größe\n"


def test_the_resume_line_keeps_the_options_and_names_the_limit_to_raise(cli):
    options = "--trio --deadline 90.5 --max-turns none --phases agents.py:FLOW"
    err = cli(f"run agents.py:refund_in_a_phase --id job --max-tool-calls 0 {options}", 6).err
    line = err.partition("To resume it: agentfsm ")[2].strip()
    expected = options.replace("--phases", "--max-tool-calls MORE --phases")
    assert line == f"resume job agents.py:refund_in_a_phase {expected}"
    assert cli(line.replace("MORE", "1")).out == "re_1\n"
    assert cli("run agents.py:loop --id two --max-turns 1", 5).err.endswith("two agents.py:loop --max-turns MORE\n")


@pytest.mark.parametrize("start", ["{}", "try: {}\nexcept fsm.RunStopped: pass"])
def test_a_file_that_runs_its_agent_as_it_is_imported_sends_nothing(cli, start):
    (cli.folder / "script.py").write_text("from agents import *\n" + start.format("fsm.Run().execute_sync(refund)"))
    assert '__name__ == "__main__"' in cli.refusal("run script.py:refund")
    assert cli.payments.keys == []


@pytest.mark.parametrize("phases", ["shop.py", "flow.py"])
def test_an_agent_and_its_phases_share_one_copy_of_a_file(cli, phases):
    (cli.folder / "flow.py").write_text("from agents import FLOW\nprint('flow')")
    (cli.folder / "shop.py").write_text("from flow import FLOW\nprint('shop')\nmain = lambda: None")
    process = cli(f"run shop.py:main --phases {phases}:FLOW --quiet")
    assert process.out + process.err == "flow\nshop\n"


def test_a_declared_type_may_be_annotated_or_optional(cli):
    assert cli("run agents.py:annotated 1 2 3 4").out == "(1, 2, 3.0, '4')\n"


def test_arguments_get_their_declared_types(cli):
    assert cli("run agents.py:typed -- -3 0.5 no a/b.txt 007 --x").out == "(-3, 0.5, False, 'b.txt', ('007', '--x'))\n"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP], ids=lambda number: number.name)
def test_a_signal_cancels_the_run_which_can_then_be_resumed(cli, number):
    process = cli.start_held("run agents.py:block_a_thread --id job --grace 1h")
    process.send_signal(number)
    assert process.finish().returncode == 3
    line = process.err.partition("To resume it: agentfsm ")[2]
    data = cli(f"{line} --json").data
    assert (data["run_id"], data["answer"], data["turns"]) == ("job", "42", 2)


def test_a_second_signal_leaves_at_once(cli):
    process = cli.start_held("run agents.py:swallow_cancels --grace 1h")
    process.send_signal(signal.SIGINT)
    assert any("stopping" in line for line in process.stderr)
    time.sleep(0.15)  # Any sooner, it would count as the same one.
    process.send_signal(signal.SIGINT)
    assert process.wait(30) == 130


def test_a_signal_lets_a_write_finish_and_the_resume_does_not_repeat_it(cli):
    process = cli.start_held("run agents.py:refund --id job --grace 1h", "hang_after_landing", on="refund")
    process.terminate()
    assert any("stopping" in line for line in process.stderr)
    cli.payments.release()
    assert process.finish().returncode == 3
    resumed = cli("resume job agents.py:refund")
    assert resumed.out == "re_1\n" and "pay replayed, not sent again" in resumed.err
    assert len(cli.payments.keys) == 1


@pytest.mark.parametrize(
    ("agent", "stragglers"),
    [
        ("block_a_thread", []),
        ("hold_a_thread", ["hold"]),
        ("swallow_cancels", ["wait_for_ever"]),
        ("swallow_cancels --trio", ["wait_for_ever"]),
        ("block_the_loop", ["block_the_loop"]),
        ("block_an_executor", []),
    ],
)
def test_the_process_exits_though_a_tool_never_will(cli, agent, stragglers):
    process = cli.start_held(f"run agents.py:{agent} --grace 1 --json")
    process.terminate()
    assert (process.finish().returncode, process.data["still_running"]) == (3, stragglers)


def test_a_thread_that_the_agent_leaves_behind_gets_only_the_grace(cli):
    assert cli("run agents.py:leave_a_thread --grace 0.5").out == "done\n"


def test_a_reader_that_has_gone_does_not_disturb_the_run(cli):
    reader, writer = os.pipe()
    os.close(reader)
    process = cli.start("run agents.py:refund", stdout=writer, stderr=writer)
    os.close(writer)
    assert process.wait(60) == 0
    assert len(cli.payments.refunds) == 1


@pytest.mark.parametrize(("typed", "code", "answer"), [("Y\r\n", 0, "re_1"), ("\n", 0, "declined"), ("", 8, None)])
def test_a_write_is_approved_at_stdin(cli, typed, code, answer):
    process = cli("run agents.py:refund_if_approved --json", code, stdin=typed)
    assert 'Approve pay {"order": "42"}? [y/N]' in process.err
    assert (process.data["answer"], len(cli.payments.keys)) == (answer, answer == "re_1")


def test_a_question_is_answered_at_stdin(cli):
    process = cli("run agents.py:ask", stdin="\ufeffnúmero 42\r\n")
    assert "ask asks: Which order?" in process.err and process.out == "número 42\n"


def test_a_terminal_shows_the_time_left_and_no_escape_codes_of_the_agent(cli):
    shown = cli.on_a_terminal("run agents.py:wait --deadline 59", until="left | 1 turn | wait_for_ever")
    assert "running_tools | " in shown and "It was cancelled." in shown
    shown = cli.on_a_terminal("run agents.py:echo 'a\x1b]0;title\x07\nb' --quiet")
    assert shown == "a\\x1b]0;title\\x07\r\nb\r\n"


def test_an_agent_in_a_package_is_imported_once_under_its_full_name(cli):
    package = cli.folder / "src" / "shop"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text("from . import agent\n")
    (package / "colorsys.py").write_text("NAME = 'ours'\n")
    source = (
        "import colorsys\nfrom .colorsys import NAME\nprint(__name__)\nmain = lambda: [NAME, colorsys.ONE_THIRD > 0]\n"
    )
    (package / "agent.py").write_text(source, "utf-8-sig", newline="\r\n")
    process = cli("run src/shop/agent.py:main --json --quiet")
    assert (process.data["answer"], process.err) == (["ours", True], "shop.agent\n")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("agents.py", "Write FILE.py:NAME"),
        ("missing.py:main", "There is no file missing.py"),
        ("agents.py:missing", "has no 'missing'. It has: "),
        ("broken.py:main", "KeyError: 'API_KEY' (line 2)"),
        ("agents.py:NOT_A_FUNCTION", "Name a function"),
        ("agents.py:HTTPConnection host", "is a class"),
        ("agents.py:generator", "is a generator"),
        ("agents.py:echo refund order 42", "Put quotes around"),
        ("agents.py:typed x 1 no a", "count is declared as int"),
        ("agents.py:fail --deadline nan", "'nan' is not a time"),
        ("agents.py:fail --max-turns 1.5", "'1.5' is not a count"),
        ("agents.py:fail --id ''", "--id"),
        ("agents.py:fail --store agents.py", "not an agentfsm store"),
        ("agents.py:fail --store mysql://host/db", "no store for mysql://"),
    ],
)
def test_a_bad_command_line_is_explained_and_stores_nothing(cli, words, message):
    (cli.folder / "broken.py").write_text("settings = {}\nsettings['API_KEY']\n")
    assert message in cli.refusal(f"run {words}")
    assert not (cli.folder / ".agentfsm").exists()
