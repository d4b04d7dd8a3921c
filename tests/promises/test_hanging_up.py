"""Stop reaches a sync call of the real OpenAI client: it closes the connection, and nothing is sent afterwards."""

import ssl
import threading

import openai
import pytest
import trustme

import agentfsm as fsm
from examples.loopback import Reply, ScriptedModel

QUESTION = {"model": "scripted", "messages": [{"role": "user", "content": "Hello"}]}


class ModelOverTls(ScriptedModel):
    authority = trustme.CA()

    def get_request(self):
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        self.authority.issue_cert("127.0.0.1").configure_cert(context)
        connection, address = super().get_request()
        return context.wrap_socket(connection, server_side=True, do_handshake_on_connect=False), address

    def handle_error(self, request, client_address):
        """A client that hangs up ends its TLS session with no goodbye."""


@pytest.fixture(params=["http", "https"])
def server(request):
    with ModelOverTls() if request.param == "https" else ScriptedModel() as server:
        server.openai_url = server.openai_url.replace("http", request.param)
        yield server


@pytest.fixture
def client(server):
    context = ssl.create_default_context()
    ModelOverTls.authority.configure_trust(context)
    http = openai.DefaultHttpxClient(verify=context, trust_env=False)
    with openai.OpenAI(base_url=server.openai_url, api_key="none", http_client=http) as client:
        yield client


class Ask:
    """Tells when the client's call has ended, after which it can send no retry."""

    def __init__(self, client):
        self.ended = threading.Event()
        self._create = client.chat.completions.create

    def once(self):
        try:
            return self._create(**QUESTION).choices[0].message.content
        finally:
            self.ended.set()


@pytest.mark.parametrize("kind", [fsm.model, fsm.read], ids=["on its own thread", "on the caller's thread"])
def test_a_stopped_call_closes_its_connection_and_sends_no_retry(server, client, kind):
    server.play(["first", Reply("never", stall="before"), "next"])
    assert fsm.Run().execute_sync(kind(Ask(client).once)) == "first"  # The next call reuses this connection.
    run, ask = fsm.Run(grace=30), Ask(client)
    server.held.then(run.cancel)

    with pytest.raises(fsm.RunCancelled):
        run.execute_sync(kind(ask.once))

    server.hung_up.wait(timeout=5)
    assert ask.ended.is_set() and len(server.requests) == 2
    assert run.outcome.seconds < 5 and not run.outcome.still_running
    assert fsm.Run().execute_sync(kind(Ask(client).once)) == "next"


def test_a_call_that_times_out_is_hung_up_on_too(server, client):
    server.play([Reply("never", stall="before"), "a retry"])
    ask = Ask(client)
    with pytest.raises(fsm.StepTimedOut):
        fsm.Run().execute_sync(fsm.model(ask.once, timeout=1))
    server.hung_up.wait(timeout=5)
    assert ask.ended.wait(5) and len(server.requests) == 1


@pytest.mark.parametrize("kind", [fsm.model, fsm.read], ids=["on its own thread", "on the caller's thread"])
def test_a_call_that_is_stopped_during_its_back_off_sends_no_retry(server, client, kind):
    server.play([Reply("busy", status=500), "a retry"])
    run, ask = fsm.Run(), Ask(client)
    server.arrived.then(threading.Timer(0.1, run.cancel).start)  # The client's first back-off is at least 0.375 s.

    with pytest.raises(fsm.RunCancelled):
        run.execute_sync(kind(ask.once))

    assert ask.ended.wait(5) and len(server.requests) == 1


def test_a_stopped_stream_closes_its_connection(server, client):
    server.play([Reply("one two", stall="text")])
    run = fsm.Run(grace=30)

    def agent():
        for chunk in fsm.model(client.chat.completions.create)(**QUESTION, stream=True):
            if chunk.choices[0].delta.content:
                threading.Timer(0.05, run.cancel).start()

    with pytest.raises(fsm.RunCancelled):
        run.execute_sync(agent)
    server.hung_up.wait(timeout=5)
    assert run.outcome.seconds < 5 and not run.outcome.still_running
