"""What is particular to hand-written loops. The contract itself is in test_conformance.py."""

import json

import anyio
import pytest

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
    ],
)
async def test_a_call_that_does_not_fit_is_told_to_the_model(name, arguments, told):
    paid = []
    bad, _ = await results(openai.Tools([paying(paid)]), message((name, arguments), ("pay", '{"cents": 7}')))
    assert told in bad["content"] and paid == [7]


CUT_OFF = {
    "chat": (
        openai,
        {
            "choices": [
                {"finish_reason": "length", "message": message(("pay", '{"cents": 7}'), ("pay", '{"cents": 1}'))}
            ]
        },
    ),
    "responses": (
        openai,
        {
            "output": [
                {"type": "function_call", "call_id": "a", "name": "pay", "arguments": '{"cents": 7}'},
                {"type": "function_call", "call_id": "b", "name": "pay", "arguments": "{}", "status": "incomplete"},
            ]
        },
    ),
    "anthropic": (
        anthropic,
        {
            "type": "message",
            "role": "assistant",
            "stop_reason": "max_tokens",
            "content": [{"type": "tool_use", "id": str(n), "name": "pay", "input": {"cents": n}} for n in (7, 1)],
        },
    ),
}


@pytest.mark.parametrize("api", CUT_OFF)
async def test_the_call_in_which_a_reply_was_cut_off_never_runs(api):
    (module, reply), paid = CUT_OFF[api], []
    assert "cut off" in json.dumps(await results(module.Tools([paying(paid)]), reply))
    assert paid == [7]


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
