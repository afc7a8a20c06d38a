"""Thinking, against the real server."""

from support.client import CAT, CHAT, FLAG, LAMP, force, json_format, user, valid

THINK = {"chat_template_kwargs": {"enable_thinking": True}, "logit_bias": force(CAT), "thinking_token_budget": 3}


def test_thinking_is_closed_at_its_budget_and_kept_apart(thinker):
    for choice in thinker.both(CHAT, **THINK, max_tokens=9, logprobs=True, stream_options={"include_usage": True}):
        assert choice.reasoning == " cat" * 3 and choice.text == " cat" * 3
        assert "".join(entry["token"] for entry in choice.entries) == " cat cat cat</think> cat cat cat"
        assert choice.usage["completion_tokens_details"]["reasoning_tokens"] == 6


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


def test_a_model_that_cannot_think_names_the_fields(server):
    response = server.post(CHAT, reasoning_effort="high", enable_thinking=True, max_tokens=1)
    assert response.headers["x-ignored-fields"] == "chat_template_kwargs.enable_thinking,reasoning_effort"
