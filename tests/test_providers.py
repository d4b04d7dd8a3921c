"""Token counts, in the types that the providers' own packages give them."""

import anthropic
import openai
import pytest
from anthropic.types.beta import BetaMessage, BetaRawMessageDeltaEvent, BetaRawMessageStartEvent
from google.genai.types import GenerateContentResponse

import agentfsm as fsm
from examples.loopback import Reply, ScriptedModel

ASK = {"model": "m", "max_tokens": 9, "messages": [{"role": "user", "content": "Hello"}]}


def counted(agent):
    run = fsm.Run()
    run.execute_sync(agent)
    return run.outcome.usage.input_tokens, run.outcome.usage.output_tokens


def message(**usage):
    return BetaMessage(id="m", type="message", role="assistant", model="m", content=[], usage=usage)


def iteration(kind, inputs, outputs):
    cache = {"cache_read_input_tokens": 100, "cache_creation_input_tokens": 0}
    return {"type": kind, "input_tokens": inputs, "output_tokens": outputs, **cache}


def gemini(**counts):
    return GenerateContentResponse(usage_metadata={f"{name}_token_count": count for name, count in counts.items()})


REPLIES = {
    "Anthropic's cache": (
        message(input_tokens=1, output_tokens=2, cache_read_input_tokens=30, cache_creation_input_tokens=400),
        (431, 2),
    ),
    "Anthropic's compaction": (
        message(
            input_tokens=7, output_tokens=1, iterations=[iteration("compaction", 5000, 60), iteration("message", 7, 1)]
        ),
        (5207, 61),
    ),
    "LiteLLM's cache": (
        {"usage": {"prompt_tokens": 31, "completion_tokens": 2, "cache_read_input_tokens": 30}},
        (31, 2),
    ),
    "Gemini's tools and thoughts": (gemini(prompt=1, tool_use_prompt=20, candidates=300, thoughts=4000), (21, 4300)),
    "Gemini with no answer": (gemini(prompt=1, thoughts=4000), (1, 4000)),
    "no counts": (gemini(), (None, None)),
}


@pytest.mark.parametrize("case", REPLIES)
def test_a_reply_counts_each_token_once(case):
    reply, expected = REPLIES[case]
    assert counted(fsm.model(lambda: reply)) == expected


@pytest.mark.parametrize(("delta", "inputs"), [({}, 910), ({"input_tokens": 10}, 910), ({"input_tokens": 50}, 950)])
def test_a_delta_keeps_the_counts_that_it_leaves_out(delta, inputs):
    @fsm.model
    def stream():
        begun = message(input_tokens=10, output_tokens=1, cache_read_input_tokens=900)
        yield BetaRawMessageStartEvent(type="message_start", message=begun)
        yield BetaRawMessageDeltaEvent(type="message_delta", delta={}, usage={"output_tokens": 5, **delta})

    assert counted(lambda: list(stream())) == (inputs, 5)


@pytest.mark.parametrize(
    "api",
    [
        lambda model: openai.OpenAI(base_url=model.openai_url, api_key="none").chat.completions,
        lambda model: openai.AsyncOpenAI(base_url=model.openai_url, api_key="none").chat.completions,
        lambda model: anthropic.Anthropic(base_url=model.url, api_key="none").messages,
        lambda model: anthropic.AsyncAnthropic(base_url=model.url, api_key="none").messages,
    ],
    ids=["openai", "async openai", "anthropic", "async anthropic"],
)
def test_a_raw_response_is_counted(api):
    with ScriptedModel([Reply("Hi", input_tokens=7, output_tokens=3)]) as model:
        create = fsm.model(api(model).with_raw_response.create)
        assert counted(lambda: create(**ASK)) == (7, 3)
