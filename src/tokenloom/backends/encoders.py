"""Embedding and reranking models, run by sentence-transformers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenloom.backends.extras import require_extra
from tokenloom.errors import RequestError, SetupError, first_line


class Encoder:
    """Its texts are single ones for embedding, and pairs of a query and a document for reranking.

    One thread at a time may use it.
    """

    def __init__(self, name: str, reranks: bool) -> None:
        require_extra("embeddings", "an embedding or reranking model")
        import sentence_transformers

        self.name = name
        kind = sentence_transformers.CrossEncoder if reranks else sentence_transformers.SentenceTransformer
        try:
            self._model: Any = kind(
                name, trust_remote_code=False, model_kwargs={"use_safetensors": True, "disable_mmap": True}
            )
        except Exception as error:  # the library has no narrower one
            cause = first_line(error, 300)
            raise SetupError(f"cannot load {name}: {cause}") from None
        self._reranks = reranks
        self.max_tokens: int = self._model.max_seq_length
        self.min_tokens: int = self._model.tokenizer.num_special_tokens_to_add(pair=reranks) + 1

    def count(self, texts: Sequence[Any], cut_at: int | None, param: str) -> int:
        """The tokens that these take. Nothing is cut unless that was asked for."""
        lengths = [len(ids) for ids in self._model.tokenizer(list(texts), verbose=False)["input_ids"]]
        if cut_at is None and max(lengths) > self.max_tokens:
            message = (
                f"a text has {max(lengths)} tokens, and the limit is {self.max_tokens}; send truncate: true to cut it"
            )
            raise RequestError(message, param, "context_length_exceeded")
        return sum(min(length, cut_at or length) for length in lengths)

    def run(self, texts: Sequence[Any], cut_at: int | None) -> NDArray[np.float32]:
        """A vector for each text, or a score for each pair."""
        import torch

        torch.set_num_threads(1)  # for this thread; the other cores are for generation
        self._model.max_seq_length = cut_at or self.max_tokens
        compute = self._model.predict if self._reranks else self._model.encode
        return np.asarray(compute(list(texts), show_progress_bar=False), np.float32)
