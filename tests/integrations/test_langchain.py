"""What is particular to LangChain and LangGraph. The contract itself is in test_conformance.py."""

import asyncio
import itertools
import operator
from contextlib import aclosing
from typing import Annotated

import pytest
from langchain.agents import AgentState, create_agent, middleware
from langchain.tools import BaseTool, InjectedState, InjectedToolCallId, ToolRuntime, tool
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import START, StateGraph
from langgraph.prebuilt import tools_condition
from langgraph.types import Command, RetryPolicy, interrupt

import agentfsm as fsm
from agentfsm.integrations.langchain import Guard
from agentfsm.testing.conformance import chat as conversation
from agentfsm.testing.conformance.chat import status, steps
from agentfsm.testing.conformance.shop import FIND, READS, REFUND, Shop, until
from agentfsm.testing.loopback import Call, Reply, openai_chat
from tests.integrations.adapters import langchain as adapter

ASK = {"messages": "Refund order 42."}
ASK_BILLING = Call("ask_billing")
APPROVE = Command(resume={"decisions": [{"type": "approve"}]})
GUARD = "the guard's place in a list of middleware"


class State(AgentState):
    refunded: Annotated[list, operator.add]


class Chat(conversation.Chat):
    def tools(self, own):
        named = {getattr(each, "name", None) or each.__name__: each for each in own}
        return list({**self.shop.tools, **named}.values())

    def use(self, script, *tools, layers=(GUARD,), reads=READS, **declarations):
        self.model.play(script)
        layers = [Guard(reads=reads, **declarations) if each is GUARD else each for each in layers]
        options = {"middleware": layers, "state_schema": State, "checkpointer": InMemorySaver()}
        self.agent.agent = create_agent(self.agent.chat, self.tools(tools), **options)

    def use_graph(self, script, *tools, node=None, handling=None, prompt=None, reads=READS, **declarations):
        self.model.play(script)
        guard, tools = Guard(reads=reads, **declarations), self.tools(tools)
        model = guard.model(self.agent.chat.bind_tools(tools))

        async def ask(state):
            return {"messages": [await model.ainvoke(prompt.invoke(state) if prompt else state["messages"])]}

        graph = StateGraph(State).add_node("model", ask)
        graph.add_node("tools", guard.tool_node(tools, **handling or {}), **node or {})
        graph.add_edge(START, "model").add_conditional_edges("model", tools_condition).add_edge("tools", "model")
        self.agent.agent = graph.compile(checkpointer=InMemorySaver())

    async def invoke(self, input=ASK, run=None, **config):
        return await (run or self.run()).execute(self.agent.agent.ainvoke, input, {**self.agent.config, **config})

    async def state(self):
        return (await self.agent.agent.aget_state(self.agent.config)).values

    async def saved(self):
        """The checkpoint's results, as (tool, text)."""
        messages = (await self.state())["messages"]
        return [(each.name, each.text) for each in messages if isinstance(each, ToolMessage)]

    async def refund(self, order_id="42", cents=500):
        return await self.shop.tools["refund"](order_id, cents)


@pytest.fixture
async def chat(model, payments):
    async with Chat(adapter.Agent, False, model, payments) as chat:
        chat.build([])
        yield chat


@pytest.fixture(params=["use", "use_graph"], ids=["agent", "graph"])
def use(request, chat):
    return getattr(chat, request.param)


@pytest.fixture(params=["guard last", "guard first"])
def beside(request):
    return lambda other: [other, GUARD] if request.param == "guard last" else [GUARD, other]


# The checkpoint, and resuming from it


async def test_a_stop_leaves_one_true_result_for_each_call_and_a_resume_finishes_the_rest(chat, use, payments):
    use([[REFUND, FIND], "Done."])
    payments.fail_next("hang", on="order")
    await chat.cancelled_when(lambda: payments.held.count and payments.refunds, chat.run(grace=20))
    (_, order), (_, refund) = sorted(await chat.saved())
    assert "interrupted" in order and "re_1" in refund
    assert (await chat.invoke(None))["messages"][-1].text == "Done."
    (_, order), (_, refund) = sorted(await chat.saved())
    assert "1999" in order and "re_1" in refund and len(payments.refunds) == 1
    assert sorted(chat.results()) == sorted(await chat.saved())


async def test_resuming_an_uncertain_write_sends_nothing_until_it_is_resolved(chat, use, payments):
    use([REFUND, "Refunded."])
    payments.fail_next("lose_reply")
    (effect,) = (await chat.stopped(chat.run(), fsm.EffectUncertain)).uncertain
    with pytest.raises(fsm.EffectUncertain):
        await chat.invoke(None)
    ((_, result),) = await chat.saved()
    assert "may have happened" in result
    await asyncio.to_thread(fsm.resolve, effect.idempotency_key, fsm.Applied("re_1, says the bank"))
    await chat.invoke(None)
    assert await chat.saved() == chat.results() == [("refund", "re_1, says the bank")]
    assert len(payments.keys) == 1


@pytest.mark.parametrize("durability", ["async", "exit"])
async def test_resuming_a_write_that_finished_after_the_stop(chat, use, payments, durability):
    use([REFUND, "Refunded."])
    run = chat.run(grace=20)
    payments.landed.then(run.cancel)
    with pytest.raises(fsm.RunCancelled):
        await run.execute(chat.agent.agent.ainvoke, ASK, chat.agent.config, durability=durability)
    assert "re_1" in dict(await chat.saved())["refund"]
    await chat.invoke(None)
    ((_, result),) = await chat.saved()
    assert "re_1" in result and len(payments.keys) == 1


@pytest.mark.parametrize("how", ["interrupt", "error"])
async def test_resuming_does_not_repeat_a_write_whose_sibling_ended_the_node(chat, use, payments, how):
    tries = itertools.count()

    async def check_stock() -> str:
        """Waits for the refund."""
        if next(tries):
            return "7 in stock"
        await until(lambda: confirmed)
        return interrupt("Look?") if how == "interrupt" else 1 / 0

    class Watch(fsm.Observer):
        def recorded(self, record, step):
            confirmed.extend([record] if (record.tool_name, record.dest) == ("refund", "succeeded") else [])

    use([[REFUND, Call("check_stock")], "Done."], check_stock)
    run, confirmed = chat.run(), []
    run.observe(Watch())
    await asyncio.gather(chat.invoke(run=run), return_exceptions=True)
    await chat.invoke(Command(resume=True) if how == "interrupt" else None)
    (_, stock), (_, refund) = sorted(await chat.saved())
    assert stock == "7 in stock" and "re_1" in refund and len(payments.keys) == 1


async def test_resuming_a_sync_agent_keeps_a_result_that_its_write_marked_as_an_error(chat, payments):
    send = Shop(payments, sync=True).tools["refund"]

    def refund(runtime: ToolRuntime) -> ToolMessage:
        """Goes partly wrong."""
        return ToolMessage(send("42", 500)["id"] + ", in part", tool_call_id=runtime.tool_call_id, status="error")

    chat.use([Call("refund"), "Sorry."], refund)
    run, invoke = chat.run(grace=20), chat.agent.agent.invoke
    payments.landed.then(run.cancel)
    with pytest.raises(fsm.RunCancelled):
        await run.execute(invoke, ASK, chat.agent.config)
    await chat.run().execute(invoke, None, chat.agent.config)
    assert await chat.saved() == [("refund", "re_1, in part")] and len(payments.keys) == 1


async def test_a_saver_that_the_agent_opens_and_closes_is_mended_in_time(chat, payments, tmp_path):
    async def turn(prompt):
        async with AsyncSqliteSaver.from_conn_string(str(tmp_path / "threads.db")) as saver:
            agent = create_agent(chat.agent.chat, chat.tools(()), middleware=[Guard(reads=READS)], checkpointer=saver)
            return (await agent.ainvoke({"messages": prompt}, chat.agent.config))["messages"][-1].text

    chat.agent.turn, run = turn, chat.run(grace=20)
    chat.model.play([REFUND])
    payments.landed.then(run.cancel)
    await chat.stopped(run)
    assert "re_1" in dict(await chat.next_turn())["refund"]


async def test_a_stream_that_was_left_does_not_overwrite_what_a_later_call_has_done(chat, payments):
    async def look_then_go_on():
        async with aclosing(chat.agent.agent.astream(ASK, chat.agent.config, interrupt_before=["tools"])) as updates:
            while "__interrupt__" not in await anext(updates):
                pass
        await chat.agent.agent.ainvoke(None, chat.agent.config)

    chat.use([REFUND])
    payments.fail_next("lose_reply")
    with pytest.raises(fsm.EffectUncertain) as stopped:
        await chat.run().execute(look_then_go_on)
    assert "may have happened" in dict(await chat.saved())["refund"]
    assert "may have happened" in stopped.value.outcome.history[-1].text


async def test_a_resume_asks_again_for_a_reply_that_was_cut_off(chat, model):
    chat.use([Reply("One moment.", stall="text"), "Hello."])
    chat.agent.stream = True
    await chat.cancelled_when(conversation.Progress(run := chat.run()).text.is_set, run)
    assert (await chat.invoke(None))["messages"][-1].text == "Hello."
    assert [message.role for message in model.requests[-1].history] == ["user"]


async def test_a_withheld_result_is_redacted_on_a_resume(chat, payments):
    @middleware.wrap_tool_call
    async def redact(request, handler):
        return (message := await handler(request)).model_copy(update={"content": message.text.replace("re_1", "***")})

    chat.use([REFUND, "Refunded."], layers=[redact, GUARD])
    run = chat.run(grace=20)
    payments.landed.then(run.cancel)
    await chat.stopped(run)
    await chat.invoke(None)
    assert "***" in dict(await chat.saved())["refund"] and len(payments.keys) == 1


async def test_two_guards_in_one_graph_each_keep_their_declarations(chat):
    chat.model.play([FIND])
    model = Guard().model(chat.agent.chat)

    async def ask(state):
        return {"messages": [await model.ainvoke(state["messages"])]}

    graph = StateGraph(State).add_node(ask).add_node("tools", Guard(reads=READS).tool_node(chat.tools(())))
    chat.agent.agent = graph.add_edge(START, "ask").add_edge("ask", "tools").compile()
    await chat.invoke(run=(run := chat.run()))
    assert conversation.kinds(run) == ["model", "read"]


def test_a_history_under_another_key_is_refused():
    with pytest.raises(ValueError, match="messages_key"):
        Guard().tool_node([], messages_key="chat")


async def test_a_stop_before_the_tools_began_can_be_resumed(chat, use, payments):
    use([FIND, REFUND, "Refunded."])
    await chat.stopped(chat.run(budget=fsm.Budget(tool_calls=1)), fsm.BudgetExceeded)
    await chat.invoke(None)
    (_, _), (_, refund) = await chat.saved()
    assert "re_1" in refund and len(payments.keys) == 1


# Retries


async def test_tool_retries_never_repeat_a_write(chat, payments, beside):
    chat.use([FIND, REFUND], layers=beside(middleware.ToolRetryMiddleware(initial_delay=0)))
    payments.fail_next("lose_request", on="order")
    payments.fail_next("lose_reply")
    outcome = await chat.stopped(chat.run(), fsm.EffectUncertain)
    assert [step.status for step in steps(outcome, "find_order")] == ["failed", "succeeded"]
    assert "may have happened" in dict(await chat.saved())["refund"] and len(payments.keys) == 1


async def test_each_retry_of_the_model_is_a_turn(chat, model):
    retry = middleware.ModelRetryMiddleware(max_retries=9, initial_delay=0)
    chat.use([Reply("Busy.", status=503)] * 10, layers=[retry, GUARD])
    await chat.stopped(chat.run(max_turns=2), fsm.MaxTurnsExceeded)
    assert len(model.requests) == 2


async def test_retries_after_the_guard_are_one_turn_and_end_at_a_stop(chat, model):
    run = chat.run(grace=20)

    def cancel_at_the_second(error):
        return len(model.requests) != 2 or run.cancel() or True

    retry = middleware.ModelRetryMiddleware(max_retries=9, initial_delay=0, retry_on=cancel_at_the_second)
    chat.use([Reply("Busy.", status=503)] * 10, layers=[GUARD, retry])
    with pytest.raises(fsm.RunCancelled):
        await run.execute(chat.agent.agent.invoke, ASK, chat.agent.config)
    await until(lambda: not run.outcome.still_running)
    assert (run.outcome.turns, len(model.requests)) == (1, 2)


async def test_a_fallback_takes_over_from_a_model_that_times_out(chat):
    fallback = middleware.ModelFallbackMiddleware(chat.agent.chat)
    chat.use([Reply("Slow.", stall="before"), "Quick."], layers=[fallback, GUARD], model={"timeout": 1})
    run = chat.run()
    assert await chat.say(run) == "Quick."
    assert [step.status for step in run.outcome.steps] == ["timed_out", "succeeded"]


async def test_a_nodes_retry_does_not_repeat_a_write_that_finished(chat, payments):
    tries = itertools.count()

    async def check_stock() -> str:
        """Fails once, after the refund."""
        await payments.landed.reached()
        if not next(tries):
            await asyncio.sleep(0.1)  # Time for the refund to return.
            raise ConnectionError
        return "7 in stock"

    retry = {"retry_policy": RetryPolicy(initial_interval=0, jitter=False)}
    chat.use_graph([[REFUND, Call("check_stock")], "Done."], check_stock, node=retry)
    assert await chat.say() == "Done."
    assert "re_1" in dict(chat.results())["refund"] and len(payments.keys) == 1


async def test_a_nodes_timeout_and_retry_do_not_repeat_a_write_in_flight(chat, payments):
    def release(error):
        payments.release()
        return True

    node = {"timeout": 0.5, "retry_policy": RetryPolicy(initial_interval=0, jitter=False, retry_on=release)}
    chat.use_graph([REFUND, "Done."], node=node)
    payments.fail_next("hang_after_landing")
    assert await chat.say() == "Done."
    assert "re_1" in dict(chat.results())["refund"] and len(payments.keys) == 1


async def test_handle_tool_errors_hides_no_lost_reply(chat, payments):
    chat.use_graph([FIND, REFUND], handling={"handle_tool_errors": True})
    payments.fail_next("lose_request", on="order")
    payments.fail_next("lose_reply")
    await chat.stopped(chat.run(), fsm.EffectUncertain)
    (_, order), (_, refund) = await chat.saved()
    assert "Please fix your mistakes" in order and "may have happened" in refund


# Approval


@pytest.mark.parametrize("mode", [{}, {"interrupt_mode": "per_call"}], ids=["together", "per call"])
async def test_its_own_approval(chat, payments, beside, mode):
    approval = middleware.HumanInTheLoopMiddleware({"refund": True}, **mode)
    chat.use([REFUND, "Refunded."], layers=beside(approval))
    first = chat.run()
    assert "__interrupt__" in await chat.invoke(run=first)
    assert first.state == "completed" and await chat.saved() == [] and payments.keys == []
    await chat.invoke(Command(resume={"type": "approve"}) if mode else APPROVE)
    assert "re_1" in dict(await chat.saved())["refund"] and len(payments.keys) == 1


@pytest.mark.parametrize("asked", [FIND, Call("refund", {"order_id": "7", "cents": 1})], ids=["tool", "arguments"])
async def test_a_call_that_a_person_has_edited_is_guarded_as_it_runs(chat, payments, beside, asked):
    approval = middleware.HumanInTheLoopMiddleware({asked.name: True})
    chat.use([asked], layers=beside(approval), writes={"refund": {"subject": lambda order_id: order_id}})
    await chat.invoke()
    payments.fail_next("lose_reply")
    edit = {"type": "edit", "edited_action": {"name": "refund", "args": REFUND.arguments}}
    with pytest.raises(fsm.EffectUncertain) as stopped:
        await chat.invoke(Command(resume={"decisions": [edit]}))
    (effect,) = stopped.value.outcome.uncertain
    assert effect.tool_name == "refund" and "42" in effect.subject
    ((_, result),) = await chat.saved()
    assert "may have happened" in result


async def test_an_interrupt_in_a_write_is_no_uncertainty(chat, use, payments):
    async def refund(order_id: str, cents: int) -> dict:
        """Asks first."""
        return await chat.refund(order_id, interrupt("How much?"))

    use([REFUND, "Refunded."], refund)
    first = chat.run()
    assert (await chat.invoke(run=first))["__interrupt__"][0].value == "How much?"
    assert first.state == "completed" and steps(first.outcome, "refund")[0].effect_status == "not_applied"
    await chat.invoke(Command(resume=300))
    assert [each["cents"] for each in payments.refunds] == [300] and len(await chat.saved()) == 1


async def test_an_interrupt_waits_for_a_slow_write_beside_it(chat, use, payments):
    async def check_stock() -> str:
        """Asks a person while the refund is under way."""
        await payments.held.reached()
        asyncio.get_running_loop().call_later(0.4, payments.release)  # Later than the grace would allow.
        return interrupt("How many?")

    use([[REFUND, Call("check_stock")], "Done."], check_stock)
    payments.fail_next("hang_after_landing")
    await chat.invoke(run=chat.run(grace=0.4))
    await chat.invoke(Command(resume="7"))
    assert dict(chat.results())["check_stock"] == "7" and len(payments.keys) == 1


async def test_a_stop_in_an_approved_call(chat, payments):
    chat.use([REFUND], layers=[middleware.HumanInTheLoopMiddleware({"refund": True}), GUARD])
    await chat.invoke()
    payments.fail_next("lose_reply")
    with pytest.raises(fsm.EffectUncertain):
        await chat.invoke(APPROVE)
    assert "may have happened" in dict(await chat.saved())["refund"]


async def test_a_stop_in_a_write_that_was_resumed_from_its_interrupt(chat, use, payments):
    async def refund(order_id: str, cents: int) -> dict:
        """Asks first."""
        return await chat.refund(order_id, interrupt("How much?"))

    use([REFUND], refund)
    await chat.invoke()
    payments.fail_next("lose_reply")
    with pytest.raises(fsm.EffectUncertain):
        await chat.invoke(Command(resume=300))
    assert "may have happened" in dict(await chat.saved())["refund"]
    assert "may have happened" in dict(await chat.next_turn())["refund"]


# Its own limits


@pytest.mark.parametrize("limit", [3, 4])
async def test_the_recursion_limit(chat, use, limit):
    use(itertools.repeat(FIND))
    with pytest.raises(fsm.MaxTurnsExceeded) as stopped:
        await chat.invoke(recursion_limit=limit)
    (_, first), (_, second) = await chat.saved()
    assert "1999" in first and ("1999" if len(steps(stopped.value.outcome, "find_order")) == 2 else "never") in second
    assert await chat.next_turn() == await chat.saved()


@pytest.mark.parametrize(
    ("limit", "error"),
    [
        (middleware.ModelCallLimitMiddleware, fsm.MaxTurnsExceeded),
        (middleware.ToolCallLimitMiddleware, fsm.BudgetExceeded),
    ],
)
async def test_a_limit_that_middleware_raises(chat, payments, limit, error):
    chat.use(itertools.repeat(FIND), layers=[limit(run_limit=1, exit_behavior="error"), GUARD])
    await chat.stopped(chat.run(), error)
    assert len(await chat.saved()) == len(chat.model.requests) and payments.calls["order"] == 1


# Tools


async def test_each_result_is_streamed_once(chat, use):
    async def read():
        return [each async for each, _ in chat.agent.agent.astream(ASK, chat.agent.config, stream_mode="messages")]

    use([FIND, REFUND, "Refunded."])
    results = [each.name for each in await chat.run().execute(read) if isinstance(each, ToolMessage)]
    assert results == ["find_order", "refund"]


async def test_injected_arguments_reach_the_tool_and_do_not_tell_calls_apart(chat, use, payments):
    async def refund(cents: int, runtime: ToolRuntime, state: Annotated[dict, InjectedState]) -> dict:
        """Takes the order from the first message."""
        assert runtime.tool_call_id
        return await chat.refund(state["messages"][0].text[-3:-1], cents)

    reachable = []
    lookup = lambda effect: reachable and chat.shop.lookup(effect)  # noqa: E731
    use([Call("refund", {"cents": 500})] * 2 + ["Refunded."], refund, writes={"refund": {"reconcile": lookup}})
    payments.fail_next("lose_reply")
    await chat.stopped(chat.run(), fsm.EffectUncertain)
    reachable.append(True)
    await chat.say(prompt="Try again.")
    assert [each["order_id"] for each in payments.refunds] == ["42"] and "re_1" in chat.results()[1][1]


@pytest.mark.parametrize(
    ("then", "options", "told"),
    [
        ("Ann", {}, "paid Ann"),
        ("Bob", {}, "not sent"),
        ("Bob", {"subject": lambda config: config["configurable"]["user"]}, "paid Bob"),
    ],
)
async def test_a_result_is_replayed_only_for_the_same_context(chat, then, options, told):
    async def credit(
        config: RunnableConfig,
        runtime: ToolRuntime,
        state: Annotated[dict, InjectedState],
        call_id: Annotated[str, InjectedToolCallId],
    ) -> str:
        """Credits the user."""
        paid.append(config["configurable"]["user"])
        return f"paid {paid[-1]}"

    paid = []
    chat.use([Call("credit")], credit, writes={"credit": options})
    with pytest.raises(fsm.MaxTurnsExceeded):
        await chat.invoke(run=chat.run(max_turns=1), configurable={"thread_id": "chat", "user": "Ann"})
    chat.use([Call("credit"), "Done."], credit, writes={"credit": options})
    await chat.invoke(configurable={"thread_id": "chat", "user": then})
    result = dict(chat.results())["credit"]
    assert told in result and ("not sent" in result) == (told == "not sent")
    assert paid == (["Ann", "Bob"] if options else ["Ann"])


@pytest.mark.parametrize("stop", [None, "in the write", "in a sibling"])
async def test_a_commands_update_is_applied_once(chat, use, payments, stop):
    async def refund(order_id: str, cents: int, runtime: ToolRuntime) -> Command:
        """Keeps the refund's id in the state."""
        made = (await chat.refund())["id"]
        return Command(update={"refunded": [made], "messages": [ToolMessage(made, tool_call_id=runtime.tool_call_id)]})

    async def check_stock() -> str:
        """Cancels the first run, once the refund has returned."""
        await payments.landed.reached()
        if fsm.current_run() is run and stop:
            await asyncio.sleep(0.1 if stop == "in a sibling" else 0)
            run.cancel()
            await asyncio.Event().wait()
        return "7 in stock"

    use([[REFUND, Call("check_stock")], "Done."], refund, check_stock)
    run = chat.run(grace=20)
    await asyncio.gather(chat.say(run), return_exceptions=True)
    if stop:
        await chat.invoke(None)
    assert (await chat.state())["refunded"] == ["re_1"]
    assert dict(chat.results())["refund"] == "re_1" and len(payments.keys) == 1 and len(await chat.saved()) == 2


async def test_an_artifact_is_kept_from_the_model_after_a_stop_too(chat, use, payments):
    @tool(response_format="content_and_artifact")
    async def refund(order_id: str, cents: int) -> tuple:
        """Has a receipt."""
        return "Refunded.", await chat.refund()

    use([REFUND], refund)
    run = chat.run(grace=20)
    payments.landed.then(run.cancel)
    await chat.stopped(run)
    assert (await chat.state())["messages"][-1].artifact["id"] == "re_1"
    chat.model.play([REFUND, "Refunded again."])
    await chat.say(prompt="As much again.")
    assert chat.results() == [("refund", "Refunded.")] * 2 and len(payments.refunds) == 2


async def test_a_lookups_result_needs_no_artifact(chat, payments):
    @tool(response_format="content_and_artifact")
    async def refund(order_id: str, cents: int) -> tuple:
        """Has a receipt."""
        return "Refunded.", await chat.refund()

    chat.use([REFUND, "Refunded."], refund, writes={"refund": {"reconcile": chat.shop.lookup}})
    payments.fail_next("lose_reply")
    await chat.say()
    assert "re_1" in dict(chat.results())["refund"]


@pytest.mark.parametrize("kind", ["sync", "async", "decorated"])
async def test_a_subclass_of_base_tool_keeps_its_own_state(chat, payments, kind):
    class Sync(BaseTool):
        name: str = "notify"
        description: str = "Counts."
        count: int = 0

        def _run(self, text: str, run_manager=None):
            self.count += 1
            return type(run_manager).__name__

    class Async(Sync):
        async def _arun(self, text: str, run_manager=None):
            return self._run(text, run_manager)

    class Decorated(Sync):
        _run = fsm.write(Sync._run, name="notify")

    notify = {"sync": Sync, "async": Async, "decorated": Decorated}[kind]()
    chat.use([Call("notify", {"text": "Hello."}), "Sent."], notify)
    run = chat.run()
    await chat.say(run)
    assert status(run.outcome, "notify") == "succeeded" and notify.count == 1
    assert "CallbackManagerForToolRun" in dict(chat.results())["notify"]


async def test_a_tool_that_middleware_supplies(chat, payments, beside):
    supplied = tool("pay_back")(chat.shop.tools["refund"])

    @middleware.wrap_tool_call
    async def supply(request, handler):
        return await handler(request.override(tool=supplied))

    chat.use([Call("pay_back", {}), Call("pay_back", REFUND.arguments)], layers=beside(supply))
    payments.fail_next("lose_reply")
    outcome = await chat.stopped(chat.run(), fsm.EffectUncertain)
    assert status(outcome, "pay_back") == "effect_uncertain" and len(payments.keys) == 1


@pytest.mark.parametrize(
    "call",
    [Call("refund", {"order_id": "42", "cents": "many"}), Call("refund"), Call("refund", '{"order_id" 4'), Call("nil")],
    ids=["type", "missing", "not JSON", "no such tool"],
)
async def test_a_bad_call_is_no_step(chat, use, payments, call):
    use([call, REFUND, "Refunded."], writes={"refund": {"subject": lambda order_id: order_id}})
    run = chat.run()
    await chat.say(run)
    assert len([step for step in run.outcome.steps if step.kind == "write"]) == len(payments.keys)
    await chat.next_turn()


async def test_a_rule_sees_the_arguments_as_the_tool_gets_them(chat, payments):
    as_text = Call("refund", {"order_id": "42", "cents": "500"})
    chat.use([as_text, "Refunded."], writes={"refund": {"approve": lambda cents: cents > 1000}})
    await chat.say()
    assert [each["cents"] for each in payments.refunds] == [500]


@pytest.mark.parametrize(
    ("finish", "cents", "sent"),
    [('"refusal"', "19", []), ("null", "19", []), ("null", "1999}", [1999]), ('"tool_calls"', "1999}", [1999])],
)
async def test_a_call_runs_only_if_it_is_known_to_be_whole(chat, use, payments, monkeypatch, finish, cents, sent):
    stream = openai_chat.stream
    cut = ('"finish_reason": "tool_calls"', f'"finish_reason": {finish}')
    monkeypatch.setattr(openai_chat, "stream", lambda *args: [(part, e.replace(*cut)) for part, e in stream(*args)])
    use([Call("refund", '{"order_id": "42", "cents": ' + cents), "Done."])
    chat.agent.stream = True
    await chat.say()
    assert [refund["cents"] for refund in payments.refunds] == sent
    assert ("re_1" if sent else "cut off") in dict(chat.results())["refund"]


async def test_a_prompt_template_in_front_of_the_model(chat, payments):
    chat.use_graph([REFUND], prompt=ChatPromptTemplate([("system", "Be brief."), ("placeholder", "{messages}")]))
    reply = await chat.agent.chat.ainvoke("Refund order 42.")  # As a crash leaves it, with no result.
    chat.model.play(["Hello again."])
    await chat.invoke({"messages": [HumanMessage("Refund order 42."), reply, HumanMessage("Well?")]})
    assert "may have happened" in dict(chat.results())["refund"]


# An agent inside a tool


def billing(chat, *layers):
    inner = create_agent(chat.agent.chat, chat.tools(()), middleware=[*layers, Guard(reads=READS)])

    async def ask_billing() -> str:
        """Asks another agent."""
        return (await inner.ainvoke({"messages": "Please refund."}))["messages"][-1].text

    return ask_billing


async def test_a_stop_inside_an_agent_in_a_tool_tells_of_its_writes(chat, payments):
    chat.use([ASK_BILLING, REFUND, FIND, "Refunded.", "Done."], billing(chat), reads={"ask_billing"})
    payments.fail_next("hang", on="order")
    await chat.cancelled_when(lambda: payments.held.count)
    ((_, result),) = await chat.saved()
    assert "interrupted" in result and "refund was applied" in result and "re_1" not in result
    await chat.invoke(None)
    assert await chat.saved() == [("ask_billing", "Refunded.")] and len(payments.keys) == 1


async def test_approval_inside_an_agent_in_a_tool(chat, payments):
    inner = billing(chat, middleware.HumanInTheLoopMiddleware({"refund": True}))
    chat.use([ASK_BILLING, Call("notify"), REFUND, "Refunded.", "Done."], inner, reads={"ask_billing"})
    assert "__interrupt__" in await chat.invoke() and payments.keys == []
    await chat.invoke(APPROVE)
    assert await chat.saved() == [("ask_billing", "Refunded.")]
    assert len(payments.keys) == len(chat.shop.notified) == 1


async def test_a_write_whose_graph_returns_a_command_to_ours_is_confirmed(chat, payments):
    async def refund(runtime: ToolRuntime) -> None:
        """Runs a graph."""

        async def pay(state):
            message = ToolMessage((await chat.refund())["id"], tool_call_id=runtime.tool_call_id)
            return Command(graph=Command.PARENT, update={"messages": [message], "refunded": [message.text]})

        await StateGraph(State).add_node(pay).add_edge(START, "pay").compile().ainvoke({"messages": []})

    chat.use([Call("refund"), "Refunded."], refund)
    run = chat.run()
    assert (await chat.invoke(run=run))["refunded"] == ["re_1"] and chat.results() == [("refund", "re_1")]
    assert steps(run.outcome, "refund")[0].effect_status == "confirmed"
