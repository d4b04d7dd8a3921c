"""The example's page in Chromium, against `python -m examples.chat_server`."""

import json
import re
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect

from tests.diagram.conftest import browser, page  # noqa: F401

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def url():
    command = [sys.executable, "-m", "examples.chat_server", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, cwd=Path(__file__).parents[2]) as server:
        try:
            yield next(found[0] for line in server.stderr if (found := re.search(r"http://127\.0\.0\.1:\d+", line)))
        finally:
            server.kill()


@pytest.fixture
def chat(page, url):  # noqa: F811
    """On a phone. No error is thrown, nothing is off the side, and no name of the machine's reaches the log."""
    errors = []
    page.on("pageerror", lambda error: errors.append(error))
    page.set_viewport_size({"width": 390, "height": 640})
    page.goto(url)
    yield page
    page.unroute_all(behavior="ignoreErrors")
    assert errors == []
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    assert not re.search(r"_|Error|\{", page.inner_text("#log"))


def press(chat, name):
    chat.get_by_role("button", name=name).last.click()


def say(chat, text):
    chat.get_by_label("Message").fill(text)
    chat.get_by_role("button", name="Send", exact=True).click()


def expect_refund(chat, number, words):
    expect(chat.locator(".card").nth(number)).to_contain_text(words)


def stop_a_refund(chat, number, message):
    say(chat, message)
    expect_refund(chat, number, "Waiting for the payment service")
    press(chat, "Stop")
    expect_refund(chat, number, "This may have been paid")


def refunded_cents(chat, order):
    """The payment service's own count, from the agent's next look at the order."""
    say(chat, f"Refund order {order}")
    expect(chat.locator(".assistant").last).to_contain_text("refunded already")
    *_, looked_up, _ = chat.evaluate("fetch('thread').then((reply) => reply.json())")["runs"][-1]["messages"]
    return json.loads(looked_up["content"])["refunded_cents"]


def test_a_doubt_outlives_a_reload_and_trying_again_shows_the_guard(chat, url):
    stop_a_refund(chat, 0, "Refund order 13")
    expect(chat.locator("#diagram .current")).to_have_id("run-effect_uncertain")
    stranger = httpx.get(f"{url}/thread", headers={"cookie": f"visitor={'0' * 32}"}, trust_env=False)
    assert stranger.json() == {"runs": [], "uncertain": [], "questions": []}
    chat.reload()
    press(chat, "Try again")
    expect_refund(chat, 1, "Not sent again: the earlier one may have been paid")
    press(chat, "Ask the payment service")
    expect_refund(chat, 0, "has it as paid")
    press(chat, "Try again")
    expect_refund(chat, 2, "Not sent again: it was paid the first time")
    assert refunded_cents(chat, 13) == 1999


def test_a_second_doubt_about_one_refund_gets_a_card_of_its_own(chat):
    stop_a_refund(chat, 0, "Refund order 14")
    press(chat, "Ask the payment service")
    expect_refund(chat, 0, "It did not go through")
    stop_a_refund(chat, 1, "Try again")
    expect_refund(chat, 0, "It did not go through")


def test_stop_and_a_new_message_each_take_a_paused_approval_away(chat):
    for number, ends in enumerate([lambda: press(chat, "Stop"), lambda: say(chat, "Refund order 500")]):
        press(chat, "Refund order 77")
        expect_refund(chat, number, "until you approve it")
        expect(chat.locator("#diagram .current")).to_have_id("run-paused")
        ends()
        expect_refund(chat, number, "Not sent.")
    expect(chat.locator(".assistant").last).to_contain_text("can't find that order")


def test_an_approval_outlives_a_reload_and_a_failed_click_and_shows_the_choice(chat):
    press(chat, "Refund order 77")
    press(chat, "Decline")
    expect_refund(chat, 0, "You declined it")
    press(chat, "Refund order 77")
    expect_refund(chat, 1, "Refund of $249.00 for order 77")
    expect(chat.locator("#diagram .current")).to_have_id("run-paused")
    chat.reload()
    chat.route("**/agent", lambda route: route.abort(), times=1)
    press(chat, "Approve")
    expect_refund(chat, 1, "didn't get through")
    press(chat, "Approve")
    expect(chat.locator(".assistant").last).to_contain_text("$249.00 for order 77 is on its way")
    chat.reload()
    expect_refund(chat, 1, "You approved it. Paid.")
    assert refunded_cents(chat, 77) == 24900


def test_a_second_message_on_a_slow_link_hides_no_refund(chat, url):
    def seen_by_the_server():
        runs = chat.request.get(f"{url}/thread").json()["runs"]
        return [call["status"] for run in runs for call in run["calls"].values()]

    held = []
    chat.route("**/thread", lambda route: held.append(route))
    chat.reload()
    press(chat, "Refund order 42")
    while seen_by_the_server() != ["succeeded", "succeeded"]:
        chat.wait_for_timeout(20)
    press(chat, "Try again")
    expect(chat.locator(".unsent")).to_have_count(2)
    chat.unroute("**/thread")
    expect(chat.locator(".assistant").last).to_contain_text("no unfinished refund to try again")
    expect(chat.locator(".card")).to_have_text(["Refund of $19.99 for order 42Paid."])


def test_a_message_whose_reply_is_lost_is_shown_once_and_one_that_is_lost_can_be_sent_again(chat):
    chat.route("**/agent", lambda route: route.abort(), times=1)
    say(chat, "Refund order 500")
    chat.route("**/agent", lambda route: route.fetch() and route.abort(), times=1)
    press(chat, "Send again")
    expect(chat.locator(".assistant").last).to_contain_text("can't find that order")
    expect(chat.locator(".user")).to_have_text(["Refund order 500"])


def test_text_that_is_cut_off_says_so_and_the_log_stays_where_it_is_read(chat):
    for number, ends in enumerate([lambda: press(chat, "Stop"), lambda: say(chat, "And?")]):
        say(chat, "<img src=x onerror=fail()> Policy?")
        expect(chat.locator(".assistant").nth(number)).to_contain_text("We refund")
        ends()
        expect(chat.locator(".incomplete")).to_have_count(number + 1)
    expect(chat.locator(".note")).to_have_text(["You stopped this.", "Your next message took over from here."])
    expect(chat.locator(".user").first).to_contain_text("<img")
    expect(chat.locator(".assistant").nth(2)).to_contain_text("working days")
    assert chat.evaluate("log.scrollTop") > 0
    chat.evaluate("log.scrollTop = 0")
    expect(chat.locator(".assistant").last).to_contain_text("is still thinking")
    assert chat.evaluate("log.scrollTop") == 0


def test_the_page_says_when_it_may_be_out_of_date(chat):
    chat.route("**/thread", lambda route: route.abort())
    expect(chat.locator("#offline")).to_be_visible()
    chat.unroute("**/thread")
    expect(chat.locator("#offline")).to_be_hidden()


def test_it_answers_only_to_a_loopback_name(url):
    assert httpx.get(url, headers={"host": "shop.test"}, trust_env=False).status_code == 400
