"""Against a real server process, which passes each call on to the payment service."""

import asyncio
import socket
import subprocess
import sys
import uuid
from contextlib import contextmanager
from pathlib import Path

import agents
import pytest
from agents.mcp import MCPServerStreamableHttp
from mcp import Client, MCPError, StdioServerParameters, types
from mcp.server.mcpserver import Context, Image, MCPServer

import agentfsm as fsm
from agentfsm.integrations import anthropic, mcp, openai
from agentfsm.integrations.openai_agents import guard as guard_agent
from agentfsm.testing.conformance.chat import Chat, kinds
from agentfsm.testing.conformance.shop import FIND, REFUND, Shop
from examples.loopback import Call, Payments
from tests.integrations.adapters import openai_agents, openai_chat

SERVER = str(Path(__file__).with_name("mcp_server.py"))


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
def service():
    """Shared, as a server takes seconds to start."""
    with Payments() as payments:
        yield payments


@pytest.fixture
def payments(service):
    yield service
    service.release()
    service.honour_keys = False
    service.refunds.clear()
    service.keys.clear()


@contextmanager
def http_server(payments):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, SERVER, payments.url, str(listener.fileno())]
        with subprocess.Popen(command, pass_fds=[listener.fileno()]) as process:
            try:
                yield f"http://127.0.0.1:{listener.getsockname()[1]}/mcp", process
            finally:
                process.kill()


@pytest.fixture(scope="module")
def url(service):
    with http_server(service) as (url, _):
        yield url


@pytest.fixture(scope="module", params=["stdio", "HTTP", "HTTP with the older handshake"])
async def client(request, service, url):
    server = (
        url if "HTTP" in request.param else StdioServerParameters(command=sys.executable, args=[SERVER, service.url])
    )
    async with Client(server, mode="legacy" if "older" in request.param else "auto") as client:
        yield client


async def call(guarded, request, run=None):
    return await (run or fsm.Run()).execute(guarded.call_tool, request.name, request.arguments)


async def cancelled_in(guarded, request, payments, error, **limits):
    """Also waits until the server has given up its own request, which shows that the stop has reached it."""
    run, hung_up = fsm.Run(grace=1, **limits), payments.hung_up.count
    payments.held.then(run.cancel, payments.held.count + 1)
    with pytest.raises(error):
        await call(guarded, request, run)
    await asyncio.wait_for(payments.hung_up.reached(hung_up + 1), 20)
    return run.outcome


@pytest.mark.parametrize("session", [False, True], ids=["Client", "ClientSession"])
async def test_tools_become_steps_and_a_write_carries_its_key(client, payments, session):
    guarded = mcp.guard(client.session if session else client, reads={"find_order"})
    read, write = fsm.Run(), fsm.Run()
    assert "1999" in (await call(guarded, FIND, read)).content[0].text
    assert "re_1" in (await call(guarded, REFUND, write)).content[0].text
    assert kinds(read) + kinds(write) == ["read", "write"]
    assert payments.keys == [write.outcome.steps[0].idempotency_key]
    assert len((await guarded.list_tools()).tools) == 3


async def test_a_stop_reaches_the_server(client, payments):
    guarded = mcp.guard(client, trusted=True)
    payments.fail_next("hang", on="order")
    outcome = await cancelled_in(guarded, FIND, payments, fsm.RunCancelled)
    assert outcome.still_running == ()
    assert not (await call(guarded, FIND)).is_error


async def test_a_servers_word_counts_only_if_it_is_trusted(client, payments):
    payments.fail_next("hang", on="order")
    outcome = await cancelled_in(mcp.guard(client), FIND, payments, fsm.EffectUncertain)
    assert 'mcp.guard(client, writes={"find_order": {...}})' in str(outcome)
    run = fsm.Run()
    await call(mcp.guard(client, trusted=True, writes={"find_order"}), FIND, run)
    assert kinds(run) == ["write"]


async def test_an_idempotent_hint_is_no_key(client, payments):
    payments.honour_keys, once = True, Call("refund_once", REFUND.arguments)
    payments.fail_next("lose_reply")
    with pytest.raises(fsm.EffectUncertain):
        await call(mcp.guard(client, trusted=True, writes={"refund_once"}), once)
    assert len(payments.keys) == 1
    payments.fail_next("lose_reply")
    assert not (await call(mcp.guard(client, writes={"refund_once": {"idempotent": True}}), once)).is_error
    assert len(payments.refunds) == 2 and payments.keys[1] == payments.keys[2]


async def test_a_cancel_proves_nothing_about_a_write(client, payments):
    conversation = uuid.uuid4().hex
    payments.fail_next("hang_after_landing")
    await cancelled_in(mcp.guard(client), REFUND, payments, fsm.EffectUncertain, conversation=conversation)
    guarded = mcp.guard(client, writes={"refund": {"reconcile": Shop(payments).lookup}})
    result = await call(guarded, REFUND, fsm.Run(conversation=conversation))
    assert "re_1" in result.content[0].text and len(payments.refunds) == 1


async def test_a_result_that_the_agent_never_got_is_replayed_whole(client, payments):
    guarded, conversation = mcp.guard(client), uuid.uuid4().hex
    run = fsm.Run(conversation=conversation, grace=20)
    payments.landed.then(run.cancel, payments.landed.count + 1)
    with pytest.raises(fsm.RunCancelled):
        await call(guarded, REFUND, run)
    assert await call(guarded, REFUND, fsm.Run(conversation=conversation)) == run.outcome.steps[0].result
    assert len(payments.refunds) == 1


async def test_an_error_result_leaves_a_declared_write_uncertain_unless_it_is_in_not_applied(client, payments):
    payments.fail_next("error_after_landing")
    with pytest.raises(fsm.EffectUncertain):
        await call(mcp.guard(client, writes={"refund"}), REFUND)
    for declarations in (
        {},
        {"writes": {"refund": {"not_applied": mcp.ToolFailed}}},
        {"writes": {"refund"}, "not_applied": mcp.ToolFailed},
    ):
        payments.fail_next("decline")
        guarded = mcp.guard(client, **declarations)
        result = await call(guarded, REFUND)
        assert result.is_error and "402" in result.content[0].text
        payments.fail_next("decline")
        reply = {"output": [{"type": "function_call", "name": "refund", "arguments": REFUND.json}]}
        (told,) = await fsm.Run().execute(openai.Tools(await guarded.functions()).run, reply, [])
        assert "402" in told["output"]


async def test_a_reads_error_result_is_retried_and_then_returned(client, payments):
    payments.fail_next("error_before_landing", on="order", times=2)
    run = fsm.Run()
    assert (await call(mcp.guard(client, reads={"find_order": {"retries": 1}}), FIND, run)).is_error
    assert kinds(run) == ["read", "read"]


async def test_a_call_that_does_not_fit_is_no_uncertainty(client, payments):
    for request, text in [(Call("refund", {"order_id": "42"}), "'cents' is a required"), (Call("pay"), "no tool")]:
        result = await call(mcp.guard(client), request)
        assert result.is_error and text in result.content[0].text
    assert payments.keys == []


async def test_outside_a_run_the_error_shows_the_missing_line(client):
    with pytest.raises(fsm.NoActiveRun, match=r"fsm\.Run\(\)\.execute"):
        await mcp.guard(client).call_tool("find_order", FIND.arguments)


async def test_a_server_that_dies_in_a_write(payments):
    with http_server(payments) as (url, process):
        payments.fail_next("hang_after_landing")
        payments.held.then(process.kill, payments.held.count + 1)

        async def agent():
            async with Client(url) as client:
                return await mcp.guard(client).call_tool("refund", REFUND.arguments)

        with pytest.raises(fsm.EffectUncertain):
            await fsm.Run().execute(agent)
    assert len(payments.refunds) == 1


def board(posted, name="board", error=None):
    """A server in this process."""
    server = MCPServer(name, log_level="CRITICAL")

    @server.tool()
    async def post(text: str, channel: str = "general") -> str:
        posted.append(text)
        if error is not None:
            raise error
        return name

    return Client(server)


async def test_the_same_call_to_two_servers_is_two_writes_and_twice_to_one_is_a_twin():
    first, second = [], []
    async with mcp.guard(board(first, "staff")) as one, mcp.guard(board(second, "public")) as other:

        async def agent():
            calls = (each.call_tool("post", {"text": "hi"}) for each in (one, other, other))
            return await asyncio.gather(*calls, return_exceptions=True)

        *results, twin = await fsm.Run().execute(agent)
    assert first == second == ["hi"] and isinstance(twin, fsm.AlreadyApplied)
    assert [result.content[0].text for result in results] == ["staff", "public"]


@pytest.mark.parametrize("code", [types.INVALID_REQUEST, types.METHOD_NOT_FOUND, types.INVALID_PARAMS])
async def test_a_protocol_error_may_come_after_the_effect(code):
    """As when the tool goes on to ask the client for something that it doesn't offer."""
    posted = []
    async with board(posted, error=MCPError(code=code, message="Elicitation not supported")) as client:
        with pytest.raises(fsm.EffectUncertain):
            await call(mcp.guard(client), Call("post", {"text": "hi"}))
    assert posted == ["hi"]


async def test_a_rule_gets_the_default_of_an_argument_that_was_left_out():
    posted, asked = [], []
    async with board(posted) as client:
        guarded = mcp.guard(client, writes={"post": {"subject": lambda channel: asked.append(channel)}})
        await call(guarded, Call("post", {"text": "hi"}))
    assert (posted, asked) == (["hi"], ["general"])


async def test_a_tuple_fits_an_array():
    server = MCPServer("sums", log_level="CRITICAL")

    @server.tool()
    def add(numbers: list[int]) -> int:
        return sum(numbers)

    async with Client(server) as client:
        assert (await call(mcp.guard(client), Call("add", {"numbers": (1, 2)}))).content[0].text == "3"


async def test_a_write_that_asks_for_input_is_sent_again_with_it():
    server, posted = MCPServer("board", log_level="CRITICAL"), []

    @server.tool()
    async def post(context: Context) -> str | types.InputRequiredResult:
        if context.request_state is None:
            return types.InputRequiredResult(request_state="asked")
        posted.append(context.request_state)
        return "posted"

    async def agent(session):
        question = await session.call_tool("post", allow_input_required=True)
        return await session.call_tool("post", request_state=question.request_state, allow_input_required=True)

    async with Client(server) as client:
        run = fsm.Run()
        assert (await run.execute(agent, mcp.guard(client.session))).content[0].text == "posted"
    assert posted == ["asked"] and [step.effect_status for step in run.outcome.steps] == ["not_applied", "confirmed"]


async def test_an_image_reaches_the_model_as_an_image_or_is_only_named():
    server = MCPServer("camera", log_level="CRITICAL")
    server.add_tool(lambda: ["A cat:", Image(data=b"cat", format="png")], name="look")
    async with Client(server) as client:
        functions = await mcp.guard(client).functions()

        async def shown(module, reply):
            (message,) = await fsm.Run().execute(module.Tools(functions).run, {"role": "assistant", **reply}, [])
            return message

        block = await shown(anthropic, {"content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}]})
        item = await shown(openai, {"output": [{"type": "function_call", "name": "look", "arguments": ""}]})
        chat = await shown(openai, {"tool_calls": [{"function": {"name": "look", "arguments": ""}}]})
    source = {"type": "base64", "media_type": "image/png", "data": "Y2F0"}
    assert block["content"][0]["content"] == [{"type": "text", "text": "A cat:"}, {"type": "image", "source": source}]
    assert item["output"][1] == {"type": "input_image", "image_url": "data:image/png;base64,Y2F0"}
    assert chat["content"] == "A cat:\n[The tool returned image/png data, which can't be shown here.]"


def test_a_bad_line_says_how_to_mend_it(url):
    with pytest.raises(TypeError, match=r"mcp\.Client"):
        mcp.guard(url)
    with pytest.raises(TypeError, match="True or False"):
        mcp.guard(Client(url), trusted="no")


@pytest.fixture(params=["a plain loop", "OpenAI Agents"])
async def chat(request, url, model, payments):
    """`chat.connect(trusted)` gives it the server's tools."""
    if request.param == "a plain loop":
        async with Chat(openai_chat.Agent, False, model, payments) as chat, Client(url) as client:

            async def connect(trusted):
                chat.agent.tools = chat.agent.Tools(
                    await mcp.guard(client, trusted=trusted, writes={"refund"}).functions()
                )

            chat.connect = connect
            chat.build([])
            yield chat
    else:
        server = MCPServerStreamableHttp({"url": url}, client_session_timeout_seconds=30)
        async with Chat(openai_agents.Agent, False, model, payments) as chat, server:

            async def connect(trusted):
                agent = agents.Agent("Shop", model=chat.agent.model, mcp_servers=[server])
                chat.agent.agent = guard_agent(agent, trusted=[server] * trusted, writes={"refund"})

            chat.connect = connect
            chat.build([])
            yield chat


@pytest.mark.parametrize("trusted", [False, True])
async def test_an_agent_is_stopped_in_a_servers_tool(chat, payments, trusted):
    await chat.connect(trusted)
    chat.model.play([[REFUND], [FIND]])
    payments.fail_next("hang", on="order")
    held, hung_up = payments.held.count, payments.hung_up.count
    error = fsm.RunCancelled if trusted else fsm.EffectUncertain
    await chat.cancelled_when(lambda: payments.held.count > held, error=error)
    await asyncio.wait_for(payments.hung_up.reached(hung_up + 1), 20)
    results = dict(await chat.next_turn())
    assert "re_1" in results["refund"] and ("interrupted" if trusted else "may have happened") in results["find_order"]


async def test_an_agent_is_not_shown_an_error_that_it_could_retry_a_write_on(chat, payments):
    await chat.connect(True)
    chat.model.play([FIND, Call("refund", {"order_id": "42"}), REFUND, REFUND])
    payments.fail_next("error_before_landing", on="order")
    payments.fail_next("error_after_landing")
    await chat.stopped(chat.run(), fsm.EffectUncertain)
    (_, read), (_, misfit), (_, write) = await chat.next_turn()
    assert "500" in read and "don't fit" in misfit and "may have happened" in write
    assert len(payments.refunds) == 1


async def test_the_sdks_own_retries_do_not_repeat_a_write(url, model, payments):
    options = {"client_session_timeout_seconds": 2, "max_retry_attempts": 2, "retry_backoff_seconds_base": 0}
    async with Chat(openai_agents.Agent, False, model, payments) as chat:
        chat.build([FIND, REFUND, "Refunded."])
        async with MCPServerStreamableHttp({"url": url}, **options) as server:
            agent = agents.Agent("Shop", model=chat.agent.model, mcp_servers=[server])
            chat.agent.agent = guard_agent(agent, trusted=[server])
            payments.fail_next("hang", on="order")
            payments.fail_next("hang_after_landing")
            outcome = await chat.stopped(chat.run(), fsm.EffectUncertain)
    assert "1999" in chat.results()[0][1]
    assert payments.keys == [outcome.uncertain[0].idempotency_key]
