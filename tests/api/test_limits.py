"""Caps, stops, hang-ups, biases and usage, against the real server."""

import time

from support.client import (
    BYTE_F0,
    CAT,
    CHAT,
    CONTEXT,
    DOG,
    GREEN,
    NO_EOS,
    TEXT,
    VOCAB,
    force,
    same,
    together,
    user,
)


def test_max_tokens_holds_on_both_routes(server):
    for route in (TEXT, CHAT):
        for choice in server.both(route, logit_bias=force(CAT), max_tokens=5):
            same((choice.text, choice.finish), (" cat" * 5, "length"))


def test_max_completion_tokens_holds(server):
    for choice in server.both(CHAT, logit_bias=force(CAT), max_tokens=..., max_completion_tokens=4):
        same((choice.text, choice.finish), (" cat" * 4, "length"))


def test_completions_default_to_16_tokens(server):
    same(server.one(TEXT, logit_bias=force(CAT), max_tokens=...).text, " cat" * 16)


def test_overlong_prompt_is_refused_with_openais_code(server):
    for stream in (False, True):
        error = server.refused(CHAT, messages=user(" cat" * (CONTEXT + 50)), stream=stream)
        same(error["code"], "context_length_exceeded")
        assert str(CONTEXT) in error["message"], error["message"]


def test_cap_beyond_the_context_is_clamped(server):
    choice = server.one(TEXT, prompt=" cat" * (CONTEXT - 6), logit_bias=force(DOG), max_tokens=10**6)
    same(choice.finish, "length")
    assert choice.usage["total_tokens"] in (CONTEXT - 1, CONTEXT), choice.usage


def test_stop_across_tokens(server):
    for choice in server.both(TEXT, logit_bias=force(CAT), stop=["at cat c"]):
        same((choice.text, choice.finish), (" c", "stop"))


def test_text_held_for_a_stop_is_released(server):
    for choice in server.both(TEXT, logit_bias=force(CAT), stop=[" cat dog"], max_tokens=3):
        same((choice.text, choice.finish), (" cat" * 3, "length"))


def test_earliest_stop_wins(server):
    for stop in (["een", "gr"], ["gr", "een"]):
        for choice in server.both(TEXT, logit_bias=force(GREEN), stop=stop):
            same(choice.text, " ")


def test_broken_utf8_is_survived(server):
    whole, streamed = server.both(CHAT, logit_bias=force(BYTE_F0), max_tokens=3)
    same((whole.finish, whole.usage["completion_tokens"]), ("length", 3))
    same(streamed.text, whole.text)


def test_hanging_up_stops_the_work(server):
    for stream in (False, True):
        cancelled, generated = server.metric("request_cancellations"), server.metric("generation_tokens")
        with server.open_socket(TEXT, temperature=1.5, logit_bias=NO_EOS, max_tokens=2000, stream=stream):
            server.wait_running(1)
        server.wait_running(0)
        assert server.metric("request_cancellations") == cancelled + 1
        assert server.metric("generation_tokens") < generated + 1000


def test_a_second_request_does_not_wait_for_the_first(server):
    with server.open_socket(TEXT, temperature=1.5, logit_bias=NO_EOS, max_tokens=400, stream=True) as first:
        received = first.recv(4096)
        server.alive()
        first.setblocking(False)
        try:
            while data := first.recv(1 << 20):
                received += data
        except BlockingIOError:
            pass
        assert b"[DONE]" not in received, "the first request had ended before the second was answered"


def test_negative_bias_bans_a_token(server):
    prompt = " cat dog" * 12
    same(server.one(TEXT, prompt=prompt, max_tokens=1).text, " cat")
    assert server.one(TEXT, prompt=prompt, max_tokens=1, logit_bias={str(CAT): -100}).text != " cat"


def test_bias_stays_with_its_request(server):
    cats, dogs = together(*(lambda t=t: server.one(CHAT, logit_bias=force(t), max_tokens=12) for t in (CAT, DOG)))
    same((cats.text, dogs.text), (" cat" * 12, " dog" * 12))


def test_bias_outside_the_vocabulary_is_refused(server):
    for token in (VOCAB, -1):
        assert "logit_bias" in str(server.refused(CHAT, logit_bias={str(token): 1}))


def test_n_gives_distinct_choices(server):
    for stream in (False, True):
        choices = server.choices(CHAT, n=3, temperature=1.5, seed=4, max_tokens=12, logit_bias=NO_EOS, stream=stream)
        same(len({choice.text for choice in choices}), 3)


def test_usage_sums_choices_and_counts_the_prompt_once(server):
    usage = server.choices(TEXT, prompt=" cat" * 10, n=3, logit_bias=force(CAT), max_tokens=4)[0].usage
    same([usage[name] for name in ("prompt_tokens", "completion_tokens", "total_tokens")], [10, 12, 22])


def test_prompts_as_lists_and_token_ids(server):
    for prompt in ([" cat", " dog dog"], [[CAT], [DOG, DOG]]):
        choices = server.choices(TEXT, prompt=prompt, echo=True, logit_bias=force(GREEN), max_tokens=1)
        same([choice.text for choice in choices], [" cat green", " dog dog green"])


def test_seed_decides_the_sample(server):
    texts = [
        server.one(CHAT, temperature=1.5, seed=seed, max_tokens=12, logit_bias=NO_EOS).text for seed in (1, 1, 1, 2)
    ]
    same(texts[1], texts[2])
    assert texts[2] != texts[3]


def test_streamed_usage_comes_last(server):
    *rest, last = server.chunks(
        CHAT, stream=True, stream_options={"include_usage": True}, logit_bias=force(CAT), max_tokens=3
    )
    same((last["choices"], last["usage"]["completion_tokens"]), ([], 3))
    assert not any(chunk.get("usage") for chunk in rest)


def test_cached_prompt_is_still_counted(server):
    messages = user(f"{time.time_ns()}" + " cat" * 200)
    cold, warm = (server.one(CHAT, messages=messages, max_tokens=1).usage for _ in range(2))
    same(warm["prompt_tokens"], cold["prompt_tokens"])
    assert warm["prompt_tokens_details"]["cached_tokens"] >= 160, warm
