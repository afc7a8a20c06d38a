"""The playground, in headless Chromium, behind a proxy."""

import base64
import json
import os
import shutil
import subprocess

import pytest

from support import models
from support.client import LAMP
from support.pictures import disc, saved
from support.playground import PHONE, Playground, opened
from support.proxy import running_proxy
from support.server import serving

pytestmark = pytest.mark.extras
FRANCE = "What is the capital of France?"
ENDLESS = {"max_tokens": 1900, "constraint": "guided_regex", "guided_regex": "[a-z ]{9000}"}


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def proxy(server):
    with running_proxy(server.port) as running:
        yield running


@pytest.fixture
def page(browser, server, proxy):
    with opened(browser, proxy.url, server.key) as playground:
        yield playground


def centre(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def ban_second_token(page, message):
    page.press_on(message, "Tokens")
    token = page.locator(".token").nth(1)
    text = token.text_content()
    token.click()
    with page.answering():
        page.click(".card .drawn button:text-is('Ban')")
    return text


def test_chats_drafts_edits_and_settings_survive_a_reload(page):
    page.ask(FRANCE)
    first = page.said()
    page.fill("#message", "For the first chat")
    page.click("#new-chat")
    page.wait_for_selector("#welcome")
    page.set(system="Be brief.", constraint="guided_regex", guided_regex="(Yes|No)")
    page.ask("Is it so?")
    page.press_on(0, "Edit")
    page.fill(".editor textarea", "Half an edit")
    page.fill("#message", "Half a thought")
    for leave in (page.reopen, lambda: (page.goto(f"{page.url}health"), page.go_back())):
        leave()
        assert (
            page.input_value(".editor textarea") == "Half an edit" and page.input_value("#message") == "Half a thought"
        )
        assert page.is_visible("[name=guided_regex]") and page.inner_text("#in-force") == "System message · Regex"
    page.click(f"#chat-list button:text-is('{FRANCE}')")
    page.wait_for_selector(f".bubble:text-is('{FRANCE}')")
    assert page.said() == first and page.input_value("#message") == "For the first chat"


def test_an_answer_that_a_reload_cuts_is_kept_and_a_deleted_chat_can_be_had_back(page, server):
    page.set(**ENDLESS)
    page.begin("Go on.")
    page.wait_for_selector("#queue b:text-is('1 + 0')")
    page.wait_for_function("() => parseInt(document.querySelector('.stats').textContent) > 60")
    page.reopen()
    server.wait_running(0)
    said = page.said()
    assert len(said[1]) > 20 and page.inner_text(".assistant .note").startswith(("Stopped", "Interrupted"))
    page.click("#chat-list .icon")
    page.click(".toast button")
    page.wait_for_selector(".bubble")
    page.reopen()
    assert page.said() == said


def test_two_tabs_keep_up_with_each_other_and_keep_their_own_drafts(page, server):
    page.ask(FRANCE)
    other = Playground(page.context.new_page())
    other.goto(page.url)
    other.log_in(server.key)
    page.ask("And of Spain?")
    other.wait_for_selector(".assistant >> nth=1 >> .stats:has-text('tokens/s')")
    other.press_on(3, "Tokens")
    page.press_on(0, "Delete")
    other.wait_for_selector(f".bubble:text-is('{FRANCE}')", state="detached")
    other.ask("And of Italy?")
    said = other.said()
    page.reopen()
    assert page.said() == said and said[::2] == ["And of Spain?", "And of Italy?"]
    for tab, text in ((page, "Mine"), (other, "Theirs")):
        tab.click("#new-chat")
        tab.wait_for_selector("#welcome")
        tab.fill("#message", text)
    other.close()
    page.reopen()
    assert page.input_value("#message") == "Mine"
    assert page.locator("#chat-list .quiet").all_inner_texts() == ["Theirs", "Mine", "And of Spain?"]


def test_deleting_never_joins_a_reply_to_an_answer_that_it_did_not_follow(page):
    page.ask(FRANCE)
    with page.answering():
        page.press_on(1, "Retry")
    page.ask("And of Spain?")
    said = page.said()
    page.press_on(1, "Delete")
    assert len(page.said()) == 2
    page.press_on(1, "Copy")
    page.press_on(1, "Delete")
    assert page.said() == [FRANCE]
    for _ in range(2):
        page.locator(".toast button").last.click()
    page.reopen()
    assert page.said() == said


def test_the_view_follows_an_answer_until_the_user_scrolls_up(page):
    def distance():
        return page.evaluate("scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight")

    page.set(**ENDLESS | {"guided_regex": "([a-z]{1,5}\\n){900}"})
    page.begin("Go on.")
    page.wait_for_function("() => scroller.scrollTop > 100")
    page.mouse.move(650, 300)
    page.mouse.wheel(0, -10)
    page.click("#to-end")  # it appears only once the answer has left the view far behind
    page.click("#send:text-is('Stop')")
    page.wait_for_selector(".note:text-is('Stopped.')")
    page.wait_for_selector("#to-end", state="hidden")
    assert distance() < 60


def test_it_works_where_the_browser_stores_nothing(browser, server):
    with opened(browser, server.url, None) as page:
        page.add_init_script(
            """for (const name of ["localStorage", "sessionStorage", "indexedDB"])
                Object.defineProperty(window, name, { get() { throw new Error("blocked"); } });"""
        )
        page.reload()
        page.log_in(server.key)
        page.set(max_tokens=3)
        page.ask(FRANCE)
        page.press_on(0, "Edit")
        assert page.input_value(".editor textarea") == FRANCE and "storage" in page.inner_text(".toast")


def test_what_the_first_version_has_stored_opens(page):
    chat = {"id": "c", "title": "Old", "updated": 3}
    common = {"chat": "c", "made": 1, "chosen": 1}
    question = {**common, "id": "q", "parent": None, "role": "user", "text": "Hi", "images": []}
    answer = {**common, "id": "a", "parent": "q", "role": "assistant", "text": "Hello", "thinking": "", "calls": []}
    answer |= {"tokens": [], "biases": [], "model": "m", "seed": "1", "ending": "stop"}
    page.evaluate(
        """([chat, messages]) => new Promise((resolve) => {
            sessionStorage.setItem("tokenloom.v1.open", '"c"');
            indexedDB.open("tokenloom").onsuccess = ({ target }) => {
                const writing = target.result.transaction(["chats", "messages"], "readwrite");
                writing.objectStore("chats").put(chat);
                for (const message of messages) writing.objectStore("messages").put(message);
                writing.oncomplete = () => resolve();
            };
        })""",
        [chat, [question, answer]],
    )
    page.reopen()
    assert page.said() == ["Hi", "Hello"]


def test_a_message_that_fails_is_left_out_and_can_be_edited_retried_or_deleted(page):
    page.set(constraint="guided_json", guided_json="{")
    page.begin("Kept")
    assert "Schema is not valid JSON" in page.inner_text("#options .problem") and page.input_value("#message") == "Kept"
    page.set(constraint="")
    assert "too long" in page.ask("word " * 9000).inner_text()
    page.ask(FRANCE)
    assert page.last_messages() == [FRANCE] and "Paris" in page.said()[-1]
    page.press_on(0, "Edit")
    page.fill(".editor textarea", "Say hello.")
    with page.answering():
        page.press_on(0, "Send")
    assert page.last_messages() == ["Say hello."] and len(page.said()) == 2
    page.press_on(0, "Delete")
    page.press_on(0, "Delete")
    assert page.said()[0] == FRANCE and not page.locator(".branches").count()
    with page.answering():
        page.press_on(1, "Retry")
    assert page.last_messages() == [FRANCE] and page.locator(".assistant .branches").inner_text() == "2/2"


def test_a_ban_on_an_earlier_answer_makes_a_branch_even_if_its_request_fails(page, proxy):
    page.ask(FRANCE)
    page.ask("And of Spain?")
    before = page.said()
    proxy.fault = "502"
    ban_second_token(page, 1)
    assert page.said() == [FRANCE]
    page.press_on(1, "Previous branch")
    assert page.said() == before


@pytest.mark.parametrize("fault", ["502", "down"])
def test_a_server_that_goes_and_comes_back(page, proxy, fault):
    page.set(**ENDLESS)
    page.begin("Go on.")
    page.wait_for_selector(".assistant .markdown")
    proxy.fault = fault
    page.wait_for_selector(".failure:has-text('connection to the server was lost')")
    page.wait_for_selector("#banner:has-text('Cannot reach the server')")
    page.set(constraint="", max_tokens=12)
    assert "Cannot reach the server" in page.ask(FRANCE).inner_text() and page.inner_text("#rate b") == "–"
    proxy.fault = None
    page.wait_for_selector("#banner", state="hidden")
    page.wait_for_selector(".failure:not(.over)", state="detached")
    with page.answering():
        page.press_on(3, "Retry")
    assert len(page.last_messages()) == 3 and len(page.said()) == 4 and page.inner_text("#rate b") != "–"


def test_a_ban_can_be_reached_by_the_mouse_is_marked_and_can_be_taken_back(page):
    page.ask(FRANCE)
    before = page.said()[1]
    page.press_on(1, "Tokens")
    for index in range(6):
        token = page.locator(".token").nth(index)
        page.mouse.move(*centre(token))
        page.wait_for_selector(f".token:nth-child({index + 1}).chosen")
        page.mouse.move(*centre(page.locator(".card button:text-is('Ban')").first), steps=25)
        assert "chosen" in token.get_attribute("class")
    page.keyboard.press("Escape")
    page.press_on(1, "Tokens")
    banned = ban_second_token(page, 1)
    assert page.locator(".token").nth(1).text_content() != banned
    page.locator(".token").nth(1).click()
    assert page.locator(".card .banned").inner_text().split()[::2][:2] == [banned.replace(" ", "·") + "banned", "Unban"]
    page.keyboard.press("Escape")
    with page.answering():
        page.click(".chip")
    assert page.said()[1] == before and not page.locator(".chip").count()


@pytest.mark.parametrize("view", [".markdown", ".tokens"])
def test_dragging_across_two_lines_selects_that_text(page, view):
    page.force("One two three four\nfive six seven eight\nnine ten")
    page.ask("Count.")
    page.press_on(1, "Copy")
    assert page.evaluate("navigator.clipboard.readText()").endswith("eight\nnine ten")
    if view == ".tokens":
        page.press_on(1, "Tokens")
    box = page.locator(f".assistant {view}").bounding_box()
    page.mouse.move(box["x"] + 1, box["y"] + box["height"] / 6)
    page.mouse.down()
    page.mouse.move(box["x"] + 300, box["y"] + box["height"] / 2, steps=15)
    page.mouse.up()
    assert page.evaluate("getSelection().toString()").strip() == "One two three four\nfive six seven eight"


def test_markdown_is_rendered_and_markup_stays_text(page):
    text = "# Title\n1. **bold** and `a*b*c`\n   - inner snake_case_name 2 * 3 * 4\n\n"
    text += "| a | b |\n|--|--|\n| 1 | `2|3` |\n\n"
    formulas = ["$$\na\n- b*c*d\n$$", "\\(x_1 * y_1\\)"]
    text += f"{formulas[0]}\nIt costs $5, or $6 if {formulas[1]}.\n"
    text += "```python\nif x:\n    y = '<b>'\n```\n<img src=x onerror=alert(1)> ![i](/x.png) [go](javascript:x)"
    page.force(text)
    answer = page.ask("<b>Hi</b>")
    found = {
        name: answer.locator(name).all_text_contents() for name in ("h3", "ol strong", "ol code", "ol ul li", "td")
    }
    assert list(found.values()) == [["Title"], ["bold"], ["a*b*c"], ["inner snake_case_name 2 * 3 * 4"], ["1", "2|3"]]
    assert answer.locator(".formula").all_text_contents() == formulas
    code = answer.locator("pre code")
    assert code.inner_text() == "if x:\n    y = '<b>'" and "monospace" in code.evaluate(
        "e => getComputedStyle(e).fontFamily"
    )
    assert "<img src=x onerror=alert(1)> i (/x.png) go (javascript:x)" in answer.inner_text()
    page.press_on(1, "Tokens")
    assert page.said() == ["<b>Hi</b>", text] and not page.locator("#log :is(img, b, a, script)").count()
    page.locator(".token.forced.newline").first.click()
    assert "Forced" in page.inner_text(".card") and "↵" in page.inner_text(".card .drawn")


def test_the_curl_command_gives_the_same_answer_with_or_without_the_clipboard(page, server):
    page.set(temperature=1, seed=2**63 - 25)
    page.ask("Who's   there?")
    page.press_on(1, "Tokens")
    page.click("#curl")
    page.wait_for_selector(".toast:has-text('$TOKENLOOM_API_KEY')")
    command = page.evaluate("navigator.clipboard.readText()")
    page.evaluate("() => { navigator.clipboard.writeText = () => Promise.reject(new Error()); }")
    page.click("#curl")
    page.wait_for_selector("#by-hand:has-text('$TOKENLOOM_API_KEY')")
    assert page.input_value("#by-hand textarea") == command and server.key not in command
    assert json.loads(page.sent[0])["seed"] == 2**63 - 25

    def run(key):
        return subprocess.run(["sh", "-c", command], env=os.environ | {"TOKENLOOM_API_KEY": key}, capture_output=True)

    assert json.loads(run(server.key).stdout)["choices"][0]["message"]["content"] == page.said()[1]
    assert b"set it to your key" in run("").stderr


def test_a_double_click_sends_one_message_and_a_later_click_stops_it(page, server):
    page.set(**ENDLESS)
    page.fill("#message", "Go on.")
    page.dblclick("#send")
    page.wait_for_selector("#queue b:text-is('1 + 0')")
    page.wait_for_function("() => parseInt(document.querySelector('.stats').textContent) > 60")
    cancelled = server.metric("request_cancellations")
    page.click("#send:text-is('Stop')")
    server.wait_running(0)
    assert server.metric("request_cancellations") == cancelled + 1
    assert len(page.sent) == 1 and page.is_visible(".note:text-is('Stopped.')")


def test_each_constraint_keeps_its_text_and_an_empty_one_is_refused(page):
    texts = {"guided_json": "", "guided_regex": "(a|b)", "guided_grammar": 'root ::= "c"'}
    for name, text in texts.items():
        page.set(constraint=name, **{name: text})
    page.set(constraint="guided_json")
    page.begin("Hi")
    assert "Schema is empty" in page.inner_text("#options .problem") and not page.sent
    assert {name: page.input_value(f"[name={name}]") for name in texts} == texts
    page.set(constraint="guided_regex")
    page.ask("Hi")
    assert page.said()[1] in "ab" and not {"guided_json", "guided_grammar"} & json.loads(page.sent[0]).keys()


def test_on_a_phone(browser, server):
    with opened(browser, server.url, server.key, PHONE) as page:
        page.ask(FRANCE)
        ban_second_token(page, 1)
        tokens, chip = (page.locator(name).bounding_box() for name in (".tokens", ".chip"))
        assert 0 < chip["y"] - tokens["y"] - tokens["height"] < 80
        page.locator(".token").last.tap()
        token, card = (page.locator(name).bounding_box() for name in (".chosen", ".card"))
        assert token["y"] + token["height"] <= card["y"] and page.evaluate("document.body.scrollWidth") <= 360
        sizes = [each.bounding_box() for each in page.locator("button:visible").all()]
        assert len(sizes) > 20 and min(min(size["width"], size["height"]) for size in sizes) >= 44
        page.tap("#show-chats")
        assert not page.locator(".card").count() and page.evaluate("scroller.scrollWidth") <= 360
        page.tap("#chat-list .icon")
        page.wait_for_selector("#welcome")
        page.tap("#show-chats")
        page.tap(".toast button")
        page.wait_for_selector(".chip")


def test_by_keyboard(page):
    def focused(selector):
        return page.evaluate("selector => document.activeElement.matches(selector)", selector)

    page.fill("#message", FRANCE)
    with page.answering():
        page.keyboard.press("Enter")
    while not focused(".toggle"):
        page.keyboard.press("Shift+Tab")
    for key in ("Enter", "Shift+Tab", "ArrowRight", "Tab"):
        page.keyboard.press(key)
    assert focused(".card button") and "Tab enters the card" in page.inner_text(".legend")
    page.keyboard.press("Escape")
    assert focused(".token:nth-child(2)")
    page.keyboard.press("Enter")
    with page.answering():
        page.keyboard.press("Enter")
    assert page.is_visible(".chip") and focused(".assistant, .assistant *")


def test_wrong_input_gets_a_clear_message(browser, server):
    with opened(browser, server.url, None) as page:
        for key, words in (("ключ", "only ASCII"), ("wrong", "not accepted")):
            page.log_in(key)
            page.wait_for_selector(f"#refused:has-text('{words}')")
        page.log_in(server.key)
        page.set(temperature="1e")
        page.begin("Hi")
        assert page.inner_text("#options .problem") == "Temperature must be a number from 0 to 100." and not page.sent
        page.set(temperature="0,5", constraint="guided_regex", guided_regex="(a")
        failure = page.ask("Hi").locator(".failure p").inner_text()
        assert failure == "Regex cannot be followed: unclosed group, at character 1 of (a"
        assert json.loads(page.sent[0])["temperature"] == 0.5


def test_thinking_calls_and_the_progress_of_a_prompt(browser, thinker):
    with opened(browser, thinker.url, thinker.key) as page:
        page.set(thinking="on")
        with page.answering():
            page.begin(f"Read this: {models.PROSE * 2}"[:7000])
            page.wait_for_selector(".waiting:has(progress):has-text('Reading the prompt')")
        assert page.inner_text(".thinking[open] .markdown").strip() and len(page.said()) == 1

        page.click("#new-chat")
        page.wait_for_selector("#welcome")
        page.set(thinking="off", max_tokens=60, uses_tools=True, tools=json.dumps([LAMP]))
        must_call = {"tool_choice": "required", "parallel_tool_calls": False}  # or so small a model would not
        page.route(
            "**/completions", lambda route: route.continue_(post_data=route.request.post_data_json | must_call), times=1
        )
        answer = page.ask("Light the lamp.")
        assert "Calls set_lamp" in answer.inner_text() and list(json.loads(answer.locator("pre").inner_text())) == [
            "on"
        ]
        page.fill(".results textarea", "It is lit.")
        with page.answering():
            page.press_on(1, "Send result")
        _, called, result = json.loads(page.sent[-1])["messages"]
        assert result == {"role": "tool", "tool_call_id": called["tool_calls"][0]["id"], "content": "It is lit."}


def test_a_restart_with_another_model_and_a_pasted_image(page, proxy):
    seer = "HuggingFaceTB/SmolVLM-256M-Instruct"
    page.evaluate(
        """(data) => {
            const clipboardData = new DataTransfer();
            const bytes = Uint8Array.from(atob(data), (character) => character.charCodeAt(0));
            clipboardData.items.add(new File([bytes], "a.png", { type: "image/png" }));
            document.body.dispatchEvent(new ClipboardEvent("paste", { clipboardData, bubbles: true }));
        }""",
        base64.b64encode(saved(disc("red"))).decode(),
    )
    page.wait_for_selector("#attached img")
    proxy.fault = "down"
    page.wait_for_selector("#banner")
    with serving(seer, "--image-max-tokens", 64) as other:
        proxy.port, proxy.fault = other.port, None
        page.wait_for_selector(f"#model option[value='{seer}']", state="attached")
        page.reopen()
        page.wait_for_selector("#attached img")
        assert "red" in page.ask("What colour is the circle?").locator(".markdown").inner_text().lower()
        assert page.locator(".bubble img").count() == 1 and not page.locator("#attached img").count()
