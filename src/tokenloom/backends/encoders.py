"""Embedding and reranking models, run by sentence-transformers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenloom.backends.extras import require_extra
from tokenloom.errors import RequestError, SetupError


class Encoder:
    """Its texts are single ones for embedding, and pairs of a query and a document for reranking."""

    def __init__(self, name: str, reranks: bool) -> None:
        require_extra("embeddings", "an embedding or reranking model")
        import sentence_transformers

        self.name = name
        kind = sentence_transformers.CrossEncoder if reranks else sentence_transformers.SentenceTransformer
        try:
            self._model: Any = kind(name, trust_remote_code=False, model_kwargs={"use_safetensors": True})
        except Exception as error:  # the library has no narrower one
            cause = str(error).strip().partition("\n")[0][:300]
            raise SetupError(f"cannot load {name}: {cause}") from None
        self._longest: int = self._model.max_seq_length

    def count(self, texts: Sequence[Any], truncate: bool, param: str) -> int:
        """The tokens that these take. Nothing is cut unless that was asked for."""
        lengths = [len(ids) for ids in self._model.tokenizer(list(texts), verbose=False)["input_ids"]]
        if max(lengths) > self._longest and not truncate:
            message = (
                f"a text has {max(lengths)} tokens, and the limit is {self._longest}; send truncate: true to cut it"
            )
            raise RequestError(message, param, "context_length_exceeded")
        return sum(min(length, self._longest) for length in lengths)

    def embed(self, texts: Sequence[str]) -> NDArray[np.float32]:
        return np.asarray(self._model.encode(list(texts), show_progress_bar=False), np.float32)

    def score(self, pairs: Sequence[tuple[str, str]]) -> NDArray[np.float32]:
        return np.asarray(self._model.predict(list(pairs), show_progress_bar=False), np.float32)
