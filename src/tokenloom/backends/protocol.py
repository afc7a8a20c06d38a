"""What the engine needs from a backend. It knows a backend by nothing else."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from tokenloom.cache_layout import CacheLayout, PageKind
from tokenloom.errors import EngineError, SetupError

LOGIT_ROWS_AT_ONCE = 48  # so that they are still in the processor's cache when they are read

RopePosition = tuple[int, int, int]  # in time, down and across


class StateSpan(NamedTuple):
    """What a span does to its sequence's recurrent state.

    A state page holds the state before the row at `base`, and a log of the rows from there on. The span goes on from
    `start`, so the log's later rows are forgotten: that is how a draft is taken back. Afterwards the page holds the
    state at `next_base`, and the log has the rest, which is at most `max_rollback` rows. At base 0 the state is zero.
    """

    page: int
    base: int
    next_base: int
    saves: Sequence[tuple[int, int]] = ()  # ascending positions within those two, each with a page to get the state


class Span(NamedTuple):
    """Consecutive tokens of one sequence. They replace whatever its pages held from `start` on."""

    tokens: list[int]
    start: int
    pages: list[int]  # of the whole sequence, in order
    wanted: int  # how many rows at the end need logits
    lora_id: int = 0  # 0 for none
    window_pages: Sequence[int] = ()  # likewise, with -1 for those behind the window
    state: StateSpan | None = None
    # The rest are for a sequence with images, which only a backend with a vision tower gets.
    rope_positions: Sequence[RopePosition] = ()  # for each token, unless they are all its position
    blocks: Sequence[tuple[int, int]] = ()  # ranges of positions whose rows may see each other; none ends after it
    images: Sequence[tuple[int, NDArray[np.float32]]] = ()  # a position, and the embeddings from there on


class DeviceSampling(NamedTuple):
    """The biases, then temperature, top_k, top_p and min_p in that order, then the draw of kernels/sampling.h."""

    temperature: float
    top_k: int
    top_p: float
    min_p: float
    noise_key: int
    biased: NDArray[np.int64]  # a token may come twice
    biases: NDArray[np.float32]


@dataclass(frozen=True)
class Capacity:
    """What the operator asked for, and what the memory allows. None leaves it to the model."""

    context: int | None = None
    sequences: int = 32
    cache_tokens: int | None = None
    cache_bytes: int | None = None  # of the machine's own memory
    num_models: int = 1  # that draw on those bytes, this one included
    kv_types: tuple[str, str] = ("auto", "auto")  # of keys and of values, by llama.cpp's names
    max_block: int = 0  # as in CacheLayout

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
    """All that differs between backends."""

    description: str  # for the log
    numerics: str  # all about the backend that decides the bits of its logits
    vocab_size: int
    context: int
    cache: CacheLayout
    invariant: bool  # a row's logits are the same bits, whatever else is in the step or the cache
    reserved_bytes: int = 0  # the machine's memory that the cache has taken at the start
    mapped_bytes: int = 0  # of its weights, those that lie in the system's cache of a file
    min_step_rows: int = 16  # a step's fixed cost would eat up most of a shorter one
    supports_rollback: bool = True  # if a sequence cannot be cut back at all, nothing is reused or drafted
    samples_on_device: bool = False  # its outputs can `sample` all rows at once, with no logits passing through Python
    stores_pages: bool = False  # it is a `PagedBackend`
    has_mtp: bool = False  # it is an `MtpBackend`

    def check(self, span: Span) -> None:
        """Raises unless the backend can take this span, so that a bad one fails its own request and no other."""
        end = span.start + len(span.tokens)
        if not span.tokens or min(span.tokens) < 0 or max(span.tokens) >= self.vocab_size:
            raise EngineError(f"a token is outside the vocabulary of {self.vocab_size} tokens")
        pages = min(len(span.pages), len(span.window_pages)) if self.cache.window else len(span.pages)
        if end > min(self.context, pages * self.cache.page_tokens) or not 0 <= span.wanted <= len(span.tokens):
            raise EngineError("a sequence has outgrown its context or its pages")


class StepOutput(ABC):
    """A step's result, valid until the next `forward`. Its rows are the spans' wanted rows, in order."""

    @abstractmethod
    def logits(self, start: int, stop: int, allowed: NDArray[np.uint32] | None = None) -> NDArray[np.float32]:
        """Some rows, which the caller may change, valid until the next call.

        Tokens whose bit in `allowed` is clear may get any finite value or minus infinity.
        """

    def sample(self, start: int, settings: Sequence[DeviceSampling]) -> list[int]:
        """A token for each row from `start` on, or -1 if its logits are not finite.

        It is called only if the traits have `samples_on_device`, and never for a row that `logits` has given.
        """
        raise NotImplementedError

    def hidden_states(self) -> NDArray[np.float32]:
        """What the head reads: for every row of a `forward`, or for the wanted rows of a `forward_mtp`.

        They stay valid for good. It is called only if the traits have `has_mtp`.
        """
        raise NotImplementedError


class Backend(Protocol):
    """Tokens in, logits out, over a paged cache. Once it is made, only its engine's thread calls it.

    An error from any method leaves the cache in doubt, and so fails the whole model.
    """

    traits: Traits

    def forward(self, spans: Sequence[Span]) -> StepOutput:
        """Computes the spans, and stores their keys and values.

        Each span has passed `Traits.check`, and its pages hold its sequence's earlier positions. Spans may read the
        same page, but no other span touches a page that one writes. Without `supports_rollback`, a span starts at 0 or
        where its sequence's last one ended.
        """

    def copy_page(self, source: int, target: int, kind: PageKind = PageKind.FULL) -> None:
        """Makes the target hold what the source holds."""

    def discard_page(self, page: int, kind: PageKind = PageKind.FULL) -> None:
        """Gives a page's memory back to the system, if it can. What it held is never read again."""

    def close(self) -> None:
        """Frees the weights and the cache at once. Nothing is called after it."""


class MtpBackend(Protocol):
    """A backend whose model has a head for multi-token prediction. That has its keys and values in the full pages."""

    def forward_mtp(self, spans: Sequence[Span], previous: NDArray[np.float32]) -> StepOutput:
        """As `forward`, through that head. `previous` has, for each row, the hidden state of the position before."""


class PagedBackend(Protocol):
    """A backend whose pages can be kept on disk. Of a state page, that is only the state at its base."""

    def read_page(self, page: int, kind: PageKind) -> memoryview:
        """A copy of its bytes."""

    def write_page(self, page: int, kind: PageKind, data: memoryview) -> int:
        """Fills it from the start of `data`, which `read_page` once gave. Returns how many bytes it has taken."""
