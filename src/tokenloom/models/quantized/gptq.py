"""GPTQ. `qweight` is packed along the inputs and `qzeros` along the outputs; `g_idx` has each input's group."""

import numpy as np

from tokenloom.models.checkpoint import Tensor
from tokenloom.models.quantized.blocks import IntegerMatrix, integer_tensor
from tokenloom.models.quantized.codes import Codes, Indices, array, columns, in_order, unpack
from tokenloom.models.quantized.parts import SCALE_TYPES, Parts

_ONE_IN_EACH_CODE = {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}


def join_gptq(parts: Parts) -> None:
    settings = parts.settings
    layout = str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
    if settings.get("is_marlin_format") or layout not in ("gptq", "gptq_v2"):
        raise parts.unsupported(f"in the {'marlin' if layout == 'gptq' else layout} layout")
    if (word := settings.get("pack_dtype", "int32")) != "int32":
        raise parts.unsupported(f"in words of {word}")
    for module in parts.prefixes(".qweight"):
        parts.put(_matrix(parts, module, stores_zero_less_one=layout == "gptq"))


def _may_be(parts: Parts, key: str, value: bool) -> bool:
    """Unless the config rules that value out for every matrix. Its `dynamic` has exceptions, by pattern."""
    dynamic = parts.settings.get("dynamic")
    exceptions = [each for each in dynamic.values() if isinstance(each, dict)] if isinstance(dynamic, dict) else []
    return bool(parts.settings.get(key, value)) == value or any(each.get(key) == value for each in exceptions)


def _matrix(parts: Parts, module: str, stores_zero_less_one: bool) -> Tensor:
    words = parts.take(f"{module}.qweight", ("I32",), None, None)
    outputs = words.shape[1]
    scales = parts.take(f"{module}.scales", SCALE_TYPES, None, outputs)
    zeros = parts.take(f"{module}.qzeros", ("I32",), scales.shape[0], None)
    bits, rest = divmod(zeros.shape[1] * 32, outputs)  # the config's `dynamic` may give a matrix its own
    if rest or not 1 < bits <= 8 or words.shape[0] * 32 % bits:
        raise parts.corrupt(zeros.name, f"has the shape {zeros.shape}, which does not fit {outputs} outputs")
    if bits not in (2, 3, 4, 8):
        raise parts.unsupported(f"in {bits} bits")
    inputs = words.shape[0] * 32 // bits
    group_size = parts.group_size(scales.name, inputs, scales.shape[0], parts.settings.get("group_size"))
    groups = parts.optional(f"{module}.g_idx", ("I32",), inputs)
    is_reordered = group_size < inputs and _may_be(parts, "desc_act", True) and _may_be(parts, "static_groups", False)
    if groups is None and is_reordered and parts.settings.get("desc_act") and not parts.settings.get("dynamic"):
        raise parts.corrupt(module, "has no g_idx, which the config's desc_act needs")
    is_symmetric = not _may_be(parts, "sym", False)

    def read_zeros() -> Codes:
        stored = array(zeros, np.uint32)
        if stores_zero_less_one and bits != 3:  # taken from whole words, so a zero of 0 borrowed from the next
            stored += np.uint32(_ONE_IN_EACH_CODE[bits])
        values = unpack(stored, bits, in_order(outputs)).T
        return (values + 1) % 8 if stores_zero_less_one and bits == 3 else values

    def read_codes(first: int, count: int, places: Indices) -> Codes:
        """It also checks the two things that the config is believed about before any weight is read."""
        if is_symmetric and (read_zeros() != 2 ** (bits - 1)).any():
            raise parts.corrupt(zeros.name, "does not fit the config's sym and checkpoint_format")
        if groups and not is_reordered and (array(groups, np.int32) != in_order(inputs) // group_size).any():
            raise parts.corrupt(groups.name, "is out of order, though by the config it cannot be")
        return unpack(columns(words, np.uint32, first, count).T, bits, places)

    matrix = IntegerMatrix(
        name=f"{module}.weight",
        origin="GPTQ",
        shape=(outputs, inputs),
        bits=bits,
        group_size=group_size,
        read_codes=read_codes,
        read_scales=lambda: scales.floats().T,
        read_zeros=None if is_symmetric else read_zeros,
        read_groups=(lambda: array(groups, np.int32)) if groups and is_reordered else None,
    )
    return integer_tensor(parts, matrix)
