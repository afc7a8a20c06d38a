"""Tokenizing, infill, CORS and the OpenAPI document."""

import httpx
import pytest
import tokenizers

from support import models
from support.client import CAT, CHAT, DOG, TEXT, user
from support.server import serving


@pytest.mark.parametrize(
    ("there", "back", "asked", "answered"),
    [
        ("/tokenize", "/detokenize", "prompt", "prompt"),
        ("/tokenize", "/detokenize", "content", "content"),
        ("/v1/token/encode", "/v1/token/decode", "text", "text"),
        ("/extras/tokenize", "/extras/detokenize", "input", "text"),
    ],
)
def test_tokens_there_and_back(server, there, back, asked, answered):
    tokens = server.http.post(there, json={asked: " cat dog<|im_end|>"}).json()["tokens"]
    assert (
        tokens == [CAT, DOG, 2]
        and server.http.post(back, json={"tokens": tokens}).json()[answered] == " cat dog<|im_end|>"
    )
    assert server.http.post(back, json={"tokens": [10**9]}).status_code == 400


def test_the_template_and_the_facts(server):
    messages = user("a <|im_end|>")
    assert (
        server.http.post("/apply-template", json={"messages": messages})
        .json()["prompt"]
        .endswith("a <|im_end|><|im_end|>\n<|im_start|>assistant\n")
    )
    assert server.http.post("/tokenize", json={"messages": messages}).json()["count"] == server.prompt_tokens(messages)
    assert server.http.get("/tokenizer_info").json()["eos_token"] == "<|im_end|>"
    assert server.http.get("/props").json()["default_generation_settings"]["n_ctx"] == 2048


def test_llama_cpps_mixed_prompt_and_uncapped_answer(server):
    answer = server.post("/completion", prompt=[CAT, " dog dog", CAT], max_tokens=-1, stop=[" "]).json()
    assert (answer["tokens_evaluated"], answer["stop_type"]) == (4, "word")


def test_infill_needs_the_tokens_for_it(server, tmp_path):
    assert server.refused(TEXT, suffix="x")["param"] == "suffix"
    models.save_tiny(tmp_path, vocab_size=49155)
    base = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    base.add_special_tokens(["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"])
    base.save(str(tmp_path / "tokenizer.json"))
    with serving(tmp_path) as client:
        expected = client.one(TEXT, prompt=[49152, CAT, 49153, DOG, 49154], max_tokens=6).text
        assert (
            client.one(TEXT, prompt=" cat", suffix=" dog", max_tokens=6).text
            == expected
            != client.one(TEXT, prompt=" cat", max_tokens=6).text
        )
        assert (
            client.post("/infill", prompt=..., input_prefix=" cat", input_suffix=" dog", max_tokens=6).json()["content"]
            == expected
        )


def test_cors_and_foreign_pages(tmp_path):
    models.save_tiny(tmp_path)
    friend, body = {"Origin": "http://friend.test"}, {"prompt": [5], "max_tokens": 1}
    with serving(tmp_path, "--cors-origins", friend["Origin"]) as client:
        preflight = httpx.options(
            client.url + CHAT,
            headers=friend
            | {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"},
            trust_env=False,
        )
        assert (preflight.status_code, preflight.headers["access-control-allow-origin"]) == (200, friend["Origin"])
    with serving(tmp_path, "--cors-origins", friend["Origin"], "--allowed-hosts", "proxy.test", key=None) as client:
        cases = [
            {},
            friend,
            {"Origin": client.url},
            {"Host": "proxy.test"},
            {"Origin": "http://other.test"},
            {"Origin": "null"},
            {"Host": "rebound.test"},
        ]
        assert [client.http.post(TEXT, json=body, headers=headers).status_code for headers in cases] == [200] * 4 + [
            403
        ] * 3


def test_the_openapi_document_lists_real_routes_that_need_the_key(server):
    document = server.http.get("/openapi.json").json()
    assert document["components"]["schemas"]["Options"]["properties"]["top_p"]["maximum"] == 1
    with httpx.Client(base_url=server.url, trust_env=False) as anonymous:
        for path, method in ((path, method) for path, methods in document["paths"].items() for method in methods):
            assert anonymous.request(method, path).status_code == (200 if path.endswith("/health") else 401)
            assert "Not Found" not in server.http.request(method, path).text
