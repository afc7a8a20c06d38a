"""Quantized safetensors. Each format's reader joins the tensors that make up a matrix into one, which decodes as
it is read. Nothing but the files' headers is read before that.
"""

from collections.abc import Callable, Mapping
from typing import Any

from tokenloom.errors import SetupError
from tokenloom.models.checkpoint import Tensor
from tokenloom.models.quantized.awq import join_awq
from tokenloom.models.quantized.compressed_tensors import join_compressed_tensors
from tokenloom.models.quantized.exl2 import join_exl2
from tokenloom.models.quantized.exl3 import join_exl3
from tokenloom.models.quantized.fp8 import join_fp8
from tokenloom.models.quantized.gptq import join_gptq
from tokenloom.models.quantized.mxfp4 import join_mxfp4
from tokenloom.models.quantized.parts import Parts

_READERS: dict[str, Callable[[Parts], None]] = {
    "awq": join_awq,
    "compressed-tensors": join_compressed_tensors,
    "exl2": join_exl2,
    "exl3": join_exl3,
    "fp8": join_fp8,
    "gptq": join_gptq,
    "mxfp4": join_mxfp4,
}
# We round activations and the cache in our own way, so their scales are of no use.
_UNUSED = (
    *(f".{kind}_scale" for kind in ("input", "input_global", "output", "activation", "q", "k", "v", "kv", "prob")),
    *(f".{kind}_zero_point" for kind in ("input", "output", "q", "k", "v")),
    "_proj_activation_scale",
)
_TELLING_TENSORS = {".q_weight": "exl2", ".trellis": "exl3"}  # ExLlama's older folders have a plain model's config


def join_quantized(model_name: str, settings: Any, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors as a plain model has them. `settings` is the config's quantization_config."""
    if settings and not isinstance(settings, dict):
        raise SetupError(f"{model_name}: quantization_config in the config must be an object")
    told = (method for ending, method in _TELLING_TENSORS.items() if any(name.endswith(ending) for name in tensors))
    method = str(settings.get("quant_method", "an unknown method")).lower() if settings else next(told, None)
    if method is None:
        if any(name.endswith((".qweight", ".weight_packed")) for name in tensors):
            raise SetupError(f"{model_name} is quantized, but its config has no quantization_config that says how")
        return dict(tensors)
    parts = Parts(model_name, method, settings or {}, tensors)
    if method not in _READERS:
        raise parts.unsupported("")
    _READERS[method](parts)
    return {name: tensor for name, tensor in parts.tensors.items() if not name.endswith(_UNUSED)}
