"""What an engine needs from a backend that embeds or reranks."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import tokenizers
from numpy.typing import NDArray

from tokenloom.backends.encoder import Sliced


class Passage(NamedTuple):
    """A text, or a query and a document, ready for the backend that made it."""

    num_tokens: int
    content: Any


@dataclass(frozen=True)
class RetrievalTraits:
    """All that differs between these backends."""

    description: str  # for the log
    max_tokens: int
    min_tokens: int  # that an input can be cut to
    dimensions: int  # 1 for a reranker
    prompts: Mapping[str, str]  # texts that go before an input, by name
    default_prompt: str
    mapped_bytes: int = 0


class RetrievalBackend(Protocol):
    """Texts in, and a vector or a score for each out."""

    traits: RetrievalTraits
    tokenizer: tokenizers.Tokenizer  # for the routes that count tokens; any thread may use it

    def prepare(self, texts: Sequence[str], query: str | None, prompt: str, cut_at: int | None) -> Iterator[Passage]:
        """Any thread may call it. Without `cut_at`, a passage may be too long to run."""

    def run(self, passages: Sequence[Passage]) -> Sliced[NDArray[np.float32]]:
        """A row for each. Only its engine's thread calls it."""
