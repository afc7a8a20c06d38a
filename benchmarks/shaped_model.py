"""Writes a model with random weights in a real model's layer shapes, for races where the real one cannot be had.

It has SmolLM2's tokenizer, so its head is smaller than the real model's. Its text is noise that may loop, so race it
with --no-speculation. A random router spreads rows over its experts more evenly than a trained one.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

VOCAB_SIZE = 49152
SHAPES: dict[str, dict[str, Any]] = {
    "qwen3.5-0.8b": {
        "model_type": "qwen3_5_text",
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
    },
    "gemma4-e2b": {
        "model_type": "gemma4_text",
        "hidden_size": 1536,
        "intermediate_size": 6144,
        "num_hidden_layers": 35,
        "num_key_value_heads": 1,
        "num_kv_shared_layers": 20,
        "use_double_wide_mlp": True,
        "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
        "vocab_size_per_layer_input": VOCAB_SIZE,
        "final_logit_softcapping": 30.0,
    },
    # Only the cache has the real shape. The rest is as small as can be.
    "gemma4-26b-cache": {
        "model_type": "gemma4_text",
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_attention_heads": 8,
        "num_key_value_heads": 8,
        "num_global_key_value_heads": 2,
        "attention_k_eq_v": True,
        "sliding_window": 1024,
        "hidden_size_per_layer_input": 0,
    },
    # 4 of its 24 layers.
    "gpt-oss-20b": {"model_type": "gpt_oss", "num_hidden_layers": 4, "num_local_experts": 32},
}


def replace_experts_by_mxfp4(folder: Path) -> None:
    """As gpt-oss is published: random codes, under scales that give the weights their usual size."""
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        shape = (experts, outputs, inputs // 32)
        tensors[f"{name}_blocks"] = torch.randint(0, 256, (*shape, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(119, 121, shape, dtype=torch.uint8)
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("folder", type=Path)
    given = parser.parse_args()
    config = AutoConfig.for_model(**SHAPES[given.shape], vocab_size=VOCAB_SIZE, bos_token_id=1, eos_token_id=2)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if not config.tie_word_embeddings:
        model.get_input_embeddings().weight.data *= 50  # so that a row's own token picks its experts
    model.save_pretrained(given.folder)
    AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").save_pretrained(given.folder)
    if config.model_type == "gpt_oss":
        replace_experts_by_mxfp4(given.folder)


if __name__ == "__main__":
    main()
