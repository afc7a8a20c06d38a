"""Timings, the progress of a prompt, and a request's line in the log."""

import itertools
import json
import re

import httpx
import pytest

from support import models, protocols
from support.client import CAT, CHAT, TEXT, force, user
from support.protocols import LLAMA, MESSAGES, OLLAMA_CHAT, RESPONSES
from support.waiting import eventually
from tokenloom.api.timings import Timings
from tokenloom.events import Usage

ROUTES = (CHAT, TEXT, RESPONSES, MESSAGES, LLAMA, OLLAMA_CHAT)
CATS = {"logit_bias": force(CAT), "max_tokens": 3}
NUMBERS = itertools.count()


def post(client, route, text=None, **fields):
    text = text or f"{next(NUMBERS)} is a number."
    field = {TEXT: "prompt", LLAMA: "prompt", RESPONSES: "input"}.get(route, "messages")
    fields = {field: user(text) if field == "messages" else text, **CATS, **fields}
    return client.post(route, **fields) if route in (CHAT, TEXT) else protocols.post(client, route, **fields)


@pytest.mark.parametrize("route", ROUTES)
def test_an_answer_ends_with_its_timings(server, route):
    chunks = protocols.events(post(server, route, stream=True))
    assert not any("timings" in chunk or "prompt_progress" in chunk for chunk in chunks[:-1])
    for timings in (post(server, route).json()["timings"], chunks[-1]["timings"]):
        assert timings["predicted_n"] == 3 and timings["prompt_n"] > 0 and timings["prompt_ms"] > 0
        assert timings["prompt_per_second"] == pytest.approx(
            1000 * timings["prompt_n"] / timings["prompt_ms"], rel=0.01
        )


@pytest.mark.parametrize("route", ROUTES)
def test_a_stream_reports_as_it_goes(server, route):
    chunks = protocols.events(post(server, route, stream=True, return_progress=True, timings_per_token=True))
    (at,) = [index for index, chunk in enumerate(chunks) if "prompt_progress" in chunk]
    progress, last = chunks[at]["prompt_progress"], chunks[-1]["timings"]
    assert progress["processed"] == progress["total"] == last["cache_n"] + last["prompt_n"]
    with_text = [chunk for chunk in chunks if " cat" in json.dumps(chunk)]
    counts = [chunk["timings"]["predicted_n"] for chunk in with_text]
    assert chunks.index(with_text[0]) > at and counts == sorted(counts) and (counts[0], counts[-1]) == (1, 3)
    assert post(server, route, return_progress=True).headers["x-ignored-fields"] == "return_progress"


@pytest.mark.slow
def test_a_long_prompt_reports_each_step_and_the_sdk_reads_on(server):
    text = f"{next(NUMBERS)} {models.PROSE * 2}"[:7000]
    with server.sdk().chat.completions.stream(
        model="m", messages=user(text), extra_body={"return_progress": True, "timings_per_token": True}, **CATS
    ) as stream:
        chunks = [event.chunk.model_dump() for event in stream if event.type == "chunk"]
        final = stream.current_completion_snapshot
    done = [chunk["prompt_progress"]["processed"] for chunk in chunks if chunk.get("prompt_progress")]
    assert len(done) > 1 and done == sorted(set(done)) and final.choices[0].message.content == " cat" * 3


def test_choices_that_run_side_by_side_share_their_time():
    def usage(queued, decoding):
        return Usage(10, 4, 5, queue_seconds=queued, prompt_seconds=1, decode_seconds=decoding)

    timings = Timings.of({0: usage(0, 2), 1: usage(1, 2), 2: usage(9, 1), 3: usage(9, 0.5)}, n=2)
    assert (timings.prompt_tokens, timings.cached_tokens, timings.prompt_rate) == (12, 8, 6)
    assert (timings.generated_tokens, timings.decode_seconds, timings.decode_rate) == (20, 4, 4)


def logged(server, response):
    pattern = rf"^.* id={response.headers['x-request-id']} .*$"
    return eventually(lambda: re.search(pattern, server.log.read_text(), re.MULTILINE))[0]


def test_the_log_has_the_model_the_key_the_rates_and_what_went_wrong(server):
    line = logged(server, post(server, CHAT, "A private matter.", temprature=1))
    assert f"model={server.model} key=key-1 " in line and line.endswith(" ignored=temprature")
    assert re.search(r" prompt_tokens_per_second=[\d.]+ tokens_per_second=[\d.]+", line)
    line = logged(server, post(server, MESSAGES, messages=[{"role": "a\nERROR forged", "content": ""}]))
    assert "status=400" in line and ' param=messages[0].role error="messages[0].role must be' in line
    httpx.get(f"{server.url}/v1/models", headers={"x-api-key": "a-wrong-key"}, trust_env=False)
    eventually(lambda: "route=/v1/models status=401 code=invalid_api_key" in server.log.read_text())
    assert not re.search("private matter|a-wrong-key|secret|^ERROR forged", server.log.read_text(), re.MULTILINE)


@pytest.mark.parametrize("route", [CHAT, TEXT, RESPONSES, MESSAGES])
def test_a_route_works_without_v1(server, route):
    body = server.body(CHAT, **CATS) | ({"prompt": "a"} if route == TEXT else {"input": "a"})
    assert " cat cat cat" in server.http.post(route.removeprefix("/v1"), json=body).text


def test_the_models_without_v1_and_the_version(server):
    assert server.http.get("/models").json()["data"][0]["id"] == server.model
    assert server.http.get("/version").json() == {"version": server.http.get("/openapi.json").json()["info"]["version"]}
