"""What is particular to Strands Agents. The contract itself is in the conformance suite."""

import asyncio
import json
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import strands
from mcp import StdioServerParameters, stdio_client
from strands import ToolContext, hooks, middleware, tool
from strands.models.openai import OpenAIModel
from strands.session import SnapshotSessionManager
from strands.storage import LocalFileStorage
from strands.tools.mcp import MCPClient

import agentfsm as fsm
from agentfsm.integrations.strands import Guard
from examples.loopback import Call

PAY = Call("pay", {"cents": 5})


@pytest.fixture
def build(model):
    def build(*tools, guard=None, **options):
        scripted = OpenAIModel(client_args={"base_url": model.openai_url, "api_key": "none"}, model_id="m")
        plugins = [] if guard is None else [Guard(**guard)]
        return strands.Agent(scripted, tools=list(tools), plugins=plugins, callback_handler=None, **options)

    return build


def paying(paid, then=lambda: None):
    @tool
    async def pay(cents: int = 9999) -> str:
        """Pays."""
        paid.append(cents)
        then()
        return "card 4242"

    return pay


def told(messages):
    return [block["toolResult"]["content"] for each in messages for block in each["content"] if "toolResult" in block]


def lose_the_reply():
    raise ConnectionError


async def test_its_events_and_history_are_the_same_guarded_as_alone(build, model):
    @tool
    async def count():
        """Streams its progress."""
        yield "one"
        yield "two"

    @tool
    def decline() -> str:
        """Turns the call down."""
        raise ValueError("no")

    async def converse(agent):
        model.play([Call("count", id="a"), Call("decline", id="b"), Call("pay", {"cents": "5"}, "c"), "Done."])
        events = [sorted(event) async for event in agent.stream_async("Go.")]
        return events, [message["content"] for message in agent.messages]

    tools = count, decline, paying([])
    assert await fsm.Run().execute(converse, build(*tools, guard={})) == await converse(build(*tools))


def test_a_sync_call_is_guarded(build, model):
    paid = []
    model.play([PAY, PAY])
    agent = build(paying(paid, lose_the_reply), guard={})
    with pytest.raises(fsm.EffectUncertain):
        fsm.Run().execute_sync(agent, "Pay.")
    assert paid == [5] and "may have happened" in str(told(agent.messages))


@pytest.mark.parametrize(
    ("arguments", "text"), [('{"cents": "many"}', "Validation failed"), ('{"cents": 1', "cut off")]
)
async def test_bad_or_half_arguments_are_never_sent_and_leave_no_doubt(build, model, arguments, text):
    paid = []
    model.play([Call("pay", arguments), "Sorry."])
    agent = build(paying(paid), guard={"writes": {"pay"}})
    await fsm.Run().execute(agent.invoke_async, "Pay.")
    assert paid == [] and text in str(told(agent.messages))


async def test_a_stop_saves_the_result_to_the_session_as_the_hooks_have_redacted_it(build, model, tmp_path):
    def redact(event: hooks.AfterToolCallEvent):
        event.result = json.loads(json.dumps(event.result).replace("4242", "****"))

    def agent():
        session = SnapshotSessionManager("chat", storage=LocalFileStorage(str(tmp_path)))
        return build(paying([], lambda: fsm.current_run().cancel()), guard={}, hooks=[redact], session_manager=session)

    model.play([PAY])
    with pytest.raises(fsm.RunCancelled):
        await fsm.Run().execute(agent().invoke_async, "Pay.")
    assert told(agent().messages) == [[{"text": "card ****"}]]


async def test_middleware_that_retries_does_not_repeat_a_write(build, model):
    async def twice(context, next_fn):
        for _ in range(2):
            async for event in next_fn(context):
                yield event

    paid = []
    model.play([PAY])
    agent = build(paying(paid, lose_the_reply), guard={})
    agent.add_middleware(middleware.ExecuteToolStage, twice)
    with pytest.raises(fsm.EffectUncertain):
        await fsm.Run().execute(agent.invoke_async, "Pay.")
    assert paid == [5]


async def test_an_interrupt_says_that_a_write_was_not_applied(build, model):
    paid = []

    @tool(context=True)
    def pay(cents: int, tool_context: ToolContext) -> str:
        """Asks first."""
        paid.append(tool_context.interrupt("approval"))
        return "paid"

    model.play([PAY, "Paid."])
    agent = build(pay, guard={"writes": {"pay"}})
    (question,) = (await fsm.Run(conversation="asking").execute(agent.invoke_async, "Pay.")).interrupts
    answer = [{"interruptResponse": {"interruptId": question.id, "response": "yes"}}]
    assert str(await fsm.Run(conversation="asking").execute(agent.invoke_async, answer)) == "Paid.\n"
    assert paid == ["yes"]


async def test_an_agent_that_is_a_tool_is_guarded_with_no_further_line(build, model):
    paid = []
    clerk = build(paying(paid, lose_the_reply), name="clerk")
    model.play([Call("clerk", {"input": "Pay."}), PAY, PAY])
    agent = build(clerk.as_tool(), guard={})
    with pytest.raises(fsm.EffectUncertain) as stopped:
        await fsm.Run().execute(agent.invoke_async, "Have it paid.")
    assert [effect.tool_name for effect in stopped.value.outcome.uncertain] == ["pay"] and paid == [5]
    assert "may have happened" in str(told(agent.messages))
    model.play(["Hello."])
    assert str(await clerk.invoke_async("Hello.")) == "Hello.\n"


async def test_a_direct_call_of_a_tool_is_a_step(build):
    run, agent = fsm.Run(), build(paying([]), guard={})
    await run.execute(asyncio.to_thread, agent.tool.pay, cents=5)
    assert [step.effect_status for step in run.outcome.steps] == ["confirmed"]


async def test_an_mcp_tools_own_error_is_believed_but_not_its_timeout(build, model, payments):
    server = StdioServerParameters(
        command=sys.executable, args=[str(Path(__file__).with_name("mcp_server.py")), payments.url]
    )
    refund = Call("refund", {"order_id": "42", "cents": 500})
    model.play([Call("refund", {"order_id": "42"}), refund, refund, refund])
    payments.fail_next("decline")
    payments.fail_next("hang_after_landing")
    with MCPClient(lambda: stdio_client(server)) as client:
        (remote,) = (each for each in client.list_tools_sync() if each.tool_name == "refund")
        remote.timeout = timedelta(seconds=1)
        agent = build(remote, guard={})
        with pytest.raises(fsm.EffectUncertain):
            await fsm.Run().execute(agent.invoke_async, "Refund.")
    misfit, declined, lost = map(str, told(agent.messages))
    assert "don't fit" in misfit and "402" in declined and "may have happened" in lost and len(payments.refunds) == 1


async def test_each_model_call_is_offered_its_phase(build, model, caplog):
    till = fsm.Definition(
        name="till",
        states=["shut", "open", "done"],
        initial="shut",
        final=["done"],
        tools={"shut": [], "open": ["pay"]},
        instructions={"shut": "Unlock it first."},
        rows=[fsm.Row("unlock", "shut", "open", by="model"), fsm.Row("paid", "open", "done", on="pay")],
    )
    paid = []
    model.play([PAY, Call("unlock"), PAY, "Paid."])
    await fsm.Run(phases=till).execute(build(paying(paid), guard={}, system_prompt="Be brief.").invoke_async, "Pay.")
    assert [request.tools for request in model.requests] == [["unlock"], ["unlock"], ["pay"], []] and paid == [5]
    prompts = [[each.text for each in request.history if each.role == "system"] for request in model.requests[1:3]]
    assert prompts == [["Be brief.\nUnlock it first."], ["Be brief."]]
    assert "not found" not in caplog.text
