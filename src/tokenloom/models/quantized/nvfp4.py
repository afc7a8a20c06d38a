"""NVFP4. A weight is an E2M1 value, times an E4M3 scale for each 16, times one factor for the matrix."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenloom.models.checkpoint import Tensor
from tokenloom.models.quantized.blocks import BLOCK, new_blocks
from tokenloom.models.quantized.codes import Codes, Floats, decoded, in_order, scale
from tokenloom.models.quantized.fp8 import VALUES
from tokenloom.models.quantized.parts import Parts

GROUP = 16
_E2M1 = np.resize(np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32), 256)
_DROPPED_BITS = 6  # of the factor, which leaves the 18 that the kernels have room for


def nvfp4_tensor(
    parts: Parts, name: str, shape: tuple[int, int], read: Callable[[int, int], tuple[Codes, Codes, float]]
) -> Tensor:
    """`read(first, count)` gives those rows' codes, the bytes of their scales, and the factor."""

    def checked(first: int, count: int) -> tuple[Codes, Codes, Floats]:
        codes, steps, factor = read(first, count)
        if (steps > 126).any() or not 1e-30 < factor < 1e20:
            raise parts.corrupt(name, "has a scale that is not a positive number")
        return codes, steps, np.array([factor], np.float32)

    def floats(first: int, count: int) -> Floats:
        codes, steps, factor = checked(first, count)
        return scale(codes, _E2M1, in_order(shape[1]) // np.int32(GROUP), VALUES["F8_E4M3"][steps] * factor)

    def blocks(first: int, count: int) -> NDArray[Any]:
        codes, steps, factor = checked(first, count)
        result = new_blocks(codes)
        as_e5m3 = (VALUES["F8_E4M3"].astype(np.float16).view(np.uint16) >> 7).astype(np.uint8)
        result["steps"] = as_e5m3[steps].reshape(count, -1, 2)
        bits = (factor / np.float32(2)).view(np.uint32)  # the kernels' codes are doubled
        result["factors"] = ((bits + 2 ** (_DROPPED_BITS - 1)) >> _DROPPED_BITS << _DROPPED_BITS).view(np.float16)
        return result

    if shape[1] % BLOCK:
        return decoded(name, "NVFP4", "F32", shape, floats)
    return decoded(name, "NVFP4", "NVFP4", shape, blocks)
