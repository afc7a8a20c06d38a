"""GGUF's names for settings and tensors, turned into those of transformers."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenloom.models.checkpoint import Tensor

_MODEL_TYPES = {"qwen3moe": "qwen3_moe", "gemma3": "gemma3_text"} | {
    name: name for name in ("llama", "qwen2", "qwen3", "smollm3", "phi3")
}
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
_INNER_OF = {
    "phi3": {"ffn_up": "mlp.gate_up_proj"},
    "gemma3_text": {
        "post_attention_norm": "post_attention_layernorm",
        "ffn_norm": "pre_feedforward_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    },
}
_ROTATES_NEIGHBOURS = ("llama", "smollm3")
_GEMMA_27B_LAYERS = 62


def as_config(metadata: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    architecture = str(metadata.get("general.architecture"))
    own = {key.removeprefix(f"{architecture}."): value for key, value in metadata.items()}
    config: dict[str, Any] = {
        "sliding_window": None,
        "tie_word_embeddings": True,
        "norm_topk_prob": True,
        "rope_theta": 1e4,
    }
    config |= {ours: own[theirs] for theirs, ours in _SETTINGS.items() if theirs in own}
    # Mixtral calls itself llama. A name that is not ours is marked, lest it happen to equal a model_type.
    is_ours = architecture in _MODEL_TYPES and not (architecture == "llama" and config.get("num_experts"))
    config["model_type"] = _MODEL_TYPES[architecture] if is_ours else f"{architecture} (GGUF)"
    config["vocab_size"] = tensors["token_embd.weight"].shape[0] if "token_embd.weight" in tensors else None
    rope = {
        ours: own[key]
        for theirs, ours in _ROPE.items()
        if own.get(key := f"rope.scaling.{theirs}") not in (None, "none", 0)
    }
    if "rope_factors_long.weight" in tensors and "rope_factors_short.weight" in tensors:
        rope |= {f"{end}_factor": tensors[f"rope_factors_{end}.weight"].floats().tolist() for end in ("long", "short")}
        rope |= {"rope_type": "longrope", "attention_factor": own.get("rope.scaling.attn_factor")}
    config["rope_scaling"] = {"rope_type": "linear", **rope} if "factor" in rope or "rope_type" in rope else None
    width, heads = config.get("hidden_size"), config.get("num_attention_heads")
    if (
        type(width) is int
        and type(heads) is int
        and 0 < heads <= width
        and type(config.setdefault("head_dim", width // heads)) is int
    ):
        head_size = max(config["head_dim"], 1)
        if type(rotated := own.get("rope.dimension_count")) is int:
            config["partial_rotary_factor"] = (rotated + 0.5) / head_size
        config.setdefault("num_key_value_heads", heads)
        # The file does not say; libllama tells this one model by its depth too.
        config["query_pre_attn_scalar"] = (
            width // heads if config.get("num_hidden_layers") == _GEMMA_27B_LAYERS else head_size
        )
    if isinstance(pattern := own.get("attention.sliding_window_pattern"), list):
        config["layer_types"] = ["sliding_attention" if slides else "full_attention" for slides in pattern]
    elif pattern:
        config["sliding_window_pattern"] = pattern
    return config


def as_tensors(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    inner, renamed = _INNER | _INNER_OF.get(config["model_type"], {}), {}
    for name, tensor in tensors.items():
        module, _, suffix = name.rpartition(".")
        if module in _OUTER:
            name = f"{_OUTER[module]}.{suffix}"
        elif (found := re.fullmatch(r"blk\.(\d+)\.(\w+)", module)) and found[2] in inner:
            name = f"model.layers.{found[1]}.{inner[found[2]]}" + (
                "" if name.endswith("_exps.weight") else f".{suffix}"
            )
            if found[2] in ("attn_q", "attn_k") and config["model_type"] in _ROTATES_NEIGHBOURS:
                tensor = _halves_apart(tensor, config.get("head_dim"))
        renamed[name] = replace(tensor, name=name)
    return renamed


def _halves_apart(tensor: Tensor, head_size: Any) -> Tensor:
    """These files put the two dimensions that rotate together side by side. We want them half a head apart."""
    if type(head_size) is not int or head_size < 2 or head_size % 2 or tensor.shape[0] % head_size:
        return tensor  # the architecture is going to refuse its shape

    def read() -> NDArray[np.uint8]:
        return tensor.read().reshape(tensor.shape[0] // head_size, head_size // 2, 2, -1).swapaxes(1, 2).ravel()

    return replace(tensor, read=read)
