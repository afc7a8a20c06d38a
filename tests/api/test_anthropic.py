"""/v1/messages, against Anthropic's SDK and its types."""

import anthropic
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent

from support.client import CAT, FLAG, LAMP, force, user
from support.protocols import MESSAGES, events, post

TOOL = {"name": "set_lamp", "description": "Sets it.", "input_schema": FLAG}
CATS = {"logit_bias": force(CAT), "temperature": 0}


def sdk(client, key=None):
    return anthropic.Anthropic(base_url=client.url, api_key=key or client.key, max_retries=0).messages


def test_a_tool_round_trip(server):
    fields = {"model": "m", "max_tokens": 60, "tools": [TOOL], "system": [{"type": "text", "text": "Be brief."}]}
    with sdk(server).stream(
        messages=user("Light up."), tool_choice={"type": "tool", "name": "set_lamp"}, **fields
    ) as stream:
        first = stream.get_final_message()
    assert first.stop_reason == "tool_use" and first.content[0].input.keys() == {"ok"}
    result = {
        "type": "tool_result",
        "tool_use_id": first.content[0].id,
        "content": [{"type": "text", "text": "It is lit."}],
    }
    messages = [*user("Light up."), {"role": "assistant", "content": first.content}, *user([result])]
    second = sdk(server).create(messages=messages, stop_sequences=["t c"], extra_body=CATS, **fields)
    assert (second.content[0].text, second.stop_reason, second.stop_sequence) == (" ca", "stop_sequence", "t c")
    fields.pop("max_tokens")
    usage = second.usage
    assert usage.cache_read_input_tokens > 0
    assert (
        sdk(server).count_tokens(messages=messages, **fields).input_tokens
        == usage.input_tokens + usage.cache_read_input_tokens
    )


@pytest.mark.parametrize(
    ("fields", "kinds", "reason"),
    [
        (
            {"thinking": {"type": "enabled", "budget_tokens": 2}, "max_tokens": 8, **CATS},
            ["thinking", "text"],
            "max_tokens",
        ),
        (
            {"tools": [LAMP], "tool_choice": {"type": "any", "disable_parallel_tool_use": True}},
            ["tool_use"],
            "tool_use",
        ),
        ({"output_config": {"format": {"type": "json_schema", "schema": FLAG}}}, ["text"], "end_turn"),
    ],
)
def test_every_event_and_body_has_the_sdks_shape(thinker, fields, kinds, reason):
    response = post(thinker, MESSAGES, stream=True, **fields)
    stream = [pydantic.TypeAdapter(RawMessageStreamEvent).validate_python(event) for event in events(response)]
    assert [line[7:] for line in response.text.split("\n") if line.startswith("event: ")] == [
        event.type for event in stream
    ]
    whole = Message.model_validate(post(thinker, MESSAGES, **fields).json())
    assert ([block.type for block in whole.content], whole.stop_reason, stream[-2].delta.stop_reason) == (
        kinds,
        reason,
        reason,
    )


def test_a_last_assistant_message_is_continued(server):
    messages = [*user("What is the capital of France?"), {"role": "assistant", "content": "The capital of France is"}]
    assert post(server, MESSAGES, messages=messages, max_tokens=1).json()["content"][0]["text"] == " Paris"


def test_errors_have_anthropics_shape(server):
    with pytest.raises(anthropic.AuthenticationError) as refused:
        sdk(server, "wrong").create(model="m", max_tokens=1, messages=user("Hi"))
    with pytest.raises(anthropic.BadRequestError, match="image") as bad:
        sdk(server).create(model="m", max_tokens=1, messages=user([{"type": "image", "source": {}}]))
    assert refused.value.body["type"] == bad.value.body["type"] == "error"
    last = events(
        post(server, MESSAGES, stream=True, logits_processors=[{"name": "misbehave", "args": {"how": "nan"}}])
    )[-1]
    assert (last["type"], last["error"]["type"]) == ("error", "api_error")


def test_a_changing_billing_line_does_not_spoil_the_prefix(server):
    for number in range(2):
        system = [{"type": "text", "text": text} for text in (f"x-anthropic-billing-header: cch={number}", "Be kind.")]
        response = post(server, MESSAGES, system=system, max_tokens=1)
    assert (response.json()["usage"]["input_tokens"], response.headers["x-ignored-fields"]) == (1, "system[0]")
