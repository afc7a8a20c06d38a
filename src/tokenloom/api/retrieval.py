"""/v1/embeddings and /v1/rerank."""

import asyncio
import base64
import secrets
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenloom.api import schemas
from tokenloom.api.bodies import Json
from tokenloom.api.service import Call
from tokenloom.api.wire import Endpoint, WireProtocol
from tokenloom.errors import RequestError
from tokenloom.options import Body
from tokenloom.options.body import expect

_MOST_TEXTS = 2048


async def _embeddings(call: Call) -> Json | list[Json]:
    body = await call.read_body()
    if body.has("content") and not body.has("input"):
        return await _llama_embeddings(call, body)
    value = body.take("input")
    if isinstance(value, list) and isinstance(value[0], int | list):
        message = "input must be text, not token ids (in LangChain, set check_embedding_ctx_length=False)"
        raise RequestError(message, "input")
    texts = read_texts(value, "input")
    form = body.optional("encoding_format", str) or "float"
    if form not in ("float", "base64"):
        raise RequestError("encoding_format must be float or base64", "encoding_format")
    name, vectors, tokens = await retrieve(call, body, texts, None, "input")
    return {
        "object": "list",
        "model": name,
        "data": await call.in_writer_thread(_embedding_items, vectors, form),
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }


async def _llama_embeddings(call: Call, body: Body) -> list[Json]:
    """llama-server's own shape, in which each text has a list of vectors."""
    texts = read_texts(body.take("content"), "content")
    _, vectors, _ = await retrieve(call, body, texts, None, "content")
    return await call.in_writer_thread(
        lambda: [{"index": i, "embedding": [row]} for i, row in enumerate(vectors.tolist())]
    )


async def retrieve(
    call: Call, body: Body, texts: list[str], query: str | None, param: str
) -> tuple[str, NDArray[np.float32], int]:
    """The model's name, a row for each text, and the tokens that were read. With a query, it reranks."""
    body.accept(["user"])
    async with call.retriever(body, "embed" if query is None else "rerank") as model:
        options = model.read_options(body)
        call.report_unread(body)
        passages = await call.in_thread(model.prepare, texts, query, options, param)
        result = model.engine.submit(passages)
    rows = await asyncio.wrap_future(result)  # a hang-up cancels both
    num_tokens = sum(passage.num_tokens for passage in passages)
    call.metrics.see_retrieval(num_tokens)
    return model.name, options.shortened(rows), num_tokens


def _embedding_items(vectors: NDArray[np.float32], form: str) -> list[Json]:
    items = []
    for index, row in enumerate(vectors):
        embedding = row.tolist() if form == "float" else base64.b64encode(row.astype("<f4").tobytes()).decode()
        items.append({"object": "embedding", "index": index, "embedding": embedding})
    return items


async def _rerank(call: Call) -> Json:
    body = await call.read_body()
    query = body.required("query", str)
    given = body.required("documents", list)
    documents = read_texts([item.get("text") if isinstance(item, dict) else item for item in given], "documents")
    top_n = body.optional("top_n", int)
    if top_n is not None and top_n < 0:
        raise RequestError("top_n cannot be negative", "top_n")
    returns_documents = body.optional("return_documents", bool) is not False
    name, rows, tokens = await retrieve(call, body, documents, query, "documents")
    scores = rows[:, 0]
    results = []
    for index in np.argsort(-scores, kind="stable")[: top_n or None].tolist():
        result = {"index": index, "relevance_score": float(scores[index])}
        if returns_documents:
            result["document"] = {"text": documents[index]}
        results.append(result)
    return {
        "id": f"rerank-{secrets.token_hex(12)}",
        "model": name,
        "results": results,
        "usage": {"total_tokens": tokens},
    }


def read_texts(value: Any, param: str) -> list[str]:
    """From one string, or a list of them."""
    if isinstance(value, str):
        return [value]
    if not isinstance(value, list):
        raise RequestError(f"{param} is required: a string or a list of them", param)
    if len(value) > _MOST_TEXTS:
        raise RequestError(f"{param} has {len(value)} texts, and the limit is {_MOST_TEXTS}", param)
    return [expect(text, str, f"{param}[{index}]") for index, text in enumerate(value)]


_TRUNCATION = {"truncate": schemas.BOOLEAN, "truncate_prompt_tokens": schemas.INTEGER}
_EMBEDDING_FIELDS: Json = {
    "input": schemas.either(schemas.STRING, schemas.list_of(schemas.STRING)),
    "dimensions": schemas.INTEGER,
    "prompt_name": schemas.STRING,
    "input_type": schemas.STRING,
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
            paths=("/v1/embeddings", "/embeddings", "/embedding"),
            summary="OpenAI's embeddings",
            request_schema=schemas.request_body(_EMBEDDING_FIELDS | _TRUNCATION, "input"),
            handler=_embeddings,
            is_logged=True,
        ),
        Endpoint(
            paths=("/v1/rerank", "/rerank", "/v2/rerank", "/v1/reranking"),
            summary="Orders documents by their relevance to a query",
            request_schema=schemas.request_body(_RERANK_FIELDS | _TRUNCATION, "query", "documents"),
            handler=_rerank,
            is_logged=True,
        ),
    ),
)
