"""What the integrations share."""

import asyncio
import json
import socket
import urllib.request

import aiohttp
import httpx
import pytest
import requests

import agentfsm as fsm
from agentfsm.integrations.core import MAY_HAVE_HAPPENED, NEVER_STARTED, Answered, Asked, ErrorResult, Policy, Result
from agentfsm.integrations.core.history import holds_result, mark_of, results_in
from agentfsm.integrations.core.refusals import turns_down
from agentfsm.integrations.core.seams import require

# Turning a call down


class Signal(Exception):
    pass


def status(code):
    request = httpx.Request("POST", "/refunds")
    return httpx.HTTPStatusError("No.", request=request, response=httpx.Response(code, request=request))


def over(error, cause):
    error.__context__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "undeclared", "declared"),
    [
        (Signal(), True, True),
        (over(Signal(), fsm.NotApplied()), True, True),
        (over(Signal(), ValueError()), True, False),
        (over(Signal(), status(402)), True, False),
        (over(Signal(), TimeoutError()), False, False),
        (ErrorResult(), True, False),
        (ValueError(), True, False),
        (json.JSONDecodeError("", "", 0), False, False),
        (over(ValueError(), status(500)), False, False),
        (KeyError(), False, False),
        (status(404), True, False),
        (status(408), False, False),
        (status(409), False, False),
        (status(303), False, False),
        (socket.gaierror(), True, False),
        (over(ConnectionRefusedError(), httpx.ReadTimeout("The first try.")), False, False),
        (OSError(), False, False),
        (requests.ConnectionError(), False, False),
        (ExceptionGroup("", [ValueError(), status(400)]), True, False),
        (ExceptionGroup("", [ValueError(), EOFError()]), False, False),
    ],
    ids=repr,
)
def test_the_table(error, undeclared, declared):
    verdicts = [turns_down(error, (Signal,), declared=each, handling=None) for each in (False, True)]
    assert verdicts == [undeclared, declared]


def test_an_error_that_was_being_handled_before_the_call_is_no_part_of_the_chain():
    outage = ConnectionResetError()
    assert turns_down(over(ValueError(), outage), (), declared=False, handling=outage)


async def by_httpx(url):
    async with httpx.AsyncClient(verify=False, trust_env=False) as client:
        await client.post(url)


async def by_aiohttp(url):
    async with aiohttp.ClientSession() as client:
        await client.post(url)


CLIENTS = {
    "httpx": lambda url: httpx.post(url, verify=False, trust_env=False),
    "async httpx": lambda url: asyncio.run(by_httpx(url)),
    "aiohttp": lambda url: asyncio.run(by_aiohttp(url)),
    "requests": requests.post,
    "urllib": lambda url: urllib.request.urlopen(url, b""),
}


@pytest.mark.parametrize("client", CLIENTS)
def test_a_connection_that_was_never_made_is_told_from_one_that_was_lost(client, payments):
    payments.fail_next("lose_request")
    with socket.create_server(("127.0.0.1", 0)) as closed:
        refusing = f"http://127.0.0.1:{closed.getsockname()[1]}"
    for url, turned_down in ((refusing, True), (payments.url, False)):
        with pytest.raises(Exception) as raised:
            CLIENTS[client](f"{url}/refunds")
        assert turns_down(raised.value, (), declared=False, handling=None) is turned_down


# Finding a result in a history

CANCEL = Asked("a", "cancel", {"booking": "R1"})
DONE = Answered("a", "cancelled")


@pytest.mark.parametrize(
    ("before", "after", "held"),
    [
        ([], [CANCEL, DONE], True),
        ([], [CANCEL._replace(arguments='{"booking":"R1"}'), DONE], True),
        ([], [CANCEL, DONE, Asked("a", "look", {}), Answered("a", "fine")], True),
        ([], [CANCEL, Answered("a", MAY_HAVE_HAPPENED.text), DONE], True),
        ([CANCEL, DONE], [CANCEL, DONE], True),
        ([], [CANCEL], False),
        ([], [CANCEL, Asked("a", "look", {}), Answered("a", "fine")], False),
        ([], [CANCEL._replace(arguments={"booking": "R2"}), DONE], False),
        ([], [CANCEL._replace(id="b"), Answered("b", "cancelled")], False),
        ([CANCEL, DONE], [], False),
        ([CANCEL, DONE], [CANCEL], False),
        ([], [CANCEL, Answered("a", "Timed out.", is_error=True)], False),
        ([], [CANCEL, Answered("a", f"Too slow. {MAY_HAVE_HAPPENED.text}")], False),
        ([], [CANCEL, Answered("a", NEVER_STARTED.flagged)], False),
        ([], [CANCEL, Answered("a", Result.of_error(fsm.ToolNotAllowed("cancel is not allowed.")).flagged)], False),
    ],
)
def test_a_call_is_found_by_its_id_tool_and_arguments(before, after, held):
    mark = mark_of(CANCEL, lambda: [*before, CANCEL])
    assert holds_result(results_in(lambda: [*before, *after]), mark) is held


# Declarations


@pytest.mark.parametrize("tool", ["refunds", "Refund", "billing.refund", "billing_refund"])
def test_a_write_that_nearly_names_an_undeclared_tool_is_an_error(tool, caplog):
    with pytest.raises(ValueError, match=f"is called '{tool}'"):
        Policy("", "", writes={"refund"}).check_names([tool])
    Policy("", "", writes={"refund", tool}).check_names([tool])
    assert len(caplog.records) == 1


def test_a_name_that_may_be_another_agents_is_warned_of_once(caplog):
    policy = Policy("", "", reads={"find_oder"}, writes={"send_mail", "refund"})
    for tools in (["find_order", "refund"], ["find_order"], ["send_mail"]):
        policy.check_names(tools)
    assert caplog.messages == [
        "'find_oder' is declared, but no tool so far has that name. Did you mean 'find_order'?",
        "'send_mail' is declared, but no tool so far has that name.",
    ]


def test_a_bad_not_applied_is_refused():
    with pytest.raises(TypeError, match="exception type"):
        Policy("", "", not_applied="ValueError")


# Private names


@pytest.mark.parametrize("place", ["httpx", "httpx:Client", "httpx:Gone", "httpx._gone"])
def test_a_private_name_that_has_gone_names_the_supported_versions(place):
    require("httpx", ">=0.27", {"httpx:Client": "_transport send"})
    with pytest.raises(ImportError, match=rf"supports httpx>=0\.27\. Version \S+ has no _moved in {place}"):
        require("httpx", ">=0.27", {place: "_moved"})
