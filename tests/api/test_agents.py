"""What agents and front ends send in a long job, against the real server."""

import anthropic
import openai
import pytest
from openai.types.responses import ResponseItemList

from support.client import CAT, CHAT, FLAG, LAMP, NO_EOS, TEXT, force, record, user
from support.protocols import MESSAGES, RESPONSES, post

ONE_CALL = {"tool_choice": "required", "parallel_tool_calls": False}
FLAT_LAMP = {"type": "function", "name": "set_lamp", "parameters": FLAG}
IMAGES = {
    CHAT: {"type": "image_url", "image_url": {"url": "data:,"}},
    RESPONSES: {"type": "input_image", "image_url": "data:,"},
    MESSAGES: {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}},
}


def ask(server, route, items, **fields):
    return post(server, route, **{"input" if route == RESPONSES else "messages": items}, max_tokens=1, **fields)


def prompt_of(server, messages, **fields):
    return server.http.post("/apply-template", json={"messages": messages, **fields}).json()["prompt"]


@pytest.mark.parametrize("route", IMAGES)
def test_an_image_is_refused_in_the_question_and_passed_over_in_the_history(server, route):
    picture = user([IMAGES[route]])
    result = {
        CHAT: {"role": "tool", "tool_call_id": "c", "content": [IMAGES[route]]},
        RESPONSES: {"type": "function_call_output", "output": [IMAGES[route]]},
        MESSAGES: user([{"type": "tool_result", "tool_use_id": "c", "content": [IMAGES[route]]}])[0],
    }[route]
    assert ask(server, route, picture).status_code == 400
    for history in (
        [*picture, {"role": "assistant", "content": "Hm."}, *user("Forget it.")],
        [*user("Look."), result],
        [*user("Look."), result, *picture],
    ):
        response = ask(server, route, history)
        assert response.status_code == 200 and response.headers["x-ignored-fields"].endswith("[0]")


def test_the_model_is_told_of_an_image_that_it_cannot_see(server):
    assert "image that was here cannot be seen" in prompt_of(server, [*user([IMAGES[CHAT]]), *user("Well?")])


def test_thinking_parts_are_reasoning_and_not_text(server):
    parts = [{"type": "thinking", "thinking": [{"type": "text", "text": "SECRET"}]}, {"type": "text", "text": "Hello."}]
    prompt = prompt_of(server, [*user("Hi"), {"role": "assistant", "content": parts}, *user("Go on.")])
    assert "Hello." in prompt and "SECRET" not in prompt


def test_anthropics_blocks_of_text_are_read(server):
    def count(*blocks):
        return server.http.post(MESSAGES + "/count_tokens", json={"messages": user(list(blocks))}).json()[
            "input_tokens"
        ]

    words = [{"type": "text", "text": "word " * 50}]
    assert count({"type": "search_result", "source": "s", "title": "t", "content": words}) > count(*words)
    assert count({"type": "document", "source": {"type": "content", "content": words}}) == count(*words)


def test_a_tool_that_a_block_adds_can_be_called(server):
    tool = {"type": "tool_definition", "definition": {"name": "set_lamp", "input_schema": FLAG}}
    messages = [*user("Hi"), {"role": "system", "content": [{"type": "tool_addition", "tool": tool}]}]
    answer = post(server, MESSAGES, messages=messages, tool_choice={"type": "any"}, max_tokens=30).json()
    assert answer["content"][0]["name"] == "set_lamp"


def test_items_by_reference_equal_the_items_and_are_private(thinker):
    sdk = thinker.sdk().responses
    extra = {"logit_bias": force(CAT), "thinking_token_budget": 2, "think": True}
    first = sdk.create(model="m", input="Hi", max_output_tokens=12, extra_body=extra)
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    counts = [
        sdk.input_tokens.count(input=[*user("Hi"), *items, *user("More")]) for items in (references, first.output, [])
    ]
    assert len(references) == 2 and counts[0] == counts[1] != counts[2]
    sdk.delete(first.id)
    with pytest.raises(openai.NotFoundError, match="item"):
        sdk.create(model="m", input=references)


def test_tools_that_come_as_an_item_last_through_a_chain(server):
    items = [{"type": "additional_tools", "role": "developer", "tools": [FLAT_LAMP]}, *user("Lamp on.")]
    first = post(server, RESPONSES, input=items, max_tokens=40, **ONE_CALL).json()
    result = [{"type": "function_call_output", "output": "Done."}]
    second = post(server, RESPONSES, input=result, previous_response_id=first["id"], max_tokens=40, **ONE_CALL).json()
    assert [each["output"][0]["name"] for each in (first, second)] == ["set_lamp"] * 2


def test_input_tokens_and_input_items(server):
    sdk = server.sdk().responses
    call = {"type": "function_call", "call_id": "c", "name": "set_lamp", "arguments": '{"ok": true}'}
    items = [*user("One"), call, {"type": "function_call_output", "call_id": "c", "output": "Two"}]
    fields = {"model": "m", "input": items, "instructions": "Be brief.", "tools": [FLAT_LAMP]}
    made = sdk.create(max_output_tokens=1, **fields)
    assert sdk.input_tokens.count(**fields).input_tokens == made.usage.input_tokens
    ResponseItemList.model_validate(server.http.get(f"{RESPONSES}/{made.id}/input_items").json())
    question, asked, answered = sdk.input_items.list(made.id, order="asc", limit=2)
    assert (question.content[0].text, asked.arguments, answered.output) == ("One", call["arguments"], "Two")


def test_a_whole_call_is_completed_though_the_cap_comes_after_it(server):
    fields = {"tools": [FLAT_LAMP], **ONE_CALL}
    whole = post(server, RESPONSES, max_tokens=60, **fields).json()
    cut = post(server, RESPONSES, max_tokens=whole["usage"]["output_tokens"] - 1, **fields).json()
    assert (cut["status"], cut["output"][0]["status"]) == ("incomplete", "completed")


@pytest.mark.parametrize("stream", [False, True])
def test_a_custom_tool_in_chat(server, stream):
    shape = {"type": "grammar", "grammar": {"syntax": "regex", "definition": "ls -[al]"}}
    tools = [LAMP, {"type": "custom", "custom": {"name": "shell", "format": shape}}]
    chunks = server.chunks(
        CHAT, tools=tools, tool_choice={"type": "custom", "custom": {"name": "shell"}}, stream=stream
    )
    messages = [part.get("message") or part["delta"] for chunk in chunks for part in chunk["choices"]]
    pieces = [call for message in messages for call in message.get("tool_calls", ())]
    text = "".join(piece["custom"]["input"] for piece in pieces)
    assert (pieces[0]["type"], pieces[0]["custom"]["name"]) == ("custom", "shell") and text in ("ls -a", "ls -l")
    call = {"id": "c", "type": "custom", "custom": {"name": "shell", "input": text}}
    assert text in prompt_of(server, [*user("Hi"), {"role": "assistant", "tool_calls": [call]}])


def test_odd_tools_among_many_are_dropped_or_loosened_and_named(server):
    def loose(name, parameters):
        return {"type": "function", "function": {"name": name, "parameters": parameters}}

    broken = {
        "type": "custom",
        "custom": {"name": "b", "format": {"type": "grammar", "syntax": "lark", "definition": "("}},
    }
    odd = [loose('a"', {}), LAMP, {"type": "web_search"}, loose("c", 3), loose("d", record(x=False)), broken]
    response = server.post(CHAT, tools=[LAMP, *odd], max_tokens=1)
    named = response.headers["x-ignored-fields"].split(",")
    assert response.status_code == 200 and [name[:8] for name in named] == [f"tools[{n}]" for n in range(1, 7)]
    assert server.refused(CHAT, tools=odd[:1])["param"] == "tools[0].function.name"


def test_odd_entries_among_the_tools_of_responses(server):
    tools = ["a name", {"type": "namespace", "tools": 3}, {"type": "namespace", "name": "home", "tools": [FLAT_LAMP]}]
    allowed = [{"type": "web_search"}, {"type": "function", "name": "set_lamp", "namespace": "home"}]
    choice = {"type": "allowed_tools", "mode": "required", "tools": allowed}
    response = post(server, RESPONSES, tools=tools, tool_choice=choice, max_tokens=30)
    assert response.json()["output"][0]["namespace"] == "home"
    assert response.headers["x-ignored-fields"] == "tools[0],tools[1],tool_choice.tools[0]"


def test_no_call_is_even_spelled_when_none_may_be_made(thinker):
    spelled = thinker.http.post("/tokenize", json={"content": "<tool_call>"}).json()["tokens"]
    fields = {
        "logits_processors": [{"name": "Counter", "args": {"cycle": spelled, "runner_up": CAT}}],
        "max_tokens": 12,
    }
    assert "<tool_call>" in thinker.one(CHAT, **fields).text
    assert "<tool_call>" not in thinker.one(CHAT, tools=[LAMP], tool_choice="none", **fields).text


def test_the_lists_of_models_suit_anthropic_and_tabby(server):
    sdk = anthropic.Anthropic(base_url=server.url, api_key=server.key, _strict_response_validation=True)
    assert [model.display_name for model in sdk.models.list()] == [server.model]
    assert server.http.get("/v1/model").json()["id"] == server.http.get("/v1/model/list").json()["data"][0]["id"]


@pytest.mark.parametrize("penalty", [{"repetition_penalty": 2}, {"dry_multiplier": 5}])
def test_a_range_of_zero_under_every_name_means_everything(server, penalty):
    fields = {"prompt": "red, blue, red, blue, red, blue,", "max_tokens": 8, "logit_bias": NO_EOS}
    windows = {"repeat_last_n": 0, "dry_penalty_last_n": 0}
    plain, penalized = (server.one(TEXT, **fields, **more).text for more in ({}, penalty))
    assert server.one(TEXT, **fields, **penalty, **windows, rep_pen_range=0).text == penalized != plain
    assert server.one(TEXT, **fields, **penalty, **windows).text == plain
