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
    lora_id: int = 0  # 0 for none


class SamplingParams(NamedTuple):
    """Plain sampling: temperature, top_k, top_p and min_p in that order, then a draw at this fraction of the mass."""

    temperature: float
    top_k: int
    top_p: float
    min_p: float
    fraction: float


@dataclass(frozen=True)
class Capacity:
    """What the operator asked for. None leaves it to the model and the memory."""

    context: int | None = None
    sequences: int = 32
    cache_tokens: int | None = None

    def pages(self, context: int, page_tokens: int) -> int:
        return -(-(self.cache_tokens or context * max(self.sequences, 8)) // page_tokens)


@dataclass(frozen=True)
class Traits:
    """A backend that stores each sequence whole declares pages as long as its context."""

    description: str
    vocab_size: int
    context: int
    page_tokens: int
    pages: int
    invariant: bool  # a row's logits are the same bits, whatever else is in the step or the cache
    supports_rollback: bool = (
        True  # a sequence can be cut back; a recurrent one cannot, so nothing is reused or drafted
    )
    samples_on_device: bool = False  # its outputs are SamplingOutputs, because its logits are far away


class StepOutput(Protocol):
    """A step's result, valid until the next step. Rows are the spans' wanted rows, in order."""

    def logits(self, start: int, stop: int, allowed: NDArray[np.uint32] | None = None) -> NDArray[np.float32]:
        """Some rows, which the caller may change, valid until the next call.

        Tokens whose bit in `allowed` is clear may get any finite value or minus infinity.
        """


class SamplingOutput(StepOutput, Protocol):
    def draw(self, start: int, draws: Sequence[SamplingParams]) -> list[int]:
        """A token for each row from `start` on."""


class Backend(Protocol):
    """Used by one thread at a time."""

    traits: Traits

    def forward(self, spans: Sequence[Span]) -> StepOutput: ...

    def copy_page(self, source: int, target: int) -> None: ...
