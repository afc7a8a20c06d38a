"""MXFP4 weights as safetensors hold them, presented in GGUF's layout, which the kernels read."""

import numpy as np
from numpy.typing import NDArray

from tokenloom.models.checkpoint import Tensor
from tokenloom.models.quantized.parts import Parts

_BLOCK = 32  # values
_CODE_BYTES = 16
_BLOCK_BYTES = 1 + _CODE_BYTES
_LOW_NIBBLES = np.uint64(0x0F0F0F0F0F0F0F0F)


def join_mxfp4(parts: Parts) -> None:
    """Each pair of X_blocks and X_scales becomes one tensor X."""
    for name in parts.prefixes("_blocks"):
        scales = parts.take_any_shape(f"{name}_scales", ("U8",))
        if not scales.shape:
            raise parts.corrupt(scales.name, "is a single number")
        parts.put(mxfp4_tensor(name, parts.take(f"{name}_blocks", ("U8",), *scales.shape, _CODE_BYTES), scales))


def mxfp4_tensor(name: str, codes: Tensor, scales: Tensor) -> Tensor:
    """`codes` has 16 bytes for each of `scales`."""

    def read(offset: int, size: int) -> NDArray[np.uint8]:
        first = offset // _BLOCK_BYTES
        count = size // _BLOCK_BYTES
        blocks = np.empty((count, _BLOCK_BYTES), np.uint8)
        blocks[:, 0] = scales.source(scales.offset + first, count)
        blocks[:, 1:] = _halves_paired(codes.source(codes.offset + first * _CODE_BYTES, count * _CODE_BYTES))
        return blocks.ravel()

    shape = (*scales.shape[:-1], scales.shape[-1] * _BLOCK)
    return Tensor(name, "MXFP4", shape, read, 0, scales.size * _BLOCK_BYTES)


def _halves_paired(data: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """A byte holds neighbours in safetensors, but values i and i + 16 in GGUF. Eight bytes are moved at a time."""
    first, second = data.view(np.uint64).reshape(-1, 2).T
    four = np.uint64(4)
    even = (first & _LOW_NIBBLES) | (second & _LOW_NIBBLES) << four
    odd = (first >> four & _LOW_NIBBLES) | (second & ~_LOW_NIBBLES)
    paired: NDArray[np.uint16] = even.view(np.uint8).astype(np.uint16) | odd.view(np.uint8).astype(np.uint16) << 8
    return paired.view(np.uint8).reshape(-1, _CODE_BYTES)
