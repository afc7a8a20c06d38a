"""The parts that vision towers are built from."""

from functools import cache
from typing import ClassVar

import numpy as np

from tokenloom.errors import SetupError
from tokenloom.models.architectures.builder import GraphBuilder
from tokenloom.models.architectures.layers import attend_both_ways, layer_norm, linear, named_activation, two_layer_mlp
from tokenloom.models.architectures.layers.basic import fused_linear
from tokenloom.models.checkpoint import Checkpoint, Tensor
from tokenloom.models.graph import Add, AddBias, Concatenate, GivenRows, Graph, Linear, Piece, RoPE
from tokenloom.models.vision.model import Places, Rows, VisionModel

DOWN, ACROSS = 1, 2  # as axes of a RoPE


def given_patches(graph: GraphBuilder, patch_size: int) -> None:
    """Fills "pixels" and "positions"."""
    values = 3 * patch_size**2
    graph.add(GivenRows("given", values + graph.hidden_size))
    graph.add(Concatenate("pixels", (Piece("given", 0, values),)))
    graph.add(Concatenate("positions", (Piece("given", values, graph.hidden_size),)))


def exact_linear(graph: GraphBuilder, out: str, source: str, matrix: Tensor, bias: Tensor | None = None) -> None:
    """For the first product and the last ones. They are a small part of the work, and their errors do most harm."""
    graph.add(Linear({out: matrix}, source, exact=True))
    if bias is not None:
        graph.add(AddBias(out, bias))


def axial_rope(graph: GraphBuilder, theta: float, axes: tuple[int, int]) -> None:
    """Turns "q" and "k": the first half of the frequencies by one axis, and the same again by the other."""
    if graph.head_size % 4:
        raise SetupError(f"{graph.model.name}: the vision tower's heads cannot have {graph.head_size} dimensions")
    count = graph.head_size // 4
    powers = np.power(np.float32(theta), np.arange(count, dtype=np.float32) / count, dtype=np.float64)
    frequencies = tuple((1 / powers.astype(np.float32)).tolist())
    for part in ("q", "k"):
        graph.add(RoPE(part, 2 * frequencies, 1.0, graph.head_size, tuple(np.repeat(axes, count).tolist())))


def layer_norm_tower(graph: GraphBuilder, patch_size: int, patch_matrix: Tensor, rope_theta: float = 0.0) -> Graph:
    """A plain vision transformer, as in SigLIP and Qwen."""
    model = graph.model
    size = graph.hidden_size
    epsilon = model.number("layer_norm_eps", 1e-6)
    activation = named_activation(model, "hidden_act", "gelu_pytorch_tanh")
    given_patches(graph, patch_size)
    exact_linear(graph, "residual", "pixels", patch_matrix, graph.tensor("v.patch_embd.bias", size))
    graph.add(Add("residual", "positions"))
    for layer in range(graph.num_layers):
        name = f"v.blk.{layer}"
        layer_norm(graph, f"{name}.ln1", "normed", "residual", epsilon)
        if f"{name}.attn_qkv.weight" in model.tensors:
            fused_linear(graph, f"{name}.attn_qkv", dict.fromkeys("qkv", size), "normed")
        else:
            linear(graph, {part: (f"{name}.attn_{part}", size) for part in "qkv"}, "normed", size)
        if rope_theta:
            axial_rope(graph, rope_theta, (DOWN, ACROSS))
        attend_both_ways(graph)
        linear(graph, {"residual": (f"{name}.attn_out", size)}, "attended", size, accumulate=True)
        layer_norm(graph, f"{name}.ln2", "normed", "residual", epsilon)
        up, down = f"{name}.ffn_up", f"{name}.ffn_down"
        if (stored := model.tensors.get(f"{up}.weight")) and stored.shape[-1] != size:  # early files swap the two
            up, down = down, up
        two_layer_mlp(graph, up, down, "normed", activation)
    layer_norm(graph, "v.post_ln", "normed", "residual", epsilon)
    return graph.finish("normed", None, context=1)


class SiglipModel(VisionModel):
    """A family whose tower is SigLIP's, which reads squares of one size."""

    # Published configs leave out whatever equals transformers' default.
    tower_defaults: ClassVar[dict[str, int]] = {
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "image_size": 224,
        "patch_size": 16,
    }
    tower_names = (
        (r"^(model\.)?(vision_tower\.vision_model|vision_tower|vision_model)\.", "v."),
        (r"^v\.embeddings\.(patch|position)_embedding", r"v.\1_embd"),
        (r"^v\.encoder\.layers", "v.blk"),
        (r"^v\.post_layernorm", "v.post_ln"),
        (r"\.layer_norm(\d)", r".ln\1"),
        (r"\.self_attn\.(\w+)_proj", r".attn_\1"),
        (r"\.mlp\.fc1", ".ffn_up"),
        (r"\.mlp\.fc2", ".ffn_down"),
    )

    def __init__(self, model: Checkpoint, text: Checkpoint, width: int) -> None:
        super().__init__(model, text, width)
        model = model.with_config(self.tower_defaults)
        graph = GraphBuilder(model)
        self.hidden_size = size = graph.hidden_size
        self.image_size = model.count("image_size")
        self.patch_size = model.count("patch_size")
        self.patches_on_a_side = self.image_size // self.patch_size
        self._table = cache(graph.tensor("v.position_embd.weight", self.patches_on_a_side**2, size).floats)
        matrix = graph.vector("v.patch_embd.weight", size, 3 * self.patch_size**2)
        self.tower = layer_norm_tower(graph, self.patch_size, matrix)

    def learned_positions(self, rows: Places, columns: Places) -> Rows:
        return self._table().take(rows * self.patches_on_a_side + columns, axis=0)

    def largest_tile(self, max_tokens: int) -> int:
        return self.tokens_on_a_side() ** 2

    def tokens_on_a_side(self) -> int:
        if not self.merge_size or self.patches_on_a_side % self.merge_size:
            raise SetupError(f"{self.processor.name}: an image's patches cannot be merged into whole tokens")
        return self.patches_on_a_side // self.merge_size
