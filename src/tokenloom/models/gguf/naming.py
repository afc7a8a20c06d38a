"""GGUF's names for settings and tensors, turned into those of transformers. Each family adds its own exceptions."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tokenloom.models.architectures import FAMILIES
from tokenloom.models.architectures.family import GgufNames
from tokenloom.models.architectures.layers import gguf_expert_tensors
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
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "expert_shared_count": "n_shared_experts",
    "expert_weights_norm": "norm_topk_prob",
    "expert_weights_scale": "routed_scaling_factor",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_gating_func": "scoring_func",
    "attention.layer_norm_epsilon": "layer_norm_epsilon",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "nextn_predict_layers": "num_nextn_predict_layers",
    "pooling_type": "pooling_type",
    "rope.dimension_sections": "mrope_section",
}
_SCORING = {0: None, 1: "softmax", 2: "sigmoid"}
_ROPE = {
    "type": "rope_type",
    "factor": "factor",
    "original_context_length": "original_max_position_embeddings",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_attn_factor": "attention_factor",
    "yarn_ext_factor": "extrapolation_factor",
}
# Keys that are read below, that the tensors' shapes repeat, or that concern only images or sound.
_OTHER_KEYS = re.compile(
    r"rope\.(dimension_count|scale_linear|scaling\.finetuned)"
    r"|attention\.(sliding_window_pattern|value_length|value_length_swa)"
    r"|vocab_size|leading_dense_block_count|tensor_data_layout|.*_token_id"
    r"|(vision|audio|mm|classifier)\..*"
)
_OUTER = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_INNER = {
    "attn_norm": "input_layernorm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate_inp": "mlp.gate",
    "nextn.shared_head_norm": "shared_head.norm",
    **{f"nextn.{part}": part for part in ("enorm", "hnorm", "eh_proj")},
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v", "qkv")},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    **gguf_expert_tensors("mlp.experts"),
}


class Translation(NamedTuple):
    """What the same model would have in transformers' format."""

    config: dict[str, Any]
    tensors: dict[str, Tensor]
    unknown_keys: tuple[str, ...]  # of the file's architecture, apart from those that are 0 or false


def translate(metadata: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Translation:
    architecture = str(metadata.get("general.architecture"))
    prefix = f"{architecture}."
    own = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    model_type, names = _family(architecture, own)
    settings = {**_SETTINGS, **names.settings}
    config: dict[str, Any] = {"model_type": model_type, "sliding_window": None, "tie_word_embeddings": True}
    config |= {ours: own[theirs] for theirs, ours in settings.items() if theirs in own}
    config["vocab_size"] = tensors["token_embd.weight"].shape[0] if "token_embd.weight" in tensors else None
    config["rope_scaling"] = _rope_scaling(own, tensors)
    if type(scoring := config.get("scoring_func")) is int:
        config["scoring_func"] = _SCORING.get(scoring, f"expert_gating_func {scoring}")
    if type(layers := own.get("block_count")) is int and type(drafting := own.get("nextn_predict_layers")) is int:
        config["num_hidden_layers"] = layers - drafting
    if _has_usable_sizes(config):
        config.setdefault("head_dim", config["hidden_size"] // config["num_attention_heads"])
        config.setdefault("num_key_value_heads", config["num_attention_heads"])
        if type(rotated := own.get("rope.dimension_count")) is int:
            config["partial_rotary_factor"] = (rotated + 0.5) / config["head_dim"]  # the half survives rounding down
    pattern = own.get("attention.sliding_window_pattern")
    if isinstance(pattern, list):
        config["layer_types"] = ["sliding_attention" if slides else "full_attention" for slides in pattern]
    elif pattern:
        config["sliding_window_pattern"] = pattern

    known = {*settings, *(f"rope.scaling.{key}" for key in _ROPE)}
    if own.get("rope.scaling.attn_factor") == 1 or "rope_factors_long.weight" in tensors:
        known.add("rope.scaling.attn_factor")
    unknown = [
        prefix + key for key, value in own.items() if value and key not in known and not _OTHER_KEYS.fullmatch(key)
    ]
    return Translation(config, _renamed(tensors, names, config.get("head_dim")), tuple(unknown))


def _family(architecture: str, own: Mapping[str, Any]) -> tuple[str, GgufNames]:
    """The model_type and the names. A type that is not ours is marked, lest it happen to equal one that is."""
    is_mixtral = architecture == "llama" and own.get("expert_count")
    for family in FAMILIES:
        if family.gguf is not None and architecture in family.gguf.architectures and not is_mixtral:
            return family.model_types[0], family.gguf
    return f"{architecture} (GGUF)", GgufNames((architecture,))


def _has_usable_sizes(config: Mapping[str, Any]) -> bool:
    """If not, the file is corrupt or has sizes for each layer, and is refused by name later."""
    sizes = (config.get("hidden_size"), config.get("num_attention_heads"), config.get("head_dim", 1))
    if not all(type(size) is int and size > 0 for size in sizes):
        return False
    return bool(config["num_attention_heads"] <= config["hidden_size"])


def _rope_scaling(own: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> dict[str, Any] | None:
    rope = {"factor": own["rope.scale_linear"]} if own.get("rope.scale_linear") else {}  # in early files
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
    outer = {**_OUTER, **names.outer_tensors}
    inner = {**_INNER, **names.layer_tensors}
    renamed = {}
    for name, tensor in tensors.items():
        layer = re.fullmatch(r"blk\.(\d+)\.(.+)", name)
        if layer is None:
            name = _new_name(name, outer) or name
        elif new_name := _new_name(layer[2], inner):
            name = f"model.layers.{layer[1]}.{new_name}"
            if names.interleaves_rope and layer[2].startswith(("attn_q.", "attn_k.")):
                tensor = _halves_apart(tensor, head_size)
        renamed[name] = replace(tensor, name=name)
    return renamed


def _new_name(name: str, table: Mapping[str, str]) -> str | None:
    """The table has either the whole name, or its module's."""
    module, _, suffix = name.rpartition(".")
    if name in table or module not in table:
        return table.get(name)
    is_stack = name.endswith("_exps.weight")  # transformers gives stacked experts no suffix
    return table[module] if is_stack else f"{table[module]}.{suffix}"


def _halves_apart(tensor: Tensor, head_size: Any) -> Tensor:
    """These files put the two dimensions that rotate together side by side. We want them half a head apart."""
    if type(head_size) is not int or head_size < 2 or head_size % 2 or tensor.shape[0] % head_size:
        return tensor  # the architecture is going to refuse its shape
    order = np.arange(tensor.shape[0]).reshape(-1, head_size // 2, 2).swapaxes(1, 2).ravel()
    return replace(tensor.take_rows(order.tolist()), whole_rows=0, picked_rows=())  # now it is as in transformers
