"""Gemma 3's text model: a norm on each side of each branch, GELU, and mostly local attention."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from tokenloom.models.architectures.llama import Steps
from tokenloom.models.architectures.qwen3 import Qwen3
from tokenloom.models.checkpoint import Checkpoint, Tensor
from tokenloom.models.graph import Add, Embedding, RMSNorm, Scale
from tokenloom.models.rope import RopeParameters, read_rope


class Gemma3(Qwen3):
    gelu = True
    defaults: ClassVar[Mapping[str, Any]] = {
        "vocab_size": 262208,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
        "tie_word_embeddings": True,
    }

    def __init__(self, model: Checkpoint) -> None:
        if isinstance(text := model.config.get("text_config"), dict):  # the larger models come with a vision tower
            tensors = {_own_name(name): tensor for name, tensor in model.tensors.items()}
            model = replace(model, config=text, tensors=tensors)
        super().__init__(model)
        model.require("hidden_activation", "gelu_pytorch_tanh")
        self.scale = model.number("query_pre_attn_scalar", 256) ** -0.5

    def embedding(self, table: Tensor) -> Steps:
        yield from (Embedding("residual", table), Scale("residual", self.width**0.5))

    def layer(self, index: int, name: str) -> Steps:
        yield self.norm("normed", "residual", f"{name}.input_layernorm")
        yield from self.attention(index, f"{name}.self_attn", "branch")
        yield from (self.norm("branch", "branch", f"{name}.post_attention_layernorm"), Add("residual", "branch"))
        yield self.norm("normed", "residual", f"{name}.pre_feedforward_layernorm")
        yield from self.feed_forward(index, f"{name}.mlp", "branch")
        yield from (self.norm("branch", "branch", f"{name}.post_feedforward_layernorm"), Add("residual", "branch"))

    def norm(self, out: str, source: str, name: str, size: int | None = None) -> RMSNorm:
        return replace(super().norm(out, source, name, size), offset=0.0 if self.model.is_gguf else 1.0)

    def window(self, index: int) -> int:
        return self.window_if(index, (index + 1) % self.model.count("sliding_window_pattern", 6) != 0)

    def rope(self, index: int) -> RopeParameters | None:
        model, kind = self.model, "sliding_attention" if self.window(index) else "full_attention"
        stated = (model.config.get("rope_parameters") or {}).get(kind) or {}
        if self.window(index):
            older = {"rope_theta": model.number("rope_local_base_freq", 1e4)}
        else:
            older = {"rope_theta": model.number("rope_theta", 1e6), **(model.config.get("rope_scaling") or {})}
        return read_rope(model, self.head_size, older | stated)


def _own_name(name: str) -> str:
    return name.replace("model.language_model.", "model.").removeprefix("language_model.")
