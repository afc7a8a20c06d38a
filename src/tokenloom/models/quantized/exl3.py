"""ExLlamaV3's EXL3. Each weight is looked up by 16 bits that overlap its neighbours', in a rotated basis."""

from functools import cache

import numpy as np

from tokenloom import _kernels
from tokenloom.models.checkpoint import Tensor
from tokenloom.models.quantized.codes import Floats, columns, padded
from tokenloom.models.quantized.parts import Parts
from tokenloom.thread_pool import pool_turn

_TILE = 16
_ROTATION = 128
_MULTIPLIERS = {"3inst": 89226354, "mcg": 0xCBAC1FED, "mul1": 0x83DCD12D}


def join_exl3(parts: Parts) -> None:
    for module in parts.prefixes(".trellis"):
        if f"{module}.signs" in parts.tensors:
            raise parts.unsupported("down to its embeddings")
        parts.put(_matrix(parts, module))


@cache
def _codebook(name: str) -> Floats:
    """The value of each code: a cheap hash of it, whose results are close to normally distributed."""
    hashed = np.arange(1 << 16, dtype=np.uint32) * np.uint32(_MULTIPLIERS[name])
    if name == "mul1":
        factor, offset = np.array([0x1EEE, 0xC931], np.uint16).view(np.float16).astype(np.float32)
        values: Floats = (hashed.view(np.uint8).reshape(-1, 4).sum(axis=1, dtype=np.float32) + 1024) * factor + offset
        return values
    if name == "3inst":
        hashed += np.uint32(64248484)
    halves = ((hashed & np.uint32(0x8FFF8FFF)) ^ np.uint32(0x3B603B60)).view(np.float16)
    return halves[0::2].astype(np.float32) + halves[1::2].astype(np.float32)


def _matrix(parts: Parts, module: str) -> Tensor:
    trellis = parts.take(f"{module}.trellis", ("I16",), None, None, None)
    inputs, outputs = _TILE * trellis.shape[0], _TILE * trellis.shape[1]
    half_bits, rest = divmod(trellis.shape[2], 8)
    if inputs % _ROTATION or outputs % _ROTATION or rest or not 2 <= half_bits <= 16:
        raise parts.corrupt(trellis.name, f"has the shape {trellis.shape}, which is not that of a trellis")
    markers = {name: parts.tensors.pop(f"{module}.{name}", None) for name in ("mcg", "mul1")}
    codebook, marker = next(((name, tensor) for name, tensor in markers.items() if tensor), ("3inst", None))
    input_scales = _take_scales(parts, f"{module}.su", inputs)
    output_scales = _take_scales(parts, f"{module}.sv", outputs)

    def read(first: int, count: int) -> Floats:
        if marker and int.from_bytes(marker.read().tobytes(), "little") != _MULTIPLIERS[codebook]:
            raise parts.unsupported(f"and another multiplier in its {codebook} codebook")
        start = first - first % _ROTATION
        end = first + count + -(first + count) % _ROTATION
        words = columns(trellis, np.uint16, start // _TILE, (end - start) // _TILE).view(np.uint32)
        scales = _read_scales(parts, input_scales), _read_scales(parts, output_scales)[start:end]
        out = np.empty((end - start, inputs), np.float32)
        with pool_turn() as pool:
            _kernels.decode_trellis(pool, words, _codebook(codebook), *scales, out)
        return out[first - start : first - start + count]

    return padded(f"{module}.weight", "EXL3", (outputs, inputs), _ROTATION, read)


def _take_scales(parts: Parts, name: str, size: int) -> Tensor:
    """Early files have only a sign for each, as a bit."""
    signs = parts.optional(name, ("I16",), size // 16)
    return signs if signs and f"{name}h" not in parts.tensors else parts.take(f"{name}h", ("F16",), size)


def _read_scales(parts: Parts, tensor: Tensor) -> Floats:
    if tensor.dtype == "I16":
        return 1 - 2 * np.unpackbits(tensor.read(), bitorder="little").astype(np.float32)
    return parts.finite(tensor.name, tensor.floats())
