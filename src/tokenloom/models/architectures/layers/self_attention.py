"""Attention: `attention` as a whole, and its steps for families that do something between them.

The steps use the buffers "q", "k" and "v", and leave their result in "attended".
"""

from tokenloom.models.architectures.builder import GraphBuilder
from tokenloom.models.architectures.layers.basic import fused_linear, linear, rms_norm
from tokenloom.models.checkpoint import Tensor
from tokenloom.models.graph import Attention, KVCache, RoPE, StoreKV
from tokenloom.models.rope import RopeParameters


def sliding_window(graph: GraphBuilder, layer: int, slides_by_default: bool) -> int:
    """A layer's window, or 0 for none. The config's `layer_types`, if it has them, overrule the default."""
    default = "sliding_attention" if slides_by_default else "full_attention"
    kind = graph.layer_type(layer, ("full_attention", "sliding_attention"), default)
    return graph.model.count_or_zero("sliding_window") if kind == "sliding_attention" else 0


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
    norms_qk: bool = False,
    norm_offset: float = 0.0,
    fused_qkv: bool = False,
    sinks: Tensor | None = None,
) -> None:
    """Grouped-query attention."""
    project_qkv(graph, name, source, fused=fused_qkv)
    if norms_qk:
        qk_norm(graph, f"{name}.q_norm", f"{name}.k_norm", norm_offset)
    if rope is not None:
        rotate(graph, rope)
    attend(graph, layer, window=window, scale=scale, sinks=sinks)
    output_projection(graph, f"{name}.o_proj", out, accumulate=accumulate)


def project_qkv(graph: GraphBuilder, name: str, source: str, *, fused: bool = False) -> None:
    kv_size = graph.num_kv_heads * graph.head_size
    sizes = {"q": graph.num_heads * graph.head_size, "k": kv_size, "v": kv_size}
    if fused:
        fused_linear(graph, f"{name}.qkv_proj", sizes, source)
    else:
        modules = {part: (f"{name}.{part}_proj", size) for part, size in sizes.items()}
        linear(graph, modules, source, graph.hidden_size)


def qk_norm(graph: GraphBuilder, q_name: str, k_name: str, offset: float = 0.0) -> None:
    rms_norm(graph, q_name, "q", "q", size=graph.head_size, offset=offset)
    rms_norm(graph, k_name, "k", "k", size=graph.head_size, offset=offset)


def rotate(graph: GraphBuilder, rope: RopeParameters) -> None:
    for part in ("q", "k"):
        graph.add(RoPE(part, rope.frequencies, rope.magnitude, graph.head_size))


def attend(
    graph: GraphBuilder, layer: int, *, window: int = 0, scale: float | None = None, sinks: Tensor | None = None
) -> None:
    """`scale` is by default one over the root of the head size."""
    cache = KVCache(layer, graph.num_kv_heads, graph.head_size, window)
    graph.add(StoreKV(cache, "k", "v"))
    graph.add(Attention("attended", "q", cache, scale or graph.head_size**-0.5, sinks))


def output_projection(graph: GraphBuilder, name: str, out: str, *, accumulate: bool) -> None:
    inputs = graph.num_heads * graph.head_size
    linear(graph, {out: (name, graph.hidden_size)}, "attended", inputs, accumulate=accumulate)
