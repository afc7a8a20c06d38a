"""compressed-tensors, which llm-compressor writes: integers packed or not, FP8, NVFP4 and MXFP4."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import regex

from tokenloom.models.checkpoint import Tensor
from tokenloom.models.quantized import fp8, nvfp4
from tokenloom.models.quantized.blocks import IntegerMatrix, integer_tensor
from tokenloom.models.quantized.codes import Codes, Indices, array, in_order, unpack
from tokenloom.models.quantized.mxfp4 import mxfp4_tensor
from tokenloom.models.quantized.parts import SCALE_TYPES, Parts

_FORMATS = (
    *(f"{kind}-quantized" for kind in ("int", "float", "naive", "pack", "nvfp4-pack", "mxfp4-pack", "mxfp8")),
    "mixed-precision",
    "dense",
)
_ORIGIN = "compressed-tensors"


def join_compressed_tensors(parts: Parts) -> None:
    schemes = _schemes(parts)
    for module in parts.prefixes(".weight_scale"):
        weight = parts.tensors.get(f"{module}.weight_packed") or parts.tensors.get(f"{module}.weight")
        scheme = _scheme_of(parts, schemes, module)
        if weight is not None and weight.dtype in fp8.VALUES:
            tile = scheme.get("block_structure") or [1, scheme.get("group_size")]
            parts.put(fp8.fp8_tensor(parts, f"{module}.weight", f"{module}.weight_scale", tile))
        elif weight is not None and weight.dtype in SCALE_TYPES:
            raise parts.unsupported("and saved uncompressed")
        elif scheme.get("type") == "float":
            parts.put(_fp4_matrix(parts, module))
        else:
            parts.put(_integer_matrix(parts, module, scheme))


def _schemes(parts: Parts) -> dict[str, Mapping[str, Any]]:
    """How weights are quantized, by each target that the config names."""
    settings = parts.settings
    if settings.get("transform_config"):
        raise parts.unsupported("and rotated (transform_config)")
    sparsity = settings.get("sparsity_config")
    if isinstance(sparsity, dict) and sparsity.get("format", "dense") != "dense":
        raise parts.unsupported(f"in the {sparsity['format']} format")
    listed = settings.get("config_groups")
    groups = [group for group in listed.values() if isinstance(group, dict)] if isinstance(listed, dict) else []
    for stated in (settings, *groups):
        if stated.get("format") not in (None, *_FORMATS):
            raise parts.unsupported(f"in the {stated['format']} format")
    return {
        str(target): group["weights"]
        for group in groups
        if isinstance(group.get("weights"), dict) and isinstance(group.get("targets"), list)
        for target in group["targets"]
    }


def _scheme_of(parts: Parts, schemes: Mapping[str, Mapping[str, Any]], module: str) -> Mapping[str, Any]:
    """A target is a module's name, a pattern for it, or a class; in that order of precedence."""
    if module in schemes:
        return schemes[module]
    for target, scheme in schemes.items():
        try:
            if target.startswith("re:") and regex.match(target.removeprefix("re:"), module, timeout=0.1):
                return scheme
        except (regex.error, TimeoutError):
            raise parts.corrupt("the config's target", f"{target[:80]!r} is not a usable pattern") from None
    kind = "Embedding" if "embed" in module and "Embedding" in schemes else "Linear"
    distinct = {repr(scheme): scheme for scheme in schemes.values()}
    if kind not in schemes and len(distinct) != 1:  # with one, it is no matter that names changed as it was saved
        raise parts.corrupt(module, "is quantized, but is no target in the config's config_groups")
    return schemes.get(kind) or next(iter(distinct.values()))


def _fp4_matrix(parts: Parts, module: str) -> Tensor:
    name = f"{module}.weight"
    packed = parts.take(f"{module}.weight_packed", ("U8",), None, None)
    outputs, inputs = packed.shape[0], 2 * packed.shape[1]
    divisor = parts.tensors.get(f"{module}.weight_global_scale")
    if divisor is not None and parts.take_any_shape(divisor.name, SCALE_TYPES).size != 1:
        raise parts.corrupt(divisor.name, "is not a single number")
    group = 32 if divisor is None else nvfp4.GROUP
    if inputs % group:
        raise parts.corrupt(packed.name, f"has {inputs} inputs, which are not whole groups of {group}")
    types = ("U8", "F8_E8M0") if divisor is None else ("F8_E4M3",)
    scales = parts.take(f"{module}.weight_scale", types, outputs, inputs // group)
    if divisor is None:
        return replace(mxfp4_tensor(name, packed, scales), origin=_ORIGIN)

    def read(first: int, count: int) -> tuple[Codes, Codes, float]:
        codes = unpack(packed.rows(first, count).read().view(np.uint32).reshape(count, -1), 4, in_order(inputs))
        return codes, array(scales.rows(first, count), np.uint8), 1 / (divisor.floats().item() or math.nan)

    return nvfp4.nvfp4_tensor(parts, name, (outputs, inputs), read)


def _integer_matrix(parts: Parts, module: str, scheme: Mapping[str, Any]) -> Tensor:
    name = f"{module}.weight"
    bits = scheme.get("num_bits")
    if type(bits) is not int or not 1 <= bits <= 8:
        raise parts.unsupported(f"in {bits} bits")
    if scheme.get("strategy") == "block":
        raise parts.unsupported("in blocks of integers")
    packed = parts.optional(f"{module}.weight_packed", ("I32",), None, None)
    weight = packed or parts.take(name, ("I8",), None, None)
    outputs, inputs = weight.shape[0], weight.shape[1] * 32 // bits if packed else weight.shape[1]
    stated_shape = parts.optional(f"{module}.weight_shape", ("I64", "I32"), 2)
    scales = parts.take_any_shape(f"{module}.weight_scale", SCALE_TYPES)
    size = scheme.get("group_size")
    group_size = min(size, inputs) if type(size) is int and size > 0 else inputs
    groups = math.ceil(inputs / group_size)
    if scales.shape != (outputs, groups) and not scales.size == groups == 1:
        raise parts.corrupt(scales.name, f"has the shape {scales.shape}, where the config makes it {(outputs, groups)}")
    zeros = None
    if packed and not scheme.get("symmetric", True) and scales.size > 1:
        zeros = parts.take(f"{module}.weight_zero_point", ("I32",), math.ceil(outputs * bits / 32), groups)
    elif not scheme.get("symmetric", True):
        zeros = parts.take(f"{module}.weight_zero_point", ("I8",), *scales.shape)
    idle_zeros = parts.tensors.pop(f"{module}.weight_zero_point", None)  # which old symmetric files have
    order = parts.optional(f"{module}.weight_g_idx", ("I32",), inputs)
    middle = np.uint8(2 ** (bits - 1))

    def read_codes(first: int, count: int, places: Indices) -> Codes:
        if stated_shape and array(stated_shape, f"<i{stated_shape.num_bytes // 2}").tolist() != [outputs, inputs]:
            raise parts.corrupt(stated_shape.name, f"is not {[outputs, inputs]}, as its matrix's is in {bits} bits")
        if idle_zeros and idle_zeros.read().any():
            raise parts.corrupt(idle_zeros.name, "is not 0, though the config says that the weights are symmetric")
        if packed:
            return unpack(array(packed.rows(first, count), np.uint32), bits, places)
        codes: Codes = array(weight.rows(first, count), np.uint8) + middle
        return codes.take(np.argsort(places), axis=1) if order else codes

    def read_zeros() -> Codes:
        assert zeros is not None
        if zeros.dtype == "I32":
            return unpack(array(zeros, np.uint32).T, bits, in_order(outputs)).T
        return np.broadcast_to(array(zeros, np.uint8) + middle, (outputs, groups))

    def read_groups() -> Indices:
        assert order is not None
        stored = array(order, np.int32)
        return in_order(inputs) // np.int32(group_size) if (stored == -1).all() else stored  # -1 is unset

    matrix = IntegerMatrix(
        name=name,
        origin=_ORIGIN,
        shape=(outputs, inputs),
        bits=bits,
        group_size=group_size,
        read_codes=read_codes,
        read_scales=lambda: np.broadcast_to(scales.floats(), (outputs, groups)),
        read_zeros=read_zeros if zeros else None,
        read_groups=read_groups if order else None,
    )
    return integer_tensor(parts, matrix)
