"""What requests cost the server's application, which runs in this process so that its memory and threads show."""

import asyncio
import re
import threading
import tracemalloc

import pytest

from support.client import CAT, CHAT, TEXT, force, user
from support.protocols import LLAMA, MESSAGES, RESPONSES
from support.tiny import App
from support.waiting import eventually, soon
from support.work import tracing_memory
from tokenloom import cancellation
from tokenloom.api import completions, generation, openai, service
from tokenloom.api.protocols import PROTOCOLS
from tokenloom.chat.template import Template

pytestmark = pytest.mark.anyio
PROMPTS = {
    CHAT: {"messages": user("Hi")},
    TEXT: {"prompt": "Hi"},
    RESPONSES: {"input": "Hi"},
    MESSAGES: {"messages": user("Hi")},
    LLAMA: {"prompt": "Hi"},
}
MEGABYTE = "hello world " * 85_000


@pytest.fixture
def app(instant):
    with App({"a": instant}, max_model_len=8192, max_queue=2, max_num_seqs=1, max_messages=50) as made:
        yield made


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        (CHAT, {"messages": user(MEGABYTE)}, 400),
        (CHAT, {"messages": user(MEGABYTE), "temperature": -1}, 400),
        (CHAT, {"messages": user("Hi"), "guided_json": {"description": MEGABYTE, "not": {}}}, 400),
        ("/tokenize", {"prompt": MEGABYTE * 2}, 400),
        (TEXT, f'{{"prompt": "{MEGABYTE}'.encode(), 400),
        (TEXT, {"prompt": "Hi", "user": MEGABYTE, "max_tokens": 1}, 200),
    ],
    ids=["too long", "a bad option", "a bad schema", "another route", "bad JSON", "a success"],
)
async def test_a_request_leaves_no_memory_behind(app, path, body, status):
    assert (await app.ask(path, body)).status == status
    with tracing_memory():
        for _ in range(4):
            await app.ask(path, body)
        await soon(lambda: tracemalloc.get_traced_memory()[0] < 500_000, 5)


async def test_a_full_queue_refuses_before_it_tokenizes(app, monkeypatch):
    model = app.registry.directory["a"].model
    crowd = app.start(TEXT, {"prompt": "a", "n": 3, "max_tokens": 8000, "ignore_eos": True})
    await soon(lambda: model.engine.stats.waiting == 2)
    monkeypatch.setattr(model.tokenizer, "encode", None)
    assert (await app.ask(TEXT, {"prompt": "a"})).status == 429
    await crowd.hang_up()


@pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES, "/tokenize", "/v1/messages/count_tokens"])
async def test_messages_are_counted_before_they_are_read(app, path):
    answer = await app.ask(path, {"input" if path == RESPONSES else "messages": ["not even a message"] * 51})
    assert "the limit is 50" in answer.json()["error"]["message"]


@pytest.mark.parametrize("path", [CHAT, "/apply-template"])
async def test_a_hang_up_stops_the_preparation(instant, path, monkeypatch):
    started, ended = threading.Event(), threading.Event()
    loops = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    endless = "{% if messages[0].content == 'Hi' %}" + loops + "{% endif %}"

    def render(self, variables, real=Template.render):
        started.set()
        try:
            return real(self, variables)
        except cancellation.Abandoned:
            ended.set()
            raise

    with App({"a": instant}, chat_template=endless, max_template_seconds=40) as app:
        monkeypatch.setattr(Template, "render", render)
        exchange = app.start(path, {"messages": user("Hi")})
        await soon(started.is_set)
        await exchange.hang_up()
        await soon(ended.is_set)


async def test_a_body_waits_only_for_others_of_its_size(app, monkeypatch):
    inside, gate = [], threading.Event()

    def parse_body(data, settings, real=service.parse_body):
        if len(data) > 1 << 24:
            inside.append(True)
            gate.wait()
        return real(data, settings)

    monkeypatch.setattr(service, "parse_body", parse_body)
    huge = [app.start(TEXT, {"prompt": "a", "max_tokens": 1, "user": "x" * (1 << 24)}) for _ in range(5)]
    try:
        await soon(lambda: len(inside) >= 4)
        assert (await app.ask(TEXT, {"prompt": "a", "max_tokens": 1, "user": "x" * (1 << 21)})).status == 200
        assert len(inside) == 4
    finally:
        gate.set()
    await asyncio.gather(*(each.task for each in huge))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", [CHAT, TEXT])
async def test_the_event_loop_writes_only_a_little_at_a_time(app, path, stream, monkeypatch):
    """Counts the tokens that are written on the loop's own thread, between two of its turns."""
    since_turn, worst = 0, 0

    def token_text(data, real=openai.token_text):
        nonlocal since_turn, worst
        if threading.current_thread() is threading.main_thread():
            since_turn += 1
            worst = max(worst, since_turn)
        return real(data)

    for module in (openai, completions):
        monkeypatch.setattr(module, "token_text", token_text)
    body = {"messages": user(" cat" * 200), "logprobs": True, "top_logprobs": 50}
    if path == TEXT:
        body = {"prompt": [CAT] * 200, "logprobs": 50}
    exchange = app.start(path, body | {"prompt_logprobs": 50, "max_tokens": 300, "ignore_eos": True, "stream": stream})
    engine = app.registry.directory["a"].model.engine
    await soon(lambda: not engine.is_idle)
    eventually(lambda: engine.is_idle)  # the loop stands still, so the whole answer piles up
    while not exchange.task.done():
        since_turn = 0
        await asyncio.sleep(0)
    assert exchange.status == 200 and 0 < worst < 2500 and max(map(len, exchange.pieces)) <= 1 << 16


async def test_an_unstreamed_answer_takes_memory_for_its_text_and_not_for_each_token(instant):
    body = {"prompt": "a", "guided_choice": [" cat" * 500], "max_tokens": 600, "n": 40}
    with App({"a": instant}, max_num_seqs=2) as app:
        await app.ask(TEXT, body | {"n": 1})
        with tracing_memory():
            answer = await app.ask(TEXT, body)
            assert tracemalloc.get_traced_memory()[1] < 2_500_000
    assert [choice["text"] for choice in answer.json()["choices"]] == [" cat" * 500] * 40


async def test_an_echo_is_not_multiplied_without_limit(instant):
    with App({"a": instant}) as app:
        answer = await app.ask(TEXT, {"prompt": "-" * 70_000, "echo": True, "n": 1024, "max_tokens": 1})
        assert answer.json()["error"]["param"] == "echo"


async def test_a_stalled_reader_holds_little_and_its_backlog_is_dropped(app):
    body = {"messages": user("Hi"), "stream": True, "ignore_eos": True, "logprobs": True, "top_logprobs": 100}
    stats = app.registry.directory["a"].model.engine.stats
    exchange = app.start(CHAT, body, reads=False)
    await soon(lambda: stats.paused_requests == 1)
    assert stats.generated_tokens < 400 and stats.running == 0
    await exchange.hang_up()
    await soon(lambda: stats.cancellations == 1 and stats.paused_requests == stats.waiting == 0)


@pytest.mark.parametrize("path", PROMPTS)
async def test_a_silent_stream_gets_its_protocols_keep_alive(app, path, monkeypatch):
    monkeypatch.setattr(generation, "KEEP_ALIVE_SECONDS", 0.01)
    crowd = app.start(TEXT, {"prompt": "a", "max_tokens": 8000, "ignore_eos": True})
    await soon(lambda: app.registry.directory["a"].model.engine.stats.running)
    waiting = app.start(path, PROMPTS[path] | {"max_tokens": 1, "stream": True})
    sign = {RESPONSES: b"event: response.in_progress\n", MESSAGES: b"event: ping\n"}.get(path, b": keep-alive\n\n")
    await soon(lambda: sum(piece.startswith(sign) for piece in waiting.pieces) >= 2)
    await crowd.hang_up()
    await waiting.task
    assert b"data: " in waiting.pieces[-1] + waiting.pieces[-2]
    numbers = re.findall(rb'"sequence_number":(\d+)', b"".join(waiting.pieces))
    assert list(map(int, numbers)) == list(range(len(numbers))) and bool(numbers) == (path == RESPONSES)


@pytest.mark.parametrize("stream", [False, True])
async def test_the_operators_cap_holds_on_every_route(instant, stream):
    with App({"a": instant}, max_output_tokens=3) as app:
        stats = app.registry.directory["a"].model.engine.stats
        for path, prompt in PROMPTS.items():
            for cap, expected in ((None, 3), (500, 3), (2, 2)):
                before = stats.generated_tokens
                answer = await app.ask(path, prompt | {"max_tokens": cap, "logit_bias": force(CAT), "stream": stream})
                assert stats.generated_tokens - before == expected
                assert re.search(b'"(length|max_tokens|max_output_tokens|limit)"', b"".join(answer.pieces))


async def test_each_documented_field_is_one_that_its_route_reads(app):
    values = {"string": "x", "boolean": True, "integer": 1, "object": {"x": 1}}
    for protocol in PROTOCOLS:
        for endpoint in (each for each in protocol.endpoints if each.adapter and each.paths[0] in PROMPTS):
            path = endpoint.paths[0]
            for name, schema in endpoint.request_schema["properties"].items():
                value = values.get(schema.get("type"), ["x"])
                answer = await app.ask(path, PROMPTS[path] | {"max_tokens": 1, name: value})
                assert name not in answer.headers.get("x-ignored-fields", "").split(","), (path, name)
