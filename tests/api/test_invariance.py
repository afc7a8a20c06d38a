"""The same request gives the same bits, against the real server."""

import pytest

from support.client import (
    CHAT,
    NO_EOS,
    TEXT,
    same,
    together,
    user,
)
from support.gguf_files import write_gguf
from support.models import SMALL
from support.server import serving
from tokenloom import _kernels
from tokenloom.models.locate import locate


def trace(choice):
    assert choice.entries, "no logprobs"
    return [(entry["token"], entry["logprob"]) for entry in choice.entries]


def story(server, text, **fields):
    fields = {"temperature": 1, "seed": 11, "max_tokens": 24, "logit_bias": NO_EOS, **fields}
    return server.one(CHAT, messages=user(text), logprobs=True, top_logprobs=1, **fields)


def test_other_traffic_changes_nothing(server):
    alone = trace(story(server, "Tell me about owls."))
    prompts = [f"Count to {n}." + " Go on." * n * 5 for n in range(1, 4)]
    with server.open_socket(TEXT, prompt=prompts, temperature=1.5, logit_bias=NO_EOS, max_tokens=1900):
        server.wait_running(3)
        crowded = story(server, "Tell me about owls.", cache_salt="cold")
        assert server.metric("num_requests_running") >= 3, "the others did not run beside it from start to end"
    server.wait_running(0)
    same(trace(crowded), alone)


def test_a_warm_cache_changes_nothing(server):
    text = "The tide came in and the tide went out. " * 12 + "What happened?"
    cold, warm = (story(server, text, cache_salt="tide") for _ in range(2))
    same(cold.usage["prompt_tokens_details"]["cached_tokens"], 0)
    same(warm.usage["prompt_tokens_details"]["cached_tokens"], warm.usage["prompt_tokens"] - 1)
    same(trace(warm), trace(cold))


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


@pytest.mark.slow
def test_a_draft_model_another_instruction_set_and_a_restart_from_disk_change_nothing(server, tmp_path):
    text = "The tide came in and the tide went out. " * 12 + "What happened?"
    shape = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"type": "object"}}}
    cases = [{"temperature": 0.8}, {"temperature": 0, "response_format": shape}]
    expected = [trace(story(server, text, max_tokens=24, **fields)) for fields in cases]
    draft = write_gguf(locate(SMALL), tmp_path / "draft.gguf", "Q4_0")
    flags = ["--prefix-cache-dir", tmp_path, "--weight-cache-dir", tmp_path]
    other_kernels = _kernels.instruction_sets()[-2:][0]
    for more, is_cached in ((["--kernels", other_kernels], False), (["-md", draft], True)):
        with serving(SMALL, *flags, *more) as other:
            replies = [story(other, text, max_tokens=24, **fields) for fields in cases]
            assert [trace(reply) for reply in replies] == expected
            assert (replies[0].usage["prompt_tokens_details"]["cached_tokens"] >= 128) == is_cached
            assert ("Drafting with" in other.log.read_text()) == is_cached
