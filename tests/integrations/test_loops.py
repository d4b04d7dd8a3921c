"""What is particular to hand-written loops. The contract itself is in test_conformance.py."""

import json
import sqlite3
from contextlib import closing
from datetime import date
from typing import Annotated, Literal

import anyio
import pydantic
import pytest
from openai.types.responses import ResponseFunctionToolCall

import agentfsm as fsm
from agentfsm.integrations import anthropic, openai


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


def message(*calls):
    tool_calls = [
        {"id": f"c{number}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for number, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "tool_calls": tool_calls}


def paying(paid):
    def pay(cents: int):
        paid.append(cents)
        return {"paid": cents}

    return pay


async def results(tools, reply):
    messages = []
    assert await fsm.Run().execute(tools.run, reply, messages) == messages
    return messages


async def test_calls_run_in_parallel_and_their_results_keep_their_order():
    second_ran = anyio.Event()

    async def first():
        await second_ran.wait()
        return "one"

    async def second():
        second_ran.set()
        return {"two": "é"}

    messages = await results(openai.Tools([first, second]), message(("first", ""), ("second", "{}")))
    assert [(m["tool_call_id"], m["content"]) for m in messages] == [("c0", "one"), ("c1", '{"two": "é"}')]


async def test_a_stop_appends_the_results():
    async def slow():
        fsm.current_run().cancel()
        await anyio.sleep_forever()

    messages = []
    with pytest.raises(fsm.RunCancelled):
        await fsm.Run().execute(openai.Tools([slow], reads={"slow"}).run, message(("slow", "{}")), messages)
    assert "interrupted" in messages[0]["content"]


@pytest.mark.parametrize(
    ("name", "arguments", "told"),
    [
        ("steal", "{}", "no tool called steal"),
        ("pay", '{"cents": ', "not a JSON object"),
        ("pay", "[5]", "not a JSON object"),
        ("pay", '{"dollars": 5}', "was not called"),
        ("pay", '{"cents": 19.5}', "cents: Input should be a valid integer"),
        ("pay", '{"cents": null}', "cents: Input should be a valid integer"),
    ],
)
async def test_a_call_that_does_not_fit_is_told_to_the_model(name, arguments, told):
    paid = []
    bad, _ = await results(openai.Tools([paying(paid)]), message((name, arguments), ("pay", '{"cents": 7}')))
    assert told in bad["content"] and paid == [7]


class Line(pydantic.BaseModel, strict=True):
    due: date
    cents: Annotated[int, pydantic.Field(gt=0)]


async def test_arguments_are_converted_and_checked_by_their_annotations():
    got = []

    def bill(lines: "list[Line]", pair: tuple[int, int], mode: Literal["a"] = None, who: "Absent" = 0, **rest: date):  # noqa: F821, RUF013
        got.append((lines, pair, mode, who, rest))

    good = {
        "lines": [{"due": "2027-01-31", "cents": 5}],
        "pair": [1, "2"],
        "mode": None,
        "who": "x",
        "on": "2027-02-01",
    }
    bad = {**good, "lines": [{"due": "2027-01-31", "cents": -5}]}
    _, told = await results(openai.Tools([bill]), message(("bill", json.dumps(good)), ("bill", json.dumps(bad))))
    assert got == [([Line(due=date(2027, 1, 31), cents=5)], (1, 2), None, "x", {"on": date(2027, 2, 1)})]
    assert "lines.0.cents: Input should be greater than 0" in told["content"]


async def test_without_parallel_each_call_waits_for_the_one_before():
    log = []

    async def step(number: int):
        log.append(number)
        await anyio.lowlevel.checkpoint()
        log.append(number)

    await results(openai.Tools([step], parallel=False), message(*(("step", f'{{"number": {n}}}') for n in (1, 2, 3))))
    assert log == [1, 1, 2, 2, 3, 3]


@pytest.mark.parametrize(("calls", "options"), [(1, {}), (2, {"parallel": False})])
def test_a_sync_tool_that_runs_alone_can_use_its_callers_connection(calls, options):
    with closing(sqlite3.connect(":memory:")) as connection:
        tools = openai.Tools(
            {"count": lambda: connection.execute("SELECT 7").fetchone()[0]}, reads={"count"}, **options
        )
        told = fsm.Run().execute_sync(tools.run_sync, message(*[("count", "{}")] * calls), [])
    assert [each["content"] for each in told] == ["7"] * calls


TILL = fsm.Definition(
    name="till",
    states=["shut", "open", "done"],
    initial="shut",
    final=["done"],
    tools={"shut": ["look"], "open": ["pay"]},
    rows=[
        fsm.Row("unlock", "shut", "open", by="model", description="Opens."),
        fsm.Row("paid", "open", "done", on="pay"),
    ],
)
NOTHING = {"type": "object", "properties": {}, "required": [], "additionalProperties": False}


@pytest.mark.parametrize(
    ("module", "schema"),
    [
        (openai, lambda **tool: {"type": "function", "function": {**tool, "parameters": NOTHING}}),
        (openai, lambda **tool: {"type": "function", **tool, "parameters": NOTHING}),
        (anthropic, lambda **tool: {**tool, "input_schema": NOTHING}),
    ],
    ids=["chat", "responses", "anthropic"],
)
def test_each_phase_offers_its_own_tools_and_triggers(module, schema):
    tools = module.Tools({"look": lambda: 1, "pay": paying([])}, reads={"look"})
    look, pay = schemas = [schema(name="look"), schema(name="pay")]
    offers = [fsm.Run(phases=TILL, phase=phase).execute_sync(tools.offered, schemas) for phase in TILL.states]
    assert offers == [[look, schema(name="unlock", description="Opens.")], [pay], [look]]
    assert fsm.Run().execute_sync(tools.offered, schemas) == schemas
    assert fsm.Run(max_turns=0, closing_answer=True).execute_sync(tools.offered, schemas) == []


async def test_a_repeat_loop_is_told_of_the_limit_and_gets_its_closing_answer():
    tools, results = openai.Tools({"look": lambda: "pending"}, reads={"look"}), []

    async def loop():
        await fsm.model(anyio.sleep)(0)
        for _ in range(3):
            await tools.run(message(("look", "{}")), results)
        await fsm.model(anyio.sleep)(0)
        return [result["content"] for result in results if result["role"] == "tool"]

    run = fsm.Run(budget=fsm.Budget(repeats=2), closing_answer=True)
    *answered, refused = await run.execute(loop)
    assert (answered, run.outcome.limit) == (["pending"] * 2, "repeats") and "reached its limit" in refused


async def test_a_triggers_tool_moves_the_phase_for_the_calls_after_it():
    paid, run = [], fsm.Run(phases=TILL)
    reply = message(("pay", '{"cents": 1}'), ("unlock", ""), ("pay", '{"cents": 2}'), ("unlock", ""))
    _, moved, _, refused = await run.execute(openai.Tools([paying(paid)]).run, reply, [])
    assert (paid, run.phase) == ([2], "done")
    assert "now open" in moved["content"] and "not possible" in refused["content"]


def completion(finish):
    return {
        "choices": [{"finish_reason": finish, "message": message(("pay", '{"cents": 7}'), ("pay", '{"cents": 1}'))}]
    }


def item(**fields):
    return {"type": "function_call", "call_id": "a", "name": "pay", "arguments": '{"cents": 7}', **fields}


def response(*items, status="completed"):
    return {"object": "response", "status": status, "output": list(items)}


def use(cents, **fields):
    return {"type": "tool_use", "id": f"use {cents}", "name": "pay", "input": {"cents": cents}, **fields}


def turn(stop_reason, *blocks, **fields):
    return {"type": "message", "role": "assistant", "stop_reason": stop_reason, "content": list(blocks), **fields}


@pytest.mark.parametrize(
    ("module", "reply"),
    [
        *((openai, completion(finish)) for finish in ("length", "content_filter", None, "new")),
        *((openai, response(item(), status=status)) for status in ("incomplete", "failed", "cancelled", None)),
        (openai, response(item(status="incomplete"))),
        *(
            (anthropic, turn(reason, use(7), use(1), {"type": "text", "text": "Next"}))
            for reason in ("max_tokens", "refusal", "model_context_window_exceeded", None, "new")
        ),
        (anthropic, turn("end_turn", use(1), {"type": "fallback"})),
    ],
)
async def test_no_call_runs_unless_its_reply_is_known_to_have_ended_well(module, reply):
    paid = []
    assert "cut off" in json.dumps(await results(module.Tools([paying(paid)]), reply))
    assert paid == []


@pytest.mark.parametrize(("fields", "answered"), [({}, ["use 1", "use 7"]), ({"incomplete_content": []}, ["use 7"])])
async def test_only_the_fallback_models_calls_run(fields, answered):
    paid, reply = [], turn("tool_use", use(1), {"type": "fallback"}, use(7), **fields)
    (appended,) = await results(anthropic.Tools([paying(paid)]), reply)
    assert paid == [7] and [block["tool_use_id"] for block in appended["content"]] == answered


@pytest.mark.parametrize(("reason", "goes_on"), [("pause_turn", True), ("compaction", True), ("end_turn", False)])
async def test_a_paused_turn_keeps_the_loop_going(reason, goes_on):
    messages = []
    assert bool(await fsm.Run().execute(anthropic.Tools([]).run, turn(reason), messages)) is goes_on
    assert messages == []


@pytest.mark.parametrize(
    ("module", "reply"),
    [
        (openai, response(item(), {"type": "computer_call", "call_id": "b"})),
        (openai, response({"type": "mcp_approval_request", "id": "b"})),
        (openai, {"role": "assistant", "tool_calls": [{"id": "b", "type": "new"}]}),
        (openai, {"role": "assistant", "function_call": {"name": "pay"}}),
        (anthropic, turn("tool_use", {"type": "new_tool_use"})),
    ],
)
async def test_a_call_of_an_unknown_kind_is_not_taken_for_an_answer(module, reply):
    paid = []
    with pytest.raises(ValueError, match="Tools c"):
        await results(module.Tools([paying(paid)]), reply)
    assert paid == []


async def test_a_call_that_the_provider_or_the_loop_has_answered_is_passed_over():
    hosted = [{"type": "shell_call", "call_id": "b"}, {"type": "shell_call_output", "call_id": "b"}]
    reply = response(item(), {"type": "web_search_call", "id": "w"}, {"type": "computer_call", "call_id": "c"}, *hosted)
    paid = []
    await fsm.Run().execute(openai.Tools([paying(paid)]).run, reply, [{"type": "computer_call_output", "call_id": "c"}])
    assert paid == [7]


async def test_a_namespace_is_part_of_the_name_and_the_caller_is_copied():
    plain, crm, caller = [], [], {"type": "program", "caller_id": "p"}
    calls = [item(namespace="crm", caller=caller), item(namespace="other", call_id="b")]
    tools = openai.Tools({"pay": paying(plain), "crm.pay": paying(crm)})
    first, second = await results(tools, response(*map(ResponseFunctionToolCall.model_validate, calls)))
    assert (plain, crm, first["caller"]) == ([], [7], caller)
    assert second == {
        "type": "function_call_output",
        "call_id": "b",
        "output": "Error: There is no tool called other.pay.",
    }


async def test_a_toolsets_calls_carry_its_name_and_end_at_the_first_that_fails():
    plain, till = [], []
    reply = turn("tool_use", *(use(cents, toolset_name="till") for cents in (1, "many", 3)), use(4))
    (appended,) = await results(anthropic.Tools({"pay": paying(plain), "till.pay": paying(till)}), reply)
    assert (plain, till) == ([4], [1])
    assert [block.get("toolset_name") for block in appended["content"]] == ["till", "till", "till", None]


async def test_two_functions_under_one_name_do_not_share_a_result():
    async def by_mail():
        return "mailed"

    async def by_text():
        return "texted"

    async def turn(function, messages):
        await openai.Tools({"notify": function}).run(message(("notify", "{}")), messages)

    async def agent():
        async with anyio.create_task_group() as group:
            group.start_soon(turn, by_mail, mail)
            group.start_soon(turn, by_text, text)

    mail, text = [], []
    await fsm.Run().execute(agent)
    assert (mail[0]["content"], text[0]["content"]) == ("mailed", "texted")


async def test_a_custom_tool_gets_its_text():
    reply = {"output": [{"type": "custom_tool_call", "call_id": "a", "name": "shout", "input": "hi"}]}
    assert await results(openai.Tools({"shout": lambda text: text.upper()}), reply) == [
        {"type": "custom_tool_call_output", "call_id": "a", "output": "HI"}
    ]


async def test_anthropic_gets_one_message_that_marks_the_errors():
    def fails():
        raise ValueError("no")

    calls = [{"type": "tool_use", "id": name, "name": name, "input": {}} for name in ("works", "fails")]
    tools = anthropic.Tools({"works": lambda: "yes", "fails": fails}, reads={"fails"})
    (appended,) = await results(tools, {"role": "assistant", "content": calls})
    assert [(b["content"], b["is_error"]) for b in appended["content"]] == [("yes", False), ("ValueError: no", True)]


@pytest.mark.parametrize(
    ("make", "told"),
    [
        (lambda: openai.Tools(paying([])), "list of functions"),
        (lambda: openai.Tools({"pay": lambda: (yield)}), "pay is a generator"),
        (lambda: openai.Tools({"pay": fsm.write(lambda: (yield))}), "pay is a generator"),
        (lambda: openai.Tools([{"type": "function"}]), "functions themselves"),
        (lambda: openai.Tools([], parallel="no"), "True or False"),
        (lambda: openai.Tools([paying([]), paying([])]), "Two tools are called pay"),
        (lambda: openai.Tools([paying([])], reads={"pya"}), "the tools are: pay"),
        (lambda: openai.Tools([paying([])], reads={"pay"}, writes={"pay"}), "in both"),
        (lambda: openai.Tools([paying([])], writes={"pay": {"retries": 1}}), "no option 'retries'"),
        (lambda: openai.Tools([fsm.write(paying([]))], reads={"pay"}), "decorated with fsm.write"),
    ],
)
def test_a_bad_line_says_how_to_mend_it(make, told):
    with pytest.raises((TypeError, ValueError), match=told):
        make()


@pytest.mark.parametrize("module", [openai, anthropic])
async def test_a_part_of_a_reply_is_refused(module):
    with pytest.raises(TypeError, match="whole"):
        await results(module.Tools([]), [{"type": "tool_use"}])
