"""With a store, the endpoint's questions outlive its runs and its process."""

import subprocess
import sys
from pathlib import Path

import anyio
import pytest

import agentfsm as fsm
from agentfsm.integrations.core import NEVER_STARTED
from examples.loopback import Call
from tests.runtime.kit import eventually
from tests.serving.browserless import Client, approval, said
from tests.serving.test_endpoint import LARGE, called


@pytest.fixture
def store(tmp_path):
    with fsm.open_store(tmp_path / "runs.db") as store:
        yield store


def ask(client, model, reply=LARGE, **fields):
    """Returns the history as a client keeps it, and the stream that has ended at the question."""
    model.play([reply, "Refunded.", "Anything else?"])
    stream = client.ask(question := said("Refund"), **fields).until()
    return [question, called(stream)], stream


def await_pause(runs):
    anyio.run(eventually, lambda: not runs.active())


def test_an_approval_outlives_kill_9_and_exactly_that_call_goes_out_once(store, serve, model, payments, tmp_path):
    command = [sys.executable, "-m", "tests.serving.shop", model.openai_url, payments.url, tmp_path / "runs.db"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=Path(__file__).parents[2]) as server:
        try:
            with Client(server.stdout.readline().strip()) as doomed:
                history, asked = ask(doomed, model)
        finally:
            server.kill()
    client, resume = serve(store=store), [approval(asked.interrupts[0])]
    client.thread = doomed.thread
    stranger = client.open(client.body(*history, resume=resume), headers={"user": "other"})
    assert (stranger.ending["outcome"], len(fsm.questions(store))) == ({"type": "cancelled"}, 1)

    streams = [client.ask(*history, resume=resume) for _ in range(2)]

    assert [(stream.text, stream.summary["state"]) for stream in streams] == [("Refunded.", "completed")] * 2
    assert (streams[0].of("TOOL_CALL_START", "type"), streams[0].of("TOOL_CALL_RESULT", "content")) == ([], ["re_1"])
    assert ([refund["cents"] for refund in payments.refunds], len(model.requests)) == ([500], 2)


@pytest.mark.parametrize("approved", [True, False])
def test_an_answer_resumes_a_paused_run(store, serve, model, payments, runs, approved):
    client = serve(store=store, pause_after=0)
    history, asked = ask(client, model)
    await_pause(runs)
    assert asked.of("TOOL_CALL_RESULT", "type") == []
    assert client.ask(*history, resume=[approval(asked.interrupts[0], approved)]).text == "Refunded."
    assert (len(payments.refunds), len(model.requests)) == (approved, 2)


def test_a_clients_tool_is_answered_after_a_pause(store, serve, model, runs):
    client, tools = serve(store=store, pause_after=0), [{"name": "locate", "description": "", "parameters": {}}]
    history, asked = ask(client, model, Call("locate"), tools=tools)
    await_pause(runs)
    result = said("Oslo") | {"role": "tool", "toolCallId": asked.ending["outcome"]["pendingToolCallIds"][0]}
    stream = client.ask(*history, result, tools=tools)
    assert (stream.summary["state"], stream.of("TOOL_CALL_RESULT", "content")) == ("completed", [])
    assert (model.requests[-1].history[-1].text, fsm.questions(store)) == ("Oslo", [])


def test_an_answer_from_elsewhere_resumes_it_with_no_request(store, serve, model, payments, runs):
    client = serve(store=store, pause_after=0)
    history, asked = ask(client, model)
    await_pause(runs)
    assert fsm.answer(asked.interrupts[0]["id"], True, store=store)
    payments.landed.wait()
    assert client.ask(*history, resume=[approval(asked.interrupts[0], False)]).text == "Refunded."
    assert (len(payments.refunds), len(model.requests)) == (1, 2)


@pytest.mark.parametrize("by", ["stop", "new message"])
def test_a_paused_question_is_closed(store, serve, model, payments, runs, by):
    client = serve(store=store, pause_after=0)
    history, asked = ask(client, model)
    await_pause(runs)
    if by == "stop":
        client.stop()
    else:
        assert client.ask(*history, "Never mind").of("TOOL_CALL_RESULT", "content") == [NEVER_STARTED.text]
    late = client.ask(*history, resume=[approval(asked.interrupts[0])])
    assert (late.ending["outcome"]["type"], fsm.questions(store), payments.keys) == ("cancelled", [], [])


def test_an_answer_at_another_worker_reaches_the_live_run(store, serve, model, payments):
    first, second = (serve(runs=fsm.Supervisor(), store=store) for _ in range(2))
    history, asked = ask(first, model)
    second.thread = first.thread
    ending = second.ask(*history, resume=[approval(asked.interrupts[0])]).ending
    payments.landed.wait()
    assert (ending.get("code") or ending["outcome"]["type"]) in ("elsewhere", "cancelled")
    assert (first.ask(*history, resume=[approval(asked.interrupts[0])]).text, len(payments.keys)) == ("Refunded.", 1)


def test_an_answer_that_is_delivered_again_does_not_replace_a_newer_run(store, serve, model, payments, runs):
    before, client = serve(store=store), serve(runs=fsm.Supervisor(), store=store)
    history, old = ask(before, model)
    anyio.run(runs.aclose)
    fsm.answer(old.interrupts[0]["id"], False, store=store)
    client.thread = before.thread
    newer_history, newer = ask(client, model)
    assert client.ask(*history, resume=[approval(old.interrupts[0], False)]).ending["outcome"] == {"type": "cancelled"}
    assert client.ask(*newer_history, resume=[approval(newer.interrupts[0])]).text == "Refunded."
