"""Gemma 4: an image keeps its shape, and is scaled to fill a budget of tokens. 12B reads its patches with no tower."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from tokenloom.models.architectures.builder import GraphBuilder
from tokenloom.models.architectures.layers import add_normed_branch, attend_both_ways, layer_norm, rms_norm
from tokenloom.models.architectures.layers.encoder import named_activation
from tokenloom.models.checkpoint import Checkpoint, Tensor
from tokenloom.models.graph import Activate, Add, Clamp, GivenRows, Graph, KVCache, Linear, RMSNorm, Scale
from tokenloom.models.rope import rope_settings
from tokenloom.models.vision.model import Layout, Places, Rows, Size, Tile, VisionModel
from tokenloom.models.vision.towers import ACROSS, DOWN, axial_rope, exact_linear, given_patches

_TRAINED_BUDGETS = (70, 140, 280, 560, 1120)
_CAUSAL_WIDTHS = (1536, 2560)  # of E2B and E4B. A GGUF file does not say, so llama.cpp too goes by these.
_DEFAULTS = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 16, "num_attention_heads": 12}
_TORCH_EPSILON = 1e-5


class _Gemma4Family(VisionModel):
    """What the models with and without a tower have in common."""

    text_types = ("gemma4_text", "gemma4_unified_text")
    processor_defaults: ClassVar[dict[str, Any]] = {"resample": Image.Resampling.BICUBIC, "do_normalize": False}
    placeholder = image_token = "<|image|>"
    closing_token = "<image|>"

    def __init__(self, model: Checkpoint, text: Checkpoint, width: int) -> None:
        super().__init__(model, text, width)
        self.channels_first = model.is_gguf  # the converter has reordered the first matrix
        stated = text.config.get("use_bidirectional_attention") == "vision"
        self.is_bidirectional = width not in _CAUSAL_WIDTHS if text.is_gguf else stated
        self.patch_size = model.count("patch_size", 16)
        self.merge_size = model.count("pooling_kernel_size", model.count("scale_factor", 3))
        own = self.processor.count("max_soft_tokens", 280)
        self.budgets = {"low": _TRAINED_BUDGETS[0], "auto": own, "high": _TRAINED_BUDGETS[-1]}

    def sees_ahead(self, cache: KVCache) -> bool:
        return self.is_bidirectional and cache.window > 0

    def layout(self, size: Size, max_tokens: int) -> Layout:
        side = self.patch_size * self.merge_size
        budget = max((trained for trained in _TRAINED_BUDGETS if trained <= max_tokens), default=max_tokens)
        budget = min(budget, self._table_length // self.merge_size)
        scale = math.sqrt(budget * side**2 / (size.width * size.height))
        columns, rows = (math.floor(length * scale / side) for length in size)
        if not (columns and rows):  # it is very thin, and is squeezed
            length = min(max(size) // min(size), budget)
            columns, rows = (length, 1) if size.width > size.height else (1, length)
        return Layout((Size(columns * side, rows * side),), (Tile(rows, columns),), ("<|image>", self.closing_token))

    def largest_tile(self, max_tokens: int) -> int:
        return min(max_tokens, _TRAINED_BUDGETS[-1])

    def learned_positions(self, rows: Places, columns: Places) -> Rows:
        across, down = self._tables()
        summed: Rows = across[columns] + down[rows]
        return summed

    def _read_tables(self, model: Checkpoint, size: int, axis_first: bool) -> None:
        """One for the columns, and one for the rows."""
        stored = model.tensors.get("v.position_embd.weight")
        self._table_length = length = max(stored.size // (2 * size), 1) if stored else 1
        table = model.tensor("v.position_embd.weight", *((2, length) if axis_first else (length, 2)), size)
        self._tables = cache(lambda: table.floats() if axis_first else table.floats().swapaxes(0, 1))


class Gemma4(_Gemma4Family):
    model_types = ("gemma4",)
    projector_types = ("gemma4v",)
    tensor_names = (
        (r"^(model\.)?vision_tower\.", "v."),
        (r"^(model\.)?embed_vision\.embedding_projection", "mm.input_projection"),
        (r"^v\.patch_embedder\.input_proj", "v.patch_embd"),
        (r"^v\.patch_embedder\.position_embedding_table", "v.position_embd.weight"),
        (r"^v\.encoder\.layers", "v.blk"),
        (r"\.linear\.weight", ".weight"),
        (r"\.self_attn\.o_proj", ".attn_out"),
        (r"\.self_attn\.(\w)_proj", r".attn_\1"),
        (r"\.self_attn\.", ".attn_"),
        (r"\.mlp\.(\w+)_proj", r".ffn_\1"),
        (r"\.layer_scalar", ".out_scale.weight"),
        (r"\.input_layernorm", ".ln1"),
        (r"\.post_attention_layernorm", ".attn_post_norm"),
        (r"\.pre_feedforward_layernorm", ".ln2"),
        (r"\.post_feedforward_layernorm", ".ffn_post_norm"),
    )

    def __init__(self, model: Checkpoint, text: Checkpoint, width: int) -> None:
        super().__init__(model, text, width)
        self._levels = 2 * (self._levels - np.float32(0.5))
        graph = GraphBuilder(model.with_config(_DEFAULTS))
        self._size = size = graph.hidden_size
        self._read_tables(model, size, axis_first=True)
        given_patches(graph, self.patch_size)
        exact_linear(graph, "residual", "pixels", graph.vector("v.patch_embd.weight", size, 3 * self.patch_size**2))
        graph.add(Add("residual", "positions"))
        for layer in range(graph.num_layers):
            _attention(graph, f"v.blk.{layer}")
            _mlp(graph, f"v.blk.{layer}")
            if (name := f"v.blk.{layer}.out_scale.weight") in model.tensors:
                graph.add(Scale("residual", graph.vector(name, 1)))
        self.tower = graph.finish("residual", None, context=1)
        self.projector = _projector(model, size, width)
        names = ("v.std_bias", "v.std_scale") if "v.std_bias" in model.tensors else ()
        standard = [model.tensor(name, size) for name in names]
        self._standard = cache(lambda: [tensor.floats() for tensor in standard])

    def merge(self, rows: Rows) -> Rows:
        merged: Rows = rows.reshape(-1, self.merge_size**2, self._size).mean(axis=1) * np.float32(self._size**0.5)
        if standard := self._standard():
            bias, scale = standard
            merged = (merged - bias) * scale
        return merged


class Gemma4Unified(_Gemma4Family):
    model_types = ("gemma4_unified",)
    projector_types = ("gemma4uv",)
    tensor_names = (
        (r"^(model\.)?(embed_vision|vision_embedder)\.(multimodal_embedder\.)?", "v."),
        (r"^v\.embedding_projection", "mm.input_projection"),
        (r"^v\.patch_dense", "v.patch_embd"),
        (r"^v\.patch_ln(\d)", r"v.patch_norm.\1"),
        (r"^v\.pos_norm", "v.patch_norm.3"),
        (r"^v\.pos_embedding", "v.position_embd.weight"),
    )

    def __init__(self, model: Checkpoint, text: Checkpoint, width: int) -> None:
        super().__init__(model, text, width)
        self.patch_size *= self.merge_size
        self.merge_size = 1
        size = model.count("mm_embed_dim", model.config.get("hidden_size", 3840))
        graph = GraphBuilder(
            model.with_config({}, {"hidden_size": size, "num_hidden_layers": 1, "num_attention_heads": 1})
        )
        values = 3 * self.patch_size**2
        self._read_tables(model, size, axis_first=model.is_gguf)
        given_patches(graph, self.patch_size)
        layer_norm(graph, "v.patch_norm.1", "pixels", "pixels", _TORCH_EPSILON, values)
        matrix, bias = graph.tensor("v.patch_embd.weight", size, values), graph.tensor("v.patch_embd.bias", size)
        exact_linear(graph, "residual", "pixels", matrix, bias)
        layer_norm(graph, "v.patch_norm.2", "residual", "residual", _TORCH_EPSILON)
        graph.add(Add("residual", "positions"))
        layer_norm(graph, "v.patch_norm.3", "residual", "residual", _TORCH_EPSILON)
        self.tower = graph.finish("residual", None, context=1)
        self.projector = _projector(model, size, width)


def _attention(graph: GraphBuilder, name: str) -> None:
    size = graph.head_size
    # A head has the dimensions that turn with the column, and then those for the row. Our RoPE wants the first of every
    # pair in the head's first half.
    order = np.arange(size).reshape(2, 2, -1).swapaxes(0, 1).ravel().tolist() if size % 4 == 0 else range(size)
    rms_norm(graph, f"{name}.ln1", "normed", "residual")
    for part, heads in (("q", graph.num_heads), ("k", graph.num_kv_heads)):
        matrix = graph.tensor(f"{name}.attn_{part}.weight", heads * size, graph.hidden_size)
        rows = [head * size + index for head in range(heads) for index in order]
        _clamped_linear(graph, part, "normed", matrix, rows)
    _clamped_linear(graph, "v", "normed", graph.tensor(f"{name}.attn_v.weight", *matrix.shape))
    for part in ("q", "k"):
        weight = graph.tensor(f"{name}.attn_{part}_norm.weight", size).take_rows(order)
        graph.add(RMSNorm(part, part, weight, graph.norm_epsilon, group=size))
    graph.add(RMSNorm("v", "v", None, graph.norm_epsilon, group=size))
    axial_rope(graph, graph.model.with_config({}, rope_settings(graph.model)).number("rope_theta", 100), (ACROSS, DOWN))
    attend_both_ways(graph, scale=1.0)
    matrix = graph.tensor(f"{name}.attn_out.weight", graph.hidden_size, graph.num_heads * size)
    _clamped_linear(graph, "branch", "attended", matrix)
    add_normed_branch(graph, f"{name}.attn_post_norm")


def _mlp(graph: GraphBuilder, name: str) -> None:
    size, inner = graph.hidden_size, graph.model.count("intermediate_size")
    rms_norm(graph, f"{name}.ln2", "normed", "residual")
    for part in ("gate", "up"):
        _clamped_linear(graph, part, "normed", graph.tensor(f"{name}.ffn_{part}.weight", inner, size))
    activation = named_activation(graph.model, "hidden_activation", "gelu_pytorch_tanh")
    graph.add(Activate("gate", "gate", activation, times="up"))
    _clamped_linear(graph, "branch", "gate", graph.tensor(f"{name}.ffn_down.weight", size, inner))
    add_normed_branch(graph, f"{name}.ffn_post_norm")


def _clamped_linear(graph: GraphBuilder, out: str, source: str, matrix: Tensor, rows: Sequence[int] = ()) -> None:
    """E2B and E4B keep each product's input and output within bounds. `rows` puts the outputs in another order."""
    module = matrix.name.removesuffix(".weight")
    is_clamped = f"{module}.input_min" in graph.model.tensors
    if is_clamped:
        graph.add(Clamp("clamped", source, *_bounds(graph, f"{module}.input")))
    graph.add(Linear({out: matrix.take_rows(rows) if rows else matrix}, "clamped" if is_clamped else source))
    if is_clamped:
        graph.add(Clamp(out, out, *_bounds(graph, f"{module}.output")))


def _bounds(graph: GraphBuilder, name: str) -> tuple[Tensor, Tensor]:
    return graph.vector(f"{name}_min", 1), graph.vector(f"{name}_max", 1)


def _projector(model: Checkpoint, size: int, width: int) -> Graph:
    norm = RMSNorm("normed", "merged", None, model.number("rms_norm_eps", 1e-6))
    projection = Linear({"embeddings": model.tensor("mm.input_projection.weight", width, size)}, "normed", exact=True)
    return Graph([GivenRows("merged", size), norm, projection], "embeddings", None, context=1)
