"""FP8. A weight is its value times the scale of its tile, which may be a block, a row or the whole matrix."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from tokenloom.models.checkpoint import Tensor
from tokenloom.models.quantized.codes import Floats, array, decoded, in_order, scale, stacked
from tokenloom.models.quantized.parts import SCALE_TYPES, Parts


def _e4m3() -> Floats:
    codes = np.arange(128)
    exponents, fractions = codes // 8, codes % 8 / 8
    values = np.where(exponents > 0, 1 + fractions, 2 * fractions) * 2.0 ** (exponents - 7)
    values[127] = math.nan
    return np.concatenate([values, -values]).astype(np.float32)


VALUES: dict[str, Floats] = {
    "F8_E4M3": _e4m3(),
    "F8_E5M2": (np.arange(256, dtype=np.uint16) << 8).view(np.float16).astype(np.float32),
}
_EXPONENT_TYPES = ("F8_E8M0", "U8")
_POWERS_OF_TWO = np.append(2.0 ** np.arange(-127, 128), math.nan).astype(np.float32)


def join_fp8(parts: Parts) -> None:
    for name in [name for name, tensor in parts.tensors.items() if tensor.dtype in VALUES]:
        # The `_inv` is from the quantizer's side: either is multiplied by.
        scale_name = f"{name}_scale" if f"{name}_scale" in parts.tensors else f"{name}_scale_inv"
        parts.put(fp8_tensor(parts, name, scale_name, parts.settings.get("weight_block_size")))


def fp8_tensor(parts: Parts, name: str, scale_name: str, block: Any) -> Tensor:
    """A matrix, or a stack of them. `block` is the config's size of a tile, which those at the edges may lack."""
    weight = parts.take_any_shape(name, tuple(VALUES))
    scales = parts.take_any_shape(scale_name, SCALE_TYPES + _EXPONENT_TYPES)
    if len(weight.shape) == 2:
        return _matrix(parts, weight, scales, block)
    if len(weight.shape) != 3 or scales.shape[:1] != weight.shape[:1]:
        raise parts.corrupt(scale_name, f"has the shape {scales.shape}, which does not fit {weight.shape}")
    pairs = zip(weight.unstack(), scales.unstack(), strict=True)
    return stacked(name, [_matrix(parts, *pair, block) for pair in pairs])


def _matrix(parts: Parts, weight: Tensor, scales: Tensor, block: Any) -> Tensor:
    outputs, inputs = weight.shape
    if len(scales.shape) < 2:
        scales = replace(scales, shape=(scales.size, 1))
    if len(scales.shape) != 2:
        raise parts.corrupt(scales.name, f"has the shape {scales.shape}, which does not fit {weight.shape}")
    stated = block if isinstance(block, list) and len(block) == 2 else [None, None]
    height, width = (
        parts.group_size(scales.name, *each) for each in zip(weight.shape, scales.shape, stated, strict=True)
    )

    def read(first: int, count: int) -> Floats:
        is_exponent = scales.dtype in _EXPONENT_TYPES
        factors = _POWERS_OF_TWO[array(scales, np.uint8)] if is_exponent else scales.floats()
        own = factors[np.arange(first, first + count) // height]
        codes = array(weight.rows(first, count), np.uint8)
        groups = in_order(inputs) // np.int32(width)
        return parts.finite(weight.name, scale(codes, VALUES[weight.dtype], groups, own))

    return decoded(weight.name, "FP8", "F32", (outputs, inputs), read)
