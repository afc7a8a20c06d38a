"""ExLlamaV2's EXL2. The inputs are sorted by importance, and each group of them has its own number of bits."""

import numpy as np

from tokenloom.models.checkpoint import Tensor
from tokenloom.models.quantized.codes import (
    INTEGERS,
    Floats,
    Indices,
    array,
    columns,
    in_order,
    padded,
    scale,
    unpack,
    unpack_into,
)
from tokenloom.models.quantized.parts import Parts

_BITS = (2, 3, 4, 5, 6, 8)


def join_exl2(parts: Parts) -> None:
    for module in parts.prefixes(".q_weight"):
        parts.put(_matrix(parts, module))


def _matrix(parts: Parts, module: str) -> Tensor:
    words = parts.take(f"{module}.q_weight", ("I32",), None, None)
    outputs = words.shape[1]
    largest = parts.take(f"{module}.q_scale_max", ("F16",), None)
    steps = parts.take(f"{module}.q_scale", ("I32",), largest.size, (outputs + 7) // 8)
    table = parts.take(f"{module}.q_groups", ("I16", "U16"), 2 * largest.size)
    stored_rows = parts.take(f"{module}.q_invperm", ("I32", "I16"), None)
    parts.tensors.pop(f"{module}.q_perm", None)  # its inverse
    inputs = stored_rows.size

    def read_order() -> Indices:
        """For each stored row, its input."""
        rows = array(stored_rows, np.uint32 if stored_rows.dtype == "I32" else np.uint16)
        order = np.argsort(rows).astype(np.int32)
        if not np.array_equal(rows[order], in_order(inputs)):
            raise parts.corrupt(stored_rows.name, "is not a permutation")
        return order

    def read_groups() -> tuple[Indices, Indices, Indices]:
        """Each group's bits; and where each begins and the last ends, in rows of words and in stored rows."""
        bits, starts = array(table, np.uint16).astype(np.int32).reshape(-1, 2).T
        starts = np.append(starts, np.int32(words.shape[0]))
        heights = np.diff(starts)
        if starts[0] == 0 and np.isin(bits, _BITS).all() and (heights > 0).all():
            firsts = np.append(0, np.cumsum(heights * 32 // bits)).astype(np.int32)
            if firsts[-2] < inputs <= firsts[-1] < inputs + 32:
                return bits, starts, np.minimum(firsts, inputs)
        raise parts.corrupt(table.name, f"does not share {words.shape[0]} rows of words among {inputs} inputs")

    def read(first: int, count: int) -> Floats:
        order = read_order()
        bits, starts, firsts = read_groups()
        own_words = columns(words, np.uint32, first, count).T
        codes = np.empty((count, inputs), np.uint8)
        groups = np.empty(inputs, np.int32)
        for group in range(len(bits)):
            places = order[firsts[group] : firsts[group + 1]]
            unpack_into(codes, own_words[:, starts[group] : starts[group + 1]], int(bits[group]), places)
            groups[places] = group
        roots = unpack(array(steps, np.uint32), 4, in_order(outputs)).T[first : first + count] + np.float16(1)
        # In f16, as when the codes were chosen. With 8 bits the factor is subnormal, and is rounded by up to 1%.
        with np.errstate(over="ignore", invalid="ignore"):
            scales = parts.finite(largest.name, roots * roots * (array(largest, np.float16) / np.float16(256)))
        return scale(codes, INTEGERS, groups, scales, (2 ** (bits - 1)).astype(np.float32))

    return padded(f"{module}.weight", "EXL2", (outputs, inputs), 32, read)
