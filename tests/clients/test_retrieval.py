"""Embeddings and reranking, against sentence-transformers."""

import numpy as np
import pytest

from support import models
from support.server import serving

pytestmark = pytest.mark.extras
EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = ["Bread needs yeast.", "Paris is the capital of France.", "naïve 🦊", *(f"Note {n}" for n in range(20))]


@pytest.fixture(scope="module")
def client():
    with serving(models.SMALL, "--embedding-model", EMBEDDER, "--rerank-model", RERANKER) as running:
        yield running


def test_embeddings(client):
    from sentence_transformers import SentenceTransformer

    expected, create = SentenceTransformer(EMBEDDER).encode(TEXTS), client.sdk().embeddings.create
    for form in ({}, {"encoding_format": "float"}):  # the SDK asks for base64 by default
        assert np.allclose(
            [item.embedding for item in create(model="e", input=TEXTS, **form).data], expected, atol=1e-5
        )
    short = create(model="e", input=TEXTS[0], dimensions=8).data[0].embedding
    assert np.allclose(short, expected[0, :8] / np.linalg.norm(expected[0, :8]), atol=1e-5)


def test_rerank(client):
    from sentence_transformers import CrossEncoder

    expected = CrossEncoder(RERANKER).predict([("Capital of France?", text) for text in TEXTS])
    results = client.http.post(
        "/v1/rerank", json={"query": "Capital of France?", "documents": TEXTS, "top_n": 3}
    ).json()["results"]
    assert results[0]["document"]["text"] == TEXTS[1]
    assert [result["relevance_score"] for result in results] == pytest.approx(sorted(expected)[:-4:-1], abs=1e-3)


def test_nothing_is_cut_or_misread_in_silence(client):
    bodies = [
        {"input": "word " * 999},
        {"input": [[1, 2]]},
        {"input": "a", "dimensions": 999},
        {"input": "word " * 999, "truncate": True},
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
