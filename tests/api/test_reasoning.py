"""Thinking, against the real server."""

import re

import pytest

from support.client import CAT, CHAT, FLAG, LAMP, force, json_format, user, valid
from support.protocols import MESSAGES, RESPONSES, post
from tokenloom.options import Body, read_options

THINK = {"chat_template_kwargs": {"enable_thinking": True}, "logit_bias": force(CAT), "thinking_token_budget": 3}


def test_thinking_is_closed_at_its_budget_and_kept_apart(thinker):
    for choice in thinker.both(CHAT, **THINK, max_tokens=11, logprobs=True, stream_options={"include_usage": True}):
        assert choice.reasoning == " cat" * 3 and choice.text == " cat" * 3
        assert "".join(entry["token"] for entry in choice.entries) == " cat cat cat\n</think>\n cat cat cat"
        assert choice.usage["completion_tokens_details"]["reasoning_tokens"] == 7


def test_a_schema_begins_after_it(thinker):
    for choice in thinker.both(CHAT, **THINK, response_format=json_format(FLAG)):
        assert choice.reasoning == " cat" * 3 and valid(choice.text, FLAG).keys() == {"ok"}


def test_a_required_call_begins_after_it(thinker):
    for choice in thinker.both(
        CHAT, **THINK, tools=[LAMP], tool_choice="required", parallel_tool_calls=False, max_tokens=80
    ):
        assert (choice.reasoning, choice.text, choice.finish) == (" cat" * 3, "", "tool_calls")


def test_no_effort_means_no_thinking(thinker):
    assert thinker.one(CHAT, reasoning_effort="none", logit_bias=force(CAT), max_tokens=2).text == " cat cat"


def test_a_continued_thought_stays_a_thought(thinker):
    messages = [*user("Hi"), {"role": "assistant", "content": "<think>Hm"}]
    assert (
        thinker.one(CHAT, messages=messages, continue_final_message=True, logit_bias=force(CAT), max_tokens=2).reasoning
        == " cat cat"
    )


@pytest.mark.parametrize(
    ("fields", "thinks"),
    [
        ({"think": True}, True),
        ({"think": "high"}, True),
        ({"reasoning": {"effort": "low"}}, True),
        ({"thinking": {"type": "enabled"}}, True),
        ({"chat_template_kwargs": {"thinking": True}}, True),
        ({"think": False}, False),
        ({"reasoning": {"enabled": False}}, False),
        ({"thinking": {"type": "disabled"}, "reasoning_effort": "high"}, False),
        ({"enable_thinking": True, "reasoning_budget": 0}, False),
    ],
    ids=str,
)
@pytest.mark.parametrize("route", [CHAT, RESPONSES, MESSAGES])
def test_every_switch_acts_on_every_route(thinker, route, fields, thinks):
    response = post(thinker, route, logit_bias=force(CAT), max_tokens=2, **fields)
    found = re.search(r'"(reasoning_content|reasoning_text|thinking)"', response.text)
    assert " cat cat" in response.text and bool(found) == thinks and "x-ignored-fields" not in response.headers


def test_a_requests_switch_overrules_the_operators():
    defaults = {"chat_template_kwargs": {"enable_thinking": False, "other": 1}}
    options = read_options(Body({"reasoning_effort": "high"}), defaults)
    assert options.thinks and options.chat_template_kwargs == {"other": 1}
    assert read_options(Body({}), defaults).thinks is False


def test_stop_strings_apply_to_the_answer_alone(thinker):
    fields = THINK | {"stop": [" cat", "\n", "think", "o"], "guided_choice": ["yes or no"]}
    for choice in thinker.both(CHAT, **fields):
        assert (choice.reasoning, choice.text, choice.finish) == (" cat" * 3, "yes ", "stop")


def test_close_json_keeps_room_for_a_real_answer(thinker):
    schema = {"type": "string"}
    fields = {"enable_thinking": True, "logit_bias": force(CAT), "close_json": True, "max_tokens": 40}
    choice = thinker.one(CHAT, response_format=json_format(schema), **fields)
    assert choice.reasoning.count("cat") > 10 and valid(choice.text, schema).count("cat") > 10


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"reasoning_effort": "high"}, "reasoning_effort"),
        ({"think": True}, "enable_thinking"),
        ({"chat_template_kwargs": {"enable_thinking": True}}, "chat_template_kwargs.enable_thinking"),
        ({"think": False}, None),
    ],
)
def test_a_model_that_cannot_think_names_the_field(server, fields, name):
    assert server.post(CHAT, max_tokens=1, **fields).headers.get("x-ignored-fields") == name


def test_the_format_is_logged_and_shown(thinker):
    shown = thinker.http.get("/props").json()["chat_format"]
    assert (shown["tool_format"], shown["thinking_format"]) == ("hermes", "<think>...</think>")
    assert "hermes format" in thinker.log.read_text()
