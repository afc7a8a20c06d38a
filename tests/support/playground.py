"""The playground's page, as its user works it."""

import contextlib
import json

PHONE = {"viewport": {"width": 360, "height": 700}, "has_touch": True, "is_mobile": True}
DESKTOP = {"viewport": {"width": 1300, "height": 800}, "permissions": ["clipboard-read", "clipboard-write"]}


class Playground:
    """`sent` has the text of each chat request. What it has no method for goes to Playwright's page."""

    def __init__(self, page):
        self.page, self.sent = page, []
        page.on("request", lambda request: request.method == "POST" and self.sent.append(request.post_data))

    def __getattr__(self, name):
        return getattr(self.page, name)

    def log_in(self, key):
        self.fill("#key", key)
        self.keyboard.press("Enter")

    def set(self, **fields):
        is_shut = self.is_hidden("#settings")
        if is_shut:
            self.click("#show-settings")
        for name, value in fields.items():
            field = self.locator(f"#options [name={name}]")
            if isinstance(value, bool):
                field.set_checked(value)
            else:
                (field.select_option if name in ("constraint", "thinking") else field.fill)(str(value))
        if is_shut:
            self.click("#settings .close")

    def force(self, text):
        """Has the model answer exactly this."""
        self.set(max_tokens="", constraint="guided_grammar", guided_grammar=f"root ::= {json.dumps(text)}")

    @contextlib.contextmanager
    def answering(self):
        """What the block does sends one request. It ends when the answer has."""
        with self.expect_request(lambda request: request.method == "POST"):
            yield
        self.wait_for_selector("#log[aria-busy=false]", state="attached")

    def begin(self, text):
        self.fill("#message", text)
        self.locator("#send").dispatch_event("click")

    def ask(self, text):
        with self.answering():
            self.begin(text)
        return self.locator(".assistant").last

    def press_on(self, message, label):
        self.locator(".message").nth(message).get_by_role("button", name=label, exact=True).first.click()

    def said(self):
        return self.locator(".bubble, .assistant > .markdown, .tokens").all_text_contents()

    def last_messages(self):
        return [message["content"] for message in json.loads(self.sent[-1])["messages"]]

    def reopen(self):
        self.reload()
        self.wait_for_selector("#log[aria-busy]", state="attached")
        self.wait_for_selector("#model option", state="attached")


@contextlib.contextmanager
def opened(browser, url, key, device=DESKTOP):
    """Greedy and short. It fails if a script raises, or if the page asks anyone else for anything."""
    with browser.new_context(**device) as context:
        page, faults = Playground(context.new_page()), []
        page.on("pageerror", faults.append)
        page.on("request", lambda request: request.url.startswith((url, "data:")) or faults.append(request.url))
        page.goto(url)
        if key:
            page.log_in(key)
            page.wait_for_selector("#model option", state="attached")
            page.set(temperature=0, max_tokens=12)
        yield page
    assert not faults
