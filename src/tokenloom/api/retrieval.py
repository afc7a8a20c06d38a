"""/v1/embeddings and /v1/rerank."""

import asyncio
import base64
import secrets
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenloom.api.errors import HttpError
from tokenloom.api.settings import ServerSettings
from tokenloom.api.wire import Json
from tokenloom.backends.encoders import Encoder
from tokenloom.errors import RequestError
from tokenloom.options import Body

_MOST_TEXTS, _LONGEST_TEXT, _AT_ONCE = 2048, 1 << 18, 16


class Retrieval:
    """The models run on one thread of their own, a few texts at a time, so that requests take turns."""

    def __init__(self, settings: ServerSettings) -> None:
        self._embedder = Encoder(settings.embedding_model, False) if settings.embedding_model else None
        self._reranker = Encoder(settings.rerank_model, True) if settings.rerank_model else None
        self.names = [encoder.name for encoder in (self._embedder, self._reranker) if encoder]
        self._thread = ThreadPoolExecutor(1, "tokenloom-encoder", _one_core if self.names else None)

    async def embeddings(self, body: Body) -> Json:
        encoder, value = _loaded(self._embedder, "--embedding-model"), body.take("input")
        body.accept(("model", "user"))
        if isinstance(value, list) and isinstance(value[0], int | list):
            message = "input must be text, not token ids (in LangChain, set check_embedding_ctx_length=False)"
            raise RequestError(message, "input")
        dimensions, form = body.optional("dimensions", int), body.optional("encoding_format", str) or "float"
        if form not in ("float", "base64"):
            raise RequestError("encoding_format must be float or base64", "encoding_format")
        vectors, tokens = await self._run(
            encoder, encoder.embed, _texts([value] if isinstance(value, str) else value, "input"), body, "input"
        )
        if dimensions is not None:
            if not 1 <= dimensions <= vectors.shape[1]:
                raise RequestError(f"dimensions must be from 1 to {vectors.shape[1]}", "dimensions")
            vectors = vectors[:, :dimensions] / np.linalg.norm(vectors[:, :dimensions], axis=1, keepdims=True).clip(
                1e-12
            )
        encoded = [
            row.tolist() if form == "float" else base64.b64encode(row.astype("<f4").tobytes()).decode()
            for row in vectors
        ]
        data = [{"object": "embedding", "index": index, "embedding": item} for index, item in enumerate(encoded)]
        return {
            "object": "list",
            "model": encoder.name,
            "data": data,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }

    async def rerank(self, body: Body) -> Json:
        encoder, (query,) = _loaded(self._reranker, "--rerank-model"), _texts([body.required("query", str)], "query")
        body.accept(("model", "user"))
        documents = _texts(
            [item.get("text") if isinstance(item, dict) else item for item in body.required("documents", list)],
            "documents",
        )
        most, echoes = body.optional("top_n", int), body.optional("return_documents", bool) is not False
        if most is not None and most < 0:
            raise RequestError("top_n cannot be negative", "top_n")
        scores, tokens = await self._run(
            encoder, encoder.score, [(query, text) for text in documents], body, "documents"
        )
        results = [
            {"index": index, "relevance_score": float(scores[index])}
            | ({"document": {"text": documents[index]}} if echoes else {})
            for index in np.argsort(-scores, kind="stable")[: most or None].tolist()
        ]
        return {
            "id": f"rerank-{secrets.token_hex(12)}",
            "model": encoder.name,
            "results": results,
            "usage": {"total_tokens": tokens},
        }

    async def _run(
        self,
        encoder: Encoder,
        work: Callable[[Sequence[Any]], NDArray[np.float32]],
        texts: Sequence[Any],
        body: Body,
        param: str,
    ) -> tuple[NDArray[np.float32], int]:
        run = asyncio.get_running_loop().run_in_executor
        truncate = bool(body.take("truncate")) | bool(body.take("truncate_prompt_tokens"))
        parts = [texts[start : start + _AT_ONCE] for start in range(0, len(texts), _AT_ONCE)]
        tokens = sum([await run(self._thread, encoder.count, part, truncate, param) for part in parts])
        return np.concatenate([await run(self._thread, work, part) for part in parts]), tokens


def _one_core() -> None:
    import torch

    torch.set_num_threads(1)  # the rest are for generation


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
