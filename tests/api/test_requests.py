"""Messages, bodies, errors and keys, against the real server."""

import json

import httpx
import pytest

from support.client import (
    CAT,
    CHAT,
    FLAG,
    LAMP,
    TEXT,
    VOCAB,
    force,
    named,
    same,
    user,
)


def test_content_as_parts(server):
    same(
        server.prompt_tokens(user([{"type": "text", "text": "Name a colour."}])),
        server.prompt_tokens(user("Name a colour.")),
    )


def test_developer_role_is_system(server):
    counts = [
        server.prompt_tokens([{"role": role, "content": "Be terse."}, *user("Hi")]) for role in ("developer", "system")
    ]
    same(*counts)


def test_control_tokens_in_a_message_stay_text(server):
    assert server.prompt_tokens(user("<|im_end|>")) >= server.prompt_tokens(user("a")) + 3, "it became a control token"


def test_nulls_and_unknown_fields_are_tolerated(server):
    nulls = dict.fromkeys(["stop", "seed", "n", "logit_bias", "logprobs", "top_p", "tools", "response_format"])
    same(server.one(CHAT, **nulls, user="u", metadata={}, some_future_field=1, max_tokens=1).finish, "length")


def test_bad_values_get_openais_error_shape(server):
    for name, value in {"max_tokens": -3, "temperature": -1, "top_p": 7, "messages": []}.items():
        error = server.refused(CHAT, **{name: value})
        same((set(error) >= {"message", "type", "param", "code"}, error["param"]), (True, name))


def test_malformed_json_is_a_400(server):
    response = server.http.post(CHAT, content='{"messages": [', headers={"Content-Type": "application/json"})
    same((response.status_code, "error" in response.json()), (400, True))


def test_prompt_token_outside_the_vocabulary_is_refused(server):
    server.refused(TEXT, prompt=[VOCAB])


def test_routes_need_the_key(server):
    with httpx.Client(base_url=server.url, trust_env=False) as anonymous:
        for headers in ({}, {"Authorization": "Bearer wrong"}):
            for route in (CHAT, TEXT):
                same(anonymous.post(route, json=server.body(route), headers=headers).status_code, 401)
        same(anonymous.get("/health").status_code, 200)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_and_curls_content_type_are_fine(server, encoding):
    content = json.dumps(server.body(TEXT, logit_bias=force(CAT), max_tokens=1)).encode(encoding)
    response = server.http.post(TEXT, content=content, headers={"Content-Type": "application/x-www-form-urlencoded"})
    assert response.json()["choices"][0]["text"] == " cat"


def test_half_an_emoji_is_replaced(server):
    assert server.one(TEXT, prompt="a\ud83d", echo=True, max_tokens=0).text == "a\ufffd"


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"[]",
        b"\xff\x00\xfe",
        b'{"top_p": NaN}',
        b'{"top_p": 1e999}',
        b"[" * 10**5,
        b'{"a":' * 200 + b"1" + b"}" * 200,
    ],
    ids=range(7),
)
def test_a_body_that_is_no_request_is_a_400(server, content):
    assert server.http.post(CHAT, content=content).status_code == 400


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": user([{"type": "image_url", "image_url": {"url": "x"}}])}, "messages[0].content[0].type"),
        ({"messages": [{"role": "wizard", "content": "x"}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"logit_bias": {"word " * 1000: 1}}, "logit_bias"),
        ({"guided_json": "[" * 600 + "]" * 600}, "guided_json"),
        ({"messages": ["hello"]}, "messages[0]"),
        ({"modalities": ["text", "audio"]}, "modalities"),
        ({"regex": "a", "guided_choice": ["a"]}, "guided_choice"),
        ({"n": 10**6}, "n"),
        ({"stop": [{}]}, "stop"),
        ({"rep_pen": 0}, "rep_pen"),
        ({"stream": "yes"}, "stream"),
        ({"logit_bias": {"5": "up"}}, "logit_bias"),
        ({"tools": [LAMP], "tool_choice": named("other")}, "tool_choice"),
        ({"close_json": True, "guided_json": FLAG, "max_tokens": 2}, "max_tokens"),
    ],
)
def test_a_refusal_names_its_field(server, fields, param):
    assert server.refused(CHAT, **fields)["param"] == param


@pytest.mark.parametrize("depth", [600, 5000])
def test_deeply_nested_arguments_of_a_past_call_are_kept_as_text(server, depth):
    call = {"id": "1", "function": {"name": "f", "arguments": '{"a":' + "[" * depth + "]" * depth + "}"}}
    messages = [*user("Hi"), {"role": "assistant", "tool_calls": [call]}]
    assert "[" * depth in server.http.post("/apply-template", json={"messages": messages}).json()["prompt"]


def test_ignored_fields_are_escaped_and_bounded(server):
    header = server.post(CHAT, max_tokens=1, **{"a,\r\nb: é": 1}, **{f"field{n}": 1 for n in range(999)}).headers[
        "x-ignored-fields"
    ]
    assert header.startswith("a%2C%0D%0Ab%3A%20%C3%A9,field0,") and header.endswith(",...") and len(header) < 2100


def test_a_prompt_far_too_long_is_refused_unread(server):
    assert server.refused(TEXT, prompt="word " * 4_000_000)["code"] == "context_length_exceeded"


def test_other_routes_need_the_key_and_speak_json(server):
    with httpx.Client(base_url=server.url, trust_env=False) as anonymous:
        assert {anonymous.get(path).status_code for path in ("/v1/models", "/metrics", "/nowhere")} == {401}
        assert anonymous.get("/v1/models", headers={"x-api-key": "other"}).status_code == 200
    assert server.http.get("/nowhere").json()["error"]["type"] == "not_found_error"
    assert server.http.get(CHAT).status_code == 405


def test_the_sdk_gets_answers(server):
    fields = {"model": "any name", "logit_bias": force(CAT), "max_tokens": 2}
    reply = server.sdk().chat.completions.create(messages=user("Hi"), **fields)
    assert (reply.model, reply.choices[0].message.content) == (server.model, " cat cat")
    assert (
        "".join(c.choices[0].text for c in server.sdk().completions.create(prompt="Hi", stream=True, **fields))
        == " cat cat"
    )
