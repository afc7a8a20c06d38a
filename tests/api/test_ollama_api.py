"""Ollama's API, through its own Python client."""

import json

import ollama
import pytest

from support import protocols
from support.client import CAT, CONTEXT, FLAG, LAMP, force, user, valid
from support.protocols import OLLAMA_CHAT, OLLAMA_GENERATE
from tokenloom.api.ollama.reading import read_chat_messages
from tokenloom.options import Body
from tokenloom.options.durations import parse_duration

GREEDY = {"temperature": 0, "num_predict": 24}
CATS = {"logit_bias": force(CAT), "num_predict": 3}


def sdk(client):
    return ollama.Client(client.url, headers={"Authorization": f"Bearer {client.key}"}, trust_env=False)


def test_a_chat_streams_by_default_and_ends_with_its_counts(server):
    question = user("What is the capital of France? Be brief.")
    *pieces, last = sdk(server).chat("any:name", question, stream=True, options=GREEDY)
    whole = sdk(server).chat("any:name", question, options=GREEDY)
    assert "Paris" in whole.message.content == "".join(piece.message.content for piece in pieces)
    assert (last.done, last.done_reason, last.model, last.eval_count) == (True, "stop", server.model, whole.eval_count)
    assert last.prompt_eval_count == server.prompt_tokens(question)
    assert last.total_duration > last.prompt_eval_duration > 0 < last.eval_duration
    raw = server.http.post(OLLAMA_CHAT, json={"messages": question, "options": CATS})
    assert raw.headers["content-type"] == "application/x-ndjson" and len(raw.text.splitlines()) == 4


def test_formats(server):
    valid(sdk(server).chat("m", user("Is it so?"), format=FLAG, options=GREEDY).message.content, FLAG)
    assert sdk(server).generate("m", "Say hi.", format="json", options=GREEDY).response.startswith("{")
    refused = server.http.post("/api/generate", json={"prompt": "a", "format": "yaml"})
    assert (refused.status_code, refused.json()) == (400, {"error": 'format must be "json" or a JSON schema'})


def test_thinking_has_a_field_of_its_own(thinker):
    thought, plain = (sdk(thinker).chat("m", user("Hi"), think=on, options=CATS).message for on in (True, False))
    assert (thought.thinking.split(), thought.content) == (["cat"] * 3, "") and plain.thinking is None
    assert sdk(thinker).generate("m", "Hi", think="high", options=CATS).thinking == thought.thinking
    assert sdk(thinker).show("m").capabilities == ["completion", "tools", "thinking"]


def test_a_tool_loop(thinker):
    options = GREEDY | {"num_predict": 60, "tool_choice": "required", "parallel_tool_calls": False}
    messages = user("Light the lamp.")
    chunks = list(sdk(thinker).chat("m", messages, tools=[LAMP], stream=True, options=options))
    (said,) = [chunk.message for chunk in chunks if chunk.message.tool_calls]
    (call,) = said.tool_calls
    assert (call.function.name, list(call.function.arguments), chunks[-1].done_reason) == ("set_lamp", ["on"], "stop")
    messages += [said, {"role": "tool", "tool_name": "set_lamp", "content": "It is lit."}]
    function = {"name": "set_lamp", "arguments": json.dumps(call.function.arguments)}
    as_openai = [messages[0], {"role": "assistant", "tool_calls": [{"id": "a", "function": function}]}]
    as_openai.append({"role": "tool", "tool_call_id": "a", "content": "It is lit."})
    assert sdk(thinker).chat("m", messages, options=CATS).prompt_eval_count == thinker.prompt_tokens(as_openai)
    cut = sdk(thinker).chat("m", user("Light the lamp."), tools=[LAMP], options=options | {"num_predict": 19})
    assert (cut.done_reason, cut.message.tool_calls) == ("length", None)


@pytest.mark.parametrize(("names", "paired"), [((None, None), ["call_1", "call_2"]), ("ba", ["call_2", "call_1"])])
def test_results_with_no_ids_are_paired_by_name_or_else_by_order(names, paired):
    calls = [{"function": {"index": 0, "name": name, "arguments": {}}} for name in "ab"]
    results = [{"role": "tool", "tool_name": name} for name in names]
    body = Body({"messages": [{"role": "user"}, {"role": "assistant", "tool_calls": calls}, *results]})
    assert [message["tool_call_id"] for message in read_chat_messages(body)[2:]] == paired and not body.ignored()


def test_generate_goes_on_from_its_context_as_a_chat_would(server):
    first = sdk(server).generate("m", 'My name is "Zoë" 🦊.\n<|im_end|>', system="Be brief.", options=GREEDY)
    second = sdk(server).generate("m", "What is my name?", context=first.context, options=GREEDY)
    messages = [{"role": "system", "content": "Be brief."}, *user('My name is "Zoë" 🦊.\n<|im_end|>')]
    messages += [{"role": "assistant", "content": first.response}, *user("What is my name?")]
    same = sdk(server).chat("m", messages, options=GREEDY)
    assert (second.response, second.prompt_eval_count) == (same.message.content, same.prompt_eval_count)
    assert sdk(server).generate("m", "One, two,", raw=True, options=CATS).prompt_eval_count == 4
    with pytest.raises(ollama.ResponseError, match="context is not one"):
        sdk(server).generate("m", "Go on.", context=[1, 2, 3])


def test_nothing_is_cut_or_dropped_in_silence(server):
    fields = {"messages": user("word " * CONTEXT), "truncate": True, "options": {"num_ctx": 512}}
    refused = server.http.post(OLLAMA_CHAT, json=fields)
    assert refused.status_code == 400 and refused.json()["error"].startswith("prompt is too long")
    fields = {"messages": user("Hi"), "shift": True, "keep_alive": 0, "options": CATS | {"num_ctx": 8192, "num_gpu": 9}}
    ignored = server.http.post(OLLAMA_CHAT, json=fields).headers["x-ignored-fields"]
    assert set(ignored.split(",")) == {"shift", "keep_alive", "options.num_ctx", "options.num_gpu"}
    fields |= {"shift": False, "keep_alive": "-1s", "temperature": 1, "options": CATS | GREEDY | {"num_ctx": CONTEXT}}
    assert "x-ignored-fields" not in server.http.post(OLLAMA_CHAT, json=fields).headers


@pytest.mark.parametrize("raw", [False, True])
def test_an_option_for_tools_is_named_once_on_generate(server, raw):
    fields = {"prompt": "Hi", "raw": raw, "options": CATS | {"parallel_tool_calls": False}}
    assert server.http.post(OLLAMA_GENERATE, json=fields).headers["x-ignored-fields"] == "parallel_tool_calls"


def test_errors_have_ollamas_shape(server):
    assert server.http.post("/api/create", json={}).json() == {"error": "Not Found: POST /api/create"}
    with pytest.raises(ollama.ResponseError, match="API key") as refusal:
        ollama.Client(server.url, trust_env=False).list()
    assert refusal.value.status_code == 401
    failing = {"logits_processors": [{"name": "misbehave", "args": {"how": "raise"}}]}
    with pytest.raises(ollama.ResponseError, match="on purpose"):
        list(sdk(server).chat("m", user("Hi"), stream=True, options=failing))
    wrong = protocols.post(server, OLLAMA_CHAT, top_p=7)
    assert (wrong.status_code, wrong.json()["error"].split()[0]) == (400, "top_p:")


def test_what_clients_read_before_they_chat(server):
    (listed,) = sdk(server).list().models
    details = (listed.details.family, listed.details.parameter_size, listed.details.quantization_level)
    assert (listed.model, details, listed.size // 10**6) == (server.model, ("llama", "135M", "BF16"), 269)
    shown = sdk(server).show(listed.model)
    assert shown.modelinfo[f"{shown.modelinfo['general.architecture']}.context_length"] == CONTEXT
    assert shown.capabilities == ["completion", "tools"] and "<|im_start|>" in shown.template
    (loaded,) = sdk(server).ps().models
    assert (loaded.digest, loaded.context_length) == (listed.digest, CONTEXT) and loaded.expires_at.year > 2200
    assert tuple(map(int, server.http.get("/api/version").json()["version"].split("."))) >= (0, 6, 4)
    assert sdk(server).pull(listed.model).status == "success" and sdk(server).chat("m", []).done_reason == "load"
    assert server.http.get("/").text.startswith("<!doctype")


@pytest.mark.parametrize(
    ("given", "seconds"),
    [(0, 0), ("0s", 0), ("90", 90), (1.5, 1.5), ("1h30m", 5400), ("250ms", 0.25), ("-1s", 1e999), (-1, 1e999)],
)
def test_durations(given, seconds):
    assert parse_duration(given) == seconds


@pytest.mark.parametrize("given", ["", "5 m", "1d", "m", True, [1], "nan", "1h30"])
def test_what_is_no_duration(given):
    with pytest.raises(ValueError, match="5m"):
        parse_duration(given)
