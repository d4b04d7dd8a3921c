"""The example's page in Chromium, against `python -m examples.chat_server`."""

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
    errors = []
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(url)
    yield page
    assert errors == []


def press(chat, name):
    chat.get_by_role("button", name=name).click()


def test_stop_in_the_middle_of_a_refund_shows_the_doubt_and_its_resolution(chat, url):
    press(chat, "Refund order 13")
    expect(chat.locator(".tool").last).to_contain_text('refund {"order_id": "13"')
    expect(chat.locator("#diagram .current")).to_have_id("run-running_tools")
    press(chat, "Stop")
    expect(chat.locator(".doubt")).to_contain_text("This refund may have happened: order 13")
    expect(chat.locator("#diagram .current")).to_have_id("run-effect_uncertain")
    assert httpx.get(f"{url}/uncertain", headers={"cookie": f"visitor={'0' * 32}"}, trust_env=False).json() == []
    chat.reload()
    press(chat, "Ask the payment service")
    expect(chat.locator(".settled")).to_contain_text("This refund did happen")
    press(chat, "Refund order 13")
    expect(chat.locator(".assistant").last).to_contain_text("refunded already")
    expect(chat.locator(".tool small")).to_contain_text('"refunded_cents": 1999')


def test_stop_cuts_the_text_off_and_the_chat_goes_on(chat):
    chat.get_by_label("Message").fill("<img src=x onerror=fail()> Policy?")
    press(chat, "Send")
    expect(chat.locator(".assistant")).to_contain_text("We refund")
    chat.evaluate("document.querySelector('#stop').click()")
    expect(chat.locator(".note")).to_have_text("The run ended in cancelled (stop).")
    expect(chat.locator(".incomplete")).not_to_contain_text("still thinking")
    expect(chat.locator(".user")).to_contain_text("<img")
    press(chat, "Refund order 42")
    expect(chat.locator(".assistant").last).to_contain_text("$19.99 for order 42 is on its way")
    expect(chat.locator("#diagram .current")).to_have_id("run-completed")


def test_a_large_refund_waits_for_approval(chat):
    press(chat, "Refund order 77")
    expect(chat.get_by_role("button", name="Approve", exact=True)).to_be_visible()
    press(chat, "Stop")
    expect(chat.locator(".tool small").last).to_contain_text("never started")
    press(chat, "Refund order 77")
    press(chat, "Approve")
    expect(chat.locator(".assistant").last).to_contain_text("$249.00 for order 77 is on its way")


def test_it_answers_only_to_a_loopback_name(url):
    assert httpx.get(url, headers={"host": "shop.test"}, trust_env=False).status_code == 400
