"""Tiny models of the families that see, each with its family's real chat template; and transformers' view of them."""

import json
from dataclasses import dataclass
from functools import cache

import numpy as np
from safetensors.numpy import load_file, save_file

from support import families, models
from support.client import VOCAB

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
IMAGE_TOKEN = 3  # the families' own tokens take the places of SmolLM2's, from this one on
HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
TOWER = {"hidden_size": 40, "intermediate_size": 52, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}


@dataclass(frozen=True)
class Seeing:
    text: dict
    wrapper: dict
    template: str
    tokens: tuple
    processor_class: str
    processor: dict
    max_tokens: int = 90  # an mmproj file has no such setting, so the flag has to give it


def _gemma4(text, vision, kind="gemma4", **wrapper):
    tower = TOWER | {"num_key_value_heads": 2, "head_dim": 20, "position_embedding_size": 4000}
    return Seeing(
        text | {"sliding_window": 45, "vocab_size_per_layer_input": VOCAB},
        {"model_type": kind, "vision_config": vision if wrapper else tower | vision, **wrapper},
        "gemma4_v10",
        ("<|image|>", "<|image>", "<image|>", "<|turn>", "<turn|>"),
        "Gemma4ImageProcessorPil",
        {"patch_size": 4, "max_soft_tokens": 70, "image_mean": [0.0] * 3, "image_std": [1.0] * 3},
        max_tokens=70,
    )


SEEING = {
    "smolvlm": Seeing(
        {"kind": "llama", "architectures": ["VLlama3ForCausalLM"]},
        {"model_type": "idefics3", "vision_config": TOWER | {"image_size": 32}, "scale_factor": 2, "pad_token_id": 0},
        "idefics3",
        ("<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"),
        "Idefics3ImageProcessorPil",
        HALVES | {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}},
        max_tokens=160,
    ),
    "qwen3.5": Seeing(
        families.QWEN
        | {"rope_parameters": {"rope_theta": 100.0, "partial_rotary_factor": 0.5, "mrope_section": [5, 3, 2]}},
        {
            "model_type": "qwen3_5",
            "vision_config": families.QWEN_VISION
            | {"depth": 2, "hidden_size": 40, "patch_size": 4, "num_position_embeddings": 36, "initializer_range": 0.1},
            "vision_start_token_id": IMAGE_TOKEN + 1,
            "vision_end_token_id": IMAGE_TOKEN + 2,
        },
        "qwen3_5_nothink",
        ("<|image_pad|>", "<|vision_start|>", "<|vision_end|>"),
        "Qwen2VLImageProcessorPil",
        HALVES | {"patch_size": 4, "size": {"shortest_edge": 64 * 64, "longest_edge": 90 * 64}},
    ),
    "gemma3": Seeing(
        {"kind": "gemma3_text", "head_dim": 24, "sliding_window": 40, "num_hidden_layers": 6}
        | {"query_pre_attn_scalar": 24},
        {"model_type": "gemma3", "vision_config": TOWER | {"image_size": 58, "vision_use_head": False}}
        | {"mm_tokens_per_image": 49},
        "gemma3",
        ("<image_soft_token>", "<start_of_image>", "<end_of_image>", "<start_of_turn>", "<end_of_turn>"),
        "Gemma3ImageProcessorPil",
        {**HALVES, "size": {"height": 58, "width": 58}, "image_seq_length": 49},
    ),
    "gemma4 e2b": _gemma4(families.GEMMA_E2B, {"use_clipped_linears": True}),
    "gemma4 31b": _gemma4(
        families.GEMMA_WIDE | {"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"},
        {"standardize": True},
    ),
    "gemma4 12b": _gemma4(
        families.GEMMA_WIDE
        | {"kind": "gemma4_unified_text", "moe_intermediate_size": 1, "use_bidirectional_attention": "vision"},
        {"patch_size": 4, "mm_embed_dim": 48, "output_proj_dims": 48, "mm_posemb_size": 100},
        kind="gemma4_unified",
        audio_config={"audio_embed_dim": 16},
    ),
}


@cache
def tiny(name, root):
    """Its folder."""
    family, folder = SEEING[name], root / f"seeing-{name.replace(' ', '-')}"
    models.save_tiny(folder, **family.text, vocab_size=VOCAB, wrapper=family.wrapper | {"image_token_id": IMAGE_TOKEN})
    _liven_tower(folder / "model.safetensors")
    spec = json.loads((folder / "tokenizer.json").read_text())
    for added, text in zip(spec["added_tokens"][IMAGE_TOKEN:], family.tokens, strict=False):
        spec["model"]["vocab"][text] = spec["model"]["vocab"].pop(added["content"])
        added["content"] = text
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}))
    (folder / "chat_template.jinja").write_text(models.chat_template(family.template))
    (folder / "preprocessor_config.json").write_text(json.dumps(family.processor))
    return folder


def _liven_tower(path):
    """As transformers makes them, some of these are all ones, zeros or infinite, and would hide a mistake."""
    weights, rng = load_file(path), np.random.default_rng(0)
    for name, values in weights.items():
        if name.endswith(("_min", "_max")):
            weights[name] = np.array(rng.uniform(0.8, 2) * (1 if name.endswith("_max") else -1), np.float32)
        elif "vis" in name and name.endswith(("_norm.weight", "std_scale")):
            weights[name] = rng.uniform(0.3, 0.9, values.shape).astype(np.float32)
        elif values.ndim > 1 and any(word in name for word in ("vision", "projector", "connector", "pos_embed")):
            weights[name] = rng.normal(0, 0.15, values.shape).astype(np.float32)
    save_file(weights, path, {"format": "pt"})


def reference(name, folder, messages, answer):
    """The prompt's tokens, and transformers' logits for those and the answer's. Images are parts that hold Pillow's."""
    import tokenizers
    import torch
    import transformers
    from transformers.utils.chat_template_utils import render_jinja_template

    family = SEEING[name]
    images = [part["image"] for message in messages for part in message["content"] if part["type"] == "image"]
    # 12B's own processor needs torchvision. It is the others', with each token's patches as one.
    settings = family.processor | ({"patch_size": 12, "pooling_kernel_size": 1} if name == "gemma4 12b" else {})
    processor = getattr(transformers, family.processor_class)(**settings)
    more = {"return_row_col_info": True} if name == "smolvlm" else {}
    inputs = dict(processor([images] if name == "smolvlm" else images, return_tensors="pt", **more))
    placeholder, expansions = _expansions(name, inputs, len(images))

    template = models.chat_template(family.template)
    text = render_jinja_template(
        [messages], chat_template=template, add_generation_prompt=True, bos_token="<|im_start|>"
    )
    first, *rest = text[0][0].split(placeholder)
    text = first + "".join(map("".join, zip(expansions, rest, strict=True)))
    prompt = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text, add_special_tokens=False).ids
    tokens = torch.tensor([prompt + answer])
    if name != "smolvlm":
        inputs["token_type_ids" if name == "gemma3" else "mm_token_type_ids"] = (tokens == IMAGE_TOKEN).int()
    model = models.reference(folder, "AutoModelForImageTextToText")
    if (
        name == "gemma4 12b"
    ):  # left to itself, its `forward` lets full layers see ahead; `generate` and llama.cpp do not
        rows, kinds = torch.zeros(*tokens.shape, 1), inputs["mm_token_type_ids"]
        inputs["attention_mask"] = model.create_masks_for_generate(model.config, rows, None, None, None, kinds)
    with torch.no_grad():
        return prompt, model(tokens, use_cache=False, **inputs).logits[0].numpy()


def _expansions(name, inputs, count):
    """What the template writes for an image, and what the family's processor puts in each one's place."""
    if name == "qwen3.5":
        return "<|image_pad|>", ["<|image_pad|>" * (int(grid.prod()) // 4) for grid in inputs["image_grid_thw"]]
    if name == "gemma3":
        del inputs["num_crops"]
        return "<start_of_image>", [f"\n\n<start_of_image>{'<image_soft_token>' * 49}<end_of_image>\n\n"] * count
    if name != "smolvlm":
        sizes = inputs.pop("num_soft_tokens_per_image")
        return "<|image|>", [f"<|image>{'<|image|>' * int(size)}<image|>" for size in sizes]
    from transformers import Idefics3Processor

    processor = Idefics3Processor.__new__(Idefics3Processor)
    processor.image_token, processor.fake_image_token, processor.global_image_tag = SEEING[name].tokens[:3]
    processor.image_seq_len = 16
    grids = {key: inputs.pop(key) for key in ("rows", "cols")}
    return "<image>", [processor.replace_image_token(grids, index) for index in range(count)]
