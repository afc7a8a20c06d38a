"""The parts that architectures are built from. `name` is always a module's name in transformers.

`attention`, `mlp` and `moe` read the buffer `source`, and write to `out`: with `accumulate` they add to it, which is
how a residual connection costs no pass of its own.
"""

from collections.abc import Mapping

from tokenloom.errors import UnsupportedError
from tokenloom.models.architectures.builder import GraphBuilder
from tokenloom.models.checkpoint import Tensor
from tokenloom.models.graph import GLU, AddBias, Attention, Embedding, Linear, MoE, RMSNorm, RoPE
from tokenloom.models.rope import RopeParameters


def embedding(graph: GraphBuilder, out: str) -> Tensor:
    """Returns the table, which the head may share."""
    table = graph.tensor("model.embed_tokens.weight", graph.model.count("vocab_size"), graph.hidden_size)
    graph.add(Embedding(out, table))
    return table


def lm_head(graph: GraphBuilder, table: Tensor) -> Tensor:
    if graph.model.config.get("tie_word_embeddings") and "lm_head.weight" not in graph.model.tensors:
        return table
    return graph.tensor("lm_head.weight", *table.shape)


def rms_norm(
    graph: GraphBuilder, name: str, out: str, source: str, *, size: int | None = None, offset: float = 0.0
) -> None:
    """With a `size` of one head, each head is normalized apart."""
    weight = graph.tensor(f"{name}.weight", size or graph.hidden_size)
    graph.add(RMSNorm(out, source, weight, graph.norm_epsilon, offset))


def linear(
    graph: GraphBuilder, targets: Mapping[str, tuple[str, int]], source: str, inputs: int, *, accumulate: bool = False
) -> None:
    """For each target buffer, a module's name and its number of outputs. A module that has a bias gets it."""
    matrices = {out: graph.tensor(f"{name}.weight", size, inputs) for out, (name, size) in targets.items()}
    graph.add(Linear(matrices, source, accumulate))
    for out, (name, size) in targets.items():
        if f"{name}.bias" in graph.model.tensors:
            graph.add(AddBias(out, graph.tensor(f"{name}.bias", size)))


def fused_linear(graph: GraphBuilder, name: str, sizes: Mapping[str, int], source: str) -> None:
    """One stored matrix whose rows are those of several, in the order of `sizes`."""
    fused = graph.tensor(f"{name}.weight", sum(sizes.values()), graph.hidden_size)
    matrices = {}
    start = 0
    for out, size in sizes.items():
        matrices[out] = fused.rows(start, size)
        start += size
    graph.add(Linear(matrices, source))


def sliding_window(graph: GraphBuilder, layer: int, slides_by_default: bool) -> int:
    """A layer's window, or 0 for none. The config's `layer_types`, if it has them, overrule the default."""
    model = graph.model
    kind = graph.layer_setting("layer_types", layer)
    if kind not in (None, "full_attention", "sliding_attention"):
        raise UnsupportedError(f"{model.name}: the config's layer_types entry {kind!r} is not supported")
    slides = slides_by_default if kind is None else kind == "sliding_attention"
    if slides and model.config.get("sliding_window"):
        return model.count("sliding_window")
    return 0


def late_window(graph: GraphBuilder, layer: int) -> int:
    """The window of a config that has `use_sliding_window`: it applies from layer `max_window_layers` on."""
    config = graph.model.config
    if not config.get("use_sliding_window"):
        return 0
    return sliding_window(graph, layer, layer >= config["max_window_layers"])


def attention(
    graph: GraphBuilder,
    name: str,
    out: str,
    source: str,
    *,
    layer: int,
    rope: RopeParameters | None,
    accumulate: bool,
    window: int = 0,
    scale: float | None = None,
    qk_norm: bool = False,
    norm_offset: float = 0.0,
    fused_qkv: bool = False,
) -> None:
    """Grouped-query attention. `scale` is by default one over the root of the head size."""
    query_size = graph.num_heads * graph.head_size
    kv_size = graph.num_kv_heads * graph.head_size
    sizes = {"q": query_size, "k": kv_size, "v": kv_size}
    if fused_qkv:
        fused_linear(graph, f"{name}.qkv_proj", sizes, source)
    else:
        modules = {part: (f"{name}.{part}_proj", size) for part, size in sizes.items()}
        linear(graph, modules, source, graph.hidden_size)
    for part in ("q", "k"):
        if qk_norm:
            rms_norm(graph, f"{name}.{part}_norm", part, part, size=graph.head_size, offset=norm_offset)
        if rope is not None:
            graph.add(RoPE(part, rope.frequencies, rope.magnitude))
    graph.add(Attention("attended", "q", "k", "v", layer, scale or graph.head_size**-0.5, window))
    linear(graph, {out: (f"{name}.o_proj", graph.hidden_size)}, "attended", query_size, accumulate=accumulate)


def mlp(
    graph: GraphBuilder,
    name: str,
    out: str,
    source: str,
    *,
    accumulate: bool,
    gelu: bool = False,
    fused_gate_up: bool = False,
) -> None:
    """A gated feed-forward layer: SwiGLU, or GeGLU with `gelu`."""
    if gelu:
        graph.model.require("hidden_activation", "gelu_pytorch_tanh")
    else:
        graph.model.require("hidden_act", "silu", "swish")
    inner = graph.model.count("intermediate_size")
    if fused_gate_up:
        fused_linear(graph, f"{name}.gate_up_proj", {"gate": inner, "up": inner}, source)
    else:
        modules = {"gate": (f"{name}.gate_proj", inner), "up": (f"{name}.up_proj", inner)}
        linear(graph, modules, source, graph.hidden_size)
    graph.add(GLU("gate", "gate", "up", gelu))
    linear(graph, {out: (f"{name}.down_proj", graph.hidden_size)}, "gate", inner, accumulate=accumulate)


def moe(graph: GraphBuilder, name: str, out: str, source: str, *, accumulate: bool) -> None:
    """A mixture of SwiGLU experts, routed by a softmax."""
    model = graph.model
    model.require("hidden_act", "silu", "swish")
    count = model.count("num_local_experts" if "num_local_experts" in model.config else "num_experts")
    router = graph.tensor(f"{name}.gate.weight", count, graph.hidden_size)
    experts = [_expert(graph, f"{name}.experts", index, count) for index in range(count)]
    active = model.count("num_experts_per_tok")
    normalize = bool(model.config.get("norm_topk_prob"))
    graph.add(MoE(out, source, router, experts, active, normalize, accumulate))


def _expert(graph: GraphBuilder, name: str, index: int, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Its gate, up and down matrices. Files hold experts one by one, or stacked, or stacked with gate and up fused."""
    inner = graph.model.count("moe_intermediate_size")
    hidden = graph.hidden_size

    def matrix(part: str, *shape: int) -> Tensor:
        if f"{name}.{part}" in graph.model.tensors:
            return graph.tensor(f"{name}.{part}", count, *shape).unstack(index)
        return graph.tensor(f"{name}.{index}.{part}.weight", *shape)

    down = matrix("down_proj", hidden, inner)
    if f"{name}.gate_up_proj" not in graph.model.tensors:
        return matrix("gate_proj", inner, hidden), matrix("up_proj", inner, hidden), down
    fused = matrix("gate_up_proj", 2 * inner, hidden)
    return fused.rows(0, inner), fused.rows(inner, inner), down
