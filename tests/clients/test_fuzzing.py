"""Bodies made from the OpenAPI document, and bodies of any shape, never get a 5xx."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import models
from support.client import FLAG, LAMP, user
from support.server import serving
from support.slow import slow_except


@pytest.fixture(scope="module")
def quick(tmp_path_factory):
    """A tiny model with the real vocabulary and a short context, so that any valid request ends soon."""
    folder = tmp_path_factory.mktemp("tiny")
    models.save_tiny(folder, vocab_size=49152, num_hidden_layers=1, max_position_embeddings=400)
    with serving(folder, "--max-choices", 3, "--defaults", '{"max_tokens": 6}') as client:
        yield client


@pytest.mark.extras
def test_schemathesis(quick, tmp_path):
    command = [
        Path(sys.executable).with_name("schemathesis"),
        "run",
        f"{quick.url}/openapi.json",
        "--header",
        "x-api-key: secret",
    ]
    flags = [
        "--checks",
        "not_a_server_error",
        "--max-examples",
        "25",
        "--seed",
        "1",
        "--phases",
        "fuzzing",
        "--suppress-health-check",
        "all",
    ]
    result = subprocess.run([*command, *flags], cwd=tmp_path, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout[-4000:]


CALL = {"id": "a", "type": "function", "function": {"name": "set_lamp", "arguments": "{}"}}
SCHEMA = {
    "$defs": {"a": FLAG},
    "oneOf": [{"$ref": "#/$defs/a"}, {"type": "array", "items": [{"enum": [1]}], "minItems": 1}],
    "discriminator": {"propertyName": "ok"},
}
BODIES = {
    "/v1/chat/completions": {
        "messages": [
            *user([{"type": "text", "text": "a"}]),
            {"role": "assistant", "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "a", "content": "b"},
        ],
        "tools": [LAMP],
        "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [LAMP]}},
        "logit_bias": [[5, 1]],
        "stop": ["a", 5],
        "logprobs": True,
        "top_logprobs": 1,
        "seed": 1,
        "prediction": {"content": "a"},
    },
    "/v1/completions": {
        "prompt": ["a", [5]],
        "guided_json": SCHEMA,
        "echo": True,
        "best_of": 1,
        "dry_multiplier": 1,
        "top_k": 2,
        "mirostat": 1,
        "banned_strings": ["a"],
    },
    "/v1/responses": {
        "input": [
            *user("a"),
            {"type": "reasoning", "summary": [{"text": "a"}]},
            {"type": "function_call", "name": "f", "arguments": "{}"},
        ],
        "tools": [
            {"type": "namespace", "name": "n", "tools": [{"type": "function", "name": "f", "parameters": SCHEMA}]},
            {"type": "custom", "name": "c", "format": {"type": "grammar", "syntax": "regex", "definition": "a"}},
        ],
        "text": {"format": {"type": "json_schema", "schema": FLAG}},
        "reasoning": {"effort": "low"},
        "include": ["a"],
        "metadata": {"a": "b"},
    },
    "/v1/messages": {
        "messages": [
            *user("a"),
            {"role": "assistant", "content": [{"type": "tool_use", "name": "f", "input": {}}]},
            *user([{"type": "tool_result", "tool_use_id": "f", "content": "a"}]),
        ],
        "system": [{"text": "a"}],
        "tools": [{"name": "f", "input_schema": FLAG}],
        "tool_choice": {"type": "tool", "name": "f"},
        "thinking": {"type": "enabled", "budget_tokens": 1},
    },
}
ODD = st.sampled_from(
    [
        None,
        True,
        False,
        0,
        -1,
        2**70,
        1e308,
        0.5,
        "",
        "a",
        "#",
        "\0",
        [],
        [[]],
        [None],
        [{}],
        {},
        {"a": {}},
        {"type": []},
    ]
)


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@pytest.mark.parametrize("route", slow_except(BODIES, "/v1/chat/completions"))
@settings(max_examples=150)
@given(data=st.data())
def test_a_valid_body_with_odd_values_in_it(quick, route, data):
    body = json.loads(json.dumps(BODIES[route]))
    for _ in range(data.draw(st.integers(1, 2))):
        found = list(places(body))
        holder, key = found[data.draw(st.integers(0, len(found) - 1))]
        holder[key] = json.loads(json.dumps(data.draw(ODD)))
    response = quick.http.post(route, json=body)
    assert response.status_code < 500, body
