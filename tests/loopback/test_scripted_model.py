"""Each wire format, against its provider's own client."""

import json

import anthropic
import openai
import pytest
from google import genai

from examples.loopback import Call, Message, Reply, ScriptedModel

ASK = Reply("Let me look.", [Call("find", {"order": "42"}), Call("find", {"order": "é"})], input_tokens=7)
USER = {"role": "user", "content": "hi"}


class Chat:
    rejection = openai.BadRequestError
    start = USER

    def __init__(self, server):
        self.client = openai.OpenAI(
            base_url=server.openai_url, api_key="none", max_retries=0, _strict_response_validation=True
        )

    def open(self, history):
        return self.client.chat.completions.stream(model="m", messages=history, stream_options={"include_usage": True})

    def ask(self, history, streamed):
        if streamed:
            with self.open(history) as stream:
                reply = stream.get_final_completion()
        else:
            reply = self.client.chat.completions.create(model="m", messages=history)
        message = reply.choices[0].message
        calls = [(c.id, c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls or ()]
        return message.content, calls, reply.usage.prompt_tokens, [message.model_dump(exclude_none=True)]

    def results(self, ids):
        return [{"role": "tool", "tool_call_id": call_id, "content": '"ok"'} for call_id in ids]


class Responses(Chat):
    def open(self, history):
        return self.client.responses.stream(model="m", input=history)

    def ask(self, history, streamed):
        if streamed:
            with self.open(history) as stream:
                reply = stream.get_final_response()
        else:
            reply = self.client.responses.create(model="m", input=history)
        calls = [(c.call_id, c.name, json.loads(c.arguments)) for c in reply.output if c.type == "function_call"]
        return reply.output_text, calls, reply.usage.input_tokens, reply.output

    def results(self, ids):
        return [{"type": "function_call_output", "call_id": call_id, "output": '"ok"'} for call_id in ids]


class Anthropic:
    rejection = anthropic.BadRequestError
    start = USER

    def __init__(self, server):
        self.client = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)

    def open(self, history):
        return self.client.messages.stream(model="m", messages=history, max_tokens=9)

    def ask(self, history, streamed):
        if streamed:
            with self.open(history) as stream:
                reply = stream.get_final_message()
        else:
            reply = self.client.messages.create(model="m", messages=history, max_tokens=9)
        calls = [(c.id, c.name, c.input) for c in reply.content[1:]]
        return reply.content[0].text, calls, reply.usage.input_tokens, [{"role": "assistant", "content": reply.content}]

    def results(self, ids):
        blocks = [{"type": "tool_result", "tool_use_id": call_id, "content": '"ok"'} for call_id in ids]
        return [{"role": "user", "content": blocks}]


class Gemini:
    rejection = genai.errors.ClientError
    start = genai.types.UserContent("hi")

    def __init__(self, server):
        self.client = genai.Client(api_key="none", vertexai=False, http_options={"base_url": server.url})

    def ask(self, history, streamed):
        if streamed:
            chunks = list(self.client.models.generate_content_stream(model="m", contents=history))
        else:
            chunks = [self.client.models.generate_content(model="m", contents=history)]
        parts = [part for chunk in chunks for part in chunk.parts]
        calls = [(c.id, c.name, c.args) for part in parts if (c := part.function_call)]
        text = "".join(part.text or "" for part in parts)
        return text, calls, chunks[-1].usage_metadata.prompt_token_count, [genai.types.ModelContent(parts)]

    def results(self, ids):
        parts = [{"function_response": {"id": call_id, "name": "find", "response": {"ok": 1}}} for call_id in ids]
        return [{"role": "user", "parts": parts}]


@pytest.fixture
def server():
    with ScriptedModel() as server:
        yield server


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("api", [Chat, Responses, Anthropic, Gemini])
def test_a_turn_with_tools_and_then_an_answer(server, api, streamed):
    server.play([ASK, "All done,  thanks. "])
    client = api(server)
    text, calls, tokens, turn = client.ask([api.start], streamed)
    assert (text, tokens) == ("Let me look.", 7)
    assert calls == [("call_1", "find", {"order": "42"}), ("call_2", "find", {"order": "é"})]

    history = [api.start, *turn, *client.results(["call_1", "call_2"])]
    assert client.ask(history, streamed)[:3] == ("All done,  thanks. ", [], 10)
    seen = server.requests[1].history
    assert seen[0] == Message("user", "hi")
    assert seen[1] == Message("assistant", text, tuple(Call(name, arguments, id) for id, name, arguments in calls))
    assert [(m.role, m.call_id, "ok" in m.text) for m in seen[2:]] == [("tool", c[0], True) for c in calls]


@pytest.mark.parametrize("api", [Chat, Responses, Anthropic, Gemini])
def test_invalid_histories_are_rejected(server, api):
    server.play(lambda history: ASK)
    client = api(server)
    turn = client.ask([api.start], False)[3]
    both = ["call_1", "call_2"]
    for rest in (
        turn,
        [*turn, *client.results(both[:1])],
        [*turn, *client.results([*both, "call_1"])],
        [*turn, api.start, *client.results(both)],
        client.results(both),
    ):
        with pytest.raises(api.rejection, match="directly"):
            client.ask([api.start, *rest], False)
    assert len(server.rejected) == 5


@pytest.mark.parametrize("stall", ["text", "tool_call"])
@pytest.mark.parametrize("api", [Chat, Responses, Anthropic])
def test_a_client_that_leaves_a_stalled_stream_is_noticed(server, api, stall):
    server.play([Reply(ASK.text, ASK.calls, stall=stall)])
    with api(server).open([USER]) as stream:
        next(iter(stream))
        server.held.wait()
    server.hung_up.wait()
    assert server.requests[0].hung_up


@pytest.mark.parametrize("stall", ["before", "text", "tool_call"])
@pytest.mark.parametrize("streamed", [False, True])
def test_a_released_reply_is_whole(server, stall, streamed):
    server.play([Reply(ASK.text, ASK.calls, stall=stall)])
    server.held.then(server.release)
    assert Chat(server).ask([USER], streamed)[0] == ASK.text
    assert (server.held.count, server.hung_up.count) == (1, 0)


def test_a_previous_response_is_part_of_the_history(server):
    server.play([Call("find"), "Done."])
    api = Responses(server)
    first = api.client.responses.create(model="m", input="hi")
    with pytest.raises(openai.BadRequestError, match="call_1"):
        api.client.responses.create(model="m", input="and?", previous_response_id=first.id)
    second = api.client.responses.create(model="m", input=api.results(["call_1"]), previous_response_id=first.id)
    assert second.output_text == "Done."


def test_errors_are_scripted_and_an_ended_script_says_so(server):
    server.play([Reply("Slow down.", status=429)])
    with pytest.raises(openai.RateLimitError, match="Slow down"):
        Chat(server).ask([USER], True)
    with pytest.raises(openai.BadRequestError, match="no reply left"):
        Chat(server).ask([USER], False)
