"""@ag-ui/client checks the order and the shape of all events, and builds the next request's history from them."""

import json
import shutil
import subprocess
from pathlib import Path

import anyio
import pytest

import agentfsm as fsm
from agentfsm.integrations.core import MAY_HAVE_HAPPENED, NEVER_STARTED
from examples.loopback import Call, Reply
from tests.serving.browserless import approval, said

FIND = Call("find_order", {"order_id": "42"})
SMALL, LARGE = (Call("refund", {"order_id": "42", "cents": cents}) for cents in (5, 500))
LOCATE = {"name": "locate", "description": "Where the user is.", "parameters": {"type": "object"}}


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    folder = tmp_path_factory.mktemp("node")
    options = ["--no-package-lock", "--ignore-scripts", "--no-audit", "--no-fund", "--prefer-offline"]
    subprocess.run(["npm", "install", *options, "--prefix", folder, "@ag-ui/client@1"], check=True)
    return shutil.copy(Path(__file__).with_name("official_client.mjs"), folder)


@pytest.fixture(scope="module")
def node(script):
    with subprocess.Popen(["node", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield process
        process.kill()


class Official:
    def __init__(self, node, client):
        self._node, self.client = node, client

    def send(self, *messages, **parameters):
        request = self.client.body(*messages, url=str(self.client.base_url.join("/agent")), **parameters)
        print(json.dumps(request), file=self._node.stdin, flush=True)
        return self

    def ending(self):
        report = json.loads(self._node.stdout.readline())
        assert report["complaints"] == []
        self.results = [message["content"] for message in report["messages"] if message["role"] == "tool"]
        self.messages = report["messages"]
        return report["ending"]


@pytest.fixture
def official(node, serve):
    return lambda **options: Official(node, serve(**options))


def spelled(ending):
    return ending.get("outcome", ending)["type"], ending["metadata"]["agentfsm"]["state"]


@pytest.mark.parametrize(
    ("limits", "replies", "expected"),
    [
        ({}, [Reply("Looking.", [FIND, SMALL]), "Done."], ("success", "completed")),
        ({"max_turns": 1}, [FIND], ("cancelled", "max_turns")),
        ({"budget": fsm.Budget(tokens=15)}, [FIND], ("cancelled", "over_budget")),
        ({"deadline": 1}, [Reply("Once upon", stall="text")], ("cancelled", "timed_out")),
        ({}, [FIND, Reply("Overloaded", status=500)], ("RUN_ERROR", "failed")),
    ],
)
def test_an_ending_that_the_run_comes_to(official, model, limits, replies, expected):
    model.play(replies)
    assert spelled(official(**limits).send("Hello").ending()) == expected


@pytest.mark.parametrize(
    ("reply", "state", "results"),
    [
        (Reply("Hello", stall="before"), "cancelled", []),
        (Reply("Once upon", stall="text"), "cancelled", []),
        (Reply("Refunding.", [SMALL], stall="tool_call"), "cancelled", []),
        (FIND, "cancelled", ["This call was interrupted before it finished. It had no effect."]),
        (SMALL, "effect_uncertain", [MAY_HAVE_HAPPENED.text]),
    ],
)
def test_a_stop_leaves_a_history_that_the_model_accepts(official, model, payments, reply, state, results):
    model.play([reply, "Still here."])
    payments.fail_next("hang", on="order")
    payments.fail_next("hang_after_landing")
    user = official(grace=1).send("Hello")
    (payments if results else model).held.wait()
    user.client.stop()
    assert (spelled(user.ending()), user.results) == (("cancelled", state), results)
    assert spelled(user.send("Are you there?").ending()) == ("success", "completed")


def test_a_write_whose_reply_is_lost(official, model, payments):
    model.play([SMALL])
    payments.fail_next("lose_reply")
    ending = official().send("Refund").ending()
    assert spelled(ending) == ("cancelled", "effect_uncertain")
    assert [effect["tool"] for effect in ending["metadata"]["agentfsm"]["uncertain"]] == ["refund"]


@pytest.mark.parametrize("cause", ["superseded", "shutdown"])
def test_a_run_that_is_ended_from_elsewhere(official, model, runs, cause):
    model.play([Reply("Once upon", stall="text"), "Hello."])
    user = official().send("Hello")
    model.held.wait()
    user.client.ask("Again").until() if cause == "superseded" else anyio.run(runs.aclose)
    ending = user.ending()
    assert (ending["outcome"]["type"], ending["metadata"]["agentfsm"]["cause"]) == ("cancelled", cause)


@pytest.mark.parametrize("approved", [True, False])
def test_an_approval(official, model, payments, approved):
    model.play([LARGE, "Done."])
    user = official().send("Refund")
    (interrupt,) = user.ending()["outcome"]["interrupts"]
    (call,) = user.messages[-1]["toolCalls"]
    assert (call["id"], json.loads(call["function"]["arguments"])) == (interrupt["toolCallId"], LARGE.arguments)
    assert payments.keys == []
    ending = user.send(resume=[approval(interrupt, approved)]).ending()
    assert (spelled(ending), ending["usage"][0]["totalTokens"]) == (("success", "completed"), 15)
    assert (len(payments.refunds), len(user.results)) == (approved, 1)


def test_a_new_message_in_place_of_an_approval(official, model, payments):
    model.play([LARGE, "As you wish."])
    user = official().send("Refund")
    (interrupt,) = user.ending()["outcome"]["interrupts"]
    user.send("Never mind", resume=[{"interruptId": interrupt["id"], "status": "cancelled"}]).ending()
    assert [message["role"] for message in user.messages] == ["user", "assistant", "tool", "user", "assistant"]
    assert (user.results, payments.keys) == ([NEVER_STARTED.text], [])


@pytest.mark.parametrize("late", [False, True])
def test_a_tool_that_the_client_executes(official, model, late):
    model.play([[Call("locate"), FIND], "You are in Oslo."])
    user = official().send("Where am I?", tools=[LOCATE])
    (call_id,) = user.ending()["outcome"]["pendingToolCallIds"]
    if late:
        user.client.stop()
    ending = user.send(said("Oslo") | {"role": "tool", "toolCallId": call_id}, tools=[LOCATE]).ending()
    assert (ending["outcome"]["type"], user.results[1:]) == ("cancelled" if late else "success", ["Oslo"])
    assert [request.history[2].text for request in model.requests[1:]] == ["Oslo"] * (not late)
