"""The endpoint under uvicorn, with a real openai client behind it."""

import gc
import json
import signal
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import anyio
import pytest

import agentfsm as fsm
from agentfsm.integrations.ag_ui import Endpoint, inputs
from agentfsm.integrations.core import MAY_HAVE_HAPPENED, NEVER_STARTED
from examples.loopback import Call, Reply
from tests.runtime.kit import Flag, think
from tests.serving.browserless import Client, approval, said
from tests.serving.shop import application

SMALL, LARGE = (Call("refund", {"order_id": "42", "cents": cents}) for cents in (5, 500))
STALLED = Reply("Once upon a time", stall="text")


def outcome_of(run):
    return anyio.run(run.wait)


def called(stream):
    """The assistant's message for the stream's one tool call, as a client keeps it."""
    start, arguments = (next(e for e in stream.events if e["type"] == f"TOOL_CALL_{k}") for k in ("START", "ARGS"))
    function = {"name": start["toolCallName"], "arguments": arguments["delta"]}
    calls = [{"id": start["toolCallId"], "type": "function", "function": function}]
    return {"id": start["parentMessageId"], "role": "assistant", "toolCalls": calls}


# Disconnects and stops


@pytest.mark.parametrize("stall", ["before", "text"])
def test_a_dropped_connection_closes_the_model_request(serve, model, runs, stall):
    model.play([Reply("Once upon a time", stall=stall)])
    stream = serve().ask("Hello")
    model.held.wait()
    (run,) = runs.active()
    stream.response.close()
    model.hung_up.wait()
    assert (outcome_of(run).state, run.outcome.cause) == ("cancelled", "disconnect")


def test_a_disconnect_is_noticed_on_a_server_that_would_only_say_so_at_the_next_send(runs, anyio_backend):
    started, sent = Flag(), []
    incoming = [{"type": "http.request", "body": json.dumps({"threadId": "t", "runId": "r", "messages": []}).encode()}]

    async def agent(request, user):
        started.set()
        await anyio.sleep_forever()

    async def receive():
        return incoming.pop() if incoming else await started.wait() or {"type": "http.disconnect"}

    async def send(message):
        sent.append(message)

    async def request():
        headers = [(b"user", b"customer"), (b"content-type", b"application/json")]
        scope = {"type": "http", "method": "POST", "path": "/agent", "query_string": b"", "headers": headers}
        async with runs:
            await application(agent, runs)({**scope, "asgi": {"spec_version": "2.4"}}, receive, send)
            return await runs.active()[0].wait()

    assert anyio.run(request, backend=anyio_backend).cause == "disconnect"


def test_a_detached_run_goes_on_and_can_be_read_again(serve, model, runs):
    model.play([STALLED])
    client = serve(on_disconnect="detach")
    body = client.body("Hello")
    client.open(body).until("TEXT_MESSAGE_CONTENT").response.close()
    again = client.open(body).until("TEXT_MESSAGE_CONTENT")
    model.release()
    assert (again.text, again.summary["state"], len(model.requests)) == ("Once upon a time", "completed", 1)


def test_stop_keeps_the_text_so_far_and_has_its_own_cause(serve, model):
    model.play([STALLED])
    client = serve()
    stream = client.ask("Hello").until("TEXT_MESSAGE_CONTENT")
    assert client.stop() == [stream.summary]
    model.hung_up.wait()
    assert (stream.text, stream.summary["cause"]) == ("Once", "stop")
    assert stream.of("TEXT_MESSAGE_END", "metadata") == [{"agentfsm": {"incomplete": True}}]
    assert "usage" not in stream.ending


def test_stop_after_the_answer_leaves_it_complete_in_a_replay_too(serve, model, payments):
    model.play([SMALL, "All done."])
    client = serve()
    body = client.body("Refund")
    first = client.open(body).until()
    assert client.stop(runId=body["runId"])[0]["state"] == "completed"
    assert client.open(body).until().events == first.events
    assert (first.text, first.ending["outcome"], len(payments.refunds)) == ("All done.", {"type": "success"}, 1)
    assert first.ending["usage"] == [{"inputTokens": 20, "outputTokens": 10, "totalTokens": 30}]


def test_a_late_stop_of_a_replaced_run_spares_its_successor(serve, model):
    model.play([STALLED, STALLED])
    client = serve()
    body = client.body("One")
    old = client.open(body).until("TEXT_MESSAGE_CONTENT")
    new = client.ask("Two").until("TEXT_MESSAGE_CONTENT")
    assert client.stop(runId=body["runId"])[0]["cause"] == old.summary["cause"] == "superseded"
    model.release()
    assert (old.text, new.text, new.summary["state"]) == ("Once", "Once upon a time", "completed")


def test_the_history_gets_the_true_result_that_a_dropped_client_missed(serve, model, payments):
    model.play([SMALL, "It is done."])
    payments.fail_next("hang_after_landing")
    client = serve(grace=60)
    dropped = client.ask("Refund").until("TOOL_CALL_END")
    payments.held.wait()
    dropped.response.close()
    stream = client.ask("Refund", called(dropped), "Did it work?").until("RUN_STARTED")
    payments.release()
    assert stream.of("TOOL_CALL_RESULT", "content") == ["re_1"]
    assert [m.text for m in model.requests[-1].history if m.role == "tool"] == ["re_1"]


def test_a_call_that_this_process_never_saw_may_have_happened(serve, model):
    model.play(["I can't tell."])
    call = {"id": "call_9", "type": "function", "function": {"name": "refund", "arguments": "{}"}}
    stream = serve().ask("Refund", {"id": "m", "role": "assistant", "toolCalls": [call]}, "Well?")
    assert stream.of("TOOL_CALL_RESULT", "content") == [MAY_HAVE_HAPPENED.text]


def test_sigterm_leaves_each_run_stored_and_resumable(model, payments, tmp_path):
    model.play([STALLED, Call("find_order", {"order_id": "1"}), SMALL, LARGE])
    payments.fail_next("hang", on="order")
    payments.fail_next("hang_after_landing")
    command = [sys.executable, "-m", "tests.serving.shop", model.openai_url, payments.url, tmp_path / "runs.db"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=Path(__file__).parents[2]) as server:
        try:
            with Client(server.stdout.readline().strip()) as client:
                waits = ("TEXT_MESSAGE_CONTENT", "TOOL_CALL_END", "TOOL_CALL_END", "RUN_FINISHED")
                streams = [client.ask("Go", threadId=f"t{n}").until(kind) for n, kind in enumerate(waits)]
                payments.held.wait(2)
                server.terminate()
                told = [(s.summary["state"], s.summary["cause"], s.summary["resumable"]) for s in streams[:3]]
            assert server.wait(30) == -signal.SIGTERM
        finally:
            server.kill()
    assert told == [(state, "shutdown", True) for state in ("cancelled", "cancelled", "effect_uncertain")]
    with fsm.open_store(tmp_path / "runs.db") as store:
        (effect,) = fsm.uncertain(store)
        fsm.resolve(effect.idempotency_key, fsm.Applied("re_1"), store)
        with store.transaction(write=False) as tx:
            stored = tx.runs(limit=10)
        assert [row.stop_reason for row in stored] == ["cancel"] * 4
        for row in stored:
            run = fsm.Run.resume(row.id, store=store)
            assert (run.execute_sync(think), run.outcome.turns) == ("thought", 2)
    assert len(payments.refunds) == 1


# Owners and conflicts


def test_another_owners_ids_reach_nothing(serve, model, payments):
    model.play([LARGE, "Hello, other.", "Refunded."])
    client, other = serve(), {"user": "other"}
    body = client.body("Refund")
    resume = [approval(interrupt) for interrupt in client.open(body).interrupts]
    assert client.post("/stop", json=body, headers=other).status_code == 404
    assert client.post("/stop", json={"threadId": client.thread}, headers=other).json() == []
    assert client.open(client.body(resume=resume), headers=other).ending["outcome"] == {"type": "cancelled"}
    assert (client.open(body, headers=other).text, payments.keys) == ("Hello, other.", [])
    assert (client.ask(resume=resume).text, len(payments.refunds)) == ("Refunded.", 1)
    assert Endpoint.conversation("a/b", "c") != Endpoint.conversation("a", "b/c")


def test_a_busy_thread_or_a_closed_server_refuses_with_a_status(serve, model, runs):
    model.play([STALLED])
    client = serve(on_conflict="reject")
    stream = client.ask("One").until("TEXT_MESSAGE_CONTENT")
    assert client.post("/agent", json=client.body("Two")).status_code == 409
    anyio.run(runs.aclose)
    assert client.post("/agent", json=client.body("Three")).status_code == 503
    assert stream.summary["cause"] == "shutdown"


def test_old_transcripts_are_let_go_and_a_store_still_refuses_their_requests(serve, tmp_path):
    seen = []

    async def agent(request, user):
        seen.append(weakref.ref(fsm.current_run()))

    with fsm.open_store(tmp_path / "runs.db") as store:
        client = serve(agent, fsm.Supervisor(keep=1), store=store)
        bodies = [client.body("Hello") for _ in range(12)]
        for body in bodies:
            client.open(body).until()
        gc.collect()
        assert [run() for run in seen[:6]] == [None] * 6
        assert (client.open(bodies[0]).ending["type"], len(seen)) == ("RUN_ERROR", 12)


def test_a_redelivered_id_is_refused_before_it_can_supersede_the_live_run(serve, model, tmp_path):
    model.play(["Hello.", STALLED])
    with fsm.open_store(tmp_path / "runs.db") as store:
        before, client = (serve(runs=fsm.Supervisor(), store=store) for _ in range(2))
        old = client.body("One")
        before.open(old).until()
        live = client.ask("Two").until("TEXT_MESSAGE_CONTENT")
        assert client.open(old).ending["code"] == "repeated"
        model.release()
        assert live.summary["state"] == "completed"


# Answers


def test_the_calls_of_one_turn_are_answered_each_by_itself_and_once(serve, model, payments):
    model.play([[LARGE, Call("refund", {"order_id": "43", "cents": 700})], "One of two."])
    client = serve()
    asked = {interrupt["toolCallId"]: interrupt for interrupt in client.ask("Refund both").interrupts}
    resume = [approval(asked["call_1"], False), approval(asked["call_2"])]
    answers = [client.ask(resume=resume), client.ask(resume=resume)]
    assert [answer.text for answer in answers] == ["One of two."] * 2
    assert [refund["order_id"] for refund in payments.refunds] == ["43"]


@pytest.mark.parametrize("payload", [None, "yes", {"approved": "no"}, {"approved": True, "editedArgs": {"cents": 1}}])
def test_an_unclear_approval_is_refused_and_the_question_stays(serve, model, payments, payload):
    model.play([LARGE, "Declined."])
    client = serve()
    (interrupt,) = client.ask("Refund").interrupts
    refused = client.post("/agent", json=client.body(resume=[approval(interrupt) | {"payload": payload}]))
    assert (refused.status_code, "approved" in refused.text) == (422, True)
    abandoned = client.ask(resume=[{"interruptId": interrupt["id"], "status": "cancelled"}])
    assert (abandoned.text, payments.keys) == ("Declined.", [])


def test_an_answer_while_the_run_is_ending_starts_nothing(serve, model, payments, runs):
    model.play([LARGE])
    client, cleaning, cleaned = serve(grace=60), threading.Event(), threading.Event()
    question = said("Refund")
    (interrupt,) = client.ask(question).interrupts
    (run,) = runs.active()
    run.on_dispose(lambda: cleaning.set() or cleaned.wait())
    run.cancel()
    cleaning.wait()
    late = client.ask(question, resume=[approval(interrupt)]).until("RUN_STARTED")
    assert runs.active() == [run]
    cleaned.set()
    assert (late.of("TOOL_CALL_RESULT", "content"), late.summary["state"]) == ([NEVER_STARTED.text], "cancelled")
    assert (len(model.requests), payments.keys) == (1, [])


def test_a_question_inside_a_tool_and_an_open_stream_is_asked(serve):
    @fsm.model
    async def talk():
        yield "Before. "
        yield "After."

    @fsm.read
    async def pick():
        return await fsm.current_step().wait_for_answer("Which colour?")

    @fsm.read
    async def delegate():
        return [[text async for text in talk()], await pick()]

    async def agent(request, user):
        async for text in talk():
            if text == "Before. ":
                await delegate()

    client = serve(agent)
    first = client.ask("Hello")
    (interrupt,) = first.interrupts
    second = client.ask(resume=[approval(interrupt) | {"payload": "red"}])
    assert (interrupt["reason"], interrupt["message"]) == ("input_required", "Which colour?")
    assert [(s.text, len(s.of("TEXT_MESSAGE_END", "type"))) for s in (first, second)] == [
        ("Before. ", 1),
        ("After.", 1),
    ]
    assert second.of("TOOL_CALL_RESULT", "content")[0] == "red"


# What goes in and out


def test_text_stays_text_and_errors_keep_theirs(serve):
    odd = 'a\n\ndata: {"type":"RUN_FINISHED"}\r\u2028\ud83d'

    @fsm.read
    def broken():
        raise OSError("a secret")

    @fsm.model
    def talk():
        yield odd

    def agent(request, user):
        list(talk())
        broken()

    stream = serve(agent).ask("Hello")
    assert (stream.text, stream.ending["type"]) == (odd, "RUN_ERROR")
    assert stream.of("TOOL_CALL_RESULT", "content") == ["This call failed with OSError."]
    assert "secret" not in str(stream.events)


def test_an_answer_that_was_not_streamed_is_sent_at_the_end(serve):
    assert serve(lambda request, user: f"Hello, {user}.").ask("Hello").text == "Hello, customer."


def test_a_closing_answer_is_sent(serve):
    client = serve(lambda request, user: fsm.model(str)("In short."), max_turns=0, closing_answer=True)
    assert client.ask("Hello").text == "In short."


def test_an_answer_that_differs_from_the_streamed_text_follows_it(serve):
    @fsm.model
    def talk():
        yield "One moment. "

    def agent(request, user):
        list(talk())
        fsm.current_run().stop("A colleague will take over.")

    assert serve(agent).ask("Hello").text == "One moment. A colleague will take over."


def test_an_argument_that_is_not_data_is_shown_only_by_its_type(serve):
    class Database:
        def __repr__(self):
            return "a secret"

    find = fsm.read(lambda database, order_id: None, name="find")
    stream = serve(lambda request, user: find(Database(), "42")).ask("Hello")
    assert stream.of("TOOL_CALL_ARGS", "delta") == ['{"database": "<Database>", "order_id": "42"}']


def test_arguments_are_json_that_a_browser_can_parse(serve):
    find = fsm.read(lambda prices: None, name="find")
    stream = serve(lambda request, user: find([0, float("inf")])).ask("Hello")
    assert stream.of("TOOL_CALL_ARGS", "delta") == ['{"prices": [0, "Infinity"]}']


def test_a_reused_call_id_is_replaced(serve, model):
    model.play([Call("find_order", {"order_id": "1"}, id="same")] * 2 + ["Done."])
    assert len(set(serve().ask("Look twice").of("TOOL_CALL_START", "toolCallId"))) == 2


def test_a_client_that_reads_nothing_does_not_delay_a_stop(serve):
    flooded = threading.Event()

    @fsm.model
    async def flood():
        for _ in range(200):
            yield "x" * 100_000
        flooded.set()
        await anyio.sleep_forever()

    async def agent(request, user):
        async for _ in flood():
            pass

    client = serve(agent)
    stream = client.ask("Hello")
    flooded.wait()
    assert client.stop()[0]["state"] == "cancelled"
    assert len(stream.text) == 200 * 100_000


def test_bad_requests_are_told_why_and_replace_nothing(serve, model, monkeypatch):
    model.play([STALLED])
    monkeypatch.setattr(inputs, "BODY_LIMIT", 2**20)
    client = serve()
    good = json.dumps(client.body("Hello"))
    stream = client.open(None, content=b"\xef\xbb\xbf" + good.encode(), headers={"content-type": "application/json"})
    for content, kind, status, words in [
        (good, "text/plain", 415, "application/json"),
        (good[:-1], "application/json", 400, "not JSON"),
        ("[" * 100_000, "application/json", 400, "not JSON"),
        ("[]", "application/json", 422, "The body"),
        (" " * (2**20 + 1), "application/json", 413, "1 MiB"),
        (json.dumps({"threadId": client.thread, "runId": "r"}), "application/json", 422, "messages"),
        (json.dumps(client.body(threadId="a\0")), "application/json", 422, "threadId"),
        (json.dumps(client.body(runId="")), "application/json", 422, "runId"),
    ]:
        response = client.post("/agent", content=content, headers={"content-type": kind})
        assert (response.status_code, words in response.text) == (status, True), response.text
    stream.until("TEXT_MESSAGE_CONTENT")
    model.release()
    assert stream.summary["state"] == "completed"


@pytest.mark.parametrize("options", [{"on_disconnect": "ignore"}, {"on_conflict": "wait"}, {"deadline": -1}])
def test_a_bad_option_is_refused_where_it_is_written(runs, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Endpoint(runs, think, **options)
