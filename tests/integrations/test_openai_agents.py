"""What is particular to the OpenAI Agents SDK. The contract itself is in test_conformance.py."""

import asyncio
import gc
import json
import weakref

import agents
import pytest
from agents import Agent, Runner, function_tool
from agents.run import get_default_agent_runner, set_default_agent_runner
from openai import AsyncOpenAI, DefaultAsyncHttpxClient
from openai.types.responses import ResponseFunctionToolCall

import agentfsm as fsm
from agentfsm.integrations.openai_agents import guard
from agentfsm.testing.conformance import chat as conversation
from agentfsm.testing.conformance.chat import plain_only, status, steps, streamed_only
from agentfsm.testing.conformance.shop import FIND, REFUND, Shop, until
from examples.loopback import Call, Reply
from tests.integrations.adapters import openai_agents as adapter

TO_BILLING = Call("transfer_to_billing")
ASK_BILLING = Call("ask_billing", {"input": "Refund order 42."})


class Chat(conversation.Chat):
    def tool(self, name, **options):
        return function_tool(self.shop.tools[name], **options)

    def new(self, name="billing", tools=("find_order", "refund"), **options):
        tools = [self.tool(tool) if isinstance(tool, str) else tool for tool in tools]
        return Agent(name, tools=tools, **{"model": self.agent.model, **options})

    def use(self, agent, script, reads=("find_order",), **declarations):
        self.model.play(script)
        self.agent.agent = guard(agent, reads=reads, **declarations)
        return self.agent.agent

    async def result(self, input="Refund order 42.", run=None, **options):
        return await (run or self.run()).execute(self.agent.run, input, **options)


@pytest.fixture
async def chat(stream, model, payments):
    async with Chat(adapter.Agent, stream, model, payments) as chat:
        chat.build([])
        yield chat


# Handoffs


def by_function(billing):
    async def choose(context, arguments):
        return billing

    return agents.Handoff("transfer_to_billing", "Billing.", {}, choose, "billing")


@pytest.mark.parametrize("handoff", [lambda agent: agent, agents.handoff, by_function])
async def test_the_target_of_a_handoff_is_guarded(chat, payments, handoff):
    chat.use(chat.new("triage", (), handoffs=[handoff(chat.new())]), [TO_BILLING, FIND, REFUND, REFUND])
    payments.fail_next("lose_reply")
    outcome = await chat.stopped(chat.run(), fsm.EffectUncertain)
    assert [step.kind for step in outcome.steps] == ["model", "model", "read", "model", "write"]
    assert "may have happened" in dict(await chat.next_turn())["refund"] and len(payments.refunds) == 1


@plain_only
async def test_agents_that_hand_off_to_each_other(chat):
    billing = chat.new()
    triage = chat.new("triage", (), handoffs=[billing])
    billing.handoffs.append(triage)
    guarded = chat.use(triage, [TO_BILLING, Call("transfer_to_triage"), TO_BILLING, "Done."])
    last = (await chat.result()).last_agent
    assert last is billing and guarded.handoffs[0].handoffs[0] is guarded


async def test_the_last_agent_is_the_users_own_and_the_next_run_with_it_is_guarded(chat):
    billing = chat.new()
    triage = chat.use(chat.new("triage", (), handoffs=[billing]), ["Hello.", TO_BILLING, "Yes?", FIND, "Found."])
    assert (await chat.result()).last_agent is triage
    chat.agent.agent = (await chat.result()).last_agent
    assert chat.agent.agent is billing
    assert (await chat.result(run=(run := chat.run()))).last_agent is billing
    assert conversation.kinds(run) == ["model", "read", "model"]


@plain_only
async def test_a_last_agent_that_two_guards_lead_to_keeps_the_declarations_of_each(chat):
    billing, last = chat.new(), {}
    for name, reads in (("triage", {"find_order"}), ("strict", ())):
        chat.use(chat.new(name, (), handoffs=[billing]), [TO_BILLING, "Yes?"], reads=reads)
        last[name] = (await chat.result()).last_agent
    for name, kind in (("triage", "read"), ("strict", "write")):
        chat.model.play([FIND, "Found."])
        await (run := chat.run()).execute(Runner.run, last[name], "Find it.")
        assert conversation.kinds(run)[1] == kind


@plain_only
async def test_a_name_of_a_later_agents_tool_is_no_misspelling(chat, caplog):
    chat.use(chat.new("triage", (), handoffs=[chat.new()]), ["Hello."], writes={"refund"})
    await chat.say()
    assert "declared" not in caplog.text


# Agents as tools


async def test_an_agent_as_a_tool_takes_its_own_steps(chat, payments):
    boss = chat.new("boss", [chat.new().as_tool("ask_billing", "Asks.")])
    chat.use(boss, [ASK_BILLING, FIND, "It is there.", "Found."])
    run = chat.run()
    assert await chat.say(run) == "Found."
    assert [step.kind for step in run.outcome.steps] == ["model", "read", "model", "read", "model", "model"]


@pytest.mark.parametrize("on_stream", [None, lambda event: None], ids=["quiet", "on_stream"])
async def test_a_stop_inside_an_agent_as_a_tool_tells_of_its_writes(chat, payments, on_stream):
    boss = chat.new("boss", [chat.new().as_tool("ask_billing", "Asks.", on_stream=on_stream)])
    chat.use(boss, [ASK_BILLING, REFUND, FIND])
    payments.fail_next("hang", on="order")
    outcome = await chat.cancelled_when(lambda: payments.held.count)
    assert outcome.still_running == ()
    ((_, result),) = await chat.next_turn()
    assert "interrupted" in result and "refund was applied" in result and "re_1" not in result
    chat.model.play([ASK_BILLING, REFUND, "Refunded.", "Refunded."])
    await chat.say(prompt="Try again.")
    assert len(payments.refunds) == 1


async def test_the_turn_limit_of_an_agent_as_a_tool_is_only_that_tools_error(chat):
    boss = chat.new("boss", [chat.new().as_tool("ask_billing", "Asks.", max_turns=1)])
    chat.use(boss, [ASK_BILLING, FIND, "It gave up."])
    assert await chat.say() == "It gave up."


# Its own limits, timeouts, retries and cancel


async def test_its_own_turn_limit(chat):
    chat.use(chat.new(), [FIND, FIND])
    with pytest.raises(fsm.MaxTurnsExceeded) as stopped:
        await chat.result(max_turns=2)
    assert isinstance(stopped.value.__cause__, agents.MaxTurnsExceeded)
    assert ["1999" in result for _, result in await chat.next_turn()] == [True, True]


@streamed_only
async def test_its_own_cancel_in_a_write(chat, payments):
    chat.use(chat.new(), [REFUND])
    payments.fail_next("hang_after_landing")
    run = chat.run(grace=20)
    stopping = asyncio.create_task(chat.stopped(run))
    await payments.held.reached()
    chat.agent.result.cancel()
    payments.release()
    assert status(await stopping, "refund") == "succeeded"
    assert "re_1" in dict(await chat.next_turn())["refund"]


@streamed_only
async def test_its_own_stop_after_the_turn_loses_nothing(chat, payments):
    chat.use(chat.new(), [REFUND])
    payments.fail_next("hang_after_landing")
    run = chat.run()
    saying = asyncio.create_task(chat.say(run))
    await payments.held.reached()
    chat.agent.result.cancel("after_turn")
    payments.release()
    await saying
    assert run.state == "completed" and "re_1" in dict(await chat.next_turn())["refund"]


@streamed_only
async def test_a_stream_that_nobody_reads_ends_with_the_run(chat, payments):
    agent = chat.use(chat.new(), [FIND])
    payments.fail_next("hang", on="order")

    async def start_and_leave():
        result = Runner.run_streamed(agent, "Refund order 42.", session=chat.agent.session)
        await payments.held.reached()
        return result

    result = await chat.run().execute(start_and_leave)
    assert result.run_loop_task.done()
    assert "interrupted" in dict(await chat.next_turn())["find_order"]
    with pytest.raises(agents.UserError, match="read inside"):
        await anext(result.stream_events())
    with pytest.raises(agents.UserError, match="read inside"):
        await chat.run().execute(Runner.run_streamed, agent, "Hello.")


async def test_a_timeout_around_the_runner_does_not_end_the_run(chat, payments):
    chat.use(chat.new(), [FIND, "It is slow."])
    payments.fail_next("hang", on="order")
    assert await chat.say_again_after_giving_up() == "It is slow."
    assert "interrupted" in dict(chat.results())["find_order"]


@pytest.mark.parametrize("wording", [None, lambda *_: "It timed out."], ids=["the SDK's words", "the user's"])
async def test_its_own_tool_timeout_causes_no_second_write(chat, model, payments, wording):
    chat.use(chat.new(tools=[chat.tool("refund", timeout=0.5, timeout_error_function=wording)]), [])
    payments.fail_next("hang_after_landing")

    def script(history):
        if history[-1].role == "tool":
            payments.held.wait()
            payments.release()
        return "Refunded." if "re_1" in history[-1].text else REFUND

    model.play(script)
    assert await chat.say() == "Refunded."
    assert "timed out" in chat.results()[0][1] and len(payments.refunds) == 1


async def test_each_retry_of_the_model_is_a_turn(chat):
    retry = agents.ModelRetrySettings(max_retries=9, backoff={"initial_delay": 0}, policy=lambda context: True)
    chat.use(chat.new(model_settings=agents.ModelSettings(retry=retry)), [Reply("Busy.", status=503)] * 9)
    await chat.stopped(chat.run(max_turns=2), fsm.MaxTurnsExceeded)
    assert len(chat.model.requests) == 2


# Approval


@pytest.mark.parametrize("nested", [False, True], ids=["own tool", "inside an agent as a tool"])
@pytest.mark.parametrize("saved", [False, True], ids=["in memory", "as JSON"])
async def test_its_own_approval(chat, payments, nested, saved):
    agent = chat.new(tools=[chat.tool("refund", needs_approval=True)])
    script = [REFUND, "Refunded."]
    if nested:
        agent, script = chat.new("boss", [agent.as_tool("ask_billing", "Asks.")]), [ASK_BILLING, *script, "Refunded."]
    agent = chat.use(agent, script)
    first, second = chat.run(), chat.run()
    state = (await chat.result(run=first)).to_state()
    assert first.state == "completed" and not steps(first.outcome, "refund") and payments.keys == []
    if saved:
        state = await agents.RunState.from_json(agent, state.to_json())
    state.approve(state.get_interruptions()[0])
    assert (await chat.result(state, second)).final_output == "Refunded."
    assert steps(second.outcome, "refund")[0].effect_status == "confirmed" and len(payments.refunds) == 1
    assert len(await chat.next_turn()) == 1


async def test_a_stop_in_an_approved_call(chat, payments):
    chat.use(chat.new(tools=["check_stock", chat.tool("refund", needs_approval=True)]), [[REFUND, Call("check_stock")]])
    state = (await chat.result()).to_state()
    state.approve(state.get_interruptions()[0])
    payments.fail_next("lose_reply")
    with pytest.raises(fsm.EffectUncertain):
        await chat.result(state)
    results = dict(await chat.next_turn())
    assert "may have happened" in results["refund"] and results["check_stock"] == "7 in stock"


@plain_only
async def test_a_state_that_was_loaded_without_the_guard_is_refused(chat):
    agent = chat.new(tools=[chat.tool("refund", needs_approval=True)])
    chat.use(agent, [REFUND])
    state = await agents.RunState.from_json(agent, (await chat.result()).to_state().to_json())
    with pytest.raises(agents.UserError, match="the one that guard returned"):
        await chat.result(state)


@plain_only
async def test_an_approval_rule_still_sees_only_arguments_that_validation_leaves_alone(chat, payments):
    async def over_1000(context, arguments, call_id):
        return arguments["cents"] == 5000

    as_text = Call("refund", {"order_id": "42", "cents": "5000"})
    chat.use(chat.new(tools=[chat.tool("refund", needs_approval=over_1000)]), [REFUND, as_text])
    assert len((await chat.result()).interruptions) == 1 and len(payments.refunds) == 1


# Tools


@pytest.mark.parametrize("arguments", [{"order_id": "42", "cents": "many"}, {}, "[1]", '{"order_id": '])
async def test_bad_arguments_are_no_uncertainty(chat, payments, arguments):
    chat.use(chat.new(), [Call("refund", arguments), REFUND, "Refunded."])
    assert await chat.say() == "Refunded." and len(payments.refunds) == 1


async def test_a_reads_error_is_handled_as_the_tool_says(chat):
    def fragile() -> str:
        raise ValueError("secret")

    tools = [
        function_tool(fragile),
        function_tool(fragile, name_override="own", failure_error_function=lambda *_: "Oh."),
    ]
    chat.use(chat.new(tools=tools), [[Call("fragile"), Call("own")], "Sorry."], reads={"fragile", "own"})
    await chat.say()
    assert "secret" not in chat.results()[0][1] and chat.results()[1][1] == "Oh."


async def test_a_tool_that_fails_the_run_leaves_its_siblings_write_in_the_session(chat, payments):
    tools = ["check_stock", "refund", chat.tool("broken", failure_error_function=None)]
    chat.use(chat.new(tools=tools), [[Call("check_stock"), REFUND, Call("broken")]], reads={"broken"})
    payments.fail_next("hang_after_landing")
    saying = asyncio.create_task(chat.say(chat.run(grace=20)))
    await until(chat.shop.entered.is_set)
    await asyncio.sleep(0.1)  # Time for the SDK to give up on the sibling.
    payments.release()
    with pytest.raises(agents.UserError, match="out of order"):
        await saying
    results = dict(await chat.next_turn())
    assert "re_1" in results["refund"] and "7 in stock" in results["check_stock"] and len(results) == 3


@pytest.mark.parametrize("on", ["the tool", "the final output"])
async def test_a_result_that_no_guardrail_has_checked_stays_out_of_the_session(chat, payments, on):
    checking = asyncio.Event()

    async def slow(*data):
        checking.set()
        await asyncio.sleep(30)

    if on == "the tool":
        agent = chat.new(tools=[chat.tool("refund", tool_output_guardrails=[agents.tool_output_guardrail(slow)])])
    else:
        agent = chat.new(tool_use_behavior="stop_on_first_tool", output_guardrails=[agents.output_guardrail(slow)])
    guarded = chat.use(agent, [REFUND])
    await chat.cancelled_when(checking.is_set)
    guarded.output_guardrails = []
    ((_, result),) = await chat.next_turn()
    assert "finished" in result and "re_1" not in result


@plain_only
async def test_a_stopped_turn_is_saved_though_an_earlier_one_had_its_id(chat, payments):
    chat.use(chat.new(), [Call("find_order", FIND.arguments, "same"), "Found."])
    await chat.say()
    chat.model.play([Call("refund", REFUND.arguments, "same")])
    payments.fail_next("lose_reply")
    await chat.stopped(chat.run(), fsm.EffectUncertain)
    assert "may have happened" in (await chat.agent.session.get_items())[-1]["output"]


@plain_only
async def test_a_tool_is_declared_with_its_namespace(chat):
    tools = agents.tool_namespace(name="billing", description="Billing.", tools=[chat.tool("refund")])
    chat.use(chat.new(tools=tools), [], reads=(), writes={"refund": {"approve": True}})
    with pytest.raises(ValueError, match=r"is called 'billing\.refund'"):
        await chat.say()


@plain_only
@pytest.mark.parametrize(
    ("then", "options", "told"),
    [("Ann", {}, "paid Ann"), ("Bob", {}, "not sent"), ("Bob", {"subject": lambda ctx: ctx.context}, "paid Bob")],
)
async def test_a_result_is_replayed_only_for_the_same_context(chat, then, options, told):
    def credit(ctx: agents.RunContextWrapper[str]) -> str:
        paid.append(ctx.context)
        return f"paid {ctx.context}"

    paid = []
    chat.use(chat.new(tools=[function_tool(credit)]), [Call("credit")] * 2 + ["Done."], (), writes={"credit": options})
    with pytest.raises(fsm.MaxTurnsExceeded):
        await chat.result(run=chat.run(max_turns=1), context="Ann")
    await chat.agent.session.clear_session()
    await chat.result(context=then)
    result = dict(chat.results())["credit"]
    assert told in result and ("not sent" in result) == (told == "not sent")
    assert paid == (["Ann", "Bob"] if options else ["Ann"])


@plain_only
async def test_a_hand_made_tool(chat, payments):
    async def invoke(context, text):
        return await chat.shop.tools["refund"](**json.loads(text))

    chat.use(chat.new(tools=[agents.FunctionTool("refund", "Refunds.", {}, invoke, False)]), [REFUND, REFUND])
    payments.fail_next("lose_reply")
    await chat.stopped(chat.run(), fsm.EffectUncertain)
    assert len(payments.refunds) == 1


@plain_only
async def test_our_error_reaches_the_model_past_an_output_schema(chat, payments):
    tool = chat.tool("find_order", output_json_schema={"type": "object", "properties": {}})
    chat.use(chat.new(tools=[tool]), [FIND, "It is slow."], reads={"find_order": {"timeout": 0.1}})
    payments.fail_next("hang", on="order")
    assert await chat.say() == "It is slow." and "timed out" in chat.results()[0][1]


class Asking(agents.Model):
    """Asks for one call, of a kind that the loopback server doesn't speak, again and again."""

    def __init__(self, item, shape=dict):
        self.item, self.shape, self.turns = item, shape, 0

    async def get_response(self, *args, **kwargs):
        self.turns += 1
        item = {**self.item, "id": f"i{self.turns}", "call_id": f"c{self.turns}", "status": "completed"}
        return agents.ModelResponse([self.shape(**item)], agents.Usage(), None)

    def stream_response(self, *args, **kwargs):
        raise NotImplementedError


class Editor:
    def __init__(self, edit):
        self.create_file = self.update_file = self.delete_file = edit


LOCAL_TOOLS = {
    "custom_tool_call": (lambda f: agents.CustomTool("sql", "Runs SQL.", f), {"name": "sql", "input": "DELETE"}),
    "shell_call": (lambda f: agents.ShellTool(f), {"action": {"commands": ["deploy"]}}),
    "local_shell_call": (agents.LocalShellTool, {"action": {"type": "exec", "command": ["deploy"], "env": {}}}),
    "apply_patch_call": (
        lambda f: agents.ApplyPatchTool(Editor(f)),
        {"operation": {"type": "delete_file", "path": "a"}},
    ),
}


@pytest.mark.parametrize("kind", LOCAL_TOOLS)
async def test_other_tools_that_run_here_are_writes(kind):
    (make, fields), sent = LOCAL_TOOLS[kind], []

    def lose_reply(*args):
        sent.append(args)
        raise ConnectionError

    agent = guard(Agent("coder", model=Asking({"type": kind, **fields}), tools=[make(lose_reply)]))
    with pytest.raises(fsm.EffectUncertain) as stopped:
        await fsm.Run().execute(Runner.run, agent, "Go.")
    assert len(sent) == 1 and stopped.value.outcome.usage.input_tokens is None


@pytest.mark.parametrize("kind", LOCAL_TOOLS)
@pytest.mark.parametrize("told", ["may have happened", "deployed"])
async def test_a_stop_in_another_kind_of_tool_leaves_its_result_in_the_session(kind, told):
    (make, fields), session, run = LOCAL_TOOLS[kind], agents.SQLiteSession("chat"), fsm.Run()

    async def deploy(*args):
        run.cancel()
        if told != "deployed":
            raise ConnectionError
        await asyncio.sleep(0.05)
        shell = agents.ShellResult([agents.ShellCommandOutput(told)])
        return {"shell_call": shell, "apply_patch_call": agents.ApplyPatchResult(output=told)}.get(kind, told)

    agent = guard(Agent("coder", model=Asking({"type": kind, **fields}), tools=[make(deploy)]))
    with pytest.raises(fsm.RunStopped):
        await run.execute(Runner.run, agent, "Go.", session=session)
    _, call, result = await session.get_items()
    session.close()
    assert (call["type"], result["type"]) == (kind, f"{kind}_output") and told in json.dumps(result["output"])


async def by_mail():
    return "mailed"


async def by_text():
    return "texted"


def by(way):
    async def send():
        return way

    return send


@pytest.mark.parametrize("functions", [(by_mail, by_text), (by("mailed"), by("texted"))])
async def test_two_agents_tools_of_one_name_do_not_share_a_result(functions):
    def notify(function):
        model = Asking({"type": "function_call", "name": "notify", "arguments": "{}"}, ResponseFunctionToolCall)
        tools = [function_tool(function, name_override="notify")]
        return Runner.run(guard(Agent("a", model=model, tools=tools, tool_use_behavior="stop_on_first_tool")), "Go.")

    async def both():
        return [result.final_output for result in await asyncio.gather(*map(notify, functions))]

    assert await fsm.Run().execute(both) == ["mailed", "texted"]


# Models


@pytest.mark.parametrize("given", ["by name", "in the run's config", "as Chat Completions"])
async def test_a_model_is_guarded_however_it_is_given(chat, given):
    client = chat.agent.client
    model, config = {
        "by name": ("m", {"model_provider": agents.OpenAIProvider(openai_client=client)}),
        "in the run's config": (None, agents.RunConfig(model=chat.agent.model)),
        "as Chat Completions": (agents.OpenAIChatCompletionsModel("m", client), None),
    }[given]
    chat.use(chat.new(model=model, model_settings=agents.ModelSettings(include_usage=True)), [FIND, "Found."])
    run = chat.run()
    await chat.result(run=run, run_config=config)
    assert (run.outcome.turns, run.outcome.usage) == (2, fsm.Usage(20, 10))


@plain_only
async def test_the_default_provider(chat, monkeypatch):
    monkeypatch.setattr("agents.models._openai_shared._default_openai_client", chat.agent.client)
    chat.use(chat.new(model=None), ["Hello."])
    run = chat.run()
    assert await chat.say(run) == "Hello." and run.outcome.turns == 1


@streamed_only
async def test_partial_text_is_kept(chat, model):
    chat.use(chat.new(), [Reply("One moment.", stall="text")], model={"idle": 0.3})
    run = chat.run()
    with pytest.raises(fsm.StepTimedOut, match="idle"):
        await chat.say(run)
    assert run.outcome.steps[0].text == "One"


def test_run_sync(model, payments):
    shop = Shop(payments)
    http = DefaultAsyncHttpxClient(headers={"Connection": "close"})  # None outlives the loop that opened it.
    client = AsyncOpenAI(base_url=model.openai_url, api_key="none", http_client=http)
    session = agents.SQLiteSession("chat")
    tools = [function_tool(shop.tools["find_order"])]
    agent = guard(Agent("a", model=agents.OpenAIResponsesModel("m", client), tools=tools), reads={"find_order"})
    model.play([FIND])
    payments.fail_next("hang", on="order")
    run = fsm.Run()
    payments.held.then(run.cancel)
    with pytest.raises(fsm.RunCancelled):
        run.execute_sync(Runner.run_sync, agent, "Find order 42.", session=session)
    assert run.outcome.still_running == ()
    assert "interrupted" in asyncio.run(session.get_items())[-1]["output"]


# The copy


@plain_only
async def test_the_original_is_unguarded_outside_a_run_and_guarded_in_one(chat):
    agent = chat.new()
    chat.use(agent, [FIND, "Found.", FIND, "Found."])
    assert (await Runner.run(agent, "Find it.")).last_agent is agent
    run = chat.run()
    await run.execute(Runner.run, agent, "Find it.")
    assert [step.kind for step in run.outcome.steps] == ["model", "read", "model"]


@plain_only
async def test_a_target_with_a_guard_of_its_own_keeps_its_declarations(chat):
    billing = chat.new()
    guard(billing, reads={"find_order"})
    chat.use(chat.new("triage", (), handoffs=[billing]), [TO_BILLING, FIND, "Found."], reads=())
    run = chat.run()
    await chat.say(run)
    assert steps(run.outcome, "find_order")[0].kind == "read"


@plain_only
async def test_a_clone_and_a_later_tool_are_guarded_once(chat):
    clone = chat.agent.agent = chat.use(chat.new(tools=["find_order"]), [FIND, REFUND, "Done."]).clone(name="other")
    clone.tools.append(chat.tool("refund"))
    run = chat.run()
    await chat.say(run)
    assert [step.kind for step in run.outcome.steps] == ["model", "read", "model", "write", "model"]


@plain_only
async def test_a_later_runner_is_not_let_round_the_guard(chat):
    ours = get_default_agent_runner()
    set_default_agent_runner(None)
    try:
        with pytest.raises(agents.UserError, match="set_default_agent_runner"):
            await chat.say()
    finally:
        set_default_agent_runner(ours)


def test_a_guard_keeps_no_agent_that_is_made_for_one_call():
    guarded, passing = guard(Agent("lasting")), Agent("passing")
    guarded.handoffs.append(passing)
    copy = weakref.ref(guarded.handoffs.pop())
    del passing
    gc.collect()
    assert copy() is None


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: guard("billing"), "takes an agents.Agent"),
        (lambda: guard(guard(Agent("a"))), "guarded already"),
        (lambda: guard(Agent("a"), trusted=True), "list of the agent's MCP servers"),
        (lambda: guard(Agent("a"), reads="find_order"), "names of tools"),
        (lambda: guard(Agent("a"), read={"find_order"}), "no option 'read'"),
    ],
)
def test_a_bad_line_says_how_to_mend_it(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
