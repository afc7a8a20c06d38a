"""The other generating routes, read into the same shape as chat and completions."""

import json

from support.client import CHAT, Choice, strict_json, user

RESPONSES, MESSAGES, LLAMA = "/v1/responses", "/v1/messages", "/completion"
OLLAMA_CHAT, OLLAMA_GENERATE = "/api/chat", "/api/generate"
_BESIDE_OPTIONS = ("model", "stream", "messages", "prompt", "tools", "logprobs", "top_logprobs", "return_progress")
_BESIDE_OPTIONS += ("timings_per_token",)


def post(client, route, **fields):
    """Takes tools and formats as chat completions spell them."""
    functions = [tool["function"] for tool in fields.get("tools", ()) if "function" in tool]
    if route == RESPONSES and functions:
        fields["tools"] = [{"type": "function", **function} for function in functions]
    if route == MESSAGES and functions:
        fields["tools"] = [{"name": function["name"], "input_schema": function["parameters"]} for function in functions]
    if route == MESSAGES and fields.get("tool_choice") == "required":
        fields["tool_choice"] = {"type": "any"}
    if route in (OLLAMA_CHAT, OLLAMA_GENERATE):
        body = {"stream": False} | client.body(CHAT if route == OLLAMA_CHAT else route, **fields)
        options = {name: body.pop(name) for name in list(body) if name not in _BESIDE_OPTIONS}
        return client.http.post(route, json=body | {"options": options})
    prompt = {RESPONSES: {"input": "Name a colour."}, MESSAGES: {"messages": user("Name a colour.")}}
    return client.post(route, **{"prompt": ..., **prompt[route], **fields} if route in prompt else fields)


def events(response):
    assert response.status_code == 200, response.text
    if response.headers["content-type"] == "application/x-ndjson":
        return [strict_json(line) for line in response.text.splitlines()]
    return [strict_json(line[5:]) for line in response.text.split("\n") if line.startswith("data: {")]


def choices(client, route, **fields):
    response = post(client, route, **fields)
    assert response.status_code == 200, response.text
    return {RESPONSES: _responses, MESSAGES: _messages, LLAMA: _llama}.get(route, _ollama)(
        events(response) if fields.get("stream") else response.json()
    )


def _usage(prompt, cached, completion):
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "prompt_tokens_details": {"cached_tokens": cached},
    }


def _responses(answer):
    whole, choice = answer[-1]["response"] if isinstance(answer, list) else answer, Choice()
    for item in whole["output"]:
        part = item.get("content", [item])[0]
        text = part.get("text", part.get("arguments"))
        if isinstance(answer, list):
            assert text == "".join(event.get("delta", "") for event in answer if event.get("item_id") == item["id"])
        choice.entries += part.get("logprobs", item.get("logprobs", []))
        if item["type"] == "function_call":
            choice.calls[len(choice.calls)] = {"name": item["name"], "arguments": text}
        else:
            setattr(choice, "text" if item["type"] == "message" else "reasoning", text)
    usage, choice.finish = whole["usage"], whole["status"]
    choice.usage = _usage(usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"], usage["output_tokens"])
    return [choice]


def _messages(answer):
    if isinstance(answer, list):
        blocks = [event["content_block"] | {"partial_json": ""} for event in answer if "content_block" in event]
        for event in (event for event in answer if event["type"] == "content_block_delta"):
            (field,) = event["delta"].keys() - {"type"}
            blocks[event["index"]][field] += event["delta"][field]
        for block in (block for block in blocks if block["partial_json"].endswith("}")):
            block["input"] = json.loads(block["partial_json"])
        answer = {"content": blocks, **answer[-2]["delta"], "usage": answer[-2]["usage"]}
    choice, usage = Choice(finish=answer["stop_reason"]), answer["usage"]
    for block in answer["content"]:
        choice.text += block.get("text", "")
        choice.reasoning += block.get("thinking", "")
        if block["type"] == "tool_use":
            choice.calls[len(choice.calls)] = {"name": block["name"], "arguments": block["input"]}
    cached = usage["cache_read_input_tokens"]
    choice.usage = _usage(usage["input_tokens"] + cached, cached, usage["output_tokens"])
    return [choice]


def _ollama(answer):
    choice, chunks = Choice(), answer if isinstance(answer, list) else [answer]
    assert [chunk["done"] for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    for chunk in chunks:
        said = chunk.get("message", chunk)
        choice.text += said["content" if "message" in chunk else "response"]
        choice.reasoning += said.get("thinking", "")
        choice.entries += chunk.get("logprobs", [])
        choice.calls |= {call["function"]["index"]: call["function"] for call in said.get("tool_calls", ())}
    last = chunks[-1]
    choice.finish = last["done_reason"]
    choice.usage = _usage(last["prompt_eval_count"], last["timings"]["cache_n"], last["eval_count"])
    return [choice]


def _llama(answer):
    merged = {}
    for part in answer if isinstance(answer, list) else [answer]:
        choice = merged.setdefault(part["index"], Choice())
        choice.text += part["content"]
        choice.entries += part.get("completion_probabilities", [])
        if part["stop"]:
            choice.finish, choice.usage = (
                part["stop_type"],
                _usage(part["tokens_evaluated"], part["tokens_cached"], part["tokens_predicted"]),
            )
    return [merged[index] for index in sorted(merged)]
