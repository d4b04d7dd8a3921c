"""The MCP tools of Pydantic AI and LangChain, whose sessions the guard is never given."""

from contextlib import asynccontextmanager

import pytest
from langchain.mcp import MCPAdapter
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from pydantic_ai.mcp import MCPToolset

import agentfsm as fsm
from agentfsm.integrations import mcp
from agentfsm.testing.conformance.chat import steps
from agentfsm.testing.conformance.shop import REFUND
from examples.loopback import Call
from tests.integrations.adapters import langchain, pydantic_ai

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
