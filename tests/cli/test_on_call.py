"""What whoever is on call does about a doubt: find the run, read about it, look it up and resume."""

import json
import re
import signal

from tests.cli.test_store_commands import age, lose_a_reply

AGENT = "agents.py:refund_with_a_lookup"


def test_a_doubt_is_explained_looked_up_and_resumed(cli, tmp_path):
    cli.payments.fail_next("lose_reply")
    cli(f"run {AGENT} 42 --id job", 7)
    assert "failed with ConnectionError, so it is uncertain" in cli("reconcile agents.py", 1).out
    for shown in (cli("review").out, cli("show job").out):
        assert '{"cents": 100}' in shown and re.search("Raised +RemoteDisconnected", shown)
        assert re.findall(r"Lookup (\d) +\d{4}-.*: failed with ConnectionError", shown) == ["1", "2"]
    assert "effect_uncertain (in doubt)" in cli("runs").out

    (tmp_path / "service is up").touch()
    [settled] = json.loads(cli("reconcile agents.py --json").out)
    assert (settled["status"], settled["lookups"][-1]["answer"]) == ("confirmed", "said applied")
    assert "(settled, awaiting resume)" in cli("runs").out and "confirmed by find_refund_if_up" in cli("show job").out
    assert all("said applied" in cli(f"show job {form}").out for form in ("", "--html"))

    assert "--new-arguments" in cli(f"resume job {AGENT} 24", 2).err
    assert (cli(f"resume job {AGENT} 42").out, len(cli.payments.keys)) == ("re_1\n", 1)


def test_other_arguments_can_be_meant_and_are_then_the_runs_own(cli):
    cli("run agents.py:refund 42 --id job --max-turns 0", 5)
    cli("resume job agents.py:refund 24 --max-turns 0 --new-arguments", 5)
    cli("resume job agents.py:refund 42", 2)
    assert cli("resume job agents.py:refund 24").out == "re_1\n"


def test_a_watch_settles_a_dead_processs_write_and_leaves_one_that_has_no_lookup(cli, tmp_path):
    (tmp_path / "service is up").touch()
    lose_a_reply(cli, "7", options="--id plain")
    process = cli.start_held(f"run {AGENT} --id job", "hang_after_landing", on="refund")
    process.kill()
    process.wait()
    cli.payments.release()
    watch = cli.start("reconcile agents.py --watch --every 50ms")
    assert "pay for 7: no lookup in this file" in watch.stdout.readline()
    age(cli, "job", 60)
    assert "pay for 42: its lookup said applied, so it is confirmed" in watch.stdout.readline()
    watch.send_signal(signal.SIGINT)
    assert watch.wait() == 0


def test_a_file_that_cannot_reconcile_is_refused(cli, tmp_path):
    lose_a_reply(cli)
    (tmp_path / "empty.py").touch()
    (tmp_path / "eager.py").write_text("import agentfsm as fsm\nfsm.Run().execute_sync(print)")
    for file, words in {"empty.py": "has no lookup", "eager.py": "starts a run", "none.py": "There is no file"}.items():
        assert words in cli(f"reconcile {file}", 2).err


def test_runs_are_found_and_one_that_met_anothers_doubt_is_in_doubt_too(cli):
    lose_a_reply(cli, "A-1", options="--id first --conversation chat")
    cli("run agents.py:refund A-1 --id second --conversation chat", 7)

    def found(options):
        return {run["id"]: run["in_doubt"] for run in json.loads(cli(f"runs --json {options}").out)}

    assert found("--conversation chat --newer-than 1h") == {"first": True, "second": True}
    assert (found("--subject ' a-1'"), found("--older-than 1h")) == ({"first": True}, {})
    assert cli("runs --owner-lost").out == "No run matches.\n"
    assert "May have happened: pay for A-1" in cli("show second").out
