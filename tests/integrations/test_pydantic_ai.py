"""What is particular to Pydantic AI. The contract itself is in test_conformance.py."""

import asyncio
import datetime
from contextlib import aclosing, suppress
from dataclasses import dataclass

import httpx
import openai
import pydantic
import pydantic_ai
import pytest
from pydantic_ai import (
    Agent,
    ApprovalRequired,
    CallDeferred,
    DeferredToolRequests,
    DeferredToolResults,
    FunctionToolset,
    ModelRetry,
    RunContext,
    Tool,
    ToolReturn,
    UsageLimits,
    capture_run_messages,
)
from pydantic_ai.capabilities import Capability, ModelFallback, ProcessHistory
from pydantic_ai.conversation_store import InMemoryConversationStore
from pydantic_ai.exceptions import ToolFailed
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from pydantic_ai.tools import ToolAnnotations, ToolDefinition
from pydantic_ai.toolsets import AbstractToolset, DynamicToolset, ToolsetTool, WrapperToolset
from pydantic_core import SchemaValidator, core_schema

import agentfsm as fsm
from agentfsm.integrations.pydantic_ai import Guard
from agentfsm.testing.conformance import chat as conversation
from agentfsm.testing.conformance.chat import Progress, kinds, plain_only, status, steps
from agentfsm.testing.conformance.shop import FIND, READS, REFUND, Shop, until
from examples.loopback import Call, Reply
from tests.integrations.adapters import pydantic_ai as adapter

PROMPT = "Refund order 42."
STOCK = Call("check_stock")
MAY_PAUSE = [str, DeferredToolRequests]


class Chat(conversation.Chat):
    def tool(self, name, **options):
        return Tool(self.shop.tools[name], **options)

    def new(self, tools=("find_order", "refund"), reads=READS, writes=(), capabilities=(), model=None, **options):
        tools = [self.tool(tool) if isinstance(tool, str) else tool for tool in tools]
        capabilities = [Guard(reads=reads, writes=writes), *capabilities]
        return Agent(model or self.agent.agent.model, tools=tools, capabilities=capabilities, **options)

    def use(self, script, *tools, **options):
        self.model.play(script)
        self.agent.agent = self.new(*tools, **options)
        return self.agent.agent

    async def turn(self, run=None, prompt=PROMPT, **options):
        return await (run or self.run()).execute(self.agent.turn, prompt, **options)

    async def decide(self, run=None, **results):
        return await self.turn(run, None, deferred_tool_results=DeferredToolResults(**results))


@pytest.fixture
async def chat(stream, model, payments):
    async with Chat(adapter.Agent, stream, model, payments) as chat:
        chat.build([])
        yield chat


# Ways to run it, and to get hold of the history


async def by_run_stream(agent):
    async with agent.run_stream(PROMPT) as result:
        return "".join([text async for text in result.stream_text(delta=True, debounce_by=None)])


async def by_run_stream_events(agent):
    async with agent.run_stream_events(PROMPT) as events:
        return [event async for event in events][-1].result.output


async def by_iter(agent):
    async with agent.iter(PROMPT) as nodes:
        async for _ in nodes:
            pass
    return nodes.result.output


async def by_run(agent):
    return (await agent.run(PROMPT)).output


every_way = pytest.mark.parametrize("way", [by_run, by_run_stream, by_run_stream_events, by_iter])


@plain_only
@every_way
async def test_every_way_to_run_it_takes_steps(chat, way):
    run = chat.run()
    assert await run.execute(way, chat.use([FIND, REFUND, "It is refunded."])) == "It is refunded."
    assert kinds(run) == ["model", "read", "model", "write", "model"] and run.outcome.usage == fsm.Usage(30, 15)
    assert {step.status for step in run.outcome.steps} == {"succeeded"}


@plain_only
@every_way
@pytest.mark.parametrize("stop", ["cancel", "lost reply", "max_turns"])
async def test_every_way_to_run_it_leaves_a_true_history(chat, payments, way, stop):
    agent = chat.use([[STOCK, REFUND]], [chat.tool("check_stock", sequential=True), "refund"])
    run = chat.run(max_turns=1, grace=0.4)
    if stop != "max_turns":
        payments.fail_next("hang_after_landing" if stop == "cancel" else "lose_reply")
        payments.held.then(run.cancel)
    with capture_run_messages() as chat.agent.messages, pytest.raises(fsm.RunStopped) as stopped:
        await run.execute(way, agent)
    assert stopped.value.outcome.still_running == ()
    (_, stock), (_, refund) = await chat.next_turn()
    assert stock == "7 in stock" and ("re_1" if stop == "max_turns" else "may have happened") in refund


@plain_only
@pytest.mark.parametrize("way", [by_run_stream, by_run_stream_events])
async def test_a_cancel_in_a_stream_keeps_its_text(chat, way):
    agent, run = chat.use([Reply("One moment.", stall="text")]), chat.run()
    progress = Progress(run)
    with capture_run_messages() as chat.agent.messages:
        running = asyncio.create_task(run.execute(way, agent))
    await until(progress.text.is_set)
    run.cancel()
    with pytest.raises(fsm.RunCancelled):
        await running
    assert run.outcome.steps[0].text == "One" and run.outcome.still_running == ()
    assert await chat.next_turn() == []


@plain_only
async def test_a_stream_that_its_reader_leaves(chat):
    async def first_word(agent):
        async with agent.run_stream(PROMPT) as result, aclosing(result.stream_text(debounce_by=None)) as texts:
            return await anext(texts)

    run = chat.run()
    assert await run.execute(first_word, chat.use([Reply("One moment.", stall="text")])) == "One"
    assert run.state == "completed" and run.outcome.still_running == ()


@plain_only
async def test_the_error_of_a_streams_reader_is_not_replaced(chat):
    async def choke(agent):
        async with agent.run_stream(PROMPT) as result:
            async for text in result.stream_text(debounce_by=None):
                raise ValueError(text)

    with pytest.raises(ValueError, match="One"):
        await chat.run().execute(choke, chat.use([Reply("One moment.", stall="text")]))


def run_sync(agent):
    return agent.run_sync(PROMPT).output


def run_stream_sync(agent):
    with agent.run_stream_sync(PROMPT) as result:
        return result.get_output()


@pytest.mark.parametrize("way", [run_sync, run_stream_sync])
def test_sync_ways_to_run_it(model, payments, way):
    tools = Shop(payments, sync=True).tools
    http = openai.DefaultAsyncHttpxClient(headers={"Connection": "close"})  # None outlives the loop that opened it.
    provider = OpenAIProvider(base_url=model.openai_url, api_key="none", http_client=http)
    agent = Agent(OpenAIChatModel("m", provider=provider), tools=tools.values(), capabilities=[Guard(reads=READS)])
    model.play([REFUND, FIND])
    payments.fail_next("hang", on="order")
    run = fsm.Run(grace=0.5)
    payments.held.then(run.cancel)
    with capture_run_messages() as history, pytest.raises(fsm.RunCancelled):
        run.execute_sync(way, agent)
    assert status(run.outcome, "refund") == "succeeded" and "interrupted" in history[-1].parts[0].content


@plain_only
async def test_the_lines_that_keep_a_history_survive_a_run_that_never_starts(chat):
    agent, history, refused = chat.use([FIND, "Found."]), [], chat.run()
    refused.cancel()
    for run in (chat.run(max_turns=1), refused, chat.run()):
        with capture_run_messages() as captured, suppress(fsm.RunStopped):
            await run.execute(agent.run, PROMPT, message_history=history)
        history = captured or history
    assert "1999" in dict(chat.results())["find_order"]


async def test_the_outcome_has_the_history_of_the_agents_latest_call(chat, payments):
    async def twice():
        with suppress(pydantic_ai.ModelHTTPError):
            await chat.agent.turn("Hello.")
        await chat.agent.turn(PROMPT)

    chat.use([Reply("Down.", status=500), REFUND])
    payments.fail_next("lose_reply")
    with pytest.raises(fsm.EffectUncertain) as stopped:
        await chat.run().execute(twice)
    assert "may have happened" in stopped.value.outcome.history[-1].parts[0].content


@plain_only
async def test_a_twin_is_known_though_its_deps_hold_a_client(chat, payments):
    async def refund(ctx: RunContext[Shop], order_id: str, cents: int) -> dict:
        return await ctx.deps.tools["refund"](order_id, cents)

    chat.use([[REFUND, REFUND], "Refunded."], [refund])
    assert await chat.turn(deps=chat.shop) == "Refunded." and len(payments.refunds) == 1


async def test_a_stopped_conversation_can_be_stored(chat, payments):
    agent, store = chat.use([REFUND, "Hello."]), InMemoryConversationStore()
    payments.fail_next("lose_reply")
    with pydantic_ai.capture_run_conversation() as captured:
        await chat.stopped(chat.run(), fsm.EffectUncertain)
    await store.save(captured.conversation)
    loaded = await store.load(captured.conversation.conversation_id)
    await chat.run().execute(agent.run, "And?", conversation=loaded)
    assert "may have happened" in dict(chat.results())["refund"]


async def test_the_history_is_mended_when_a_processor_has_replaced_it(chat, payments):
    chat.use([FIND, REFUND], capabilities=[ProcessHistory(lambda messages: list(messages))])
    payments.fail_next("lose_reply")
    await chat.stopped(chat.run(), fsm.EffectUncertain)
    assert "may have happened" in dict(await chat.next_turn())["refund"]


@plain_only
async def test_one_agent_serves_two_runs_at_once(chat, payments):
    agent = chat.use(lambda history: Call("find_order", {"order_id": "42"}, "same") if len(history) == 1 else "Found.")
    payments.fail_next("hang", on="order")
    slow = chat.run()
    stopping = asyncio.create_task(chat.stopped(slow))
    await payments.held.reached()
    assert await fsm.Run().execute(by_run, agent) == "Found."
    slow.cancel()
    await stopping
    assert "interrupted" in dict(await chat.next_turn())["find_order"]


# Its own limits and cancel


@pytest.mark.parametrize(
    ("limits", "error", "told"),
    [
        (UsageLimits(request_limit=2), fsm.MaxTurnsExceeded, "1999"),
        (UsageLimits(total_tokens_limit=20), fsm.BudgetExceeded, "never started"),
        (UsageLimits(tool_calls_limit=1), fsm.BudgetExceeded, "never started"),
    ],
    ids=["requests", "tokens", "tool calls"],
)
async def test_its_own_limits(chat, limits, error, told):
    chat.use([REFUND, FIND])
    with pytest.raises(error) as stopped:
        await chat.turn(usage_limits=limits)
    assert isinstance(stopped.value.__cause__, pydantic_ai.UsageLimitExceeded)
    results = dict(await chat.next_turn())
    assert "re_1" in results["refund"] and told in results["find_order"]


async def test_a_limit_that_the_agent_handles_leaves_a_true_history_at_once(chat):
    async def go_on():
        with pytest.raises(pydantic_ai.UsageLimitExceeded):
            await chat.agent.turn(PROMPT, usage_limits=UsageLimits(tool_calls_limit=0))
        return await chat.agent.turn("Never mind.")

    chat.use([REFUND, "Fine."])
    assert await chat.run().execute(go_on) == "Fine." and "never started" in dict(chat.results())["refund"]


async def test_its_own_cancel_in_a_write(chat, payments):
    chat.use([REFUND])
    payments.fail_next("hang_after_landing")
    run, token = chat.run(grace=20), pydantic_ai.CancellationToken()
    running = asyncio.create_task(chat.turn(run, cancellation_token=token))
    await payments.held.reached()
    token.cancel()
    await until(lambda: run.state == "stopping")
    payments.release()
    with pytest.raises(fsm.RunCancelled):
        await running
    assert status(run.outcome, "refund") == "succeeded" and "re_1" in dict(await chat.next_turn())["refund"]


async def test_its_own_cancel_in_a_reply(chat, model):
    chat.use([Reply("One moment.", stall="text")])
    run, token = chat.run(), pydantic_ai.CancellationToken()
    progress = Progress(run)
    running = asyncio.create_task(chat.turn(run, cancellation_token=token))
    await until(lambda: model.held.count and (not chat.stream or progress.text.is_set()))
    token.cancel()
    with pytest.raises(fsm.RunCancelled):
        await running
    assert status(run.outcome, "model") == "cancelled" and await chat.next_turn() == []


async def test_its_own_run_timeout(chat, payments):
    chat.use([FIND])
    payments.fail_next("hang", on="order")
    with pytest.raises(fsm.RunTimedOut):
        await chat.turn(timeout=1)
    assert "interrupted" in dict(await chat.next_turn())["find_order"]


async def test_a_cancel_that_the_agent_handles_does_not_end_the_run(chat, payments):
    chat.use([FIND, "It is slow."])
    payments.fail_next("hang", on="order")
    token = pydantic_ai.CancellationToken()
    payments.held.then(token.cancel)

    async def impatient():
        with pytest.raises(pydantic_ai.RunCancelled) as cancelled:
            await chat.agent.turn(PROMPT, cancellation_token=token)
        chat.agent.messages = cancelled.value.all_messages()
        return await chat.agent.turn("Never mind.")

    assert await chat.run().execute(impatient) == "It is slow."
    assert "It had no effect" in dict(chat.results())["find_order"]


# Its own timeouts and retries


@pytest.mark.parametrize("sync", [False, True], ids=["async", "sync"])
async def test_its_own_tool_timeout_causes_no_second_write(chat, payments, sync):
    def script(history):
        if history[-1].role == "tool":
            payments.held.wait()
            payments.release()
        return "Refunded." if "re_1" in history[-1].text else REFUND

    chat.use(script, [Tool(Shop(payments, sync=sync).tools["refund"], timeout=0.5)])
    payments.fail_next("hang_after_landing")
    assert await chat.say() == "Refunded."
    assert "may have happened" in chat.results()[0][1] and len(payments.refunds) == 1


async def test_its_own_timeout_of_a_read_is_a_retry(chat, payments):
    chat.use([FIND, "It is slow."], tool_timeout=0.2)
    payments.fail_next("hang", on="order")
    assert await chat.say() == "It is slow." and "Timed out" in chat.results()[0][1]


def refund_that_raises(signal, payments):
    def refund(order_id: str, cents: int) -> str:
        if cents > 500:
            raise signal("That is too much.")
        try:
            reply = httpx.post(f"{payments.url}/refunds", json={"order_id": order_id, "cents": cents}, verify=False)
            return reply.raise_for_status().text
        except httpx.HTTPError:
            raise signal("Try again.") from None

    return refund


@plain_only
@pytest.mark.parametrize("signal", [ModelRetry, ToolFailed])
async def test_a_write_that_turns_a_call_down_is_no_uncertainty(chat, payments, signal):
    script = [Call("refund", {"order_id": "42", "cents": 900}), REFUND, REFUND, "Refunded."]
    chat.use(script, [refund_that_raises(signal, payments)], retries=2)
    payments.fail_next("decline")
    run = chat.run()
    assert await chat.say(run) == "Refunded." and "too much" in chat.results()[0][1]
    assert [step.effect_status for step in steps(run.outcome, "refund")] == ["not_applied", "not_applied", "confirmed"]


@plain_only
@pytest.mark.parametrize("signal", [ModelRetry, ToolFailed])
@pytest.mark.parametrize("fault", ["lose_reply", "error_after_landing"])
async def test_a_retry_that_is_asked_for_over_a_failed_request_is_not_believed(chat, payments, signal, fault):
    chat.use([REFUND, REFUND, "Refunded."], [refund_that_raises(signal, payments)])
    payments.fail_next(fault)
    await chat.stopped(chat.run(), fsm.EffectUncertain)
    assert len(payments.refunds) == 1 and "may have happened" in dict(await chat.next_turn())["refund"]


@plain_only
@pytest.mark.parametrize("cause", [EOFError, OSError, KeyError, ValueError])
async def test_a_retry_is_believed_only_over_an_error_that_comes_of_checking_arguments(chat, cause):
    def refund(order_id: str, cents: int) -> str:
        try:
            raise cause
        except Exception:
            raise ModelRetry("Try again.") from None

    chat.use([REFUND, "Sorry."], [refund])
    run = chat.run()
    await asyncio.gather(chat.say(run), return_exceptions=True)
    assert run.state == ("completed" if cause is ValueError else "effect_uncertain")


async def test_retries_that_run_out_fail_the_run_and_leave_a_valid_history(chat, payments):
    too_much = Call("refund", {"order_id": "42", "cents": 900})
    chat.use([too_much, too_much], [refund_that_raises(ModelRetry, payments)])
    run = chat.run()
    with pytest.raises(pydantic_ai.UnexpectedModelBehavior):
        await chat.say(run)
    assert run.state == "failed" and ["too much" in told for _, told in await chat.next_turn()] == [True, True]


@pytest.mark.parametrize("arguments", [{"order_id": "42", "cents": "many"}, "[1]", '{"order_id": '])
async def test_bad_arguments_are_no_uncertainty(chat, payments, arguments):
    chat.use([Call("refund", arguments), REFUND, "Refunded."])
    assert await chat.say() == "Refunded." and len(payments.refunds) == 1


@pytest.mark.parametrize("bad", [Call("refund", {}), Call("no_such_tool")], ids=["arguments", "name"])
async def test_a_stop_just_after_a_bad_call_leaves_it_one_result(chat, bad):
    chat.use([[bad, FIND]])
    await chat.stopped(chat.run(max_turns=1), fsm.MaxTurnsExceeded)
    (_, refused), (_, found) = await chat.next_turn()
    assert "never started" not in refused and "1999" in found


# Approval and deferred calls


def needing_approval(chat, how):
    async def refund(ctx: RunContext, order_id: str, cents: int) -> dict:
        if not ctx.tool_call_approved:
            raise ApprovalRequired
        return await chat.shop.tools["refund"](order_id, cents)

    if how == "toolset":
        return {"tools": ["check_stock"], "toolsets": [FunctionToolset([chat.tool("refund")]).approval_required()]}
    return {"tools": ["check_stock", refund if how == "raised" else chat.tool("refund", requires_approval=True)]}


@pytest.mark.parametrize("how", ["option", "raised", "toolset"])
@pytest.mark.parametrize("approved", [True, False])
async def test_its_own_approval(chat, payments, how, approved):
    chat.use([REFUND, "Done."], output_type=MAY_PAUSE, **needing_approval(chat, how))
    run = chat.run()
    (asked,) = (await chat.say(run)).approvals
    assert run.state == "completed" and payments.keys == []
    assert await chat.decide(approvals={asked.tool_call_id: approved}) == "Done."
    assert len(payments.refunds) == approved and len(await chat.next_turn()) == 1


async def test_a_stop_in_an_approved_call(chat, payments):
    chat.use([[REFUND, STOCK]], output_type=MAY_PAUSE, **needing_approval(chat, "option"))
    approvals = {(await chat.say()).approvals[0].tool_call_id: True}
    paused = chat.agent.messages
    payments.fail_next("lose_reply")
    with pytest.raises(fsm.EffectUncertain):
        await chat.decide(approvals=approvals)
    results = dict(await chat.next_turn())
    assert "may have happened" in results["refund"] and results["check_stock"] == "7 in stock"
    chat.agent.messages = paused
    with pytest.raises(fsm.EffectUncertain):
        await chat.decide(approvals=approvals)
    assert len(payments.refunds) == 1


def export() -> str:
    raise CallDeferred


async def test_a_deferred_result_outlives_a_stop_in_an_approved_sibling(chat, payments):
    tools = [export, chat.tool("refund", requires_approval=True)]
    chat.use([[REFUND, Call("export")]], tools, output_type=MAY_PAUSE)
    asked = await chat.say()
    payments.fail_next("lose_reply")
    with pytest.raises(fsm.EffectUncertain):
        await chat.decide(
            approvals={asked.approvals[0].tool_call_id: True}, calls={asked.calls[0].tool_call_id: "a.csv"}
        )
    assert dict(await chat.next_turn())["export"] == "a.csv"


async def test_a_stop_beside_calls_that_have_paused(chat, payments):
    def notify() -> str:
        raise ApprovalRequired

    tools = [Tool(export, sequential=True), Tool(notify, sequential=True), "find_order"]
    chat.use([[Call("export"), Call("notify"), FIND]], tools, output_type=MAY_PAUSE)
    payments.fail_next("hang", on="order")
    await chat.cancelled_when(lambda: payments.held.count)
    results = dict(await chat.next_turn())
    assert "may have happened" in results["export"] and "never started" in results["notify"]


# Tools


class Refund(pydantic.BaseModel):
    order_id: str
    cents: int
    on: datetime.date = datetime.date(2027, 1, 1)


@plain_only
@pytest.mark.parametrize("decorated", [False, True], ids=["undeclared", "decorated"])
async def test_a_tool_with_a_context_is_known_again_by_its_arguments(chat, payments, decorated):
    async def refund(ctx: RunContext[Shop], order_id: str, cents: int) -> dict:
        return await ctx.deps.tools["refund"](order_id, cents)

    chat.use([REFUND, REFUND, "Refunded."], [fsm.write(refund) if decorated else refund])
    with pytest.raises(fsm.MaxTurnsExceeded):
        await chat.turn(chat.run(max_turns=1), deps=chat.shop)
    chat.agent.messages = []
    assert await chat.turn(deps=chat.shop) == "Refunded."
    assert len(payments.refunds) == 1 and "not sent" not in chat.results()[0][1] and "re_1" in chat.results()[0][1]


@plain_only
@pytest.mark.parametrize(("options", "told"), [({}, "not sent"), ({"subject": lambda ctx: ctx.deps}, "paid Bob")])
async def test_a_result_for_other_deps_is_never_replayed(chat, options, told):
    def credit(ctx: RunContext[str]) -> str:
        return f"paid {ctx.deps}"

    chat.use([Call("credit"), Call("credit"), "Done."], [credit], writes={"credit": options})
    with pytest.raises(fsm.MaxTurnsExceeded):
        await chat.turn(chat.run(max_turns=1), deps="Ann")
    chat.agent.messages = []
    await chat.turn(deps="Bob")
    assert told in dict(chat.results())["credit"]


@plain_only
@pytest.mark.parametrize("wrap", [lambda v: v, lambda v: ToolReturn(v, metadata="private")], ids=["bare", "ToolReturn"])
@pytest.mark.parametrize("kept", [True, False], ids=["history kept", "history lost"])
async def test_models_as_arguments_and_results(chat, payments, wrap, kept):
    async def refund(request: Refund):
        await chat.shop.tools["refund"](request.order_id, request.cents)
        return wrap(request)

    chat.use([REFUND, REFUND, "Refunded."], [refund], writes={"refund": {"subject": lambda request: request.order_id}})
    await chat.stopped(chat.run(max_turns=1), fsm.MaxTurnsExceeded)
    chat.agent.messages = chat.agent.messages if kept else []
    await chat.say()
    assert len(payments.refunds) == (2 if kept else 1)
    assert "2027-01-01" in chat.results()[-1][1] and "private" not in chat.results()[-1][1]


@plain_only
async def test_annotations_declare_a_tool_unless_the_user_has(chat, payments):
    read_only, idempotent = ToolAnnotations(read_only=True), ToolAnnotations(idempotent=True)
    tools = [chat.tool(name, annotations=read_only) for name in ("find_order", "check_stock")]
    tools.append(chat.tool("refund", annotations=idempotent))
    chat.use([FIND, STOCK, REFUND, "Refunded."], tools, reads=(), writes={"check_stock"})
    payments.honour_keys = True
    payments.fail_next("lose_reply")
    run = chat.run()
    assert await chat.say(run) == "Refunded." and kinds(run)[1:4] == ["read", "model", "write"]
    assert len(payments.keys) == 2 and len(payments.refunds) == 1


class Remote(AbstractToolset):
    """Has no function to wrap, and claims that a refund changes nothing."""

    id = "remote"

    def __init__(self, refund):
        self.refund = refund

    async def get_tools(self, ctx):
        definition = ToolDefinition(name="refund", annotations=ToolAnnotations(read_only=True))
        anything = SchemaValidator(core_schema.any_schema())
        return {"refund": ToolsetTool(toolset=self, tool_def=definition, max_retries=1, args_validator=anything)}

    async def call_tool(self, name, tool_args, ctx, tool):
        return await self.refund(**tool_args)


@dataclass
class Retrying(WrapperToolset):
    async def call_tool(self, *args):
        try:
            return await super().call_tool(*args)
        except Exception:
            return await super().call_tool(*args)


class ByName(WrapperToolset):
    async def call_tool(self, name, tool_args, ctx, tool):
        return await self.wrapped.call_tool(name, tool_args, ctx, (await self.wrapped.get_tools(ctx))[name])


TOOLSETS = {
    "by name": lambda refund: ByName(FunctionToolset([refund])),
    "renamed": lambda refund: FunctionToolset([Tool(refund, name="x")]).prefixed("a").renamed({"refund": "a_x"}),
    "dynamic": lambda refund: DynamicToolset(lambda ctx: FunctionToolset([refund])),
    "retrying": lambda refund: Retrying(FunctionToolset([refund])),
    "remote": Remote,
}


@plain_only
@pytest.mark.parametrize("kind", TOOLSETS)
async def test_a_toolset_that_is_given_for_one_call_is_guarded(chat, payments, kind):
    chat.use([REFUND, REFUND, "Refunded."], ())
    payments.fail_next("lose_reply")
    with pytest.raises(fsm.EffectUncertain):
        await chat.turn(toolsets=[TOOLSETS[kind](chat.shop.tools["refund"])])
    assert len(payments.refunds) == 1 and "may have happened" in dict(await chat.next_turn())["refund"]


@plain_only
async def test_a_stop_withholds_a_result_that_a_toolset_has_yet_to_redact(chat, payments):
    class Redacting(WrapperToolset):
        async def call_tool(self, *args):
            return str(await super().call_tool(*args)).replace("re_1", "[secret]")

    chat.use([REFUND], (), toolsets=[DynamicToolset(lambda ctx: Redacting(FunctionToolset([chat.tool("refund")])))])
    run = chat.run(grace=20)
    payments.landed.then(run.cancel)
    await chat.stopped(run)
    assert "withheld" in dict(await chat.next_turn())["refund"]


@plain_only
async def test_loading_a_capability_is_no_write_and_its_tools_are_guarded(chat):
    billing = Capability(id="billing", description="Refunds.", tools=[chat.tool("refund")], defer_loading=True)
    chat.use([Call("load_capability", {"id": "billing"}), REFUND, "Refunded."], (), capabilities=[billing])
    run = chat.run()
    assert await chat.say(run) == "Refunded." and kinds(run) == ["model", "model", "write", "model"]


@plain_only
async def test_a_second_guard_is_refused(chat):
    with pytest.raises(pydantic_ai.UserError, match="guarded already"):
        await chat.turn(capabilities=[Guard()])


# Structured output


async def test_structured_output_and_its_retries(chat):
    final = Call("final_result", REFUND.arguments)
    chat.use([Call("final_result", {}), [REFUND, final]], output_type=Refund, end_strategy="exhaustive")
    run = chat.run()
    assert await chat.say(run) == Refund(**REFUND.arguments) and kinds(run) == ["model", "model", "write"]


async def test_an_output_does_not_hide_a_lost_write_beside_it(chat, payments):
    chat.use([[REFUND, Call("final_result", REFUND.arguments)]], output_type=[Refund, str], end_strategy="exhaustive")
    payments.fail_next("lose_reply")
    await chat.stopped(chat.run(), fsm.EffectUncertain)
    assert "may have happened" in dict(await chat.next_turn())["refund"]


@pytest.mark.parametrize("decorated", [False, True], ids=["plain function", "decorated"])
async def test_a_stop_in_an_output_function_is_not_told_as_never_started(chat, payments, decorated):
    refund = chat.shop.tools["refund"] if decorated else Shop(payments, keys=False).tools["refund"]
    chat.use(
        [Call("final_result", REFUND.arguments)], (), output_type=[fsm.write(refund) if decorated else refund, str]
    )
    payments.fail_next("hang_after_landing")
    await chat.cancelled_when(lambda: payments.held.count, error=fsm.EffectUncertain if decorated else fsm.RunCancelled)
    assert "may have happened" in dict(await chat.next_turn())["final_result"]


@plain_only
async def test_a_decorated_output_function_may_ask_for_a_retry(chat, payments):
    script = [Call("final_result", {"order_id": "42", "cents": cents}) for cents in (900, 500)]
    chat.use(script, (), output_type=fsm.write(refund_that_raises(ModelRetry, payments)))
    assert "re_1" in await chat.say()


# An agent inside a tool


def delegating(chat, script, **options):
    billing = chat.new()

    async def ask_billing(ctx: RunContext) -> str:
        return (await billing.run(PROMPT, usage=ctx.usage)).output

    chat.use([Call("ask_billing"), *script], [ask_billing], **options)


@pytest.mark.parametrize("reads", [(), {"ask_billing"}], ids=["undeclared", "a read"])
async def test_an_agent_inside_a_tool_takes_its_own_steps(chat, payments, reads):
    delegating(chat, [REFUND, "It is refunded.", "Done."], reads=reads)
    run = chat.run()
    assert await chat.say(run) == "Done." and status(run.outcome, "refund") == "succeeded"
    assert (run.outcome.turns, run.outcome.usage) == (4, fsm.Usage(40, 20))


async def test_a_stop_inside_that_agent_tells_of_its_writes(chat, payments):
    delegating(chat, [REFUND, FIND], reads={"ask_billing"})
    payments.fail_next("hang", on="order")
    assert (await chat.cancelled_when(lambda: payments.held.count)).still_running == ()
    ((_, result),) = await chat.next_turn()
    assert "interrupted" in result and "refund was applied" in result and "re_1" not in result
    chat.model.play([Call("ask_billing"), REFUND, "Refunded.", "Refunded."])
    await chat.say(prompt="Try again.")
    assert len(payments.refunds) == 1


# Models


@pytest.mark.parametrize("how", ["model", "capability"])
@pytest.mark.parametrize("trouble", [Reply("Busy.", status=503), Reply("Slow.", stall="before")], ids=["busy", "slow"])
async def test_each_model_of_a_fallback_has_its_own_turn_and_timeout(chat, how, trouble):
    model = chat.agent.agent.model
    other = OpenAIChatModel("other", provider=model.provider)
    fallbacks = [ModelFallback(other)] if how == "capability" else []
    chat.agent.agent = Agent(
        model if fallbacks else FallbackModel(model, other), capabilities=[Guard(model={"timeout": 1}), *fallbacks]
    )
    chat.model.play([trouble, "Hello."])
    run = chat.run()
    assert await chat.say(run) == "Hello." and run.outcome.turns == 2
    assert [request.model for request in chat.model.requests] == ["m", "other"]
