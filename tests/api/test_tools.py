"""Tool calls, on a model whose template knows nothing of tools, against the real server."""

from support.client import (
    CHAT,
    LAMP,
    PING,
    named,
    record,
    same,
    strict_json,
    tool,
    user,
    valid,
)


def test_tools_reach_the_prompt(server):
    assert server.prompt_tokens(user("Hi"), tools=[LAMP]) > server.prompt_tokens(user("Hi"))


def test_a_named_tool_is_called(server):
    for choice in server.both(CHAT, tools=[PING, LAMP], tool_choice=named("set_lamp"), max_tokens=150):
        same([call["name"] for call in choice.calls.values()], ["set_lamp"])
        assert choice.calls[0]["id"]
        valid(choice.calls[0]["arguments"], LAMP["function"]["parameters"])


def test_required_gives_exactly_one_call_when_not_parallel(server):
    for choice in server.both(CHAT, tools=[PING], tool_choice="required", parallel_tool_calls=False, max_tokens=150):
        same(([strict_json(call["arguments"]) for call in choice.calls.values()], choice.finish), ([{}], "tool_calls"))


def test_none_gives_no_call(server):
    choice = server.one(CHAT, messages=user("Call set_lamp now."), tools=[LAMP], tool_choice="none")
    same(choice.calls, {})


def test_tool_calls_carry_logprobs(server):
    fields = {"tools": [LAMP], "tool_choice": named("set_lamp"), "logprobs": True, "top_logprobs": 2, "max_tokens": 150}
    for choice in server.both(CHAT, **fields):
        assert choice.calls, "no call was made"
        assert choice.calls[0]["arguments"] in "".join(entry["token"] for entry in choice.entries)


def test_each_tool_keeps_its_own_definitions(server):
    def mover(name, word):
        return tool(name, {**record(d={"$ref": "#/$defs/D"}), "$defs": {"D": {"enum": [word]}}})

    tools = [mover("rise", "up"), mover("sink", "down")]
    for seed in range(3):
        fields = {"tool_choice": "required", "parallel_tool_calls": False, "temperature": 2, "seed": seed}
        call = server.one(CHAT, tools=tools, max_tokens=150, **fields).calls[0]
        same(strict_json(call["arguments"]), {"d": {"rise": "up", "sink": "down"}[call["name"]]})


def test_calls_and_results_in_the_history_reach_the_prompt(server):
    def history(arguments, result):
        call = {"id": "c1", "type": "function", "function": {"name": "note", "arguments": arguments}}
        turn = {"role": "assistant", "content": None, "tool_calls": [call]}
        messages = [*user("Check."), turn, {"role": "tool", "tool_call_id": "c1", "content": result}]
        return server.prompt_tokens(messages, tools=[tool("note", record(text={"type": "string"}))])

    short = history('{"text": "a"}', "up")
    assert history('{"text": "a b c d e"}', "up") > short, "the arguments were dropped"
    assert history('{"text": "a"}', "up and running well") > short, "the result was dropped"


def test_a_cut_call_ends_with_length(server):
    for cap in (1, 3, 6):
        choice = server.one(CHAT, tools=[LAMP], tool_choice="required", max_tokens=cap, stream=True)
        same(choice.finish, "length")


def test_the_sdk_assembles_a_streamed_call(server):
    with server.sdk().chat.completions.stream(
        **server.body(CHAT, max_tokens=150), tools=[LAMP], tool_choice=named("set_lamp")
    ) as stream:
        (call,) = stream.get_final_completion().choices[0].message.tool_calls
    assert isinstance(call.function.parsed_arguments["on"], bool)


def test_the_older_fields_get_the_older_answer(server):
    fields = {"functions": [LAMP["function"]], "function_call": {"name": "set_lamp"}}
    (choice,) = server.post(CHAT, **fields).json()["choices"]
    assert (choice["finish_reason"], choice["message"]["function_call"]["name"]) == ("function_call", "set_lamp")


def test_a_loose_tools_unenforced_keywords_are_named(server):
    loose = {
        "type": "function",
        "function": {"name": "f", "parameters": record(a={"type": "array", "uniqueItems": True})},
    }
    response = server.post(CHAT, tools=[loose], max_tokens=1)
    assert response.headers["x-ignored-fields"] == "tools[0].function.parameters#/properties/a/uniqueItems"
