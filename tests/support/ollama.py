"""Ollama's store, and the ways in which its converter's headers differ from llama.cpp's."""

import hashlib
import json
import re


def add_to_store(store, name, config=None, **layers):
    """`name` is the manifest's whole path. A layer is bytes, text, or a value for JSON."""

    def entry(media_type, value):
        data = value if isinstance(value, bytes) else (value if isinstance(value, str) else json.dumps(value)).encode()
        digest = hashlib.sha256(data).hexdigest()
        (store / "blobs" / f"sha256-{digest}").write_bytes(data)
        return {"mediaType": media_type, "digest": f"sha256:{digest}", "size": len(data)}

    path = store / "manifests" / name
    for folder in (store / "blobs", path.parent):
        folder.mkdir(parents=True, exist_ok=True)
    manifest = {
        "schemaVersion": 2,
        "config": entry("application/vnd.docker.container.image.v1+json", config or {"model_format": "gguf"}),
        "layers": [entry(f"application/vnd.ollama.image.{kind}", value) for kind, value in layers.items()],
    }
    path.write_text(json.dumps(manifest))
    return path


def _qwen(own):
    interval, heads = own["full_attention_interval"], own["attention.head_count_kv"]
    counts = [heads * ((layer + 1) % interval == 0) for layer in range(own["block_count"])]
    sections = dict.fromkeys(("mrope_sections", "rope.mrope_section", "rope.dimension_sections"), (11, 11, 10))
    more = {"rope.mrope_interleaved": True, "ssm.v_head_reordered": True, "image_token_id": 7, "vision.block_count": 1}
    return {"attention.head_count_kv": counts, "attention.recurrent_layers": None, **sections, **more}


def _mistral(own):
    moved = {
        "rope.scaling.yarn_beta_fast": "rope.scaling.beta_fast",
        "rope.scaling.yarn_beta_slow": "rope.scaling.beta_slow",
        "rope.scaling.yarn_log_multiplier": "rope.scaling.mscale_all_dim",
        "attention.temperature_scale": "rope.scaling_beta",
    }
    own = {"rope.scaling.yarn_beta_fast": 32.0, "rope.scaling.yarn_beta_slow": 1.0, **own}  # it always writes these
    more = {"rope.scaling.mscale": 1.0, "image_token_index": 10, "spatial_merge_size": 2}
    return dict.fromkeys(moved) | {theirs: own[ours] for ours, theirs in moved.items()} | more


def _glm(own):
    changes = {"attention.head_count_kv": own["attention.head_count"]}
    for key in ("attention.key_length", "attention.value_length"):
        changes |= {key: own[f"{key}_mla"], f"{key}_mla": own[key]}
    return changes


# By a family of support/families.py: its architecture, its changed keys (None drops one), and its tensors' names.
DIALECTS = {
    "qwen3.5": (None, _qwen, {r"ssm_dt\.bias": "ssm_dt"}),
    "qwen3.5 moe": (None, lambda own: _qwen(own) | {"norm_top_k_prob": True}, {r"ssm_dt\.bias": "ssm_dt"}),
    "gemma4 moe": (
        None,
        lambda own: {"audio.block_count": 1},
        {r"ffn_down_exps\.scale": "ffn_gate_inp.per_expert_scale"},
    ),
    "gpt-oss mxfp4": (
        "gptoss",
        lambda own: {"rope.scaling.type": None, "expert_feed_forward_length": None},
        {"attn_output": "attn_out", r"attn_sinks\.weight": "attn_sinks", "post_attention_norm": "ffn_norm"},
    ),
    "lfm2": (None, lambda own: {"feed_forward_length": 12288}, {"token_embd_norm": "output_norm"}),
    "ministral3": (None, _mistral, {}),
    "glm": ("glm4moelite", _glm, {}),
    "nemotron moe": (
        "nemotron_h_omni",
        lambda own: {"moe_latent_size": None},
        {"ffn_latent_down": "ffn_latent_in", "ffn_latent_up": "ffn_latent_out"},
    ),
}


def as_ollama_writes(family, metadata, tensors):
    architecture, changes, renames = DIALECTS[family]
    prefix = metadata["general.architecture"] + "."
    architecture = architecture or metadata["general.architecture"]
    own = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    header = {key: value for key, value in metadata.items() if not key.startswith(prefix)}
    header |= {f"{architecture}.{key}": value for key, value in (own | changes(own)).items() if value is not None}
    header["general.architecture"] = architecture
    if family in ("gpt-oss mxfp4", "lfm2", "ministral3", "glm"):
        header["tokenizer.ggml.pre"] = "default"
    for pattern, replacement in renames.items():
        tensors = {re.sub(pattern, replacement, name): tensor for name, tensor in tensors.items()}
    others = dict.fromkeys(("v.blk.0.attn_q.weight", "mm.0.weight", "mtp.fc.weight"), tensors["token_embd.weight"])
    return header, tensors | others
