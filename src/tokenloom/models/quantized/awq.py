"""AWQ. Both `qweight` and `qzeros` are packed along the outputs, the even ones of each eight before the odd."""

import numpy as np

from tokenloom.models.checkpoint import Tensor
from tokenloom.models.quantized.blocks import IntegerMatrix, integer_tensor
from tokenloom.models.quantized.codes import Codes, Indices, columns, unpack_into
from tokenloom.models.quantized.parts import SCALE_TYPES, Parts

_CACHE_LINE = 64
_OUTPUTS_IN_A_WORD = np.array([0, 2, 4, 6, 1, 3, 5, 7], np.int32)


def join_awq(parts: Parts) -> None:
    settings = parts.settings
    layout = str(settings.get("checkpoint_format") or settings.get("format") or settings.get("version") or "gemm")
    if layout.lower() != "gemm":
        raise parts.unsupported(f"in the {layout} layout")
    if (bits := settings.get("bits", settings.get("w_bit", 4))) != 4:
        raise parts.unsupported(f"in {bits} bits")
    for module in parts.prefixes(".qweight"):
        parts.put(_matrix(parts, module))


def _matrix(parts: Parts, module: str) -> Tensor:
    words = parts.take(f"{module}.qweight", ("I32",), None, None)
    inputs, outputs = words.shape[0], words.shape[1] * 8
    scales = parts.take(f"{module}.scales", SCALE_TYPES, None, outputs)
    zeros = parts.take(f"{module}.qzeros", ("I32",), scales.shape[0], words.shape[1])
    matrix = IntegerMatrix(
        name=f"{module}.weight",
        origin="AWQ",
        shape=(outputs, inputs),
        bits=4,
        group_size=parts.group_size(scales.name, inputs, scales.shape[0], parts.settings.get("group_size")),
        read_codes=lambda first, count, places: _by_output(words, first, count),  # its inputs are never reordered
        read_scales=lambda: scales.floats().T,
        read_zeros=lambda: _by_output(zeros, 0, outputs),
    )
    return integer_tensor(parts, matrix)


def _by_output(packed: Tensor, first: int, count: int) -> Codes:
    """Some outputs' codes, with a row for each output."""
    first_word, skipped = divmod(first, 8)
    num_words = (skipped + count + 7) // 8
    places: Indices = (8 * np.arange(num_words, dtype=np.int32)[:, None] + _OUTPUTS_IN_A_WORD).ravel()
    # It is written down the columns. Rows of a round length would all fall on one set of the cache.
    codes = np.empty((len(places), packed.shape[0] + _CACHE_LINE), np.uint8)[:, :-_CACHE_LINE]
    unpack_into(codes.T, columns(packed, np.uint32, first_word, num_words), 4, places)
    return codes[skipped : skipped + count]
