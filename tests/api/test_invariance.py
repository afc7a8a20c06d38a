"""The same request gives the same bits, against the real server."""

import time

from support.client import (
    CHAT,
    NO_EOS,
    same,
    together,
    user,
)
from support.models import SMALL
from support.server import serving


def trace(choice):
    assert choice.entries, "no logprobs"
    return [(entry["token"], entry["logprob"]) for entry in choice.entries]


def story(server, text, **fields):
    fields = {"temperature": 1, "seed": 11, "max_tokens": 24, "logit_bias": NO_EOS, **fields}
    return server.one(CHAT, messages=user(text), logprobs=True, top_logprobs=1, **fields)


def test_other_traffic_changes_nothing(server):
    story(server, "Tell me about owls.")
    alone = trace(story(server, "Tell me about owls."))
    others = [lambda n=n: story(server, f"Count to {n}." + " Go on." * n * 5, seed=n) for n in range(1, 4)]
    crowded, *_ = together(lambda: story(server, "Tell me about owls."), *others)
    same(trace(crowded), alone)


def test_a_warm_cache_changes_nothing(server):
    text = f"Log {time.time_ns()}. " + "The tide came in and the tide went out. " * 12 + "What happened?"
    same(trace(story(server, text)), trace(story(server, text)))


def test_threads_speculation_and_a_tiny_cache_change_nothing(server):
    texts = [f"Repeat: {'red fox, blue hen, ' * n}" for n in (3, 6, 9)]
    fields = {"temperature": 0.3, "max_tokens": 40}
    flags = ["--threads", "1", "--no-speculation", "--kv-cache-tokens", "192"]
    before = server.metric("spec_decode_num_accepted_tokens_total")
    expected = [trace(story(server, text, **fields)) for text in texts]
    assert server.metric("spec_decode_num_accepted_tokens_total") > before
    with serving(SMALL, *flags) as other:
        assert (
            together(*(lambda text=text: trace(story(other, text, **fields, stream=True)) for text in texts))
            == expected
        )
        assert other.metric("num_preemptions_total") > 0
