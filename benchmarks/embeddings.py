"""Races an embedding model or a reranker against sentence-transformers, on passages of mixed length.

It needs `tokenloom[embeddings]`. Each round counts that library's best batch size.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from pydoc_data.topics import topics

import numpy as np
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer

from tokenloom import LLM

QUERY = "How does Python look up an attribute of a class?"
BATCH_SIZES = (4, 8, 32)


def passages(count: int) -> list[str]:
    """From 3 to 200 words of Python's own manual."""
    words = " ".join(topics.values()).split()
    rng = np.random.default_rng(0)
    places = zip(rng.integers(0, len(words) - 200, count), rng.integers(3, 201, count), strict=True)
    return [" ".join(words[start : start + length]) for start, length in places]


def seconds_of(work: Callable[[], object]) -> float:
    time.sleep(0.3)  # the other side's threads spin for a while after their work
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def agreement(got: np.ndarray, expected: np.ndarray) -> str:
    if got.ndim == 2:
        cosines = (got * expected).sum(axis=1) / np.linalg.norm(got, axis=1) / np.linalg.norm(expected, axis=1)
        return f"lowest cosine {cosines.min():.5f}"
    ours, theirs = np.argsort(-got), np.argsort(-expected)
    same = next((rank for rank, (a, b) in enumerate(zip(ours, theirs, strict=True)) if a != b), len(ours))
    return f"scores within {np.abs(got - expected).max():.3f}, the first {same} in the same order"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rerank", action="store_true")
    parser.add_argument("--passages", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--bf16", action="store_true", help="race it in bfloat16 too, if the processor has that")
    given = parser.parse_args()
    texts = passages(given.passages)
    llm = LLM(given.model)
    ours = (
        partial(llm.rerank, QUERY, texts, truncate=True) if given.rerank else partial(llm.embed, texts, truncate=True)
    )
    peers = {}
    for dtype in (torch.float32, torch.bfloat16) if given.bf16 else (torch.float32,):
        model = (CrossEncoder if given.rerank else SentenceTransformer)(given.model, model_kwargs={"dtype": dtype})
        pairs = [(QUERY, text) for text in texts]
        peers[dtype] = partial(model.predict, pairs) if given.rerank else partial(model.encode, texts)
    expected = peers[torch.float32]()
    own_seconds = []
    ratios: dict[torch.dtype, list[float]] = {dtype: [] for dtype in peers}
    print(f"Tokenloom: {agreement(ours(), expected)}")
    for _ in range(given.rounds):
        own_seconds.append(seconds_of(ours))
        for dtype, peer in peers.items():
            ratios[dtype].append(min(seconds_of(partial(peer, batch_size=n)) for n in BATCH_SIZES) / own_seconds[-1])
    print(f"{len(texts) / statistics.median(own_seconds):.1f} passages/s")
    for dtype, peer in peers.items():
        print(f"{statistics.median(ratios[dtype]):.2f} times {dtype}, which has {agreement(peer(), expected)}")


if __name__ == "__main__":
    main()
