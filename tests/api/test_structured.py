"""Structured output, against the real server."""

import pydantic
import pytest

from support.client import (
    CAT,
    CHAT,
    FLAG,
    NEWLINE,
    PING,
    SPACE,
    TAB,
    force,
    json_format,
    record,
    same,
    user,
    valid,
)


def test_json_schema_is_enforced(server):
    schema = record(colour={"enum": ["red", "blue"]}, count={"type": "integer", "minimum": 3, "maximum": 12})
    for seed in range(4):
        for choice in server.both(
            CHAT, response_format=json_format(schema), temperature=1.5, seed=seed, max_tokens=120
        ):
            valid(choice.text, schema)


def test_json_object_is_enforced(server):
    choice = server.one(
        CHAT, messages=user('Repeat this: {"a": 1}'), response_format={"type": "json_object"}, max_tokens=150
    )
    valid(choice.text, {"type": "object"})


def test_whitespace_cannot_run_away(server):
    choice = server.one(CHAT, response_format=json_format(FLAG), logit_bias=force(NEWLINE, SPACE), max_tokens=150)
    valid(choice.text, FLAG)
    same(choice.finish, "stop")


def test_the_mask_comes_before_truncation(server):
    schema = record(word={"enum": ["zyzzyva", "quokka"]})
    fields = {"temperature": 0.1, "top_p": 0.05, "logit_bias": force(CAT), "max_tokens": 120}
    valid(server.one(CHAT, response_format=json_format(schema), **fields).text, schema)


def test_references_are_followed(server):
    moves = {"type": "array", "items": {"$ref": "#/$defs/Move"}, "minItems": 1, "maxItems": 1}
    schema = {**record(moves={"$ref": "#/$defs/Moves"}), "$defs": {"Moves": moves, "Move": {"enum": ["up", "down"]}}}
    valid(server.one(CHAT, response_format=json_format(schema), max_tokens=120).text, schema)


def test_a_broken_schema_is_refused(server):
    for stream in (False, True):
        server.refused(
            CHAT, response_format=json_format(record(a={"type": "string", "pattern": "^(ab$"})), stream=stream
        )


def test_a_keyword_is_enforced_or_refused(server):
    cases = [
        {"type": "array", "items": {"enum": [1, 2, 3, 4]}, "minItems": 4, "maxItems": 4, "uniqueItems": True},
        {"type": "integer", "minimum": 1, "maximum": 900, "multipleOf": 37},
        {"type": "number", "minimum": 0.25, "maximum": 0.5},
    ]
    for case in cases:
        fields = {"response_format": json_format(record(a=case)), "temperature": 1.5, "max_tokens": 100}
        if server.post(CHAT, **fields).status_code == 400:
            continue
        choices = [server.one(CHAT, seed=seed, **fields) for seed in range(4)]
        finished = [valid(choice.text, record(a=case)) for choice in choices if choice.finish == "stop"]
        assert finished, f"no answer ended: {case}"


def test_strings_hold_no_raw_control_characters(server):
    schema = record(a={"type": "string", "minLength": 3, "maxLength": 6})
    valid(server.one(CHAT, response_format=json_format(schema), logit_bias=force(TAB), max_tokens=200).text, schema)


def test_characters_split_over_tokens_stream_whole(server):
    schema = record(a={"const": "🦊鱻ñ"})
    for choice in server.both(CHAT, response_format=json_format(schema), logprobs=True, top_logprobs=2, max_tokens=120):
        assert "🦊鱻ñ" in choice.text, choice.text
        same(bytes(byte for entry in choice.entries for byte in entry["bytes"]).decode(), choice.text)


def test_max_tokens_holds_inside_forced_text(server):
    schema = record(a={"const": "one two three four five six seven eight nine ten eleven twelve"})
    choice = server.one(CHAT, response_format=json_format(schema), max_tokens=6)
    same((choice.finish, choice.usage["completion_tokens"]), ("length", 6))


def test_each_choice_has_its_own_grammar_state(server):
    schema = record(pin={"type": "string", "pattern": "^[0-9]{6}$"})
    choices = server.choices(CHAT, n=3, temperature=1, seed=0, response_format=json_format(schema), max_tokens=120)
    same(len([valid(choice.text, schema) for choice in choices]), 3)


def test_a_large_enum_works(server):
    schema = record(code={"enum": [f"item-{n:04}" for n in range(5000)]})
    valid(server.one(CHAT, response_format=json_format(schema), max_tokens=120).text, schema)


def test_the_sdk_parses_a_pydantic_model(server):
    class Lamp(pydantic.BaseModel):
        on: bool

    class Room(pydantic.BaseModel):
        lamp: Lamp | None

    reply = server.sdk().chat.completions.parse(**server.body(CHAT, max_tokens=150), response_format=Room)
    assert isinstance(reply.choices[0].message.parsed, Room)


@pytest.mark.parametrize("begun", ['{"ok": ', '{"ok":', '{\n  "ok":t', '<think>Hm.</think>\n\n{ "ok"', '```json\n{"'])
@pytest.mark.parametrize("tools", [None, [PING]])
def test_a_continued_message_counts_as_the_start_of_the_answer(thinker, begun, tools):
    messages = [*user("Hi"), {"role": "assistant", "content": begun}]
    text = thinker.one(CHAT, messages=messages, continue_final_message=True, guided_json=FLAG, tools=tools).text
    valid(begun[begun.index("{") :] + text, FLAG)


def test_a_continued_message_that_breaks_the_schema_is_refused(server):
    messages = [*user("Hi"), {"role": "assistant", "content": '{"other": '}]
    assert server.refused(CHAT, messages=messages, continue_final_message=True, guided_json=FLAG)["param"] == "messages"


def test_a_format_that_a_required_call_overrules_is_named(server):
    response = server.post(CHAT, tools=[PING], tool_choice="required", guided_regex="a", max_tokens=1)
    assert response.headers["x-ignored-fields"] == "guided_regex"
