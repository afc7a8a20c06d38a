"""What the engine needs from a backend."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray


class Span(NamedTuple):
    """Consecutive tokens of one sequence. They replace whatever its pages held from `start` on."""

    tokens: list[int]
    start: int
    pages: list[int]  # of the whole sequence, in order
    wanted: int  # how many rows at the end need logits


@dataclass(frozen=True)
class Traits:
    """A backend that stores each sequence whole declares pages as long as its context."""

    description: str
    vocab_size: int
    context: int
    page_tokens: int
    pages: int
    invariant: bool  # a row's logits are the same bits, whatever else is in the step or the cache


class Output(Protocol):
    """A step's result, valid until the next step. Rows are the spans' wanted rows, in order."""

    def logits(self, start: int, stop: int, allowed: NDArray[np.uint32] | None = None) -> NDArray[np.float32]:
        """Some rows, which the caller may change, valid until the next call.

        Tokens whose bit in `allowed` is clear may get any finite value or minus infinity.
        """


class Backend(Protocol):
    """Used by one thread at a time."""

    traits: Traits

    def forward(self, spans: Sequence[Span]) -> Output: ...

    def copy_page(self, source: int, target: int) -> None: ...
