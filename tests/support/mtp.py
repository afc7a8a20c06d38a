"""Gives a tiny model a random MTP head, under the names that its family's repositories use."""

import numpy as np
import torch
from safetensors.numpy import load_file, save_file
from transformers.modeling_layers import MtpLayer

from support import models
from support.families import FAMILIES, edit_config

HEADS = ["qwen3.5", "qwen3.5 moe", "glm", "nemotron moe"]
# The model's layers that the head is a copy of, so that transformers has a module to run for them.
COPIED = {"qwen3.5": [3], "qwen3.5 moe": [3], "glm": [2], "nemotron moe": [2, 3]}
QWEN_PARTS = {"eh_proj": "fc", "enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "post_norm": "norm"}


def published_names(family, part):
    if family.startswith("qwen"):
        return f"mtp.{QWEN_PARTS[part]}.weight"
    if family == "glm":
        return f"model.layers.3.{'shared_head.norm' if part == 'post_norm' else part}.weight"
    return "mtp.layers.1.final_layernorm.weight" if part == "post_norm" else f"mtp.layers.0.{part}.weight"


class Blocks(torch.nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = layers

    def forward(self, hidden, **keywords):
        for layer in self.layers:
            hidden = layer(hidden, **keywords)
        return hidden


def save_with_head(folder, family, **config):
    """Returns a function from tokens to the head's logits for all but the first, by transformers' `MtpLayer`."""
    model = models.save_tiny(folder, **FAMILIES[family] | config)
    for parameter in model.parameters():  # it may have mapped the file
        parameter.data = parameter.data.clone()
    decoder = model.get_decoder()
    blocks = Blocks([decoder.layers[index] for index in COPIED[family]])
    norm = type(decoder.norm if hasattr(decoder, "norm") else decoder.norm_f)
    model.config.rms_norm_eps = getattr(model.config, "rms_norm_eps", 1e-5)
    head = MtpLayer(model.config, lambda config, index: blocks, norm, 0).eval()

    weights = load_file(folder / "model.safetensors")
    for part in QWEN_PARTS:
        values = getattr(head, part).weight.data
        values += 0.2 * torch.randn_like(values)
        weights[published_names(family, part)] = values.numpy()
    for place, index in enumerate(COPIED[family]):
        target = "model.layers.3." if family == "glm" else f"mtp.layers.{place}."
        copied = {name: name.partition(f".layers.{index}.")[2] for name in weights if not name.startswith("mtp.")}
        weights |= {target + rest: weights[name] for name, rest in copied.items() if rest}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    count = {"mtp_num_hidden_layers" if family.startswith("qwen") else "num_nextn_predict_layers": 1}
    edit_config(folder, lambda config: config | count)

    @torch.no_grad()
    def logits(tokens):
        ids = torch.tensor([tokens])
        hidden = decoder(ids, use_cache=False).last_hidden_state[:, :-1]
        positions = torch.arange(1, len(tokens))[None]
        rotary = getattr(decoder, "rotary_emb", None)
        angles = rotary and rotary(hidden, positions.expand(3, 1, -1) if family.startswith("qwen") else positions)
        mask = torch.full((len(tokens) - 1,) * 2, -np.inf).triu(1)[None, None]
        embedded = model.get_input_embeddings()(ids[:, 1:])
        return model.lm_head(head(embedded, hidden, angles, mask, positions, None))[0].numpy()

    return logits
