"""The playground, in headless Chromium."""

import json
import os
import shutil
import subprocess

import pytest

pytestmark = pytest.mark.extras


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def page(browser, server):
    page, faults = browser.new_page(permissions=["clipboard-read", "clipboard-write"]), []
    page.on("pageerror", faults.append)
    page.on("request", lambda request: request.url.startswith((server.url, "data:")) or faults.append(request.url))
    page.goto(server.url)
    for key in ("wrong", server.key):
        page.wait_for_selector("#refused" if key == server.key else "#key")
        page.fill("#key", key)
        page.keyboard.press("Enter")
    page.wait_for_selector("#model option", state="attached")
    page.fill("[name=temperature]", "0")
    page.fill("[name=max_tokens]", "12")
    yield page
    page.close()
    assert not faults


def answered(page):
    page.wait_for_selector("#status:has-text('tokens in')")
    return page.inner_text(".assistant")


def ask(page, text):
    page.fill("#message", text)
    page.keyboard.press("Enter")


def test_a_token_can_be_banned_by_keyboard(page):
    ask(page, "What is the capital of France?")
    before = answered(page)
    page.keyboard.press("Shift+Tab")
    page.keyboard.press("ArrowRight")
    second = page.locator(".assistant .token").nth(1).text_content()
    assert page.inner_text("#card .drawn code") == second.replace(" ", "·") and page.locator("#card .row").count() == 5
    page.keyboard.press("Enter")
    page.keyboard.press("Enter")
    page.wait_for_selector("#biases button")
    assert not answered(page).startswith(before[: before.index(second) + len(second)])


def test_forced_tokens_are_marked_and_markup_stays_text(page):
    page.select_option("#kind", "guided_regex")
    page.fill("#constraint", "<img src=x>(a|b)")
    ask(page, "<b>Hi</b>")
    assert answered(page)[:-1] == "<img src=x>" and page.locator("#log img, #log b").count() == 0
    page.hover(".assistant .forced")
    assert "Forced" in page.inner_text("#card")


def test_the_curl_command_gives_the_same_answer(page, server):
    ask(page, "Who's there?")
    shown = answered(page)
    page.click("#curl")
    page.wait_for_selector("#status:has-text('Copied')")
    command = page.evaluate("navigator.clipboard.readText()")
    output = subprocess.run(
        ["sh", "-c", command], env=os.environ | {"TOKENLOOM_API_KEY": server.key}, capture_output=True, check=True
    )
    assert json.loads(output.stdout)["choices"][0]["message"]["content"] == shown and server.key not in command


def test_stopping_the_graphs_and_a_phone(page, server):
    page.set_viewport_size({"width": 360, "height": 700})
    page.fill("[name=max_tokens]", "1900")
    page.select_option("#kind", "guided_regex")
    page.fill("#constraint", "[a-z ]{9000}")
    ask(page, "Go on.")
    page.wait_for_selector("#queue b:has-text('1 + 0')")
    page.click("#stop")
    server.wait_running(0)
    assert page.inner_text("#status") == "Stopped." and page.evaluate("document.documentElement.scrollWidth") <= 360
