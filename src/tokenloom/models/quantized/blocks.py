"""Weights that keep their codes, as rows of the kernels' blocks."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenloom.models.checkpoint import Tensor
from tokenloom.models.quantized.codes import INTEGERS, Codes, Floats, Indices, decoded, in_order, scale
from tokenloom.models.quantized.parts import Parts

BLOCK = 32  # inputs
# As `Block` in kernels/formats/block.h. The factors are a scale and a zero point, or the halves of an f32.
_BLOCK = np.dtype([("codes", np.uint8, BLOCK), ("steps", np.uint8, 2), ("factors", np.float16, 2)])


def new_blocks(codes: Codes) -> NDArray[Any]:
    """Blocks that have these codes, and no scales yet."""
    blocks = np.zeros((len(codes), codes.shape[1] // BLOCK), _BLOCK)
    blocks["codes"] = codes.reshape(len(codes), -1, BLOCK)
    return blocks


@dataclass(frozen=True, kw_only=True)
class IntegerMatrix:
    """A weight is (code - zero) * scale, with a zero and a scale for each output and each group of inputs."""

    name: str
    origin: str
    shape: tuple[int, int]  # outputs, inputs
    bits: int
    group_size: int
    read_codes: Callable[[int, int, Indices], Codes]  # from the first output, their number, and each input's place
    read_scales: Callable[[], Floats]  # [output, group], as are the zeros
    read_zeros: Callable[[], Codes] | None  # None if every zero is in the middle of the range
    read_groups: Callable[[], Indices] | None = None  # each input's group, unless groups are runs of neighbours

    @property
    def inputs(self) -> int:
        return self.shape[1]


def integer_tensor(parts: Parts, matrix: IntegerMatrix) -> Tensor:
    """In a format that keeps its values, where there is one. Otherwise in floats."""
    shape = matrix.shape
    dtype = _format_for(matrix)
    if dtype == "F32":
        return decoded(matrix.name, matrix.origin, dtype, shape, lambda *rows: _floats(parts, matrix, *rows))
    tensor = decoded(matrix.name, matrix.origin, dtype, shape, lambda *rows: _blocks(parts, matrix, dtype, *rows))
    return replace(tensor, input_order=lambda: _input_order(parts, matrix)) if matrix.read_groups else tensor


def _format_for(matrix: IntegerMatrix) -> str:
    if matrix.inputs % BLOCK or matrix.group_size % BLOCK:
        return "F32"
    if matrix.read_zeros is None:
        return "INT4" if matrix.bits <= 4 else "INT8"
    if matrix.bits > 4:
        return "F32"
    return "UINT4_G128" if matrix.group_size % 128 == 0 or matrix.group_size >= matrix.inputs else "UINT4_G32"


def _input_order(parts: Parts, matrix: IntegerMatrix) -> Indices:
    """The inputs, group by group."""
    if matrix.read_groups is None:
        return in_order(matrix.inputs)
    groups = matrix.read_groups()
    order = np.argsort(groups, kind="stable").astype(np.int32)
    if not np.array_equal(groups[order], in_order(matrix.inputs) // matrix.group_size):
        raise parts.corrupt(matrix.name, f"has a g_idx that does not put {matrix.group_size} inputs in each group")
    return order


def _places(order: Indices) -> Indices:
    places = np.empty_like(order)
    places[order] = in_order(len(order))
    return places


def _blocks(parts: Parts, matrix: IntegerMatrix, dtype: str, first: int, count: int) -> NDArray[Any]:
    codes = matrix.read_codes(first, count, _places(_input_order(parts, matrix)))
    if matrix.read_zeros is None and matrix.bits not in (4, 8):
        codes += (8 if dtype == "INT4" else 128) - 2 ** (matrix.bits - 1)
    blocks = new_blocks(codes)
    groups = in_order(matrix.inputs)[::BLOCK] // matrix.group_size
    with np.errstate(over="ignore"):
        scales = matrix.read_scales()[first : first + count].astype(np.float16)
    parts.finite(matrix.name, scales)
    blocks["factors"][..., 0] = scales[:, groups]
    if matrix.read_zeros is not None:
        blocks["factors"][..., 1] = matrix.read_zeros()[first : first + count].astype(np.float16)[:, groups]
    return blocks


def _floats(parts: Parts, matrix: IntegerMatrix, first: int, count: int) -> Floats:
    groups = _places(_input_order(parts, matrix)) // np.int32(matrix.group_size)
    codes = matrix.read_codes(first, count, in_order(matrix.inputs))
    scales = parts.finite(matrix.name, matrix.read_scales()[first : first + count])
    if matrix.read_zeros is None:
        return scale(codes, INTEGERS, groups, scales, 2.0 ** (matrix.bits - 1))
    return scale(codes, INTEGERS, groups, scales, matrix.read_zeros()[first : first + count].astype(np.float32))
