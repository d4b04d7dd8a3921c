"""A phase's offer beside what the agent itself sets: instructions, a forced tool, and tools that the provider hosts."""

import agents
import pydantic_ai
import pytest
from langchain.agents import create_agent
from langchain_core.messages import HumanMessage, SystemMessage

import agentfsm as fsm
from agentfsm.integrations import google_adk, langchain, openai_agents
from agentfsm.integrations.pydantic_ai import Guard
from tests.integrations.adapters import google_adk as adk_adapter
from tests.integrations.adapters import langchain as langchain_adapter
from tests.integrations.adapters import openai_agents as agents_adapter
from tests.integrations.adapters import pydantic_ai as pydantic_adapter

TABLE = fsm.Definition(
    name="desk",
    states=["open", "quiet", "shut"],
    initial="open",
    final="shut",
    tools={"open": ["look"], "quiet": []},
    instructions={"open": "Look first.", "quiet": "Look first."},
    rows=[fsm.Row("hush", "open", "quiet"), fsm.Row("close", "quiet", "shut")],
)


def look() -> str:
    """Looks."""


def pay() -> str:
    """Pays."""


def in_openai_agents(model):
    base = agents_adapter.Agent(model, [], stream=False)
    tools = [agents.function_tool(look), agents.function_tool(pay), agents.WebSearchTool()]
    settings = agents.ModelSettings(tool_choice="pay")
    agent = agents.Agent("a", instructions="Be brief.", model=base.model, tools=tools, model_settings=settings)
    base.agent = openai_agents.guard(agent)
    return base, base.turn


def in_pydantic_ai(model):
    base = pydantic_adapter.Agent(model, [], stream=False)
    base.agent = pydantic_ai.Agent(
        base.agent.model, instructions="Be brief.", tools=[look, pay], capabilities=[Guard()]
    )
    return base, base.turn


def in_langchain(model):
    base = langchain_adapter.Agent(model, [], stream=False)
    base.agent = create_agent(base.chat, [look, pay], system_prompt="Be brief.", middleware=[langchain.Guard()])
    return base, base.turn


def in_langgraph(model):
    base = langchain_adapter.Agent(model, [], stream=False)
    guarded = langchain.Guard().model(base.chat.bind_tools([look, pay], tool_choice="pay"))

    async def turn(prompt):
        await guarded.ainvoke([SystemMessage("Be brief."), HumanMessage(prompt)])

    return base, turn


def in_google_adk(model):
    base = adk_adapter.Agent(model, [], stream=False)
    base.serve(base.runner.agent.clone({"instruction": "Be brief.", "tools": [look, pay]}), google_adk.Guard())
    return base, base.turn


@pytest.mark.parametrize("build", [in_openai_agents, in_pydantic_ai, in_langchain, in_langgraph, in_google_adk])
@pytest.mark.parametrize("phase", ["open", "quiet"])
async def test_the_agents_own_settings_still_make_a_valid_request(model, build, phase):
    agent, turn = build(model)
    model.play(["Hello."])
    await fsm.Run(phases=TABLE, phase=phase).execute(turn, "Hello.")
    await agent.aclose()
    (request,) = model.requests
    system = "".join(message.text for message in request.history if message.role == "system")
    assert system.startswith("Be brief.") and system.endswith("Look first.")
    hosted = ["web_search"] if build is in_openai_agents else []
    assert request.tools == (["look", *hosted] if phase == "open" else [])
    assert "pay" not in str(request.body.get("tool_choice"))


async def test_a_trigger_may_not_have_a_tools_name(model):
    table = fsm.Definition(
        name="t", states=["a", "b"], initial="a", final="b", rows=[fsm.Row("pay", "a", "b", by="model")]
    )
    agent, turn = in_pydantic_ai(model)
    with pytest.raises(ValueError, match="both a tool and a trigger"):
        await fsm.Run(phases=table).execute(turn, "Hello.")
    await agent.aclose()
