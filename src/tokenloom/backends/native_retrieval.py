"""Embedding models and rerankers on our own kernels."""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from tokenloom.backends.encoder import Encoder, EncoderInput, Kernels, Sliced
from tokenloom.backends.retrieval import Passage, RetrievalTraits
from tokenloom.backends.weight_cache import PackedFile
from tokenloom.models.retrieval import RetrievalModel
from tokenloom.text.encoder_tokenizer import EncoderTokenizer

Rows = NDArray[np.float32]

# Tokens. Rounding errors average out over a longer input's rows. For these, which are cheap, activations get more bits.
_SHORT_INPUT = 10


def _weighted_mean(rows: Rows, first: int) -> Rows:
    weights = np.arange(first + 1, len(rows) + 1, dtype=np.float32)[:, None]
    return np.asarray((rows[first:] * weights).sum(axis=0) / weights.sum())


# From an input's rows and the first that counts. Summing over rows adds them in order, on any processor.
_POOLING: dict[str, Callable[[Rows, int], Rows]] = {
    "cls": lambda rows, first: rows[first],
    "lasttoken": lambda rows, first: rows[-1],
    "max": lambda rows, first: rows[first:].max(axis=0),
    "mean": lambda rows, first: rows[first:].mean(axis=0),
    "mean_sqrt_len_tokens": lambda rows, first: rows[first:].sum(axis=0) / (len(rows) - first) ** 0.5,
    "weightedmean": _weighted_mean,
}


def normalized(vectors: Rows) -> Rows:
    """Each row at length 1."""
    lengths = np.sqrt(np.square(vectors, dtype=np.float64).sum(axis=1, keepdims=True))
    return np.asarray(vectors / lengths.clip(1e-12), np.float32)


class NativeRetrieval:
    """See `RetrievalBackend`. An input may be as long as the model and `free_bytes` of memory allow."""

    def __init__(
        self,
        model: RetrievalModel,
        tokenizer: EncoderTokenizer,
        kernels: Kernels,
        free_bytes: int,
        progress: Callable[[float], None],
        packed_file: PackedFile | None,
    ) -> None:
        self.tokenizer = tokenizer.library
        self._tokenizer = tokenizer
        self._positions = model.body.positions
        self._pipeline = pipeline = model.pipeline
        self._body = Encoder(model.body.graph, kernels, progress, packed_file)
        self._head = Encoder(model.head, kernels) if model.head else None
        width = self._head.width if self._head else self._body.width * len(pipeline.pooling)
        context = model.body.graph.context
        self.traits = RetrievalTraits(
            description=f"native backend, {self._body.description}, {kernels.instruction_set} kernels,"
            f" {kernels.cores.threads} threads",
            max_tokens=min(pipeline.max_tokens or context, context, free_bytes // self._body.row_bytes),
            min_tokens=tokenizer.num_special + 1,
            dimensions=min(width, pipeline.dimensions or width),
            prompts=pipeline.prompts,
            default_prompt=pipeline.default_prompt,
            mapped_bytes=self._body.mapped_bytes,
        )

    def prepare(self, texts: Sequence[str], query: str | None, prompt: str, cut_at: int | None) -> Iterator[Passage]:
        num_unpooled = self._tokenizer.count_leading(prompt) if prompt and not self._pipeline.pools_prompt else 0
        if query is None:
            texts = [prompt + text for text in texts]
        for tokenized in self._tokenizer.encode(texts, None if query is None else prompt + query, cut_at):
            length = len(tokenized.tokens)
            yield Passage(length, (tokenized, min(num_unpooled, length - 1)))

    def run(self, passages: Sequence[Passage]) -> Sliced[Rows]:
        pooled: dict[int, Rows] = {}
        for is_short in (True, False):
            if indices := [at for at, each in enumerate(passages) if (each.num_tokens <= _SHORT_INPUT) == is_short]:
                rows = yield from self._pool([passages[index] for index in indices], high_precision=is_short)
                pooled |= zip(indices, rows, strict=True)
        vectors = np.stack([pooled[index] for index in range(len(passages))])
        if self._head is not None:
            vectors = yield from self._head.run_on_rows(vectors)
        return (normalized(vectors) if self._pipeline.normalizes else vectors)[:, : self.traits.dimensions]

    def _pool(self, passages: list[Passage], high_precision: bool) -> Sliced[list[Rows]]:
        modes = self._pipeline.pooling
        tokenized, firsts = zip(*(passage.content for passage in passages), strict=True)
        inputs = [
            EncoderInput(tokens.tolist(), 1 if modes == ("lasttoken",) else len(tokens)) for tokens, _ in tokenized
        ]
        given = np.concatenate([self._positions(*each) for each in tokenized]) if self._positions else None
        rows = yield from self._body.run(inputs, given, high_precision)
        parts = np.split(rows, list(accumulate(each.wanted for each in inputs[:-1])))
        return [
            np.concatenate([_POOLING[mode](part, first) for mode in modes])
            for part, first in zip(parts, firsts, strict=True)
        ]
