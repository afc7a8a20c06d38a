"""The steps from stored bits to weights that the formats share. The heavy ones are native and threaded."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tokenloom import _kernels
from tokenloom.models.checkpoint import Tensor
from tokenloom.thread_pool import pool_turn

Codes = NDArray[np.uint8]
Floats = NDArray[np.float32]
Indices = NDArray[np.int32]

INTEGERS = np.arange(256, dtype=np.float32)  # the values of codes that stand for themselves
_WORTH_SKIPPING_BYTES = 32 << 10  # reading less than this takes no longer than one more call to read


def array(tensor: Tensor, dtype: DTypeLike) -> NDArray[Any]:
    return tensor.read().view(dtype).reshape(tensor.shape)


def columns(tensor: Tensor, dtype: DTypeLike, first: int, count: int) -> NDArray[Any]:
    """A slice of the second dimension, so that a large matrix can be decoded in pieces."""
    row_bytes = tensor.num_bytes // tensor.shape[0]
    if count == tensor.shape[1] or row_bytes < _WORTH_SKIPPING_BYTES:
        return np.ascontiguousarray(array(tensor, dtype)[:, first : first + count])
    column_bytes = row_bytes // tensor.shape[1]
    starts = range(tensor.offset + first * column_bytes, tensor.offset + tensor.num_bytes, row_bytes)
    data = np.concatenate([tensor.source(start, count * column_bytes) for start in starts])
    return data.view(dtype).reshape(tensor.shape[0], count, *tensor.shape[2:])


def in_order(count: int) -> Indices:
    return np.arange(count, dtype=np.int32)


def unpack_into(out: Codes, words: NDArray[np.uint32], bits: int, places: Indices) -> None:
    """Each row of `words` is a stream of codes, from bit 0 up. Its code k goes to column `places[k]` of `out`."""
    with pool_turn() as pool:
        _kernels.unpack_codes(pool, words, bits, places, out)


def unpack(words: NDArray[np.uint32], bits: int, places: Indices) -> Codes:
    """As `unpack_into`, where every column has a code."""
    out = np.empty((len(words), len(places)), np.uint8)
    unpack_into(out, words, bits, places)
    return out


def scale(codes: Codes, values: Floats, groups: Indices, scales: Floats, zeros: Floats | float = 0.0) -> Floats:
    """(values[code] - zero) * scale. `groups` has each column's group, and the last two are [row, group]."""
    out = np.empty(codes.shape, np.float32)
    all_zeros = np.broadcast_to(np.asarray(zeros, np.float32), scales.shape)
    with pool_turn() as pool:
        _kernels.scale_codes(pool, codes, values, groups, scales, all_zeros, out)
    return out


def decoded(
    name: str, origin: str, dtype: str, shape: tuple[int, int], read: Callable[[int, int], NDArray[Any]]
) -> Tensor:
    """A matrix whose rows come from `read(first, count)`, in this type."""
    row_bytes = _kernels.stored_row_bytes(_kernels.Format[dtype], shape[1])

    def source(offset: int, size: int) -> NDArray[np.uint8]:
        return np.ascontiguousarray(read(offset // row_bytes, size // row_bytes)).ravel().view(np.uint8)

    return Tensor(name, dtype, shape, source, 0, shape[0] * row_bytes, origin=origin)


def padded(name: str, origin: str, shape: tuple[int, int], multiple: int, read: Callable[[int, int], Floats]) -> Tensor:
    """A matrix of floats whose sizes may have been rounded up to a multiple. Only the config knows the real ones."""

    def trimmed(wanted: tuple[int, ...]) -> Tensor | None:
        if len(wanted) != 2 or not all(0 <= size - own < multiple for size, own in zip(shape, wanted, strict=True)):
            return None
        return decoded(name, origin, "F32", wanted, lambda first, count: read(first, count)[:, : wanted[1]])

    return replace(decoded(name, origin, "F32", shape, read), trimmed=trimmed)


def stacked(name: str, matrices: Sequence[Tensor]) -> Tensor:
    """Matrices of one shape and type as one tensor, as some files hold their experts."""
    each = matrices[0].num_bytes

    def source(offset: int, size: int) -> NDArray[np.uint8]:
        pieces = []
        for index in range(offset // each, math.ceil((offset + size) / each)):
            start = max(offset - index * each, 0)
            pieces.append(matrices[index].source(start, min(offset + size - index * each, each) - start))
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    shape = (len(matrices), *matrices[0].shape)
    return replace(matrices[0], name=name, shape=shape, source=source, num_bytes=len(matrices) * each)
