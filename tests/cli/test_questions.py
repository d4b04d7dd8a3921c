"""`pause`, `questions` and `answer`, each as a process of its own."""

import re

import anyio

import agentfsm as fsm
from tests.cli.test_store_commands import age
from tests.runtime.kit import eventually


def start_asking(cli):
    store, process = cli.store(), cli.start("run agents.py:refund_in_a_loop --id job")
    anyio.run(eventually, lambda: fsm.questions(store))
    return process


def test_ask_kill_answer_and_resume_sends_the_approved_call_once_and_pays_for_no_turn_again(cli):
    process = start_asking(cli)
    process.kill()
    process.wait()
    age(cli, "job", 60)
    listed = cli("questions --check", 1).out
    assert "Awaits approval: pay for 42" in listed and "Awaits approval: pay for 42" in cli("show job").out

    approve = re.search("To approve +agentfsm (.*)", listed)[1]
    assert "agentfsm resume job" in cli(approve).out
    assert "already" in cli.refusal(approve.replace("--yes", "--no"))

    ended = cli("resume job agents.py:refund_in_a_loop --json").data
    assert ("re_1" in ended["answer"], ended["turns"], len(cli.payments.keys)) == (True, 2, 1)
    assert cli("questions --check").out == "Nothing awaits an answer.\n"


def test_a_live_run_is_told_a_refusal_and_its_reason(cli):
    process, [question] = start_asking(cli), cli("questions --json").data
    assert "one of --yes" in cli.refusal(f"answer {question['id']}")
    assert "awaits an approval" in cli.refusal(f"answer {question['id']} --text yes")
    assert "No open question" in cli.refusal("answer zz --yes")
    assert "goes on" in cli(f"answer {question['id'][:6].upper()} --no --reason 'Too late.'").out
    assert (process.wait(), "Too late." in process.stdout.read(), cli.payments.keys) == (0, True, [])


def test_a_run_with_nobody_at_stdin_pauses_and_its_question_takes_text(cli):
    assert "To answer it: agentfsm questions" in cli("run agents.py:ask --id job", 8).err
    [question] = cli("resume job agents.py:ask --pause-after 0 --json", 8).data["questions"]
    cli(f"answer {question['id']} --text 42")
    assert (question["content"], cli("resume job agents.py:ask").out) == ("Which order?", "42\n")


def test_pause_reaches_a_run_in_another_process(cli):
    process = start_asking(cli)
    assert "has ended: paused" in cli("pause job --wait").out
    assert process.wait() == 8
    assert "nothing has changed" in cli("pause job").out
    assert "There is no run" in cli.refusal("pause other")
