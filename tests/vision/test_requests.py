"""Images in requests, good and bad, against the real server with a tiny model and a mock host on loopback."""

import base64
import contextlib
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest

from support.client import CHAT, together, user
from support.pictures import blank_png, blotches, part, parts, saved
from support.protocols import MESSAGES, RESPONSES
from support.server import serving
from support.waiting import eventually

ROUTES = (CHAT, RESPONSES, MESSAGES)
PNG = saved(blotches())
MAX_BYTES = 1 << 20


class Host(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        kind, _, target = self.path[1:].partition("?")
        self.send_response({"to": 302, "loop": 307, "gone": 404}.get(kind, 200))
        self.send_header("Location", target or self.path)
        self.end_headers()
        with contextlib.suppress(OSError):
            self.wfile.write(PNG)
            for _ in range({"drip": 300, "flood": 1000}.get(kind, 0)):
                self.wfile.write(b"0" if kind == "drip" else bytes(1 << 16))
                time.sleep(0.1 if kind == "drip" else 0)
        self.server.ended.append(self.path)

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def hosts():
    """One that the operator lists, and one that differs only in its port."""
    servers = [ThreadingHTTPServer(("127.0.0.1", 0), Host) for _ in range(2)]
    for server in servers:
        server.asked, server.ended, server.url = [], [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
    yield servers
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture(scope="module")
def client(seeing_family, hosts):
    flags = ["--allowed-media-domains", f"127.0.0.1:{hosts[0].server_port}", "--max-fetch-seconds", 1.5]
    flags += ["--max-images", 40, "--max-image-bytes", MAX_BYTES]
    with serving(seeing_family("qwen3.5"), *flags, env={"no_proxy": "*"}) as running:
        yield running


def send(client, messages, route=CHAT, **fields):
    fields["input" if route == RESPONSES else "messages"] = messages
    return client.post(route, prompt=..., max_tokens=1, **fields)


def refusal(client, image, route=CHAT):
    response = send(client, user([part(image, route)]), route)
    assert response.status_code == 400, response.text
    message = response.json()["error"]["message"]
    assert "[0].content[0]" in message
    return message


@pytest.mark.parametrize("route", ROUTES)
def test_a_tools_result_may_have_an_image(client, route):
    def ask(seed):
        content = parts(blotches(seed=seed), route=route)
        function = {"name": "look", "arguments": "{}"}
        loop = {
            CHAT: [
                {"role": "assistant", "tool_calls": [{"id": "c", "function": function}]},
                {"role": "tool", "tool_call_id": "c", "content": content},
            ],
            RESPONSES: [
                {"type": "function_call", "call_id": "c", **function},
                {"type": "function_call_output", "call_id": "c", "output": content},
            ],
            MESSAGES: [
                {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "look", "input": {}}]},
                *user([{"type": "tool_result", "tool_use_id": "c", "content": content}]),
            ],
        }[route]
        return send(client, [*user("Look."), *loop], route)

    before = client.metric("encoded_images")
    response = ask(len(route))
    assert response.status_code == 200 and "x-ignored-fields" not in response.headers
    assert client.metric("encoded_images") == before + 1


def test_an_image_is_known_by_its_pixels(client):
    image = blotches(seed=5)
    other = image.copy()
    other.putpixel((70, 50), (0, 0, 0))

    def ask(*items):
        before = client.metric("encoded_images")
        choice = client.one(CHAT, messages=user(parts(*items)), logprobs=True, max_tokens=3)
        cached = choice.usage["prompt_tokens_details"]["cached_tokens"]
        return client.metric("encoded_images") - before, cached > 64, choice.entries

    cold = ask(image, "What is it?")
    assert cold[:2] == (1, False)
    assert ask(saved(image, "WEBP", lossless=True), "What is it?") == (0, True, cold[2])
    assert ask(image, "Is it a cat?")[:2] == (0, True)
    assert ask("Is it a cat?", image)[:2] == (0, False)
    assert ask(other, "What is it?")[:2] == (1, False)


def test_data_urls_work_as_clients_write_them(client):
    plain = base64.b64encode(PNG + b"0" * (1 - len(PNG) % 3 + 3)).decode()
    urls = [
        f"data:image/jpeg;base64,{plain}",
        f"DATA:application/octet-stream;charset=utf-8;base64,{plain.rstrip('=')}\n",
        "data:image/png;base64," + base64.encodebytes(PNG).decode().replace("\n", "\r\n"),
        "data:;base64," + base64.urlsafe_b64encode(PNG).decode(),
        "data:image/png;base64," + plain.replace("+", "%2B").replace("=", "%3D"),
    ]
    forms = [*map(part, urls), {"type": "image_url", "image_url": urls[0]}, {"type": "image", "image": urls[0]}]
    chats = [user([form]) for form in (*forms, {"image_url": {"url": urls[0]}})]
    chats.append([{"role": "user", "content": "", "images": [plain]}])
    answers = [client.one(CHAT, messages=chat, logprobs=True, max_tokens=1).entries for chat in chats]
    assert all(answer == answers[0] for answer in answers)


@pytest.mark.parametrize("route", ROUTES)
def test_a_bad_image_is_refused_in_the_question_and_passed_over_in_the_history(client, route):
    assert "truncated" in refusal(client, PNG[:3000], route)
    history = [*user(parts(PNG[:3000], route=route)), {"role": "assistant", "content": "Hm."}, *user("Well?")]
    response = send(client, history, route)
    assert response.status_code == 200 and response.headers["x-ignored-fields"].endswith("[0].content[0]")


def test_corrupt_and_enormous_images_are_refused_in_little_memory_while_others_go_on(client):
    jpeg = saved(blotches(), "JPEG", progressive=True)
    scan = jpeg[jpeg.rindex(b"\xff\xda") : -2]
    cases = {
        blank_png(60000, 60000, rows=1): "too many pixels",
        blank_png(10000, 10000): "10000 by 10000",
        blank_png(1, 1_000_000): "a side must",
        jpeg[:-2] + scan[:40] * 500: "scans",
        jpeg[:1500]: "truncated",
        saved(blotches(), "WEBP")[:500]: "image",
        saved(blotches(), "GIF")[:2000]: "truncated",
        PNG[:200] + bytes(500) + PNG[700:]: "cannot be decoded",
        saved(blotches(), "TIFF"): "not a PNG, JPEG, WebP or GIF",
        b"<svg xmlns='http://www.w3.org/2000/svg'/>": "not a PNG",
        b"": "not a PNG",
        PNG + bytes(MAX_BYTES): f"{MAX_BYTES} bytes",
        "data:image/png;base64,!!!": "base64",
        base64.b64encode(PNG).decode(): "needs a prefix",
        "data:image/png,abc": "data URL",
    }
    expected = client.one(CHAT, messages=user(parts(PNG)), logprobs=True).entries
    process = psutil.Process(client.process.pid)
    limits = process.rlimit(psutil.RLIMIT_DATA)
    together(*[lambda: refusal(client, b"")] * 4)  # the threads' own stacks count too
    process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + (80 << 20), limits[1]))
    try:
        for image, reason in cases.items():
            message, other = together(
                lambda image=image: refusal(client, image),
                lambda: client.one(CHAT, messages=user(parts(PNG)), logprobs=True),
            )
            assert reason in message and "Memory" not in message and other.entries == expected
    finally:
        process.rlimit(psutil.RLIMIT_DATA, limits)


def test_too_many_images_are_refused_before_any_is_read(client):
    assert "41 images; the limit is 40" in send(client, user(parts(*[b"junk"] * 41))).text
    response = send(client, user(parts(*[PNG] * 39, b"junk")))
    assert response.json()["error"]["code"] == "context_length_exceeded"


@pytest.mark.parametrize("route", ROUTES)
def test_a_listed_host_is_fetched_from_through_redirects(client, hosts, route):
    send(client, user(parts(PNG, route=route)), route)
    before = client.metric("encoded_images")
    response = send(client, user([part(f"{hosts[0].url}/to?/to?/cat.png", route)]), route)
    assert response.status_code == 200 and hosts[0].asked[-1] == "/cat.png"
    assert client.metric("encoded_images") == before  # so it is the same image


def test_nothing_else_is_ever_fetched_or_read(client, hosts, tmp_path):
    listed, other = hosts
    (tmp_path / "cat.png").write_bytes(PNG)
    for url in (other.url, f"{listed.url}/to?{other.url}", f"{listed.url}@127.0.0.1:{other.server_port}/"):
        assert "--allowed-media-domains" in refusal(client, url)
    for url in (f"file://{tmp_path}/cat.png", f"{tmp_path}/cat.png", f"{listed.url}/to?file://{tmp_path}/cat.png"):
        assert "local files are never read" in refusal(client, url)
    assert send(client, user([{"type": "image", "path": f"{tmp_path}/cat.png"}])).status_code == 400
    assert "by id" in send(client, user([{"type": "input_image", "file_id": "f"}]), RESPONSES).text
    assert other.asked == []


def test_a_host_cannot_hold_a_request_or_fill_the_memory(client, hosts):
    reasons = {"gone": "404", "loop": "redirected more than", "flood": f"{MAX_BYTES} bytes", "drip": "too long"}
    for path, reason in reasons.items():
        assert reason in refusal(client, f"{hosts[0].url}/{path}")
    eventually(lambda: "/drip" in hosts[0].ended, seconds=10)
