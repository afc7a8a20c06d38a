"""Many clients mixing every route, hang-ups and bad requests, over a cache that is too small. See --soak-seconds."""

import random
import time

import psutil

from support import models, protocols
from support.client import CHAT, FLAG, LAMP, TEXT, record, together, user
from support.protocols import LLAMA, MESSAGES, RESPONSES
from support.server import serving

ROUTES = [CHAT, TEXT, RESPONSES, MESSAGES, LLAMA]
EXTRAS = [
    {},
    {"guided_json": FLAG},
    {"guided_json": record(words={"type": "string"}), "close_json": True},
    {"banned_strings": [" the ", "and a"], "stop": ["\n\n"]},
    {"mirostat": 2, "dry_multiplier": 1, "priority": -1},
    {"tools": [LAMP], "tool_choice": "required"},
]
BAD = [{"top_p": 9}, {"guided_regex": "("}, {"logit_bias": {"999999": 1}}, {"stream": 3}, {"guided_json": {"not": {}}}]


def answer(client, route, fields, stream):
    ask = (
        client.choices if route in (CHAT, TEXT) else lambda route, **fields: protocols.choices(client, route, **fields)
    )
    choices = ask(route, stream=stream, **fields)
    return [(c.text, c.finish, c.entries, c.columns, [call["name"] for call in c.calls.values()]) for c in choices]


def requests(count):
    for number in range(count):
        route, extra = ROUTES[number % 5], EXTRAS[number % 6]
        text, is_raw = models.PROSE[: 30 * (number % 4)] + f" Tell me about {number}.", route in (TEXT, LLAMA)
        prompt = {"prompt": text} if is_raw else {"input": text} if route == RESPONSES else {"messages": user(text)}
        scored = {} if route == MESSAGES else {"logprobs": True, "top_logprobs": 2}
        yield (
            route,
            {
                **prompt,
                **scored,
                **({} if is_raw and "tools" in extra else extra),
                "seed": number,
                "temperature": 1,
                "max_tokens": 20,
            },
        )


def test_soak(request):
    seconds = request.config.getoption("--soak-seconds")
    with serving(models.SMALL, "--kv-cache-tokens", 640, "--max-stored-bytes", 10**6, "--api-key", "other") as client:
        known = [
            (route, fields, answer(client, route, fields, False))
            for route, fields in requests(15 if seconds < 60 else 60)
        ]
        started, memory = time.monotonic(), []

        def work(seed):
            rng, compared = random.Random(seed), 0
            while time.monotonic() < started + seconds:
                (route, fields, expected), roll = rng.choice(known), rng.random()
                if roll < 0.15:
                    assert protocols.post(client, route, **rng.choice(BAD)).status_code == 400
                elif roll < 0.3:
                    with client.open_socket(
                        TEXT, prompt=f"{rng.random()}", n=2, max_tokens=300, ignore_eos=True, stream=rng.random() < 0.5
                    ):
                        time.sleep(rng.random())
                else:
                    assert answer(client, route, fields, rng.random() < 0.5) == expected
                    compared += 1
                memory.append((time.monotonic() - started, psutil.Process(client.process.pid).memory_info().rss))
            return compared

        compared = sum(together(*(lambda seed=seed: work(seed) for seed in range(32))))
        client.wait_running(0)
        early, late = max(rss for at, rss in memory if at < seconds / 2), max(rss for _, rss in memory)
        preemptions = client.metric("num_preemptions_total")
        print(f"{len(memory)} requests, {compared} compared, {preemptions} preempted; {early >> 20} to {late >> 20} MB")
        assert (
            client.metric("kv_cache_usage_perc")
            == client.metric("num_requests_waiting")
            == 0
            < min(preemptions, compared)
        )
        assert late < early * 1.05
        assert "status=5" not in client.log.read_text() and "Traceback" not in client.log.read_text()
