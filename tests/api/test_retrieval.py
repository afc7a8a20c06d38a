"""Embeddings and reranking on real models: served, and in a program."""

import subprocess
import sys

import numpy as np
import pytest

from support import models
from support.client import CHAT, together
from support.server import serving
from support.tiny import App
from support.waiting import eventually
from tokenloom import LLM, _kernels
from tokenloom.errors import RequestError, SetupError

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = ["Bread needs yeast.", "Paris is the capital of France.", "naïve 🦊", ""]
TEXTS += [models.PROSE[start : start + start // 3] for start in range(100, 2400, 230)]


@pytest.fixture(scope="module")
def client():
    with serving(EMBEDDER, "--rerank-model", RERANKER) as running:
        yield running


def encoded_by_transformers(model, loader, *texts):
    import torch
    import transformers

    inputs = transformers.AutoTokenizer.from_pretrained(models.locate(model))(*texts, padding=True, return_tensors="pt")
    with torch.no_grad():
        return models.reference(model, loader)(**inputs)[0].numpy(), inputs["attention_mask"].numpy()


def test_embeddings(client):
    rows, mask = encoded_by_transformers(EMBEDDER, "AutoModel", TEXTS)
    expected = (rows * mask[..., None]).sum(axis=1)
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    create = client.sdk().embeddings.create
    for form in ({}, {"encoding_format": "float"}):  # the SDK asks for base64 by default
        answer = create(model="e", input=TEXTS, **form)
        got = np.array([item.embedding for item in answer.data])
        assert (got * expected).sum(axis=1).min() > 0.999 and answer.usage.prompt_tokens == mask.sum()
    short = create(model="e", input=TEXTS[0], dimensions=8).data[0].embedding
    assert np.allclose(short, got[0, :8] / np.linalg.norm(got[0, :8]), atol=1e-6)
    with LLM(EMBEDDER, quantization="none") as llm:
        assert np.abs(llm.embed(TEXTS) - expected).max() < 2e-4


def test_rerank(client):
    query = "Capital of France?"
    expected = encoded_by_transformers(RERANKER, "AutoModelForSequenceClassification", [query] * 3, TEXTS[:3])[0][:, 0]
    results = client.http.post("/v1/rerank", json={"query": query, "documents": TEXTS[:3], "top_n": 2}).json()[
        "results"
    ]
    assert results[0]["document"]["text"] == TEXTS[1]
    assert [result["relevance_score"] for result in results] == pytest.approx(sorted(expected)[:0:-1], abs=0.1)


def test_a_vector_has_the_same_bits_alone_and_in_a_batch_and_on_any_kernels(client):
    def embed(texts):
        return [item["embedding"] for item in client.http.post("/v1/embeddings", json={"input": texts}).json()["data"]]

    alone = [embed([text])[0] for text in TEXTS]
    forwards, backwards = together(lambda: embed(TEXTS), lambda: embed(TEXTS[::-1]))
    assert forwards == backwards[::-1] == alone
    for kernels in _kernels.instruction_sets():
        with LLM(EMBEDDER, kernels=kernels, threads=1) as llm:
            assert llm.embed(TEXTS[:5]).tolist() == alone[:5] and llm.embed(TEXTS[0]).tolist() == alone[0]


def test_an_error_names_the_input_that_is_too_long(client):
    error = client.http.post("/v1/embeddings", json={"input": ["a", "b", "word " * 999]}).json()["error"]
    assert (error["param"], error["code"]) == ("input[2]", "context_length_exceeded") and "256" in error["message"]
    error = client.http.post("/v1/rerank", json={"query": "a", "documents": ["b", "word " * 999]}).json()["error"]
    assert error["param"] == "documents[1]"
    error = client.http.post("/v1/rerank", json={"query": "word " * 999, "documents": ["b"]}).json()["error"]
    assert error["param"] == "query"
    assert client.http.post("/v1/embeddings", json={"input": ["a", None]}).json()["error"]["param"] == "input[1]"


def test_its_tokens_can_be_counted_and_its_requests_are_logged(client):
    counted = client.http.post("/tokenize", json={"prompt": "Bread needs yeast.", "return_token_strs": True}).json()
    assert (
        counted["token_strs"] == ["[CLS]", "bread", "needs", "yeast", ".", "[SEP]"] and counted["max_model_len"] == 256
    )
    assert client.http.post("/tokenize", json={"model": RERANKER, "prompt": "a"}).json()["max_model_len"] == 512
    assert client.http.post("/detokenize", json={"tokens": counted["tokens"][1:3]}).json()["prompt"] == "bread needs"
    request_id = client.http.post("/v1/embeddings", json={"input": "Bread needs yeast."}).headers["x-request-id"]
    eventually(lambda: f"id={request_id} route=/v1/embeddings status=200 prompt_tokens=6" in client.log.read_text())


@pytest.mark.anyio
async def test_listed_models_are_known_by_their_files_and_never_stand_in_for_each_other(instant):
    folder = models.locate(EMBEDDER)
    with App({"chat": instant, "first": folder, "second": folder, "ranks": models.locate(RERANKER)}) as app:
        assert (await app.ask("/v1/embeddings", {"input": "a"})).json()["model"] == "first"
        assert (await app.ask("/v1/rerank", {"query": "a", "documents": ["b"]})).json()["model"] == "ranks"
        wrong = await app.ask("/v1/embeddings", {"input": "a", "model": "secnod"})
        assert wrong.status == 404 and wrong.json()["error"]["message"].endswith("first, second")
        assert (await app.ask("/v1/embeddings", {"input": "a", "model": "chat"})).status == 400
        assert (await app.states())["second"] == "listed"
    with App({"first": folder, "elsewhere": instant / "missing"}) as app:
        assert (await app.ask("/v1/embeddings", {"input": "a", "model": "other"})).status == 404


def test_each_model_is_listed_and_does_only_its_own_task(client):
    assert [card["id"] for card in client.http.get("/v1/models").json()["data"]] == [EMBEDDER, RERANKER]
    response = client.post(CHAT)
    assert response.status_code == 400 and "/v1/embeddings" in response.text
    with LLM(RERANKER) as llm, pytest.raises(RequestError, match="not loaded to embed"):
        llm.embed("a")
    with pytest.raises(SetupError, match="takes a cross-encoder"):
        LLM(EMBEDDER, task="rerank")


def test_neither_needs_torch():
    script = f"""
import sys
from tokenloom import LLM
LLM({EMBEDDER!r}).embed("a"), LLM({RERANKER!r}).rerank("a", ["b"])
assert not {{"torch", "transformers", "sentence_transformers"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_nothing_is_cut_or_misread_in_silence(client):
    bodies = [
        {"input": "word " * 999},
        {"input": [[1, 2]]},
        {"input": "a", "dimensions": 999},
        {"input": "word " * 99999, "truncate": True},
    ]
    assert [client.http.post("/v1/embeddings", json=body).status_code for body in bodies] == [400, 400, 400, 200]


def test_truncate_prompt_tokens_is_a_number_of_tokens(client):
    def embed(text, **fields):
        return client.http.post("/v1/embeddings", json={"input": text, **fields}).json()

    cut = embed("one two three four five six", truncate_prompt_tokens=5)  # two of them are special tokens
    assert cut["usage"]["prompt_tokens"] == 5 and cut["data"] == embed("one two three")["data"]
    assert embed("one two three four five six")["usage"]["prompt_tokens"] == 8
    pair = {"query": "one", "documents": ["two " * 50], "truncate_prompt_tokens": 8}
    short = {"query": "one", "documents": ["two " * 4]}
    cut, whole = (client.http.post("/v1/rerank", json=body).json() for body in (pair, short))
    assert cut["results"][0]["relevance_score"] == whole["results"][0]["relevance_score"]
