import json

import httpx2
import pytest
from anthropic import Anthropic
from openai import AsyncOpenAI

import agentfsm as fsm
from agentfsm.integrations import anthropic, openai
from agentfsm.testing import FakeService, Recording, TrialFailed, read_recordings, stop_everywhere


def user(text):
    return {"role": "user", "content": text}


def says(text):
    return {"role": "assistant", "content": text}


def asks(*orders):
    calls = [
        {"id": f"c{n}", "type": "function", "function": {"name": "refund", "arguments": json.dumps({"order": order})}}
        for n, order in enumerate(orders)
    ]
    return {"role": "assistant", "content": None, "tool_calls": calls}


def answer(text, id="c0"):
    return {"role": "tool", "tool_call_id": id, "content": text}


RECEIPT = '{"id": 1, "request": "Zoë 42"}'
CHAT = [
    {"role": "system", "content": "Be brief."},
    user("Hello."),
    says("Which order?"),
    user("Zoë 42"),
    asks("Zoë 42"),
    answer(RECEIPT),
    says("Refunded."),
    user("Bye."),
]
ANTHROPIC = [
    user([{"type": "text", "text": "Hello."}]),
    says([{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Which order?"}]),
    user("Zoë 42"),
    says([{"type": "tool_use", "id": "c0", "name": "refund", "input": {"order": "Zoë 42"}}]),
    user([{"type": "tool_result", "tool_use_id": "c0", "content": [{"type": "text", "text": RECEIPT}]}]),
    says("Refunded."),
]
RESPONSES = [
    user("Hello."),
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Which order?"}]},
    user("Zoë 42"),
    {"type": "reasoning", "summary": []},
    {"type": "function_call", "call_id": "c0", "name": "refund", "arguments": '{"order": "Zo\\u00eb 42"}'},
    {"type": "function_call_output", "call_id": "c0", "output": RECEIPT},
    says("Refunded."),
]


def lines(values):
    return "".join(json.dumps(value, ensure_ascii=False) + "\n" for value in values)


FILES = {
    "an array": (json.dumps(CHAT, indent=2).encode(), 1),
    "a request": (json.dumps({"model": "m", "system": "Be brief.", "messages": ANTHROPIC}).encode(), 1),
    "items": (json.dumps(RESPONSES).encode(), 1),
    "a message on each line": (lines(CHAT).encode(), 1),
    "a conversation on each line": (lines([{"messages": CHAT}, ANTHROPIC]).encode(), 2),
    "an array of conversations": (json.dumps([CHAT, {"messages": ANTHROPIC}]).encode(), 2),
    "a mark, CRLF and blank lines": (lines(CHAT).replace("\n", "\r\n\r\n").encode("utf-8-sig"), 1),
    "UTF-16": (lines(CHAT).encode("utf-16"), 1),
}


@pytest.mark.parametrize("name", FILES)
def test_each_form_of_a_file_gives_the_same_script(name, tmp_path):
    data, count = FILES[name]
    (tmp_path / "log").write_bytes(data)
    recordings = read_recordings(tmp_path / "log")
    assert len(recordings) == count
    for recording in recordings:
        assert recording.prompts == ["Hello.", "Zoë 42"]
        assert [(c.name, c.arguments, c.result) for c in recording.calls] == [("refund", {"order": "Zoë 42"}, RECEIPT)]
        assert [recording.reply(CHAT[:n]).text for n in (2, 4, 6)] == ["Which order?", "", "Refunded."]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no reply of the model"),
        (lines(CHAT)[:-9], "not JSON or JSON Lines.*line 8"),
        ("[" * 100_000, "not JSON"),
        (lines([user("Hi"), {"role": "human"}]), "Message 2 .* role is 'human'"),
        (lines(CHAT).replace('"refund"', "null"), "Message 5 .* call's name is None"),
        (lines([user("Hi"), 7]), "Message 2 .* 7 should be an object"),
        (lines([user("Hi"), answer("ok")]), "Message 2 .* 'c0' answers no call"),
        (lines([answer("ok")]), "Message 1 .* 'c0' answers no call"),
        (lines([CHAT, [user("Hi"), asks("1"), {"role": "tool"}]]), "conversation 2: Message 3 .* no 'tool_call_id'"),
        (lines([user("Hi"), {"role": "assistant", "function_call": {"name": "f"}}]), "tool_calls"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_is_refused_with_the_place_and_the_cause(text, message, tmp_path):
    (tmp_path / "log").write_text(text, encoding="utf-8")
    with pytest.raises(ValueError, match=f"log.*{message}"):
        read_recordings(tmp_path / "log")


def test_only_the_calls_that_failed_are_asked_for_again_and_under_new_ids():
    recording = Recording([user("Go"), asks("1", "2"), answer("paid 1"), answer("paid 2", "c1"), says("Done.")])
    history = [user("Go"), asks("1", "2"), answer("paid 1"), answer("Timed out.", "c1"), user("Try again.")]
    (call,) = recording.reply(history).calls
    assert call.arguments == {"order": "2"} and call.id not in ("c0", "c1")
    assert recording.reply([*history, asks("2"), answer('{"result": "paid 2"}')]).text == "Done."


def test_a_repeat_in_the_recording_is_made_twice_though_it_reuses_its_id():
    chat = [user("Go"), asks("1"), answer("paid"), asks("1"), answer("paid"), says("Done.")]
    assert [len(Recording(chat).reply(chat[:n]).calls) for n in (1, 3, 5)] == [1, 1, 0]


def test_a_greeting_is_skipped_and_a_recording_may_end_in_a_call():
    recording = Recording([says("Welcome."), user("Go"), asks("1")])
    assert recording.prompts == ["Go"] and recording.reply([says("Welcome."), user("Go")]).calls
    assert recording.reply([user("Go"), asks("1"), answer("paid")]).text == "The recording ends here."


def test_a_result_that_never_matches_names_the_mend():
    history = [*CHAT[:4], *[asks("Zoë 42"), answer("receipt 9")] * 5]
    with pytest.raises(AssertionError, match=r"refund was called 5 times.*receipt 9.*done="):
        Recording(CHAT).reply(history)
    recording = Recording(CHAT, done=lambda call, result: result.startswith("receipt"))
    assert recording.reply(history[:6]).text == "Refunded."


def test_a_stream_is_refused():
    with pytest.raises(ValueError, match="Turn streaming off"):
        Recording(CHAT).openai_reply(messages=CHAT[:2], stream=True)


@pytest.mark.parametrize(
    ("recorded", "result", "done"),
    [
        ({"id": 1, "to": "Zoë\n42"}, json.dumps({"result": json.dumps({"id": 1, "to": "Zoë\n42"})}), True),
        ("paid", "unpaid", False),
        (None, "None", True),
        (None, "Timed out.", False),
    ],
)
def test_a_call_is_done_when_its_result_holds_the_recorded_one(recorded, result, done):
    recording = Recording([user("Go"), asks("1"), answer(recorded), says("Done.")])
    assert (recording.reply([user("Go"), asks("1"), answer(result)]).text == "Done.") is done


@pytest.mark.parametrize(("order", "done"), [("1", True), ("2", False)])
def test_a_call_is_done_when_it_is_told_that_it_has_happened_and_not_another(order, done):
    refund, undo = fsm.write(lambda order: "paid", name="refund"), fsm.write(lambda: None, name="undo")

    def stopped():
        refund("1")
        undo()
        fsm.current_run().cancel()

    def again():
        with pytest.raises(fsm.AlreadyApplied) as told:
            refund(order)
        return str(told.value)

    with fsm.open_store(":memory:") as store:
        with pytest.raises(fsm.RunCancelled):
            fsm.Run(conversation="chat", store=store).execute_sync(stopped)
        told = fsm.Run(conversation="chat", store=store).execute_sync(again)
    recording = Recording([user("Go"), asks(order), answer("paid"), says("Done.")])
    assert (recording.reply([user("Go"), asks(order), answer(told)]).text == "Done.") is done


def transport(reply):
    return httpx2.MockTransport(lambda request: httpx2.Response(200, json=reply(**json.loads(request.content))))


def bank_and_tools(Tools, declared):
    bank = FakeService()

    def refund(order):
        return bank.apply(order, key=fsm.current_step().idempotency_key if declared == "writes" else None)

    declarations = {"reads": {"refund"}, "writes": {"refund": {"reconcile": bank.lookup, "timeout": 10}}}
    return bank, Tools([refund], **{declared: declarations[declared]})


def openai_scenario(declared):
    recording = Recording(ANTHROPIC[2:], done=None if declared == "writes" else lambda call, result: "Zo" in result)

    async def scenario(trial):
        bank, tools = bank_and_tools(openai.Tools, declared)
        client = AsyncOpenAI(
            api_key="none", http_client=httpx2.AsyncClient(transport=transport(recording.openai_reply))
        )
        ask = fsm.model(client.chat.completions.create, name="ask")

        async def agent(prompt):
            messages = [user(prompt)]
            while True:
                reply = await ask(model="m", messages=messages)
                messages.append(reply.choices[0].message)
                if not await tools.run(reply, messages):
                    return reply.choices[0].message.content

        async with client:
            outcome = await trial.execute(agent, *recording.prompts)
        assert len(bank.applied) <= 1, "Refunded twice."
        assert outcome.state != "completed" or (trial.answer, bank.applied) == ("Refunded.", ["Zoë 42"])

    return scenario


def test_an_agent_on_the_real_openai_client_is_stopped_everywhere():
    trials = stop_everywhere(openai_scenario("writes"))
    (lost,) = [trial for trial in trials if str(trial.fault) == "lost_reply before refund#1"]
    assert lost.answer == "Refunded."


def test_a_recording_finds_a_write_that_is_declared_as_a_read():
    with pytest.raises(TrialFailed, match="Refunded twice"):
        stop_everywhere(openai_scenario("reads"))


def test_the_real_anthropic_client_follows_a_recording_of_several_turns():
    recording, messages = Recording(CHAT), []
    bank, tools = bank_and_tools(anthropic.Tools, "writes")

    def agent(prompt):
        messages.append(user(prompt))
        while True:
            reply = fsm.model(client.messages.create)(model="m", max_tokens=9, messages=messages)
            messages.append(says(reply.content))
            if not tools.run_sync(reply, messages):
                return reply.content[0].text

    with Anthropic(api_key="none", http_client=httpx2.Client(transport=transport(recording.anthropic_reply))) as client:
        answers = [fsm.Run().execute_sync(agent, prompt) for prompt in recording.prompts]
    assert answers == ["Which order?", "Refunded."] and bank.applied == ["Zoë 42"]
