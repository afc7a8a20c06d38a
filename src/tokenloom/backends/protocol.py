"""What the engine needs from a backend. It knows a backend by nothing else."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from tokenloom.errors import EngineError, SetupError


class Span(NamedTuple):
    """Consecutive tokens of one sequence. They replace whatever its pages held from `start` on."""

    tokens: list[int]
    start: int
    pages: list[int]  # of the whole sequence, in order
    wanted: int  # how many rows at the end need logits
    lora_id: int = 0  # 0 for none


class DeviceSampling(NamedTuple):
    """Temperature, top_k, top_p and min_p in that order, then a draw at this fraction of the mass."""

    temperature: float
    top_k: int
    top_p: float
    min_p: float
    fraction: float


@dataclass(frozen=True)
class Capacity:
    """What the operator asked for, and what the memory allows. None leaves it to the model."""

    context: int | None = None
    sequences: int = 32
    cache_tokens: int | None = None
    cache_bytes: int | None = None  # of the machine's own memory
    num_models: int = 1  # that draw on those bytes, this one included

    def pages(self, context: int, page_tokens: int) -> int:
        """The pages that are wanted, whether or not they fit."""
        return -(-(self.cache_tokens or context * max(self.sequences, 8)) // page_tokens)

    def fitting(self, pages: int, page_bytes: int, reserved: bool = False) -> int:
        """How many of these pages fit. It raises if not even one does.

        A cache that is `reserved` at the start can never lend its memory to another model, so it gets only its share.
        """
        if self.cache_bytes is None:
            return pages
        room = self.cache_bytes // self.num_models if reserved else self.cache_bytes
        if room < page_bytes:
            raise SetupError("the model's weights leave no memory for its KV cache")
        return min(pages, room // page_bytes)


@dataclass(frozen=True)
class Traits:
    """All that differs between backends. One that stores each sequence whole declares pages as long as its context."""

    description: str  # for the log
    numerics: str  # all about the backend that decides the bits of its logits
    vocab_size: int
    context: int
    page_tokens: int
    pages: int
    invariant: bool  # a row's logits are the same bits, whatever else is in the step or the cache
    page_bytes: int = 0  # the machine's memory that a page takes from its first use until `discard_page`
    reserved_bytes: int = 0  # the machine's memory that the cache has taken at the start
    min_step_rows: int = 16  # a step's fixed cost would eat up most of a shorter one
    supports_rollback: bool = True  # a recurrent model cannot cut a sequence back, so nothing is reused or drafted
    samples_on_device: bool = False  # its outputs can `sample`, which spares copying their logits

    def check(self, span: Span) -> None:
        """Raises unless the backend can take this span, so that a bad one fails its own request and no other."""
        end = span.start + len(span.tokens)
        if not span.tokens or min(span.tokens) < 0 or max(span.tokens) >= self.vocab_size:
            raise EngineError(f"a token is outside the vocabulary of {self.vocab_size} tokens")
        if end > min(self.context, len(span.pages) * self.page_tokens) or not 0 <= span.wanted <= len(span.tokens):
            raise EngineError("a sequence has outgrown its context or its pages")


class StepOutput(ABC):
    """A step's result, valid until the next `forward`. Its rows are the spans' wanted rows, in order."""

    @abstractmethod
    def logits(self, start: int, stop: int, allowed: NDArray[np.uint32] | None = None) -> NDArray[np.float32]:
        """Some rows, which the caller may change, valid until the next call.

        Tokens whose bit in `allowed` is clear may get any finite value or minus infinity.
        """

    def sample(self, start: int, settings: Sequence[DeviceSampling]) -> list[int]:
        """A token for each row from `start` on. It is called only if the traits have `samples_on_device`."""
        raise NotImplementedError


class Backend(Protocol):
    """Tokens in, logits out, over a paged KV cache. Once it is made, only its engine's thread calls it.

    An error from any method leaves the cache in doubt, and so fails the whole model.
    """

    traits: Traits

    def forward(self, spans: Sequence[Span]) -> StepOutput:
        """Computes the spans, and stores their keys and values.

        Each span has passed `Traits.check`, and its pages hold its sequence's earlier positions. Spans may read the
        same page, but no other span touches a page that one writes. Without `supports_rollback`, a span starts at 0 or
        where its sequence's last one ended.
        """

    def copy_page(self, source: int, target: int) -> None:
        """Makes the target hold what the source holds."""

    def discard_page(self, page: int) -> None:
        """Gives a page's memory back to the system, if it can. What it held is never read again."""

    def close(self) -> None:
        """Frees the weights and the cache at once. Nothing is called after it."""
