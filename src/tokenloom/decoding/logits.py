"""Rows of logits and bitmasks over the vocabulary."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tokenloom import _kernels

Logits = NDArray[np.float32]
Mask = NDArray[np.uint32]  # bit i of word w, from the lowest, is set if token 32w + i is allowed
Ids = NDArray[np.int64]

KERNELS = _kernels.LogitKernels.on(_kernels.instruction_sets()[0])


def mask_of(tokens: Sequence[int], vocab_size: int) -> Mask:
    bits = np.zeros(-(-vocab_size // 32) * 32, np.uint8)
    bits[list(tokens)] = 1
    return np.packbits(bits, bitorder="little").view(np.uint32)


def softmax(logits: Logits) -> Logits:
    weights = np.empty_like(logits)
    total = KERNELS.exp_sum(logits, KERNELS.highest(logits), weights)
    weights *= 1 / total
    return weights
