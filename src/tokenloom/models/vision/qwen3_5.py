"""Qwen 3.5: an image keeps its size and its shape as far as the budget allows, and its tokens have M-RoPE."""

import math
from dataclasses import replace
from functools import cache
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from tokenloom.errors import SetupError, UnsupportedError
from tokenloom.models.architectures.builder import GraphBuilder
from tokenloom.models.checkpoint import Checkpoint, Tensor, computed
from tokenloom.models.graph import GELU_ERF, Activate, GivenRows, Graph
from tokenloom.models.rope import rope_settings
from tokenloom.models.vision.model import Layout, Places, Rows, Size, Tile, VisionModel
from tokenloom.models.vision.towers import ACROSS, DOWN, exact_linear, layer_norm_tower

_DEFAULTS = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16}
# The model takes 16,384 tokens for an image, but its tower's time grows with the square: that is minutes on a CPU.
_BUDGETS = {"low": 256, "auto": 2048, "high": 4096}


class Qwen35(VisionModel):
    model_types = ("qwen3_5", "qwen3_5_moe")
    projector_types = ("qwen3vl_merger",)
    text_types = ("qwen3_5_text", "qwen3_5_moe_text")
    tensor_names = (
        (r"^(model\.)?(language_model\.)?visual\.", "v."),
        (r"^v\.patch_embed\.proj", "v.patch_embd"),
        (r"^v\.pos_embed", "v.position_embd"),
        (r"^v\.merger\.norm", "v.post_ln"),
        (r"^v\.merger\.linear_fc1", "mm.0"),
        (r"^v\.merger\.linear_fc2", "mm.2"),
        (r"^v\.blocks", "v.blk"),
        (r"\.norm(\d)", r".ln\1"),
        (r"\.attn\.qkv", ".attn_qkv"),
        (r"\.attn\.proj", ".attn_out"),
        (r"\.mlp\.linear_fc1", ".ffn_up"),
        (r"\.mlp\.linear_fc2", ".ffn_down"),
    )
    processor_defaults: ClassVar[dict[str, Any]] = {"resample": Image.Resampling.BICUBIC}
    placeholder = "<|vision_start|><|image_pad|><|vision_end|>"
    image_token = "<|image_pad|>"
    closing_token = "<|vision_end|>"
    has_mrope = True

    def __init__(self, model: Checkpoint, text: Checkpoint, width: int) -> None:
        super().__init__(model, text, width)
        if any("deepstack" in name for name in model.tensors):
            raise UnsupportedError(f"{model.name} has DeepStack layers, as Qwen3-VL does; they are not supported")
        model = model.with_config(_DEFAULTS)
        sizes = {"num_hidden_layers": model.config["depth"], "num_attention_heads": model.config["num_heads"]}
        graph = GraphBuilder(model.with_config(sizes, {"layer_norm_eps": 1e-6}))
        self.patch_size = model.count("patch_size", 16)
        self.merge_size = model.count("spatial_merge_size", 2)
        theta = model.with_config({}, rope_settings(model)).number("rope_theta", 1e4)
        self.tower = layer_norm_tower(graph, self.patch_size, self._patch_matrix(graph), theta)
        self.projector = self._projector(GraphBuilder(graph.model), width)

        table = model.tensors.get("v.position_embd.weight")
        self._table_side = side = math.isqrt(table.shape[0]) if table and table.shape else 1
        self._table = cache(model.tensor("v.position_embd.weight", side * side, graph.hidden_size).floats)
        self._token_side = self.patch_size * self.merge_size
        self._min_pixels = self._bound("min_pixels", "shortest_edge", 64 * self._token_side**2)
        most = max(self._bound("max_pixels", "longest_edge", 1 << 24) // self._token_side**2, 1)
        self.budgets = {detail: min(_BUDGETS[detail], most) for detail in ("low", "auto", "high")}

        sections = rope_settings(text).get("mrope_section") or text.config.get("mrope_section") or [11, 11, 10]
        if not isinstance(sections, list) or len(sections) < 3 or any(type(count) is not int for count in sections):
            raise SetupError(f"{text.name}: mrope_section in the config must be three whole numbers")
        self._sections = sections

    def rope_axes(self, num_frequencies: int) -> tuple[int, ...]:
        """The axes take turns, until each has had its section. Time gets the rest."""
        turns = [(index // 3, index % 3) for index in range(num_frequencies)]
        return tuple(axis if axis in (DOWN, ACROSS) and turn < self._sections[axis] else 0 for turn, axis in turns)

    def layout(self, size: Size, max_tokens: int) -> Layout:
        side = self._token_side
        most = max_tokens * side**2
        least = min(self._min_pixels, most)
        pixels = size.width * size.height
        columns, rows = (round(length / side) for length in size)
        if columns * rows * side**2 < least:
            columns, rows = (math.ceil(length * math.sqrt(least / pixels) / side) for length in size)
        if columns * rows > max_tokens:
            columns, rows = (max(math.floor(length / math.sqrt(pixels / most) / side), 1) for length in size)
        columns, rows = min(columns, max_tokens), min(rows, max_tokens)  # a very thin image is squeezed
        return Layout(
            (Size(columns * side, rows * side),), (Tile(rows, columns),), ("<|vision_start|>", self.closing_token)
        )

    def learned_positions(self, rows: Places, columns: Places) -> Rows:
        """The table is stretched over the image, corner to corner."""
        table = self._table().reshape(self._table_side, self._table_side, -1)
        stretched = _stretched(_stretched(table, rows.max() + 1).swapaxes(0, 1), columns.max() + 1)
        return stretched[columns, rows]

    def _patch_matrix(self, graph: GraphBuilder) -> Tensor:
        """It has a part for each frame of a video. An image is the same in all frames, so the parts are summed."""
        size, patch = graph.hidden_size, self.patch_size
        name = "v.patch_embd.weight"
        if graph.model.is_gguf:
            first, second = (graph.tensor(each, size, 3, patch, patch) for each in (name, f"{name}.1"))
            return computed(name, (size, 3 * patch**2), lambda: first.floats() + second.floats())
        frames = graph.tensor(name, size, 3, graph.model.count("temporal_patch_size", 2), patch, patch)
        return computed(name, (size, 3 * patch**2), lambda: frames.floats().sum(axis=2))

    def _projector(self, graph: GraphBuilder, width: int) -> Graph:
        size = graph.hidden_size * self.merge_size**2
        graph.add(GivenRows("merged", size))
        exact_linear(graph, "inner", "merged", graph.tensor("mm.0.weight", size, size), graph.tensor("mm.0.bias", size))
        graph.add(Activate("inner", "inner", GELU_ERF))
        matrix, bias = graph.tensor("mm.2.weight", width, size), graph.tensor("mm.2.bias", width)
        exact_linear(graph, "embeddings", "inner", matrix, bias)
        return Graph(graph.operations, "embeddings", None, context=1)

    def _bound(self, key: str, newer_key: str, default: int) -> int:
        size = self.processor.config.get("size")
        newer = replace(self.processor, config=size if isinstance(size, dict) else {}).count(newer_key, default)
        return self.processor.count(key, newer)


def _stretched(table: Rows, length: int) -> Rows:
    """By linear interpolation, along the first dimension."""
    places = np.arange(length, dtype=np.float32) * (len(table) - 1) / np.float32(max(length - 1, 1))
    before = places.astype(np.intp)
    share = (places - np.floor(places))[:, None, None]
    rows: Rows = table[before] * (1 - share) + table[np.minimum(before + 1, len(table) - 1)] * share
    return rows
