"""GGUF's names for settings and tensors, turned into those of transformers. Each family adds its own exceptions."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenloom.models.architectures import FAMILIES
from tokenloom.models.architectures.family import GgufNames
from tokenloom.models.checkpoint import Tensor

_SETTINGS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.causal": "is_causal",
    "attention.clamp_kqv": "clip_qkv",
    "attention.max_alibi_bias": "alibi",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "rope.freq_base": "rope_theta",
    "rope.freq_base_swa": "rope_local_base_freq",
    "rope.global.freq_base": "rope_theta",  # these two are Ollama's
    "rope.local.freq_base": "rope_local_base_freq",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}
_ROPE = {
    "type": "rope_type",
    "factor": "factor",
    "original_context_length": "original_max_position_embeddings",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
}
_OUTER = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_INNER = {
    "attn_norm": "input_layernorm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate_inp": "mlp.gate",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v", "qkv")},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    **{f"ffn_{part}_exps": f"mlp.experts.{part}_proj" for part in ("gate", "up", "down", "gate_up")},
}


def translate(metadata: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The config and the tensors that the same model would have in transformers' format."""
    architecture = str(metadata.get("general.architecture"))
    own = {key.removeprefix(f"{architecture}."): value for key, value in metadata.items()}
    config: dict[str, Any] = {"sliding_window": None, "tie_word_embeddings": True}
    config |= {ours: own[theirs] for theirs, ours in _SETTINGS.items() if theirs in own}
    config["model_type"], names = _family(architecture, config)
    config["vocab_size"] = tensors["token_embd.weight"].shape[0] if "token_embd.weight" in tensors else None
    config["rope_scaling"] = _rope_scaling(own, tensors)
    if _has_usable_sizes(config):
        config.setdefault("head_dim", config["hidden_size"] // config["num_attention_heads"])
        config.setdefault("num_key_value_heads", config["num_attention_heads"])
        if type(rotated := own.get("rope.dimension_count")) is int:
            config["partial_rotary_factor"] = (rotated + 0.5) / config["head_dim"]  # the half survives rounding down
        config |= names.implied_config(config)
    config.setdefault("rope_theta", 1e4)
    pattern = own.get("attention.sliding_window_pattern")
    if isinstance(pattern, list):
        config["layer_types"] = ["sliding_attention" if slides else "full_attention" for slides in pattern]
    elif pattern:
        config["sliding_window_pattern"] = pattern
    return config, _renamed(tensors, names, config.get("head_dim"))


def _family(architecture: str, config: Mapping[str, Any]) -> tuple[str, GgufNames]:
    """The model_type and the names. A type that is not ours is marked, lest it happen to equal one that is."""
    is_mixtral = architecture == "llama" and config.get("num_experts")
    for family in FAMILIES:
        if family.gguf is not None and family.gguf.architecture == architecture and not is_mixtral:
            return family.model_types[0], family.gguf
    return f"{architecture} (GGUF)", GgufNames(architecture)


def _has_usable_sizes(config: Mapping[str, Any]) -> bool:
    """If not, the file is corrupt or has sizes for each layer, and is refused by name later."""
    sizes = (config.get("hidden_size"), config.get("num_attention_heads"), config.get("head_dim", 1))
    if not all(type(size) is int and size > 0 for size in sizes):
        return False
    return bool(config["num_attention_heads"] <= config["hidden_size"])


def _rope_scaling(own: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> dict[str, Any] | None:
    rope = {}
    for theirs, ours in _ROPE.items():
        if (value := own.get(f"rope.scaling.{theirs}")) not in (None, "none", 0):
            rope[ours] = value
    if "rope_factors_long.weight" in tensors and "rope_factors_short.weight" in tensors:
        rope["rope_type"] = "longrope"
        rope["long_factor"] = tensors["rope_factors_long.weight"].floats().tolist()
        rope["short_factor"] = tensors["rope_factors_short.weight"].floats().tolist()
        rope["attention_factor"] = own.get("rope.scaling.attn_factor")
    if "factor" in rope or "rope_type" in rope:
        return {"rope_type": "linear", **rope}
    return None


def _renamed(tensors: Mapping[str, Tensor], names: GgufNames, head_size: Any) -> dict[str, Tensor]:
    inner = {**_INNER, **names.layer_tensors}
    renamed = {}
    for name, tensor in tensors.items():
        module, _, suffix = name.rpartition(".")
        if module in _OUTER:
            name = f"{_OUTER[module]}.{suffix}"
        elif (found := re.fullmatch(r"blk\.(\d+)\.(\w+)", module)) and found[2] in inner:
            is_stack = name.endswith("_exps.weight")  # transformers gives stacked experts no suffix
            name = f"model.layers.{found[1]}.{inner[found[2]]}"
            if not is_stack:
                name += f".{suffix}"
            if names.interleaves_rope and found[2] in ("attn_q", "attn_k"):
                tensor = _halves_apart(tensor, head_size)
        renamed[name] = replace(tensor, name=name)
    return renamed


def _halves_apart(tensor: Tensor, head_size: Any) -> Tensor:
    """These files put the two dimensions that rotate together side by side. We want them half a head apart."""
    if type(head_size) is not int or head_size < 2 or head_size % 2 or tensor.shape[0] % head_size:
        return tensor  # the architecture is going to refuse its shape

    def read(offset: int, size: int) -> NDArray[np.uint8]:
        pairs = tensor.read().reshape(tensor.shape[0] // head_size, head_size // 2, 2, -1)
        return pairs.swapaxes(1, 2).ravel()[offset : offset + size]

    return replace(tensor, source=read, offset=0)
