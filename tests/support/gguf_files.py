"""Writes GGUF files with the gguf package, under the names that its own tables give."""

import json

import gguf
import numpy as np

from tokenloom.models.folder import read_folder
from tokenloom.models.gguf.tensor_types import TYPES

ARCHITECTURES = {"mistral": "llama", "qwen3_moe": "qwen3moe", "gemma3_text": "gemma3"}
F16_OFFSETS = {
    **dict.fromkeys(["Q4_K", "Q5_K", "Q4_1", "Q5_1"], (0, 2)),
    **dict.fromkeys(["MXFP4", "NVFP4", "IQ1_M"], ()),
    "Q6_K": (208,),
    "Q3_K": (108,),
    "Q2_K": (80, 82),
    "TQ1_0": (52,),
    "TQ2_0": (64,),
}
BLOCKS = {name: (size, length) for name, size, length in TYPES.values()}
QUANTS = [name for name, (size, _) in BLOCKS.items() if size > 1 and name not in ("Q8_1", "Q8_K")]


def dequantized(data, kind):
    """By the gguf package, apart from the two types that it lacks."""
    if kind not in ("Q1_0", "Q2_0"):
        return gguf.dequantize(data.reshape(len(data), -1), gguf.GGMLQuantizationType[kind])
    bits = np.unpackbits(data[..., 2:], axis=-1, bitorder="little").astype(np.float32)
    values = 2 * bits - 1 if kind == "Q1_0" else bits[..., 0::2] + 2 * bits[..., 1::2] - 1
    return (values * data[..., :2].copy().view(np.float16)).reshape(len(data), -1)


def random_blocks(kind, outputs, inputs):
    """Random stored data, with the highest codes in its first row, and the weights that it stands for."""
    rng = np.random.default_rng(0)
    size, length = BLOCKS[kind]
    data = rng.integers(0, 256, (outputs, inputs // size, length), np.uint8)
    data[0] = 127 if kind == "Q8_0" else 255
    if kind == "MXFP4":
        data[0] = 0x77
        data[..., 0] = rng.integers(100, 125, data.shape[:2])  # most of which f16 could not hold
    if kind == "NVFP4":
        data[0] = 0x77
        data[..., :4] %= 127
    if kind == "IQ1_M":
        data[..., 55] &= 0xAF  # the top of its factor
    for offset in F16_OFFSETS.get(kind, (0,)):
        factors = rng.normal(0, 0.01, (*data.shape[:2], 1))
        factors[-1] /= 1000  # subnormal
        data[..., offset : offset + 2] = factors.astype(np.float16).view(np.uint8)
    return data, dequantized(data, kind)


def add_tokenizer(writer, folder, size):
    spec = json.loads((folder / "tokenizer.json").read_text())
    vocab = {text: token for text, token in spec["model"]["vocab"].items() if token < size}
    special = {token["id"] for token in spec["added_tokens"]}
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in spec["model"]["merges"]]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocab, key=vocab.get))
    writer.add_token_types([3 if token in special else 1 for token in range(size)])
    writer.add_token_merges([merge for merge in merges if merge.replace(" ", "") in vocab])
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    writer.add_add_bos_token(False)
    writer.add_chat_template(read_folder("model", folder).chat_templates["default"])


def add_settings(writer, config):
    writer.add_block_count(config["num_hidden_layers"])
    if config["model_type"] == "mamba":
        keys = {
            "conv_kernel": "conv_kernel",
            "inner_size": "intermediate_size",
            "state_size": "state_size",
            "time_step_rank": "time_step_rank",
        }
        for theirs, ours in keys.items():
            getattr(writer, f"add_ssm_{theirs}")(config[ours])
        config = config | {"intermediate_size": 0, "num_attention_heads": 0, "num_key_value_heads": 0}
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config.get("rms_norm_eps", 1e-5))
    rope = config.get("rope_parameters", config)
    writer.add_rope_freq_base(rope.get("full_attention", rope).get("rope_theta", 1e4))
    optional = {
        "head_dim": (writer.add_key_length, writer.add_value_length),
        "sliding_window": (writer.add_sliding_window,),
        "num_experts": (writer.add_expert_count,),
        "num_local_experts": (writer.add_expert_count,),
        "num_experts_per_tok": (writer.add_expert_used_count,),
        "moe_intermediate_size": (writer.add_expert_feed_forward_length,),
    }
    for key, adders in optional.items():
        for add in adders if config.get(key) else ():
            add(config[key])


def converted(model, architecture):
    """Each tensor as llama.cpp's converter would store it."""
    config, stacks = model.config, {}
    for name, tensor in model.tensors.items():
        values = tensor.floats()
        if ".experts." in name:
            head, _, tail = name.partition(".experts.")
            stacks.setdefault(f"{head}.experts.{tail.partition('.')[2]}", {})[int(tail.partition(".")[0])] = values
            continue
        if architecture in ("llama", "smollm3") and ("q_proj" in name or "k_proj" in name):
            heads = config["num_attention_heads" if "q_proj" in name else "num_key_value_heads"]
            values = values.reshape(heads, 2, -1, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)
        if architecture == "gemma3" and name.endswith("norm.weight"):
            values = values + 1
        yield name, -np.exp(values) if name.endswith("A_log") else values.squeeze()
    for name, experts in stacks.items():
        yield name, np.stack([experts[index] for index in sorted(experts)])


def write_gguf(folder, path, kind="F32", split=False):
    """Returns the path of the file, or of its last part."""
    model = read_folder("model", folder)
    architecture = ARCHITECTURES.get(model.config["model_type"], model.config["model_type"])
    code = next(code for code, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(code, model.config["num_hidden_layers"])
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=20 * split)
    add_settings(writer, model.config)
    add_tokenizer(writer, folder, model.config["vocab_size"])
    for name, values in converted(model, architecture):
        stored = gguf.GGMLQuantizationType[kind if values.ndim > 1 else "F32"]
        writer.add_tensor(
            names.get_name(name, (".weight", ".bias")),
            gguf.quantize(np.ascontiguousarray(values), stored),
            raw_dtype=stored,
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[-1]
