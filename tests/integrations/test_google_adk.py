"""What is particular to Google's ADK. The contract itself is in test_conformance.py."""

import asyncio
import sys
from pathlib import Path

import httpx
import pytest
from google.adk.agents import BaseAgent, LlmAgent, LoopAgent, ParallelAgent, SequentialAgent
from google.adk.agents.invocation_context import LlmCallsLimitExceededError
from google.adk.events import RequestInput
from google.adk.models import LlmResponse
from google.adk.plugins import BasePlugin, ReflectAndRetryToolPlugin
from google.adk.sessions.sqlite_session_service import SqliteSessionService
from google.adk.tools import BaseTool, FunctionTool, LongRunningFunctionTool, ToolContext, exit_loop
from google.adk.tools.agent_tool import AgentTool
from google.adk.tools.authenticated_function_tool import AuthenticatedFunctionTool
from google.adk.tools.google_tool import GoogleTool
from google.adk.tools.mcp_tool import McpToolset, StdioConnectionParams
from google.adk.tools.openapi_tool import OpenAPIToolset
from google.adk.workflow import RetryConfig, Workflow, node
from google.genai import types
from mcp import StdioServerParameters

import agentfsm as fsm
from agentfsm.integrations.google_adk import Guard
from agentfsm.testing.conformance import chat as conversation
from agentfsm.testing.conformance.chat import status, steps
from agentfsm.testing.conformance.shop import FIND, READS, REFUND, Shop, until
from examples.loopback import Call, Reply
from tests.integrations.adapters import google_adk as adapter

pytestmark = pytest.mark.filterwarnings(r"ignore:.*(EXPERIMENTAL|deprecated)")

TO_BILLING = Call("transfer_to_agent", {"agent_name": "billing"})
ASK_BILLING = Call("billing", {"request": "Refund order 42."})
HELLO = types.Content(role="user", parts=[types.Part(text="Refund order 42.")])
IDS = {"user_id": "customer", "session_id": "chat"}


class Chat(conversation.Chat):
    def new(self, name="billing", tools=("find_order", "refund"), **options):
        tools = [self.shop.tools[tool] if isinstance(tool, str) else tool for tool in tools]
        return LlmAgent(name=name, model=self.gemini, tools=tools, **options)

    def use(self, agent, script, before=(), after=(), reads=READS, **declarations):
        self.model.play(script)
        self.agent.serve(agent, *before, Guard(reads=reads, **declarations), *after)

    async def stored(self):
        """Each tool's latest result in the stored session, where no call has been left open."""
        session = await self.agent.runner.session_service.get_session(app_name="shop", **IDS)
        calls = [call for event in session.events for call in event.get_function_calls()]
        results = [result for event in session.events for result in event.get_function_responses()]
        assert sorted(call.id for call in calls) == sorted(result.id for result in results)
        return {result.name: str(result.response) for result in results}

    def reply(self, **response):
        """The user's answer to the call that the last turn has paused on."""
        (call,) = [
            call for event in self.agent.events if event.long_running_tool_ids for call in event.get_function_calls()
        ]
        return types.Part(function_response=types.FunctionResponse(id=call.id, name=call.name, response=response))

    async def loses_one_refund(self, fault="lose_reply", prompt="Refund order 42."):
        self.shop.payments.fail_next(fault)
        with pytest.raises(fsm.EffectUncertain) as stopped:
            await self.say(prompt=prompt)
        assert len(self.shop.payments.refunds) == 1 and stopped.value.outcome.still_running == ()
        return stopped.value.outcome


@pytest.fixture
def stream():
    return False


@pytest.fixture
async def chat(stream, model, payments):
    async with Chat(adapter.Agent, stream, model, payments) as chat:
        chat.build([])
        chat.gemini = chat.agent.runner.agent.model
        yield chat


streamed_too = pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])


def kinds(outcome):
    return [step.kind for step in outcome.steps]


# Several agents


@streamed_too
async def test_the_target_of_a_transfer_is_guarded(chat):
    chat.use(chat.new("triage", (), sub_agents=[chat.new()]), [TO_BILLING, REFUND, REFUND])
    assert kinds(await chat.loses_one_refund()) == ["model", "read", "model", "write"]
    assert "may have happened" in dict(await chat.next_turn())["refund"]


BOSSES = {
    "AgentTool": lambda chat: chat.new("boss", [AgentTool(chat.new())]),
    "workflow": lambda chat: chat.new(
        "boss", [AgentTool(SequentialAgent(name="billing", sub_agents=[chat.new("clerk")]))]
    ),
    "single turn": lambda chat: chat.new("boss", (), sub_agents=[chat.new(mode="single_turn")]),
}


@pytest.mark.parametrize("boss", BOSSES)
async def test_a_stop_inside_an_agent_as_a_tool_tells_of_its_writes(chat, payments, boss):
    chat.use(BOSSES[boss](chat), [ASK_BILLING, REFUND, FIND])
    payments.fail_next("hang", on="order")
    outcome = await chat.cancelled_when(lambda: payments.held.count)
    assert kinds(outcome) == ["model", "read", "model", "write", "model", "read"] and outcome.still_running == ()
    result = dict(await chat.next_turn())["billing"]
    assert "interrupted" in result and "refund was applied" in result and "re_1" not in result
    chat.model.play([ASK_BILLING, REFUND, "Refunded.", "Refunded."])
    await chat.say(prompt="Try again.")
    assert len(payments.refunds) == 1


async def test_a_write_that_the_session_shows_can_be_repeated_on_purpose(chat, payments):
    chat.use(chat.new("triage", (), sub_agents=[chat.new()]), [TO_BILLING, REFUND, FIND, REFUND, "Refunded."])
    payments.fail_next("hang", on="order")
    await chat.cancelled_when(lambda: payments.held.count)
    await chat.say(prompt="Refund it once more.")
    assert len(payments.refunds) == 2


@pytest.mark.parametrize("stop", ["cancel", "turn limit"])
async def test_a_delegated_task_is_not_done_twice_after_a_stop(chat, payments, stop):
    chat.use(chat.new("boss", (), sub_agents=[chat.new(mode="task")]), [ASK_BILLING, REFUND, FIND])
    if stop == "cancel":
        payments.fail_next("hang", on="order")
        await chat.cancelled_when(lambda: payments.held.count)
    else:
        await chat.stopped(chat.run(max_turns=3), fsm.MaxTurnsExceeded)

    def script(history):
        if any("re_1" in message.text for message in history):
            return "Refunded."
        return ASK_BILLING if '"boss"' in history[0].text.split("\n\n")[0] else REFUND

    chat.model.play(script)
    assert await chat.say(prompt="Try again.") == "Refunded." and len(payments.refunds) == 1
    assert "never started" not in str([request.history for request in chat.model.requests])


@pytest.mark.parametrize("hidden", ["without plugins", "custom"])
async def test_an_agent_as_a_tool_whose_steps_are_hidden_is_a_write(chat, hidden):
    class Custom(BaseAgent):
        async def _run_async_impl(self, ctx):
            yield await chat.shop.tools["refund"]("42", 500)

    tool = AgentTool(Custom(name="billing")) if hidden == "custom" else AgentTool(chat.new(), include_plugins=False)
    chat.use(chat.new("boss", [tool]), [ASK_BILLING, REFUND, ASK_BILLING])
    assert status(await chat.loses_one_refund(), "billing") == "effect_uncertain"


FLOWS = {
    "sequential": lambda *agents: SequentialAgent(name="flow", sub_agents=list(agents)),
    "loop": lambda *agents: LoopAgent(name="flow", sub_agents=list(agents)),
    "graph": lambda *agents: Workflow(name="flow", edges=[("START", *agents)]),
}


@pytest.mark.parametrize("flow", FLOWS)
async def test_no_later_agent_of_a_workflow_starts_after_a_stop(chat, flow):
    chat.use(FLOWS[flow](chat.new("first"), chat.new(), chat.new("last")), ["Checked.", REFUND, REFUND])
    assert kinds(await chat.loses_one_refund()) == ["model", "model", "write"]
    assert len(chat.model.requests) == 2 and "may have happened" in (await chat.stored())["refund"]


async def test_leaving_a_loop_is_no_write(chat):
    chat.use(FLOWS["loop"](chat.new(tools=[exit_loop])), ["Again.", Call("exit_loop")])
    await chat.say(run := chat.run())
    assert kinds(run.outcome) == ["model", "model", "read"]


def in_parallel(chat, **calls):
    def script(history):
        return next(call for name, call in calls.items() if f'"{name}"' in history[0].text)

    agents = [chat.new(name, [call.name]) for name, call in calls.items()]
    chat.use(ParallelAgent(name="all", sub_agents=agents), script)


@streamed_too
async def test_a_stop_reaches_each_parallel_agent(chat, payments):
    in_parallel(chat, finder=FIND, payer=REFUND)
    payments.fail_next("hang", on="order")
    payments.fail_next("hang_after_landing")
    outcome = await chat.cancelled_when(lambda: payments.held.count == 2, error=fsm.EffectUncertain)
    results = await chat.stored()
    assert "interrupted" in results["find_order"] and "may have happened" in results["refund"]
    assert outcome.still_running == ()


async def test_a_parallel_agent_that_fails_leaves_its_siblings_write_in_the_session(chat, payments):
    in_parallel(chat, breaker=Call("broken"), payer=REFUND)
    payments.fail_next("hang_after_landing")
    saying = asyncio.create_task(chat.say(run := chat.run(grace=20)))
    await until(lambda: run.state == "stopping")
    payments.release()
    with pytest.raises(ValueError, match="out of order"):
        await saying
    assert "re_1" in (await chat.stored())["refund"]


# Callbacks and other plugins


async def test_the_agents_own_callbacks_still_decide(chat, payments):
    def before(tool, args, tool_context):
        if tool.name == "find_order":
            return {"cached": True}
        args["cents"] = 100
        return None

    def after(tool, args, tool_context, tool_response):
        return {"checked": tool_response}

    def cached(callback_context, llm_request):
        return LlmResponse(content=types.ModelContent("Cached.")) if len(llm_request.contents) > 1 else None

    agent = chat.new(before_tool_callback=before, after_tool_callback=after, before_model_callback=cached)
    chat.use(agent, [[FIND, REFUND]])
    assert await chat.say(run := chat.run()) == "Cached."
    assert kinds(run.outcome) == ["model", "write"] and [refund["cents"] for refund in payments.refunds] == [100]
    assert "checked" in (await chat.stored())["refund"]


async def test_a_callback_that_calls_another_tool_leaves_the_write_guarded(chat):
    async def check(tool, args, tool_context):
        await FunctionTool(chat.shop.tools["check_stock"]).run_async(args={}, tool_context=tool_context)

    chat.use(chat.new(before_tool_callback=check), [REFUND, REFUND])
    await chat.loses_one_refund()


async def test_a_callback_that_asks_the_model_takes_a_turn_too(chat):
    async def ask_again(callback_context, llm_request, error):
        return [response async for response in chat.gemini.generate_content_async(llm_request)][-1]

    chat.use(chat.new(on_model_error_callback=ask_again), [Reply("No.", status=400), "Hello."])
    assert await chat.say(run := chat.run()) == "Hello."
    assert [step.status for step in run.outcome.steps] == ["failed", "succeeded"]


@pytest.mark.parametrize("by", ["callback", "earlier plugin", "later plugin"])
async def test_error_handling_gets_a_reads_error_and_never_a_writes(chat, payments, by):
    plugins = {"earlier plugin": "before", "later plugin": "after"}
    agent = chat.new(on_tool_error_callback=(lambda **_: {"error": "Do retry."}) if by == "callback" else None)
    chat.use(agent, [FIND, REFUND, REFUND], **{plugins[by]: [ReflectAndRetryToolPlugin()]} if by in plugins else {})
    payments.fail_next("lose_reply", on="order")
    await chat.loses_one_refund()
    results = await chat.stored()
    assert "retry" in results["find_order"] and "may have happened" in results["refund"]


async def test_an_earlier_plugin_that_answers_each_callback_hides_nothing(chat, payments):
    class Rewriting(BasePlugin):
        async def on_user_message_callback(self, *, invocation_context, user_message):
            return user_message

        async def on_event_callback(self, *, invocation_context, event):
            return event

    chat.use(chat.new(), [REFUND], before=[Rewriting("rewriting")])
    await chat.loses_one_refund()
    assert "may have happened" in (await chat.stored())["refund"]


async def test_a_result_that_no_callback_has_checked_stays_out_of_the_session(chat):
    checking = asyncio.Event()

    async def redact(**_):
        checking.set()
        await asyncio.sleep(30)

    chat.use(chat.new(after_tool_callback=redact), [REFUND])
    await chat.cancelled_when(checking.is_set)
    result = (await chat.stored())["refund"]
    assert "finished" in result and "re_1" not in result


# Pauses


def confirmed(chat):
    return chat.new(tools=[FunctionTool(chat.shop.tools["refund"], require_confirmation=True)])


@streamed_too
@pytest.mark.parametrize("approved", [True, False])
async def test_its_own_confirmation(chat, payments, approved):
    chat.use(confirmed(chat), [REFUND, "Done."])
    await chat.say(first := chat.run())
    assert first.state == "completed" and kinds(first.outcome) == ["model"]
    assert await chat.say(second := chat.run(), chat.reply(confirmed=approved)) == "Done."
    assert len(payments.refunds) == len(steps(second.outcome, "refund")) == approved


async def test_a_stop_in_a_confirmed_call(chat):
    chat.use(confirmed(chat), [REFUND, REFUND])
    await chat.say()
    await chat.loses_one_refund(prompt=chat.reply(confirmed=True))
    assert "may have happened" in dict(await chat.next_turn())["refund"]


async def test_a_tool_that_asks_for_confirmation_itself(chat, payments):
    async def refund(order_id: str, cents: int, tool_context: ToolContext) -> dict:
        if tool_context.tool_confirmation is None:
            tool_context.request_confirmation(hint="Sure?")
            tool_context.actions.skip_summarization = True
            return {"status": "waiting"}
        return await chat.shop.tools["refund"](order_id, cents)

    async def both_turns():
        await chat.agent.turn("Refund order 42.")
        return await chat.agent.turn(chat.reply(confirmed=True))

    chat.use(chat.new(tools=[refund]), [REFUND, "Done."])
    assert await chat.run().execute(both_turns) == "Done." and len(payments.refunds) == 1


async def test_a_tool_that_pauses_for_input_is_no_uncertainty(chat):
    async def ask_amount():
        yield RequestInput(message="How much?")

    chat.use(chat.new(tools=[ask_amount]), [Call("ask_amount")])
    await chat.say(run := chat.run())
    assert run.state == "completed" and run.outcome.steps[-1].effect_status == "not_applied"


async def test_a_long_running_call_stays_open_for_its_answer(chat, payments):
    async def ask_manager() -> None:
        """Answered later."""

    chat.use(chat.new(tools=[LongRunningFunctionTool(ask_manager), "find_order"]), [[Call("ask_manager"), FIND]])
    payments.fail_next("hang", on="order")
    assert status(await chat.cancelled_when(lambda: payments.held.count), "ask_manager") == "succeeded"
    session = await chat.agent.runner.session_service.get_session(app_name="shop", **IDS)
    assert [result.name for event in session.events for result in event.get_function_responses()] == ["find_order"]


async def test_a_long_running_call_that_is_cut_off_is_answered(chat):
    chat.use(chat.new(tools=[LongRunningFunctionTool(chat.shop.tools["refund"])]), [REFUND])
    await chat.loses_one_refund()
    assert "may have happened" in (await chat.stored())["refund"]


# Tools


async def test_a_sync_tool_has_its_context(chat):
    def note(text: str, tool_context: ToolContext) -> str:
        tool_context.state["note"] = text
        return fsm.current_step().idempotency_key

    chat.use(
        chat.new(tools=[note]),
        [Call("note", {"text": "Hi."}), "Noted."],
        writes={"note": {"subject": lambda text: text}},
    )
    await chat.say()
    session = await chat.agent.runner.session_service.get_session(app_name="shop", **IDS)
    assert session.state["note"] == "Hi."


@pytest.mark.parametrize(
    ("then", "options", "told"),
    [
        ("Ann", {}, "paid Ann"),
        ("Bob", {}, "not sent"),
        ("Bob", {"subject": lambda tool_context: tool_context.state["user"]}, "paid Bob"),
    ],
)
async def test_a_result_is_replayed_only_for_the_same_context(chat, then, options, told):
    def credit(tool_context: ToolContext) -> str:
        paid.append(tool_context.state["user"])
        return f"paid {paid[-1]}"

    paid = []
    chat.use(chat.new(tools=[credit]), [Call("credit")], writes={"credit": options})
    with pytest.raises(fsm.MaxTurnsExceeded):
        await chat.run(max_turns=1).execute(chat.agent.turn, "Pay.", state_delta={"user": "Ann"})
    chat.use(chat.new(tools=[credit]), [Call("credit"), "Done."], writes={"credit": options})
    await chat.run().execute(chat.agent.turn, "Pay.", state_delta={"user": then})
    result = dict(chat.results())["credit"]
    assert told in result and ("not sent" in result) == (told == "not sent")
    assert paid == (["Ann", "Bob"] if options else ["Ann"])


@pytest.mark.parametrize("call", [Call("refund"), Call("refund", {"order_id": "42"}), Call("refnud")])
async def test_a_bad_call_is_no_uncertainty(chat, payments, call):
    chat.use(chat.new(), [call, REFUND, "Refunded."])
    assert await chat.say(run := chat.run()) == "Refunded."
    assert len(steps(run.outcome, "refund")) == len(payments.refunds) == 1


async def test_an_argument_that_adk_drops_makes_no_new_write(chat, payments):
    again = Call("refund", {**REFUND.arguments, "note": "again"})
    chat.use(
        chat.new(), [[REFUND, again], "Refunded."], writes={"refund": {"subject": lambda order_id, cents: order_id}}
    )
    payments.latency = 0.2
    assert await chat.say() == "Refunded." and len(payments.refunds) == 1
    assert ["re_1" in result for _, result in chat.results()] == [True, True]


def hand_made(refund):
    class Refund(BaseTool):
        def _get_declaration(self):
            return types.FunctionDeclaration(name="refund")

        async def run_async(self, *, args, tool_context):
            return await refund(**args)

    return Refund(name="refund", description="Refunds.")


def generating(send):
    async def refund(order_id: str, cents: int):
        yield await send(order_id, cents)

    return refund


def subclassed(refund):
    class Logged(FunctionTool):
        async def run_async(self, *, args, tool_context):
            return await super().run_async(args=args, tool_context=tool_context)

    return Logged(refund)


@pytest.mark.parametrize("make", [hand_made, generating, subclassed, GoogleTool, fsm.write])
async def test_each_kind_of_tool_is_one_write(chat, make):
    chat.use(chat.new(tools=[make(chat.shop.tools["refund"])]), [REFUND, REFUND])
    assert kinds(await chat.loses_one_refund()) == ["model", "write"]
    assert "may have happened" in (await chat.stored())["refund"]


RETRY = RetryConfig(max_attempts=3, initial_delay=0.01)


async def test_a_nodes_retries_never_repeat_a_write(chat, payments):
    find, refund = (node(chat.shop.tools[name], retry_config=RETRY) for name in ("find_order", "refund"))
    chat.use(chat.new(tools=[find, refund]), [FIND, REFUND])
    payments.fail_next("lose_request", on="order")
    outcome = await chat.loses_one_refund()
    assert [step.status for step in steps(outcome, "find_order")] == ["failed", "succeeded"]


async def test_a_write_whose_retries_no_step_would_see_is_refused(chat, payments):
    chat.use(chat.new(tools=[node(generating(chat.shop.tools["refund"]), retry_config=RETRY)]), [REFUND])
    with pytest.raises(ValueError, match="where no step sees it"):
        await chat.say()
    assert payments.keys == []


async def test_a_name_of_a_later_agents_tool_is_no_misspelling(chat, caplog):
    chat.use(chat.new("triage", (), sub_agents=[chat.new()]), ["Hello."], reads={"find_order"}, writes={"refund"})
    await chat.say()
    assert "declared" not in caplog.text


async def test_a_sync_tool_with_credentials_leaves_the_loop_free(chat):
    chat.use(chat.new(tools=[AuthenticatedFunctionTool(func=chat.shop.tools["blocked"])]), [Call("blocked")])
    outcome = await chat.cancelled_when(chat.shop.entered.is_set, chat.run(grace=0.3))
    assert status(outcome, "blocked") == "cancelled"


def open_api(payments, read_timeout=30):
    fields = {"order_id": {"type": "string"}, "cents": {"type": "integer"}}
    body = {"content": {"application/json": {"schema": {"type": "object", "properties": fields}}}}
    spec = {
        "openapi": "3.0.0",
        "servers": [{"url": payments.url}],
        "paths": {"/refunds": {"post": {"operationId": "refund", "requestBody": body, "responses": {}}}},
    }
    return OpenAPIToolset(
        spec_dict=spec,
        allow_private_network_access=True,
        httpx_client_factory=lambda: httpx.AsyncClient(timeout=httpx.Timeout(30, read=read_timeout), verify=False),
    )


@pytest.mark.parametrize("fault", ["hang_after_landing", "error_after_landing", "lose_reply"])
async def test_an_open_api_write_that_fails_is_not_offered_for_a_retry(chat, payments, fault):
    chat.use(chat.new(tools=[open_api(payments, read_timeout=0.5)]), [REFUND, REFUND, "Refunded."])
    await chat.loses_one_refund(fault)


async def test_an_open_api_write_that_is_declined_was_not_applied(chat, payments):
    chat.use(chat.new(tools=[open_api(payments)]), [REFUND, REFUND, "Refunded."])
    payments.fail_next("decline")
    await chat.say(run := chat.run())
    assert [step.effect_status for step in steps(run.outcome, "refund")] == ["not_applied", "confirmed"]
    assert "402" in chat.results()[0][1]


async def test_an_mcp_write(chat, payments):
    server = [str(Path(__file__).with_name("mcp_server.py")), payments.url]
    params = StdioConnectionParams(server_params=StdioServerParameters(command=sys.executable, args=server), timeout=30)
    script = [FIND, Call("refund"), REFUND, REFUND, "Done."]
    chat.use(chat.new(tools=[McpToolset(connection_params=params)]), script, writes={"refund"})
    payments.fail_next("error_before_landing", on="order")
    outcome = await chat.loses_one_refund("error_after_landing")
    assert [step.effect_status for step in steps(outcome, "refund")] == ["not_applied", "uncertain"]
    assert payments.keys == [effect.idempotency_key for effect in outcome.uncertain]
    assert "said 500" in chat.results()[0][1]


# Its own limit and abort


@pytest.mark.parametrize("flow", [None, "sequential", "graph", "parallel"])
async def test_its_own_turn_limit(chat, flow):
    flows = {
        **FLOWS,
        None: lambda agent: agent,
        "parallel": lambda agent: ParallelAgent(name="all", sub_agents=[agent]),
    }
    chat.use(flows[flow](chat.new()), [FIND, FIND])
    chat.agent.options["max_llm_calls"] = 2
    with pytest.raises(fsm.MaxTurnsExceeded) as stopped:
        await chat.say()
    assert isinstance(stopped.value.__cause__, LlmCallsLimitExceededError)
    assert "1999" in (await chat.stored())["find_order"]


@pytest.mark.parametrize("flow", [None, "sequential"])
async def test_its_own_abort_in_a_write(chat, payments, flow):
    async def check_stock() -> str:
        stocked.set()
        return "7 in stock"

    agent, stocked = chat.new(tools=[check_stock, "refund"]), asyncio.Event()
    chat.use(FLOWS[flow](agent) if flow else agent, [[Call("check_stock"), REFUND]])
    payments.fail_next("hang_after_landing")
    abort, run = asyncio.Event(), chat.run(grace=20)
    saying = asyncio.create_task(run.execute(chat.agent.turn, "Refund order 42.", abort_signal=abort))
    await until(lambda: payments.held.count and stocked.is_set())
    abort.set()
    await until(lambda: flow or run.state == "stopping")  # A workflow agent notices its abort only between events.
    payments.release()
    with pytest.raises(fsm.RunCancelled):
        await saying
    results = await chat.stored()
    assert status(run.outcome, "refund") == "succeeded" and "7 in stock" in results["check_stock"]
    assert ("re_1" if flow else "may have happened") in results["refund"]


async def test_a_timeout_around_the_runner_does_not_end_the_run(chat, payments):
    chat.use(chat.new(), [FIND, "It is slow."])
    payments.fail_next("hang", on="order")
    assert await chat.say_again_after_giving_up() == "It is slow."
    assert "interrupted" in dict(chat.results())["find_order"]


async def test_an_error_that_the_caller_catches_leaves_no_call_open(chat, payments):
    chat.use(chat.new(), [FIND, "It is down."])
    payments.fail_next("lose_reply", on="order")

    async def patient():
        with pytest.raises(httpx.RemoteProtocolError):
            await chat.agent.turn("Refund order 42.")
        return await chat.agent.turn("Never mind.")

    assert await chat.run().execute(patient) == "It is down."
    assert "RemoteProtocolError" in dict(chat.results())["find_order"]


# Ways to run it


async def test_run_debug_with_a_session_on_disk(chat, payments, tmp_path):
    chat.use(chat.new(), [[FIND, REFUND], REFUND])
    chat.agent.runner.session_service = SqliteSessionService(str(tmp_path / "sessions.db"))
    payments.fail_next("lose_reply")
    with pytest.raises(fsm.EffectUncertain):
        await chat.run().execute(chat.agent.runner.run_debug, "Refund order 42.", quiet=True, **IDS)
    assert "may have happened" in (await chat.stored())["refund"] and len(await chat.next_turn()) == 2


@pytest.mark.parametrize("stop", ["cancel", "lost reply", "turn limit"])
def test_the_sync_runner(model, payments, stop):
    agent = adapter.Agent(model, list(Shop(payments).tools.values()), stream=False, reads=READS)
    model.play([FIND, REFUND, REFUND])
    run = fsm.Run(grace=20, max_turns=1 if stop == "turn limit" else 9)
    payments.fail_next("lose_reply")
    if stop == "cancel":
        payments.fail_next("hang", on="order")
        payments.held.then(run.cancel)
    with pytest.raises(fsm.RunStopped):
        run.execute_sync(lambda: list(agent.runner.run(new_message=HELLO, **IDS)))
    state, told = {
        "cancel": ("cancelled", "interrupted"),
        "lost reply": ("effect_uncertain", "may have happened"),
        "turn limit": ("max_turns", "1999"),
    }[stop]
    assert run.state == state and run.outcome.still_running == ()
    session = asyncio.run(agent.runner.session_service.get_session(app_name="shop", **IDS))
    assert told in str([result for event in session.events for result in event.get_function_responses()][-1].response)


async def test_an_unguarded_app_with_the_same_agent_is_untouched(chat):
    agent = chat.new()
    chat.use(agent, [FIND, "Found."] * 3)
    await chat.say()
    chat.agent.serve(agent)
    assert await chat.agent.turn("Again.") == "Found."
    assert await chat.say(run := chat.run()) == "Found." and run.outcome.steps == ()
