"""MXFP4 weights as safetensors hold them, presented in GGUF's layout, which the kernels read."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from tokenloom.errors import SetupError
from tokenloom.models.checkpoint import Tensor

_BLOCK = 32  # values
_CODE_BYTES = 16
_BLOCK_BYTES = 1 + _CODE_BYTES
_LOW_NIBBLES = np.uint64(0x0F0F0F0F0F0F0F0F)


def join_mxfp4(model_name: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Each pair of X_blocks and X_scales becomes one tensor X."""
    joined = dict(tensors)
    for name in [name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")]:
        codes = joined.pop(f"{name}_blocks")
        scales = joined.pop(f"{name}_scales", None)
        fits = scales is not None and scales.shape and codes.shape == (*scales.shape, _CODE_BYTES)
        if scales is None or not fits or {codes.dtype, scales.dtype} != {"U8"}:
            raise SetupError(f"{model_name} is corrupt: {name}_blocks has no {name}_scales that fits it")
        joined[name] = _joined(name, codes, scales)
    return joined


def _joined(name: str, codes: Tensor, scales: Tensor) -> Tensor:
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
