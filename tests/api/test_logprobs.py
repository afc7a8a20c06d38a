"""Logprobs and the scoring of prompts, against the real server."""

from support.client import (
    BYTE_F0,
    CAT,
    CHAT,
    DOG,
    EOS,
    TEXT,
    force,
    same,
    user,
)


def test_chat_logprobs(server):
    for top in (..., 0, 3):
        for choice in server.both(CHAT, logprobs=True, top_logprobs=top, logit_bias=force(CAT), max_tokens=4):
            same([entry["token"] for entry in choice.entries], [" cat"] * 4)
            same([len(entry["top_logprobs"]) for entry in choice.entries], [3 if top == 3 else 0] * 4)


def test_greedy_token_is_its_own_best_alternative(server):
    for choice in server.both(CHAT, messages=user("Tell me a story."), logprobs=True, top_logprobs=3, max_tokens=8):
        same(len(choice.entries), 8)
        for entry in choice.entries:
            best = entry["top_logprobs"][0]
            same((entry["token"], entry["logprob"]), (best["token"], best["logprob"]))


def test_logprob_bytes_are_the_tokens_own(server):
    choice = server.one(CHAT, logprobs=True, top_logprobs=1, logit_bias=force(BYTE_F0), max_tokens=2)
    same([entry["bytes"] for entry in choice.entries], [[0xF0], [0xF0]])


def test_completions_logprobs_have_openais_shape(server):
    for choice in server.both(TEXT, logprobs=2, logit_bias=force(CAT), stop=[" cat cat dog"], max_tokens=4):
        same(choice.columns["tokens"], [" cat"] * 4)
        same({len(column) for column in choice.columns.values()}, {4})


def test_echo_scores_the_prompt(server):
    fields = {"prompt": "one two three", "echo": True, "logprobs": 1, "logit_bias": force(CAT), "max_tokens": 3}
    for choice in server.both(TEXT, **fields):
        same(choice.text, "one two three cat cat cat")
        same(choice.columns["text_offset"], [0, 3, 7, 13, 17, 21])
        first, *scores = choice.columns["token_logprobs"]
        assert first is None and len(scores) == 5 and all(score <= 0 for score in scores), scores


def test_scoring_without_generating(server):
    for _ in range(2):  # the second time the prompt is cached
        choice = server.one(TEXT, prompt=" cat" * 100, echo=True, logprobs=1, max_tokens=0)
        same((len(choice.columns["token_logprobs"]), choice.usage["completion_tokens"]), (100, 0))


def test_echo_keeps_an_entry_for_the_end_token(server):
    choice = server.one(TEXT, prompt=[CAT, DOG], echo=True, logprobs=1, logit_bias=force(EOS), max_tokens=1)
    same(len(choice.columns["token_logprobs"]), 3)
