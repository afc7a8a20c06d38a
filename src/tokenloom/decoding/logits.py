"""Rows of logits and bitmasks over the vocabulary."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tokenloom._kernels import LogitKernels, logarithm

Logits = NDArray[np.float32]
Mask = NDArray[np.uint32]  # bit i of word w, from the lowest, is set if token 32w + i is allowed
Ids = NDArray[np.int64]


@dataclass(slots=True)
class Candidates:
    """The tokens still in the running, and their logits. While that is the whole vocabulary, there are no `ids`.

    A *place* is an index into `logits`.
    """

    kernels: LogitKernels
    logits: Logits
    ids: Ids | None = None

    def keep(self, places: Ids) -> None:
        self.logits = self.logits[places]
        self.ids = places if self.ids is None else self.ids[places]

    def token_at(self, place: int) -> int:
        return place if self.ids is None else int(self.ids[place])

    def highest(self) -> float:
        return self.kernels.highest(self.logits)

    def top_k(self, k: int) -> Ids:
        """The places of the best, best first. One whose logit is minus infinity is never among them."""
        return self.kernels.top_k(self.logits, min(k, len(self.logits)))

    def exp_sum(self, out: Logits | None = None) -> float:
        """The softmax's denominator, on a scale where the best candidate has 1. The terms go to `out`."""
        return self.kernels.exp_sum(self.logits, self.highest(), out)

    def log_sum_exp(self) -> float:
        """What to take from a logit to get its logprob."""
        highest = self.highest()
        return highest + logarithm(self.kernels.exp_sum(self.logits, highest))

    def softmax(self) -> Logits:
        weights = np.empty_like(self.logits)
        total = self.exp_sum(weights)
        weights *= 1 / total
        return weights

    def draw(self, key: int) -> int:
        """The place that wins with this key's noise. A token's noise is the same among any candidates."""
        weights = np.empty_like(self.logits)
        self.exp_sum(weights)
        return self.kernels.draw(weights, self.ids, key)

    def surprise(self, places: Ids) -> Logits:
        """Minus the logprobs at these places."""
        return np.float32(self.log_sum_exp()) - self.logits[places]


def mask_of(tokens: Sequence[int], vocab_size: int) -> Mask:
    bits = np.zeros(-(-vocab_size // 32) * 32, np.uint8)
    bits[list(tokens)] = 1
    return np.packbits(bits, bitorder="little").view(np.uint32)
