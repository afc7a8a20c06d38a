"""GGUF's NVFP4, which keeps each matrix's factor in a tensor of its own."""

from collections.abc import Mapping

import numpy as np

from tokenloom.models.checkpoint import Tensor
from tokenloom.models.quantized.codes import Codes, in_order, stacked, unpack
from tokenloom.models.quantized.nvfp4 import GROUP, nvfp4_tensor
from tokenloom.models.quantized.parts import Parts

_BLOCK_BYTES = 36  # 4 scales, and the nibbles of 64 values


def join_nvfp4(model_name: str, tensors: dict[str, Tensor]) -> Mapping[str, Tensor]:
    """Each NVFP4 tensor takes in its `.scale`, and is laid out as the kernels read it."""
    names = [name for name, tensor in tensors.items() if tensor.dtype == "NVFP4"]
    if not names:
        return tensors
    parts = Parts(model_name, "NVFP4", {}, tensors)
    for name in names:
        weight = tensors[name]
        if len(weight.shape) not in (2, 3):
            raise parts.corrupt(name, f"has the shape {weight.shape}, which is not that of a matrix")
        matrices = weight.unstack() if len(weight.shape) == 3 else [weight]
        factors = parts.optional(f"{name.removesuffix('.weight')}.scale", ("F32",), len(matrices))
        parts.tensors.pop(f"{name.removesuffix('.weight')}.input_scale", None)  # we round activations in our own way
        joined = [_matrix(parts, each, factors and factors.rows(index, 1)) for index, each in enumerate(matrices)]
        parts.put(stacked(name, joined) if len(weight.shape) == 3 else joined[0])
    return parts.tensors


def _matrix(parts: Parts, weight: Tensor, factor: Tensor | None) -> Tensor:
    outputs, inputs = weight.shape

    def read(first: int, count: int) -> tuple[Codes, Codes, float]:
        blocks = weight.rows(first, count).read().reshape(count, -1, _BLOCK_BYTES)
        words = blocks[..., 4:].reshape(count, -1).view(np.uint32)
        places = in_order(inputs).reshape(-1, 2, GROUP // 2).swapaxes(1, 2).ravel()  # a byte has values i and i + 8
        return unpack(words, 4, places), blocks[..., :4].reshape(count, -1), factor.floats().item() if factor else 1.0

    return nvfp4_tensor(parts, weight.name, (outputs, inputs), read)
