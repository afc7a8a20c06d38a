"""Tiny models of the families that have more than plain attention, in sizes that are round in no way that matters."""

import json
from functools import cache

import numpy as np
from safetensors.numpy import load_file, save_file

from support import models

TOKENS = np.random.default_rng(0).integers(0, 300, 720).tolist()

QWEN = {
    "kind": "qwen3_5_text",
    "num_hidden_layers": 5,  # so that it ends with a recurrent layer
    "head_dim": 40,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 20,
    "linear_value_head_dim": 72,
}
QWEN_VISION = {"hidden_size": 32, "intermediate_size": 32, "depth": 1, "num_heads": 2, "out_hidden_size": 72}
QWEN_WITH_VISION = QWEN | {"wrapper": {"model_type": "qwen3_5", "vision_config": QWEN_VISION}}
QWEN_EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
GEMMA = {
    "kind": "gemma4_text",
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 2,
    "head_dim": 24,
    "global_head_dim": 56,
    "sliding_window": 70,
    "final_logit_softcapping": 2.0,
    "initializer_range": 0.03,
}
GEMMA_WIDE = GEMMA | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA_E2B = GEMMA | {
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 20,
    "vocab_size_per_layer_input": 300,
}
GPT_OSS = {
    "kind": "gpt_oss",
    "head_dim": 24,
    "sliding_window": 45,
    "num_local_experts": 5,
    "num_experts_per_tok": 2,
    "initializer_range": 0.1,
}
LFM_LAYERS = {"num_hidden_layers": 4, "layer_types": ["conv", "conv", "full_attention", "conv"]}
MINISTRAL = {
    "kind": "ministral3",
    "head_dim": 24,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e4,
        "factor": 8.0,
        "original_max_position_embeddings": 128,
        "mscale": 1.0,
        "mscale_all_dim": 0.6,
        "llama_4_scaling_beta": 0.3,
    },
}
GRANITE_MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.4,
    "logits_scaling": 1.5,
}
GRANITE = {
    "kind": "granitemoehybrid",
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "mamba_n_heads": 6,
    "mamba_n_groups": 2,
    "mamba_d_state": 20,
    "shared_intermediate_size": 56,
    "num_local_experts": 5,
    **GRANITE_MULTIPLIERS,
}
NEMOTRON = {
    "kind": "nemotron_h",
    "num_hidden_layers": ...,
    "layers_block_type": ["linear_attention", "mlp", "full_attention", "linear_attention", "mlp"],
    "head_dim": 20,
    "mamba_num_heads": 6,
    "mamba_head_dim": 32,
    "n_groups": 3,
    "ssm_state_size": 24,
}
GROUPED_EXPERTS = {
    "n_routed_experts": 9,
    "num_experts_per_tok": 3,
    "n_group": 3,
    "topk_group": 2,
    "moe_intermediate_size": 40,
    "routed_scaling_factor": 1.8,
}
GLM = {
    "kind": "glm4_moe_lite",
    "num_key_value_heads": 6,
    "kv_lora_rank": 44,
    "q_lora_rank": 36,
    "qk_nope_head_dim": 20,
    "qk_rope_head_dim": 12,
    "v_head_dim": 28,
    **GROUPED_EXPERTS,
}
FAMILIES = {
    "qwen3.5": QWEN,
    "qwen3.5 moe": QWEN | QWEN_EXPERTS | {"kind": "qwen3_5_moe_text", "shared_expert_intermediate_size": 24},
    "gemma4 e2b": GEMMA_E2B,
    "gemma4 12b": GEMMA_WIDE | {"kind": "gemma4_unified_text"},
    "gemma4 moe": GEMMA_WIDE
    | {
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": True,
        "num_experts": 5,
        "top_k_experts": 2,
        "moe_intermediate_size": 40,
    },
    "gpt-oss": GPT_OSS,
    "gpt-oss mxfp4": GPT_OSS | {"hidden_size": 96, "intermediate_size": 160},
    "lfm2": {"kind": "lfm2", **LFM_LAYERS, "block_multiple_of": 16},
    "lfm2 moe": {"kind": "lfm2_moe", **LFM_LAYERS, **QWEN_EXPERTS, "num_dense_layers": 1},
    "lfm3": {"kind": "lfm3", "num_hidden_layers": 6, "head_dim": 24, "sliding_window": 50},
    "ministral3": MINISTRAL,
    "granite": GRANITE,
    "granite dense": GRANITE
    | {
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "layer_types": ["full_attention"] * 3,
        "position_embedding_type": "rope",
    },
    "nemotron": NEMOTRON,
    "nemotron moe": NEMOTRON
    | GROUPED_EXPERTS
    | {
        "layers_block_type": ["linear_attention", "moe", "full_attention", "moe"],
        "moe_shared_expert_intermediate_size": 56,
        "moe_latent_size": 48,
    },
    "glm": GLM,
}
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


def edit_config(folder, change):
    path = folder / "config.json"
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


def without(config, *keys):
    return {key: value for key, value in config.items() if key not in keys}


def as_published(family, config):
    """The config as the first repositories spell it, which is also what llama.cpp's converter reads."""
    if family.startswith("gemma4"):
        config = without(config, "per_layer_config") | {"global_head_dim": 56}
        return config | {"num_global_key_value_heads": 1 if config["attention_k_eq_v"] else None}
    if family.startswith("granite"):
        names = {"linear_attention": "mamba", "full_attention": "attention"}
        return config | {"layer_types": [names.get(kind, kind) for kind in config["layer_types"]]}
    if family.startswith("nemotron"):
        letters = {
            "linear_attention": "M",
            "mamba": "M",
            "full_attention": "*",
            "attention": "*",
            "mlp": "-",
            "moe": "E",
        }
        pattern = "".join(letters[kind] for kind in config["layers_block_type"])
        config = without(config, "layers_block_type", *(() if "E" in pattern else ("num_experts_per_tok",)))
        return config | {"hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern)}
    if family == "lfm2":
        return without(config, "intermediate_size") | {"block_ff_dim": config["intermediate_size"]}
    if family == "glm":
        return config | {"num_nextn_predict_layers": 1, "first_k_dense_replace": 1, "topk_method": "noaux_tc"}
    return config


def store_as_mxfp4(folder):
    """Gives the experts random MXFP4 weights, as published. Returns the reference, which has their values."""
    rng, path = np.random.default_rng(0), folder / "model.safetensors"
    plain, packed = load_file(path), load_file(path)
    for name in [name for name in plain if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = packed.pop(name).shape
        blocks = packed[f"{name}_blocks"] = rng.integers(0, 256, (experts, outputs, inputs // 32, 16), np.uint8)
        scales = packed[f"{name}_scales"] = rng.integers(120, 123, blocks.shape[:-1], np.uint8)
        values = E2M1[np.stack([blocks & 15, blocks >> 4], -1)] * 2.0 ** (scales[..., None, None] - np.float32(127))
        plain[name] = np.ascontiguousarray(values.reshape(experts, outputs, inputs).swapaxes(1, 2))
    save_file(plain, path, {"format": "pt"})
    reference = models.reference(folder)
    for parameter in reference.parameters():  # it may have mapped the file
        parameter.data = parameter.data.clone()
    save_file(packed, path, {"format": "pt"})
    edit_config(folder, lambda config: config | {"quantization_config": {"quant_method": "mxfp4"}})
    return reference


@cache
def tiny(family, root):
    """Its folder, and transformers' logits for TOKENS."""
    folder = root / family.replace(" ", "-")
    reference = models.save_tiny(folder, **FAMILIES[family])
    if "mxfp4" in family:
        reference = store_as_mxfp4(folder)
    return folder, models.reference_logits(reference, TOKENS)


def assert_close(got, expected, typical=0.002):
    """Row by row. In a few rows two experts tie to within the cache's precision, and either choice is right."""
    errors = np.linalg.norm(got - expected, axis=1) / np.linalg.norm(expected, axis=1).mean()
    assert np.median(errors) < typical and np.quantile(errors, 0.95) < 5 * typical, np.quantile(errors, [0.5, 0.95, 1])
