"""Writes makers.json: what each format's own libraries make of the matrices in quantized.py.

Those libraries need a torch of their own, so run it apart, with gptqmodel 7.7, compressed-tensors 0.21 and
transformers installed. Scales are widened first, so that nothing is rounded to 16 bits on the way.
"""

import json
from pathlib import Path

import numpy as np
import torch
from quantized import CASES, SHAPE, module_of, probes


def as_torch(tensor):
    if isinstance(tensor, tuple):
        return torch.from_numpy(tensor[1]).view(torch.float8_e4m3fn)
    return torch.from_numpy(tensor.astype(np.float32) if tensor.dtype == np.float16 else tensor)


def gptq(config, tensors):
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v1_to_v2_format_module

    settings = {key: config[key] for key in ("bits", "group_size", "sym", "desc_act")}
    module = TorchLinear(**settings, in_features=SHAPE[1], out_features=SHAPE[0], register_buffers=True)
    for name, tensor in tensors.items():
        setattr(module, name, tensor)
    if config["checkpoint_format"] == "gptq":
        convert_gptq_v1_to_v2_format_module(module, config["bits"], torch.int32)
    return module.dequantize_weight().T


def awq(config, tensors):
    from gptqmodel.quantization.awq.utils.packing_utils import dequantize_gemm

    return dequantize_gemm(**tensors, bits=4, group_size=config["group_size"]).T


def fp8(config, tensors):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    return Fp8Dequantize(None)._dequantize_one(tensors["weight"], tensors["weight_scale_inv"], torch.float32)


def compressed(config, tensors):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import QuantizationScheme
    from compressed_tensors.quantization.lifecycle.forward import dequantize

    group = config["config_groups"]["group_0"]
    if group["weights"].get("actorder"):  # which the package no longer reads
        return None
    scheme = QuantizationScheme(**group)
    if config["format"] == "nvfp4-pack-quantized":  # its own `decompress` rounds to bf16
        values = unpack_fp4_from_uint8(tensors["weight_packed"], *SHAPE, dtype=torch.float32)
        scales, divisor = tensors["weight_scale"].float(), tensors["weight_global_scale"]
        return dequantize(values, scales, args=scheme.weights, global_scale=divisor, dtype=torch.float32)
    return BaseCompressor.get_value_from_registry(config["format"]).decompress(tensors, scheme)["weight"]


def exl3(config, tensors):
    from gptqmodel.nn_modules.exllamav3_torch import ExllamaV3TorchLinear

    if config["bits"] % 1 or config.get("has_signs"):  # which only exllamav3's GPU code reads
        return None
    module = ExllamaV3TorchLinear.from_tensors(in_features=SHAPE[1], out_features=SHAPE[0], name="", tensors=tensors)
    return module.get_weight_tensor(torch.float32).T


def main():
    readers = {"gptq": gptq, "awq": awq, "fp8": fp8, "compressed-tensors": compressed, "exl3": exl3}
    lines = []
    for case, (config, _) in CASES.items():
        tensors = {name: as_torch(tensor) for name, tensor in module_of(case).items()}
        weights = readers[config["quant_method"]](config, tensors) if config["quant_method"] in readers else None
        if weights is not None:
            weights = weights.float().numpy()
            numbers = [float(f"{number:.8g}") for number in (np.linalg.norm(weights.astype(float)), *probes(weights))]
            lines.append(f"  {json.dumps(case)}: {numbers}")
    Path(__file__).with_suffix(".json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
