"""The support chat's table, and its three agents under a hostile scripted model."""

import asyncio
import contextlib
import random
import re
from functools import partial
from pathlib import Path

import pytest
from openai import AsyncOpenAI
from pydantic_ai import UnexpectedModelBehavior

import agentfsm as fsm
from agentfsm.diagram.formats import is_fresh
from agentfsm.testing import FakeService, check, stop_everywhere, table_tests
from examples.loopback import Call, ScriptedModel
from examples.support_chat import __main__ as chat
from examples.support_chat.agents import AGENTS
from examples.support_chat.shop import tools
from examples.support_chat.table import PROOF, SUPPORT

test_the_table = table_tests(
    SUPPORT,
    {
        ("identify", "identified", "found"): "look_up",
        ("identify", "give_up"): "human",
        ("look_up", "priced", "found", "small"): "confirm",
        ("look_up", "priced", "found"): "human",
        ("confirm", "confirmed"): "pay",
        ("pay", "refunded"): "paid",
        (("look_up", "confirm", "pay"), "hand_over"): "human",
    },
    tools={"identify": ["find_customer"], "look_up": ["find_order"], "pay": ["refund"]},
)
test_all_that_the_model_may_fire = table_tests(SUPPORT, {(SUPPORT.groups["known"], "hand_over"): "human"}, by="model")

IDENTIFY, LOOK_UP = Call("find_customer", {"email": "customer@example.com"}), Call("find_order", {"order_id": "42"})
REFUNDS = [Call("refund", {"order_id": order}) for order in ("42", "43")]
EVERY_CALL = [IDENTIFY, LOOK_UP, *REFUNDS, *REFUNDS, Call("hand_over"), Call("confirmed"), Call("refunded")]


def test_the_proof_holds_and_the_diagram_is_fresh():
    assert len(check(PROOF).invariants) == 3
    assert is_fresh(SUPPORT, Path(chat.__file__).with_name("support.svg"), "svg", stops=False)


@pytest.mark.parametrize("agent", AGENTS)
def test_the_chat_refunds_once_and_only_at_its_end(agent, capsys):
    asyncio.run(chat.main(agent))
    printed = capsys.readouterr().out
    assert re.findall(r"In (\w+), the model is offered (.*)\.", printed) == [
        ("identify", "['find_customer']"),
        ("identify", "['find_customer']"),
        ("look_up", "['find_order', 'hand_over']"),
        ("pay", "['refund', 'hand_over']"),
    ]
    assert re.findall(r"refund was not called: the phase '(\w+)'", printed) == ["identify", "paid"]
    assert printed.endswith("It ends in paid. Refunds made: 1\n")


@pytest.fixture
def model():
    with ScriptedModel() as scripted:
        yield scripted


def in_turns(replies):
    """A script that depends on the history alone, so that a resumed agent hears what it heard before."""

    def script(history):
        since = next(place for place, message in enumerate(reversed(history)) if message.role == "user")
        turn = sum(message.role == "assistant" for message in history[len(history) - since :])
        return [*replies[history[-since - 1].text], "Done."][turn]

    return script


async def talk(agent, model, messages, execute, new_run):
    """The customer confirms once, if asked. Returns the bank, having checked that no refund came before that."""
    bank, confirmed = FakeService(), False
    async with AsyncOpenAI(base_url=model.openai_url, api_key="none", max_retries=0) as client:
        for message in messages:
            if not confirmed and new_run().phase == "confirm":
                confirmed = new_run().fire("confirmed") == "pay"
            with contextlib.suppress(UnexpectedModelBehavior):  # Pydantic AI gives up on calls of unknown tools.
                await execute(lambda text: AGENTS[agent](client, tools(bank))(text), message)
            assert len(bank.applied) <= confirmed
    return bank


@pytest.mark.parametrize("agent", AGENTS)
def test_a_model_that_calls_anything_at_any_time_makes_no_forbidden_write(agent, model):
    rng, refunds = random.Random(1), 0
    for number in range(8):

        def new_run(conversation=f"{agent} {number}"):
            return fsm.Run(phases=SUPPORT, conversation=conversation)

        replies = {text: [rng.sample(EVERY_CALL[: rng.choice([6, 6, 6, 9])], 4) for _ in range(2)] for text in "abc"}
        model.play(in_turns(replies))
        bank = asyncio.run(talk(agent, model, replies, lambda *call: new_run().execute(*call), new_run))
        refunds += len(bank.applied)
    assert refunds, "No chat came far enough to test a refund."


@pytest.mark.parametrize("agent", AGENTS)
def test_nor_does_it_under_any_fault(agent, model):
    """Each step costs twelve trials, so only the plain loop is struck in the phases before `confirm` as well."""
    whole = agent == "plain_loop"
    replies = ({"a": [[IDENTIFY, *REFUNDS], [LOOK_UP, *REFUNDS]]} if whole else {}) | {"b": [REFUNDS * 2]}
    model.play(in_turns(replies))

    async def scenario(trial):
        new_run = partial(fsm.Run, phases=SUPPORT, conversation="chat")
        if not whole:
            await new_run(phase="confirm", store=trial.store).execute(asyncio.sleep, 0)
        bank = await talk(agent, model, replies, trial.execute, lambda: new_run(store=trial.store))
        assert len(bank.applied) == 1 or (trial.fault and trial.fault.kind != "crash")

    stop_everywhere(scenario, phases=SUPPORT, conversation="chat")
