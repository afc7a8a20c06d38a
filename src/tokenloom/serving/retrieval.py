"""The embedding and reranking models of a server."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenloom.backends.encoders import Encoder

_TEXTS_AT_ONCE = 16


class RetrievalModels:
    """They run on one thread of their own, a few texts at a time, so that requests take turns and can be cancelled."""

    def __init__(self, embedding_model: str | None, rerank_model: str | None) -> None:
        self.embedder = Encoder(embedding_model, reranks=False) if embedding_model else None
        self.reranker = Encoder(rerank_model, reranks=True) if rerank_model else None
        self.names = [encoder.name for encoder in (self.embedder, self.reranker) if encoder]
        self._thread = ThreadPoolExecutor(1, "tokenloom-encoder")

    async def run(
        self, encoder: Encoder, texts: Sequence[Any], cut_at: int | None, param: str
    ) -> tuple[NDArray[np.float32], int]:
        """The encoder's results, and the tokens that it read. Every text is checked before any is computed."""
        run = asyncio.get_running_loop().run_in_executor
        parts = [texts[start : start + _TEXTS_AT_ONCE] for start in range(0, len(texts), _TEXTS_AT_ONCE)]
        tokens = sum([await run(self._thread, encoder.count, part, cut_at, param) for part in parts])
        return np.concatenate([await run(self._thread, encoder.run, part, cut_at) for part in parts]), tokens
