"""The commands that work on a store, as processes."""

import getpass
import re

import pytest
from attrs import evolve

import agentfsm as fsm
from agentfsm.store.protocol import StoredRun

DAY = 86400


def lose_a_reply(cli, order="42", fault="lose_reply", options="--id job"):
    cli.payments.fail_next(fault)
    return cli(f"run agents.py:refund '{order}' {options}", 7)


def put(cli, *runs):
    with cli.store().transaction() as tx:
        for run in runs:
            tx.put_run(run)


def age(cli, run_id, seconds):
    """As if all of it had happened that much earlier."""
    with cli.store().transaction() as tx:
        run = tx.run(run_id)
        tx.put_run(evolve(run, updated_at=run.updated_at - seconds, lease_until=run.lease_until - seconds))
        for effect in tx.effects_of(run_id):
            tx.put_effect(evolve(effect, sent_at=effect.sent_at - seconds, updated_at=effect.updated_at - seconds))


@pytest.mark.parametrize(
    ("fault", "label", "more", "answer", "sent"),
    [
        ("lose_reply", "If it did", """--result '{"id": "re_9"}'""", "re_9", 1),
        ("lose_request", "If not", "", "re_1", 2),
    ],
)
def test_the_printed_commands_lead_from_an_uncertain_write_to_the_answer(cli, fault, label, more, answer, sent):
    err = lose_a_reply(cli, fault=fault, options="--id job --store 'my runs.db'").err
    review, resume = re.findall(r"To \w+ it: agentfsm (.*)", err)
    listed = cli(f"{review} --check", 1).out
    assert "pay for 42" in listed and cli.payments.keys[0] in listed

    cli(re.search(f"{label} +agentfsm (.*)", listed)[1] + f" {more}")

    assert cli(f"{review} --check").out == "Nothing is uncertain.\n"
    assert cli(resume.replace("ARGS", "42")).out == f"{answer}\n"
    assert (len(set(cli.payments.keys)), len(cli.payments.refunds)) == (sent, 1)
    cli.env["AGENTFSM_STORE"] = "my runs.db"
    assert re.search(rf"(confirmed|not_applied) by {getpass.getuser()}, \d{{4}}-", cli("show job").out)


def test_the_next_run_of_a_conversation_does_not_repeat_an_uncertain_write(cli):
    lose_a_reply(cli, options="--conversation chat")
    cli("run agents.py:refund --conversation chat", 7)
    assert len(cli.payments.keys) == 1


@pytest.mark.parametrize(("hours", "code"), [(23, 0), (25, 7)])
def test_an_idempotent_write_whose_key_has_expired_goes_to_review(cli, hours, code):
    cli.payments.honour_keys = True
    process = cli.start_held("run agents.py:refund_idempotently --id job", "hang_after_landing", on="refund")
    process.kill()
    process.wait()
    cli.payments.release()
    age(cli, "job", hours * 3600)

    cli("resume job agents.py:refund_idempotently", code)

    assert (len(cli.payments.keys), len(cli("review --json").data)) == ((1, 1) if code else (2, 0))


def test_a_verdict_is_checked_and_cannot_be_reversed(cli):
    lose_a_reply(cli)
    key = cli.payments.keys[0][:8]
    assert "either --applied or --not-applied" in cli.refusal(f"resolve {key}")
    assert "--result is not JSON" in cli.refusal(f"resolve {key} --applied --result re_1")
    assert "NaN is no JSON value" in cli.refusal(f"resolve {key} --applied --result [NaN]")
    assert "No unresolved write has a key that starts with 'zz'" in cli.refusal("resolve zz --applied")
    assert cli(f"resolve ' {key.upper()} ' --applied --by ops --json").data["status"] == "confirmed"
    assert "it is confirmed" in cli.refusal(f"resolve {cli.payments.keys[0]} --not-applied")
    assert "result can't be changed" in cli.refusal(f"resolve {cli.payments.keys[0]} --applied --result 7")
    cli(f"resolve {cli.payments.keys[0]} --applied")
    assert cli("show job --json").data["records"][-1]["by"] == "ops"


def test_a_write_whose_process_was_killed_comes_up_for_review_only_then(cli):
    process = cli.start_held("run agents.py:refund --id job", "hang_after_landing", on="refund")
    assert cli("review --json").data == []
    assert "in flight" in cli.refusal(f"resolve {cli.payments.keys[0]} --not-applied")
    process.kill()
    process.wait()
    age(cli, "job", 60)
    assert [effect["idempotency_key"] for effect in cli("review --json").data] == cli.payments.keys
    assert "(owner lost, in doubt)" in cli("runs --owner-lost").out
    shown, page = cli("show job").out, cli("show job --html").out
    for words in ("(owner lost)", "has gone silent", "May have happened: pay for 42", "agentfsm resume job"):
        assert words in shown and words in page
    assert "ended: effect_uncertain" in cli("cancel job --wait").out


@pytest.mark.parametrize("resumable", [False, True])
def test_cancel_stops_a_run_in_another_process(cli, resumable):
    process = cli.start_held("run agents.py:wait")
    [run] = cli("runs --json").data
    ended = cli(f"cancel {run['id'][:6]} --wait --json" + " --resumable" * resumable).data
    assert (ended["id"], ended["state"], ended["resumable"]) == (run["id"], "cancelled", resumable)
    assert process.finish().returncode == 3
    cli(f"resume '{run['id'][:6].upper()} ' agents.py:echo hi --new-arguments", 0 if resumable else 2)


def test_cancel_says_when_it_has_made_an_end_final(cli):
    cli("run agents:loop --id job --max-turns 0", 5)
    assert "Nothing has changed" in cli("cancel job --resumable").out
    assert "can no longer be resumed" in cli("cancel job").out
    assert "Nothing has changed" in cli("cancel job").out


def test_cancel_before_the_start_does_not_hit_a_run_with_a_longer_name(cli):
    longer = cli.start_held("run agents.py:block_a_thread --id job-10", "hang_before_landing")
    assert "no run 'job-1' yet" in cli("cancel job-1").out
    assert "nothing to wait for" in cli.refusal("cancel job-1 --wait")
    cli("run agents.py:refund --id job-1", 3)
    cli.payments.release()
    assert (longer.finish().returncode, cli.payments.keys) == (0, [])


def test_a_run_is_neither_started_twice_nor_resumed_once_it_has_completed(cli):
    cli("run agents.py:refund --id job")
    assert "use agentfsm resume" in cli.refusal("run agents.py:refund --id job")
    assert "has completed" in cli.refusal("resume job agents.py:refund")
    assert "no run 'other'" in cli.refusal("resume other agents.py:refund")
    assert len(cli.payments.keys) == 1


def test_a_phase_survives_a_resume(cli):
    cli("run agents.py:refund_in_a_phase --id job --phases agents.py:FLOW --max-turns 0", 5)
    assert "--phases" in cli.refusal("resume job agents.py:refund")
    assert cli("resume job agents.py:refund --phases agents.py:FLOW --json").data["phase"] == "paying"


def test_runs_are_listed_filtered_and_found_by_the_start_of_an_id(cli):
    states = {"abc1": "completed", "abc2": "failed", "xyz": "failed"}
    put(cli, *(StoredRun(id=id, state=state, created_at=at) for at, (id, state) in enumerate(states.items())))
    assert [run["id"] for run in cli("runs --state FAILED --json").data] == ["xyz", "abc2"]
    process = cli("runs --limit 2")
    assert [line.split()[0] for line in process.out.splitlines()] == ["ID", "xyz", "abc2"]
    assert "raise --limit" in process.err
    assert cli("show x --json").data["id"] == "xyz"
    assert "is the start of abc2, abc1" in cli.refusal("show abc")
    assert "There is no run '%'" in cli.refusal("show %")


def test_names_stay_text_in_the_terminal_and_on_the_page(cli):
    err = lose_a_reply(cli, "<b>\x1b[2J", options="--id job --conversation '\x1b[2J'").err
    for text in (err, cli("review").out, cli("runs").out, cli("show job").out):
        assert "\x1b" not in text and r"\x1b[2J" in text
    cli("show job --html --output run.html")
    page = (cli.folder / "run.html").read_text("utf-8")
    assert "<svg" in page and "&lt;b&gt;" in page and cli.payments.keys[0] in page
    assert cli("show job --html").out == page
    assert "Add --output" in cli.on_a_terminal("show job --html")


def test_prune_removes_old_runs_and_nothing_unresolved(cli):
    lose_a_reply(cli)
    cli("run agents.py:refund --id old")
    put(cli, StoredRun(id="new", state="completed", updated_at=4e9))
    for run_id in ("job", "old"):
        age(cli, run_id, 40 * DAY)
    assert "has no unit" in cli.refusal("prune --older-than 30")
    assert cli("prune --older-than '7 weeks, 1 Day' --json").data == {"removed": 0}
    assert cli("prune").out == "Removed 1 run.\n"
    assert {run["id"] for run in cli("runs --json").data} == {"job", "new"}
    assert len(fsm.uncertain(cli.store())) == 1


@pytest.mark.parametrize("line", ["runs", "review", "cancel job", "prune", "resume job agents.py:fail"])
def test_the_wrong_folder_does_not_pass_for_an_empty_store(cli, line):
    assert "There is no store at .agentfsm/runs.db" in cli.refusal(line)
    assert not (cli.folder / ".agentfsm").exists()


def test_a_module_and_a_format_in_capitals_are_understood(cli):
    assert "triage" in cli("diagram agents:FLOW --format MERMAID").out
