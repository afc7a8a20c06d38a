"""Fields that the clients of vLLM, llama.cpp and TabbyAPI send, against the real server."""

import re

from support.client import (
    CAT,
    CHAT,
    EOS,
    FLAG,
    TEXT,
    force,
    json_format,
    record,
    same,
    valid,
)


def test_regex_in_each_spelling(server):
    pattern = "[A-C]{2}-[0-9]{3}"
    spellings = [{name: pattern} for name in ("regex", "guided_regex", "regex_pattern")]
    for fields in [*spellings, {"structured_outputs": {"regex": pattern}}]:
        for route in (CHAT, TEXT):
            text = server.one(route, **fields).text
            assert re.fullmatch(pattern, text), f"{fields}: {text!r}"


def test_json_schema_in_each_spelling(server):
    llama_cpp = {"response_format": {"type": "json_object", "schema": FLAG}}
    for fields in ({"json_schema": FLAG}, {"guided_json": FLAG}, {"structured_outputs": {"json": FLAG}}, llama_cpp):
        for route in (CHAT, TEXT):
            valid(server.one(route, **fields).text, FLAG)


def test_grammars_and_choices(server):
    gbnf, lark = 'root ::= "yes" | "no"', 'start: "yes" | "no"'
    for fields in ({"grammar": gbnf}, {"grammar": lark}, {"grammar_string": lark}, {"guided_choice": ["yes", "no"]}):
        assert server.one(CHAT, **fields).text in ("yes", "no"), fields


def test_llama_cpp_spellings(server):
    same(server.one(TEXT, logit_bias=[[CAT, 100]], max_tokens=..., n_predict=3).text, " cat" * 3)
    same(server.one(TEXT, logit_bias=[[" dog", 100]], max_tokens=2, seed=-1, top_k=0).text, " dog dog")


def test_truncation_to_one_token_is_greedy(server):
    greedy = server.one(CHAT, max_tokens=10).text
    for fields in ({"top_k": 1}, {"min_p": 1.0}):
        same(server.one(CHAT, temperature=1.5, max_tokens=10, **fields).text, greedy)


def test_end_token_controls(server):
    same(server.one(CHAT, logit_bias=force(EOS), ignore_eos=True, max_tokens=5).usage["completion_tokens"], 5)
    same(server.one(CHAT, logit_bias={**force(EOS), str(CAT): 50}, min_tokens=3).text, " cat" * 3)
    same(server.one(TEXT, logit_bias=force(CAT), stop_token_ids=[CAT]).finish, "stop")


def test_min_tokens_cannot_empty_the_mask(server):
    choice = server.one(CHAT, response_format=json_format(FLAG), min_tokens=40)
    valid(choice.text, FLAG)


def test_banned_strings_never_appear(server):
    fields = {"prompt": "The capital of France is", "max_tokens": 8}
    assert "Paris" in server.one(TEXT, **fields).text
    for choice in server.both(TEXT, banned_strings=["Paris"], **fields):
        assert choice.text and "Paris" not in choice.text, choice.text


def test_json_can_close_within_the_cap(server):
    schema = record(
        story={"type": "string"}, tags={"type": "array", "items": {"type": "string"}}, done={"type": "boolean"}
    )
    for cap in (24, 40):
        choice = server.one(
            CHAT, response_format=json_format(schema), logit_bias=force(CAT), close_json=True, max_tokens=cap
        )
        assert "cat" in valid(choice.text, schema)["story"] and choice.usage["completion_tokens"] <= cap


def test_ignored_fields_are_named(server):
    same(server.post(CHAT, max_tokens=1, temprature=0.2).headers.get("x-ignored-fields"), "temprature")
