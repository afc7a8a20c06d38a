"""Quantized matrices of random bits, in each format that safetensors files have. It needs only NumPy.

A case is a quantization_config, and a function from a generator and a shape to one module's tensors. A tensor is
an array, or a pair of safetensors' name for its type and its bytes.
"""

import json
import math
from functools import partial

import numpy as np

TYPE_NAMES = {"float32": "F32", "float16": "F16", "int64": "I64", "int32": "I32", "int16": "I16", "int8": "I8"}
TYPE_NAMES |= {"uint8": "U8"}
SHAPE = (256, 384)  # at which makers.json was made


def bits_in(rng, dtype, *shape):
    return rng.integers(0, 256, (*shape[:-1], shape[-1] * np.dtype(dtype).itemsize), np.uint8).view(dtype)


def scales_for(rng, largest_code, *shape):
    """With which the weights are about as large as a model's."""
    return (rng.integers(512, 1024, shape) / 8192 / largest_code).astype(np.float16)


def shuffled_groups(rng, inputs, group):
    return (np.argsort(rng.integers(0, 2**62, inputs)) // group).astype(np.int32)


def gptq(rng, outputs, inputs, bits, group_size, sym, desc_act, checkpoint_format, **_):
    group = inputs if group_size == -1 else group_size
    groups = math.ceil(inputs / group)
    zeros = bits_in(rng, np.int32, groups, outputs * bits // 32)
    if sym:
        code = 2 ** (bits - 1) - (checkpoint_format == "gptq")
        stream = sum(code << bits * index for index in range(outputs)).to_bytes(outputs * bits // 8, "little")
        zeros[:] = np.frombuffer(stream, np.int32)
    return {
        "qweight": bits_in(rng, np.int32, inputs * bits // 32, outputs),
        "qzeros": zeros,
        "scales": scales_for(rng, 2 ** (bits - 1), groups, outputs),
        "g_idx": shuffled_groups(rng, inputs, group) if desc_act else np.arange(inputs, dtype=np.int32) // group,
    }


def awq(rng, outputs, inputs, group_size, **_):
    return {
        "qweight": bits_in(rng, np.int32, inputs, outputs // 8),
        "qzeros": bits_in(rng, np.int32, inputs // group_size, outputs // 8),
        "scales": scales_for(rng, 8, inputs // group_size, outputs),
    }


def e4m3(rng, *shape):
    codes = bits_in(rng, np.uint8, *shape)
    return "F8_E4M3", np.where(codes & 127 == 127, 0, codes).astype(np.uint8)  # that one is NaN


def fp8(rng, outputs, inputs, weight_block_size, **_):
    tiles = [math.ceil(size / tile) for size, tile in zip((outputs, inputs), weight_block_size or (), strict=False)]
    return {
        "weight": e4m3(rng, outputs, inputs),
        "weight_scale_inv": np.asarray(scales_for(rng, 128, *tiles), np.float32),
        "activation_scale": np.ones((), np.float32),
    }


def compressed(rng, outputs, inputs, config_groups, format, **_):
    weights = config_groups["group_0"]["weights"]
    bits = weights["num_bits"]
    groups = inputs // (weights.get("group_size") or inputs)
    shape = {"tensor": (1,), "block": (math.ceil(outputs / 128), math.ceil(inputs / 128))}
    scales = scales_for(rng, 2 ** (bits - 1), *shape.get(weights["strategy"], (outputs, groups)))
    if format == "float-quantized":
        return {"weight": e4m3(rng, outputs, inputs), "weight_scale": scales, "input_scale": np.ones(1, np.float32)}
    if format == "mxfp8-quantized":
        return {"weight": e4m3(rng, outputs, inputs), "weight_scale": rng.integers(114, 118, scales.shape, np.uint8)}
    if format == "int-quantized":
        zeros = {} if weights["symmetric"] else {"weight_zero_point": bits_in(rng, np.int8, *scales.shape)}
        return {"weight": bits_in(rng, np.int8, outputs, inputs), "weight_scale": scales, **zeros}
    nibbles = {"weight_packed": bits_in(rng, np.uint8, outputs, inputs // 2)}
    if format == "mxfp4-pack-quantized":
        return nibbles | {"weight_scale": rng.integers(119, 123, scales.shape, np.uint8)}
    if format == "nvfp4-pack-quantized":
        steps = "F8_E4M3", rng.integers(0, 127, scales.shape, np.uint8)
        return nibbles | {"weight_scale": steps, "weight_global_scale": np.array([5432.1], np.float32)}
    tensors = {
        "weight_packed": bits_in(rng, np.int32, outputs, inputs * bits // 32),
        "weight_scale": scales,
        "weight_shape": np.array([outputs, inputs], np.int64),
    }
    if not weights["symmetric"]:
        tensors["weight_zero_point"] = bits_in(rng, np.int32, outputs * bits // 32, groups)
    if weights.get("actorder") == "group":
        tensors["weight_g_idx"] = shuffled_groups(rng, inputs, weights["group_size"])
    return tensors


def exl3(rng, outputs, inputs, bits, codebook, has_signs=False, **_):
    outputs, inputs = outputs + -outputs % 128, inputs + -inputs % 128
    tensors = {"trellis": bits_in(rng, np.int16, inputs // 16, outputs // 16, int(16 * bits))}
    for name, size in (("su", inputs), ("sv", outputs)):
        if has_signs:
            tensors[name] = bits_in(rng, np.int16, size // 16)
        else:
            tensors[f"{name}h"] = scales_for(rng, 0.3, size) * (2 * rng.integers(0, 2, size, np.int8) - 1)
    if multiplier := {"mcg": 0xCBAC1FED, "mul1": 0x83DCD12D}.get(codebook):
        tensors[codebook] = np.array(multiplier, np.uint32).view(np.int32)
    return tensors


def exl2(rng, outputs, inputs, **_):
    """Groups of 32 in each number of bits from the most down, and then of 64 in the fewest."""
    outputs += -outputs % 32
    table, rows, left = [], 0, inputs
    while left:
        bits, size = ((8, 6, 5, 4, 3)[len(table)], 32) if len(table) < 5 else (2, min(64, left))
        table.append((bits, rows))
        rows, left = rows + size * bits // 32, left - size
    return {
        "q_weight": bits_in(rng, np.int32, rows, outputs),
        "q_groups": np.array(table, np.int16).ravel(),
        "q_scale": bits_in(rng, np.int32, len(table), outputs // 8),
        "q_scale_max": np.concatenate([scales_for(rng, 2 ** (bits - 2), 1) for bits, _ in table]),
        "q_invperm": shuffled_groups(rng, inputs, 1),
    }


def gptq_config(bits=4, group_size=128, sym=True, desc_act=False, checkpoint_format="gptq"):
    return {"quant_method": "gptq", **locals()}


def compressed_config(format, num_bits, strategy, type="int", symmetric=True, **more):
    weights = {"num_bits": num_bits, "strategy": strategy, "type": type, "symmetric": symmetric, **more}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups, "ignore": ["lm_head"]}


packed = partial(compressed_config, "pack-quantized")
WRITERS = {"gptq": gptq, "awq": awq, "fp8": fp8, "compressed-tensors": compressed, "exl3": exl3, "exl2": exl2}
# Each has its config, and the format that it is to run in.
CASES = {
    "gptq": (gptq_config(), "INT4"),
    "gptq desc_act": (gptq_config(group_size=32, desc_act=True), "INT4"),
    "gptq zeros": (gptq_config(sym=False, desc_act=True), "UINT4_G128"),
    "gptq v2": (gptq_config(group_size=64, sym=False, checkpoint_format="gptq_v2"), "UINT4_G32"),
    "gptq 2 bits": (gptq_config(2, group_size=-1), "INT4"),
    "gptq 3 bits": (gptq_config(3, sym=False), "UINT4_G128"),
    "gptq 8 bits": (gptq_config(8, desc_act=True), "INT8"),
    "gptq 8 bits zeros": (gptq_config(8, sym=False, desc_act=True), "F32"),
    "gptq small groups": (gptq_config(group_size=16), "F32"),
    "awq": ({"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}, "UINT4_G32"),
    "awq 128": ({"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm"}, "UINT4_G128"),
    "fp8 blocks": ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "F32"),
    "fp8 whole": ({"quant_method": "fp8", "weight_block_size": None}, "F32"),
    "int4": (packed(4, "group", group_size=128), "INT4"),
    "int4 zeros": (packed(4, "group", symmetric=False, group_size=32), "UINT4_G32"),
    "int4 g_idx": (packed(4, "group", group_size=32, actorder="group"), "INT4"),
    "int4 channels": (packed(4, "channel", symmetric=False), "UINT4_G128"),
    "int6": (packed(6, "group", group_size=32), "INT8"),
    "int8 packed": (packed(8, "channel"), "INT8"),
    "int8": (compressed_config("int-quantized", 8, "channel"), "INT8"),
    "int8 zeros": (compressed_config("int-quantized", 8, "tensor", symmetric=False), "F32"),
    "float8 channels": (compressed_config("float-quantized", 8, "channel", "float"), "F32"),
    "float8 whole": (compressed_config("float-quantized", 8, "tensor", "float"), "F32"),
    "float8 blocks": (compressed_config("float-quantized", 8, "block", "float", block_structure=[128, 128]), "F32"),
    "mxfp8": (compressed_config("mxfp8-quantized", 8, "group", "float", group_size=32), "F32"),
    "nvfp4": (compressed_config("nvfp4-pack-quantized", 4, "tensor_group", "float", group_size=16), "NVFP4"),
    "mxfp4": (compressed_config("mxfp4-pack-quantized", 4, "group", "float", group_size=32), "MXFP4"),
    "exl2": ({"quant_method": "exl2"}, "F32"),
    "exl3 signs": ({"quant_method": "exl3", "bits": 4, "codebook": "3inst", "has_signs": True}, "F32"),
    "exl3 2.5 bits": ({"quant_method": "exl3", "bits": 2.5, "codebook": "mul1"}, "F32"),
}
CASES |= {
    f"exl3 {codebook} {bits}": ({"quant_method": "exl3", "bits": bits, "codebook": codebook}, "F32")
    for bits, codebook in enumerate(["3inst", "mcg", "mul1"] * 2 + ["3inst", "mcg"], 1)
}


def module_of(case, shape=SHAPE, seed=0):
    config = CASES[case][0]
    return WRITERS[config["quant_method"]](np.random.default_rng(seed), *shape, **config)


def probes(weights):
    """A few numbers that each weight has a part in, in units of a typical one."""
    signs = np.random.default_rng(0).integers(0, 2, (4, *weights.shape)) * 2.0 - 1
    return (signs * weights).sum((1, 2)) / np.linalg.norm(weights.astype(np.float64))


def write_safetensors(path, tensors):
    """The library's own writer has no FP8 without torch."""
    header, data = {}, b""
    for name, tensor in tensors.items():
        dtype, values = tensor if isinstance(tensor, tuple) else (TYPE_NAMES[tensor.dtype.name], tensor)
        header[name] = {"dtype": dtype, "shape": values.shape, "data_offsets": [len(data), len(data) + values.nbytes]}
        data += values.tobytes()
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
