"""/v1/responses, against the SDK and its types."""

import json

import httpx
import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from support.client import CAT, FLAG, force, valid
from support.protocols import RESPONSES, events, post
from tokenloom.api.errors import HttpError
from tokenloom.api.responses.store import ResponseStore, Turn

LAMP = {"type": "function", "name": "set_lamp", "parameters": FLAG}
CODE = {
    "type": "custom",
    "name": "code",
    "format": {"type": "grammar", "syntax": "lark", "definition": 'start: "x = \\"" /[a-c]{2}/ "\\"}}\\n"'},
}
ONE_CALL = {"tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 80}
THINK = {"reasoning": {"effort": "high"}, "thinking_token_budget": 2, "logit_bias": force(CAT), "max_tokens": 8}
CASES = {
    "cut": (
        {"max_tokens": 3, "include": ["message.output_text.logprobs"], "top_logprobs": 2},
        ["message"],
        "incomplete",
    ),
    "format": ({"text": {"format": {"type": "json_schema", "name": "f", "schema": FLAG}}}, ["message"], "completed"),
    "reasoning": (THINK, ["reasoning", "message"], "incomplete"),
    "function": ({"tools": [LAMP], **ONE_CALL}, ["function_call"], "completed"),
    "grammar": ({"tools": [CODE], **ONE_CALL}, ["custom_tool_call"], "completed"),
    "free text": (
        {"tools": [{"type": "custom", "name": "say"}], **ONE_CALL, "max_tokens": 36},
        ["custom_tool_call"],
        None,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_every_event_and_body_has_the_sdks_shape(thinker, case):
    fields, kinds, status = CASES[case]
    stream = events(post(thinker, RESPONSES, stream=True, **fields))
    for event in stream:
        pydantic.TypeAdapter(ResponseStreamEvent).validate_python(event)
    assert [event["sequence_number"] for event in stream] == list(range(len(stream)))
    whole = Response.model_validate(post(thinker, RESPONSES, **fields).json())
    assert [item.type for item in whole.output] == kinds and status in (None, whole.status)
    assert (stream[0]["type"], stream[-1]["type"]) == ("response.created", f"response.{whole.status}")


def test_a_custom_tools_input_follows_its_grammar(server):
    (call,) = post(
        server, RESPONSES, tools=[LAMP, CODE], tool_choice={"type": "custom", "name": "code"}, max_tokens=80
    ).json()["output"]
    assert call["input"].startswith('x = "') and call["input"][7:] == '"}}\n'


def test_a_namespace_is_flattened_and_hosted_tools_are_named(server):
    tools = [{"type": "web_search"}, {"type": "namespace", "name": "home", "description": "", "tools": [LAMP]}]
    response = post(server, RESPONSES, tools=tools, **ONE_CALL)
    (call,) = response.json()["output"]
    assert (call["namespace"], call["name"], response.headers["x-ignored-fields"]) == ("home", "set_lamp", "tools[0]")
    assert valid(call["arguments"], FLAG).keys() == {"ok"}


def test_a_chain_equals_the_replayed_history_and_is_private(server):
    sdk, fields = server.sdk().responses, {"model": "m", "temperature": 0, "max_output_tokens": 60, "tools": [LAMP]}
    first = sdk.create(
        input="Light up.", instructions="Gone later.", tool_choice={"type": "function", "name": "set_lamp"}, **fields
    )
    result = {"type": "function_call_output", "call_id": first.output[0].call_id, "output": "done"}
    fields["max_output_tokens"] = 5
    chained = sdk.create(input=[result], previous_response_id=first.id, **fields)
    replayed = sdk.create(
        input=[{"role": "user", "content": "Light up."}, *first.output, result], store=False, **fields
    )
    assert (chained.output_text, chained.usage.input_tokens) == (replayed.output_text, replayed.usage.input_tokens)
    assert sdk.retrieve(first.id) == first
    assert (
        httpx.get(f"{server.url}{RESPONSES}/{first.id}", headers={"x-api-key": "other"}, trust_env=False).status_code
        == 404
    )
    sdk.delete(first.id)
    for gone in (first.id, replayed.id):
        with pytest.raises(openai.NotFoundError, match="unknown"):
            sdk.create(input="Hi", previous_response_id=gone, model="m")


def test_the_sdks_helpers(server):
    class Lamp(pydantic.BaseModel):
        on: bool

    fields = {"model": "m", "input": "Is it on?", "temperature": 0, "text_format": Lamp}
    with server.sdk().responses.stream(**fields) as stream:
        streamed = stream.get_final_response().output_parsed
    assert isinstance(streamed, Lamp) and streamed == server.sdk().responses.parse(**fields).output_parsed


def test_a_failure_in_mid_stream_is_response_failed(server):
    last = events(
        post(server, RESPONSES, stream=True, logits_processors=[{"name": "misbehave", "args": {"how": "nan"}}])
    )[-1]
    assert pydantic.TypeAdapter(ResponseStreamEvent).validate_python(last).response.error.code == "server_error"


def put(store, key, name, previous=None, text="x" * 20):
    earlier = store.get(key, previous).turn if previous else None
    messages = json.dumps([{"role": "user", "content": text}]).encode()
    store.put(key, {"id": name}, Turn(earlier, len(earlier.conversation()) if earlier else 0, messages))


def test_the_store_is_bounded_in_bytes_and_age():
    small, brief = ResponseStore(150, 1000), ResponseStore(1000, -1)
    for name in "abc":
        for store in (small, brief):
            put(store, "key", name)
    assert json.loads(small.get("key", "c").response)["id"] == "c"
    for store, name in ((small, "a"), (brief, "c")):
        with pytest.raises(HttpError):
            store.get("key", name)


def test_a_chain_is_stored_once_and_survives_the_loss_of_its_start():
    store = ResponseStore(120_000, 1000)
    for turn in range(100):
        put(store, "key", f"r{turn}", turn and f"r{turn - 1}", f"{turn:1000}")
    store.get("key", "r0", delete=True)
    assert [int(message["content"]) for message in store.get("key", "r99").turn.conversation()] == list(range(100))


def test_a_key_that_fills_the_store_loses_only_its_own():
    store = ResponseStore(1000, 1000)
    put(store, "modest", "mine")
    for number in range(100):
        put(store, "greedy", f"r{number}")
    assert store.get("modest", "mine") and store.get("greedy", "r99")
