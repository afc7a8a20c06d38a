"""/v1/embeddings and /v1/rerank."""

import base64
import secrets
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenloom.api import schemas
from tokenloom.api.bodies import Json
from tokenloom.api.errors import HttpError
from tokenloom.api.service import Call
from tokenloom.api.wire import Endpoint, WireProtocol
from tokenloom.backends.encoders import Encoder
from tokenloom.errors import RequestError
from tokenloom.options import Body

_MOST_TEXTS = 2048
_LONGEST_TEXT = 1 << 18


async def _embeddings(call: Call) -> Json:
    body = await call.read_body()
    encoder = _loaded(call.service.retrieval.embedder, "--embedding-model")
    body.accept(("model", "user"))
    value = body.take("input")
    if isinstance(value, list) and isinstance(value[0], int | list):
        message = "input must be text, not token ids (in LangChain, set check_embedding_ctx_length=False)"
        raise RequestError(message, "input")
    texts = _texts([value] if isinstance(value, str) else value, "input")
    dimensions = body.optional("dimensions", int)
    form = body.optional("encoding_format", str) or "float"
    if form not in ("float", "base64"):
        raise RequestError("encoding_format must be float or base64", "encoding_format")
    cut_at = _cut_at(body, encoder)
    call.report_ignored(call.check_unread(body))
    vectors, tokens = await call.service.retrieval.run(encoder, texts, cut_at, "input")
    return {
        "object": "list",
        "model": encoder.name,
        "data": await call.in_writer_thread(_embedding_items, vectors, dimensions, form),
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }


def _embedding_items(vectors: NDArray[np.float32], dimensions: int | None, form: str) -> list[Json]:
    if dimensions is not None:
        if not 1 <= dimensions <= vectors.shape[1]:
            raise RequestError(f"dimensions must be from 1 to {vectors.shape[1]}", "dimensions")
        vectors = vectors[:, :dimensions]
        vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
    items = []
    for index, row in enumerate(vectors):
        embedding = row.tolist() if form == "float" else base64.b64encode(row.astype("<f4").tobytes()).decode()
        items.append({"object": "embedding", "index": index, "embedding": embedding})
    return items


async def _rerank(call: Call) -> Json:
    body = await call.read_body()
    encoder = _loaded(call.service.retrieval.reranker, "--rerank-model")
    body.accept(("model", "user"))
    (query,) = _texts([body.required("query", str)], "query")
    given = body.required("documents", list)
    documents = _texts([item.get("text") if isinstance(item, dict) else item for item in given], "documents")
    top_n = body.optional("top_n", int)
    if top_n is not None and top_n < 0:
        raise RequestError("top_n cannot be negative", "top_n")
    returns_documents = body.optional("return_documents", bool) is not False
    cut_at = _cut_at(body, encoder)
    call.report_ignored(call.check_unread(body))
    pairs = [(query, text) for text in documents]
    scores, tokens = await call.service.retrieval.run(encoder, pairs, cut_at, "documents")
    results = []
    for index in np.argsort(-scores, kind="stable")[: top_n or None].tolist():
        result = {"index": index, "relevance_score": float(scores[index])}
        if returns_documents:
            result["document"] = {"text": documents[index]}
        results.append(result)
    return {
        "id": f"rerank-{secrets.token_hex(12)}",
        "model": encoder.name,
        "results": results,
        "usage": {"total_tokens": tokens},
    }


def _cut_at(body: Body, encoder: Encoder) -> int | None:
    """The tokens that each text may be cut to, special ones included. None if nothing may be cut."""
    truncates = body.take("truncate")
    count = body.optional("truncate_prompt_tokens", int)  # vLLM's; -1 is the model's own limit
    if count is True or count == -1:
        return encoder.max_tokens
    if not count:
        return encoder.max_tokens if truncates else None
    if count < encoder.min_tokens:
        message = f"truncate_prompt_tokens must be -1, or at least {encoder.min_tokens}"
        raise RequestError(message, "truncate_prompt_tokens")
    return min(count, encoder.max_tokens)


def _loaded(encoder: Encoder | None, flag: str) -> Encoder:
    if encoder is None:
        raise HttpError(400, f"this server has no such model; start it with {flag}", "model", "model_not_found")
    return encoder


def _texts(value: Any, param: str) -> list[str]:
    if not isinstance(value, list) or not all(isinstance(text, str) for text in value):
        raise RequestError(f"{param} is required: a string or a list of them", param)
    if len(value) > _MOST_TEXTS or max(map(len, value)) > _LONGEST_TEXT:
        raise RequestError(f"{param} may have {_MOST_TEXTS} texts of {_LONGEST_TEXT} characters each", param)
    return value


_TRUNCATION = {"truncate": schemas.BOOLEAN, "truncate_prompt_tokens": schemas.INTEGER}
_EMBEDDING_FIELDS: Json = {
    "input": schemas.either(schemas.STRING, schemas.list_of(schemas.STRING)),
    "dimensions": schemas.INTEGER,
    "encoding_format": {"enum": ["float", "base64"]},
}
_RERANK_FIELDS: Json = {
    "query": schemas.STRING,
    "documents": schemas.list_of(schemas.either(schemas.STRING, schemas.OBJECT)),
    "top_n": schemas.INTEGER,
    "return_documents": schemas.BOOLEAN,
}
PROTOCOL = WireProtocol(
    name="Retrieval",
    endpoints=(
        Endpoint(
            paths=("/v1/embeddings",),
            summary="OpenAI's embeddings",
            request_schema=schemas.request_body(_EMBEDDING_FIELDS | _TRUNCATION, "input"),
            handler=_embeddings,
        ),
        Endpoint(
            paths=("/v1/rerank", "/rerank"),
            summary="Orders documents by their relevance to a query",
            request_schema=schemas.request_body(_RERANK_FIELDS | _TRUNCATION, "query", "documents"),
            handler=_rerank,
        ),
    ),
)
