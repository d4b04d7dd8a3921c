"""Each framework's own MCP tools."""

import sys
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import pytest
from agents.mcp import MCPServerStdio
from google.adk.tools.mcp_tool import McpToolset, StdioConnectionParams
from langchain.mcp import MCPAdapter
from mcp import StdioServerParameters
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from pydantic_ai.mcp import MCPToolset

import agentfsm as fsm
from agentfsm.integrations import mcp
from agentfsm.testing.conformance.chat import steps
from agentfsm.testing.conformance.shop import REFUND
from examples.loopback import Call
from tests.integrations.adapters import google_adk, langchain, openai_agents, pydantic_ai

pytestmark = pytest.mark.filterwarnings("ignore:.*is in beta")

TOO_MUCH = Call("refund", {"order_id": "42", "cents": 9000})


@pytest.fixture
def keys():
    return []


@pytest.fixture(params=["pydantic_ai", "langchain"])
def agent(request, model, keys):
    server = MCPServer("shop", log_level="CRITICAL")

    @server.tool()
    async def refund(order_id: str, cents: int, context: Context) -> str:
        keys.append((context.request_context.meta or {}).get(mcp.IDEMPOTENCY_KEY))
        if cents > 5000:
            raise ToolError("That is too much.")
        return "refunded"

    @asynccontextmanager
    async def opened(script, **options):
        model.play(script)
        if request.param == "langchain":
            async with MCPAdapter(server) as adapter:
                agent = langchain.Agent(model, await adapter.list_tools(), stream=False, **options)
                yield agent.turn
        else:
            agent = pydantic_ai.Agent(model, [], stream=False, **options)
            yield lambda prompt: agent.turn(prompt, toolsets=[MCPToolset(server)])
        await agent.aclose()

    return opened


async def say(agent, script, run, **options):
    async with agent(script, **options) as turn:

        async def ask():
            return await turn("Refund order 42.")

        return await (run.execute(ask) if run else ask())


async def test_a_write_gets_its_key_and_arguments_that_do_not_fit_are_never_sent(agent, keys):
    await say(agent, [Call("refund", {"order_id": "42"}), REFUND, "Done."], run := fsm.Run(), writes={"refund"})
    misfit, sent = steps(run.outcome, "refund")
    assert misfit.effect_status == "not_applied" and keys == [sent.idempotency_key]


@pytest.mark.parametrize("declared", [{}, {"writes": {"refund": {"not_applied": mcp.ToolFailed}}}], ids=str)
async def test_a_servers_error_reaches_the_model_as_it_does_alone(agent, model, declared):
    told = []
    for run, options in ((None, {"guarded": False}), (fsm.Run(), declared)):
        assert await say(agent, [TOO_MUCH, "Sorry."], run, **options) == "Sorry."
        told.append(model.requests[-1].history[-1].text)
    assert told[0] == told[1] and "too much" in told[0]


async def test_a_servers_error_leaves_a_declared_write_uncertain(agent, keys):
    with pytest.raises(fsm.EffectUncertain):
        await say(agent, [TOO_MUCH, TOO_MUCH], fsm.Run(), writes={"refund"})
    assert len(keys) == 1


@pytest.mark.filterwarnings("ignore:.*EXPERIMENTAL")
@pytest.mark.parametrize("framework", ["openai_agents", "google_adk"])
async def test_an_error_that_a_framework_takes_for_output_reaches_the_model_as_alone(framework, model, payments):
    command = {"command": sys.executable, "args": [str(Path(__file__).with_name("mcp_server.py")), payments.url]}
    told = []
    async with AsyncExitStack() as stack:
        if framework == "openai_agents":
            server = await stack.enter_async_context(MCPServerStdio(command, client_session_timeout_seconds=30))
        else:
            params = StdioConnectionParams(server_params=StdioServerParameters(**command), timeout=30)
            server = McpToolset(connection_params=params)
        for guarded in (False, True):
            if framework == "openai_agents":
                agent = openai_agents.Agent(model, [], stream=False, guarded=guarded)
                agent.agent.mcp_servers = [server]
            else:
                agent = google_adk.Agent(model, [server], stream=False, guarded=guarded)
            stack.push_async_callback(agent.aclose)
            model.play([REFUND, "Sorry."])
            payments.fail_next("decline")
            assert await (fsm.Run().execute(agent.turn, "Go.") if guarded else agent.turn("Go.")) == "Sorry."
            told.append(model.requests[-1].history[-1].text)
    assert told[0] == told[1] and "402" in told[0]
