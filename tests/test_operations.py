"""Limits, logs and SIGTERM."""

import json
import signal

import pytest

from support import models
from support.client import CHAT, PING, TEXT, record, tool, user
from support.server import serving
from support.waiting import eventually

LIMITS = {
    "body-size": 50000,
    "json-depth": 12,
    "messages": 3,
    "tools": 1,
    "choices": 4,
    "stops": 2,
    "biases": 2,
    "grammar-size": 900,
    "logprobs": 3,
    "template-output": 9000,
    "queue": 2,
    "json-values": 3000,
    "total-logprobs": 5000,
    "output-tokens": 1900,
    "num-seqs": 1,
}


@pytest.fixture(scope="module")
def limited():
    flags = [part for name, value in LIMITS.items() for part in (f"--max-{name}", value)]
    with serving(models.SMALL, "--log-json", "--metrics-prefix", "vllm", *flags) as client:
        yield client


@pytest.mark.parametrize(
    ("fields", "status", "number"),
    [
        ({"user": "x" * 50000}, 413, 50000),
        ({"metadata": json.loads("[" * 12 + "]" * 12)}, 400, 12),
        ({"messages": user("a") * 4}, 400, 3),
        ({"tools": [PING, tool("b", record())]}, 400, 1),
        ({"n": 5}, 400, 4),
        ({"stop": ["a", "b", "c"]}, 400, 2),
        ({"logit_bias": {"1": 1, "2": 1, "3": 1}}, 400, 2),
        ({"guided_regex": "a" * 900}, 400, 900),
        ({"logprobs": True, "top_logprobs": 4}, 400, 3),
        ({"messages": user("a" * 9000)}, 400, 9000),
        ({"metadata": [[]] * 1500}, 400, 3000),
        ({"logprobs": True, "top_logprobs": 3, "n": 2, "max_tokens": 700}, 400, 5000),
        ({"messages": user(" cat" * 700), "prompt_logprobs": 3, "n": 2}, 400, 5000),
        ({"min_tokens": 1901, "max_tokens": ...}, 400, 1900),
        ({"n": 4}, 400, 3),  # it could never fit the queue, so a 429 would only make the client try again
    ],
)
def test_past_a_limit_the_answer_names_it(limited, fields, status, number):
    response = limited.post(CHAT, **fields)
    assert response.status_code == status and str(number) in response.json()["error"]["message"]


def test_a_chunked_body_has_the_same_limit(limited):
    assert limited.http.post(CHAT, content=(b" " * 1000 for _ in range(60))).status_code == 413


def test_a_full_queue_is_a_429(limited):
    with limited.open_socket(TEXT, n=3, max_tokens=2000, ignore_eos=True, stream=True) as crowd:
        crowd.recv(1)
        limited.wait_running(1)
        response = limited.post(TEXT)
        assert (response.status_code, response.headers["retry-after"]) == (429, "1")
        assert "vllm:num_requests_waiting" in limited.http.get("/metrics").text
    limited.wait_running(0)


def test_the_log_has_each_requests_id_and_none_of_its_text(limited):
    request_id = limited.post(TEXT, prompt="private words", max_tokens=2).headers["x-request-id"]
    eventually(lambda: request_id in limited.log.read_text())
    log = limited.log.read_text()
    (line,) = (line for line in map(json.loads, log.splitlines()) if line.get("id") == request_id)
    assert (line["status"], line["completion_tokens"]) == (200, 2) and "private" not in log and limited.key not in log


@pytest.mark.parametrize(
    ("seconds", "cap", "ending"), [(60, 40, b'"finish_reason":"length"'), (0.1, 2000, b"shutting down")]
)
def test_sigterm_lets_requests_finish_up_to_a_limit(seconds, cap, ending):
    with (
        serving(models.SMALL, "--drain-seconds", seconds) as client,
        client.open_socket(TEXT, max_tokens=cap, ignore_eos=True, temperature=2, stream=True) as stream,
    ):
        stream.recv(1)
        client.process.send_signal(signal.SIGTERM)
        assert ending in stream.makefile("rb").read() and client.process.wait(10) == 0
