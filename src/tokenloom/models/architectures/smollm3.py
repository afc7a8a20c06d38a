"""SmolLM3: as Llama, with no RoPE in every few layers, and perhaps a window in those."""

from tokenloom.models.architectures.builder import GraphBuilder
from tokenloom.models.architectures.family import Family, GgufNames
from tokenloom.models.architectures.layers import attention, embedding, lm_head, mlp, rms_norm, sliding_window
from tokenloom.models.graph import Graph
from tokenloom.models.rope import read_rope


def build(graph: GraphBuilder) -> Graph:
    rope = read_rope(graph.model, graph.head_size)
    table = embedding(graph, "residual")
    for layer in range(graph.num_layers):
        name = f"model.layers.{layer}"
        has_rope = _has_rope(graph, layer)
        slides = bool(graph.model.config.get("use_sliding_window")) and not has_rope
        window = sliding_window(graph, layer, slides)
        rms_norm(graph, f"{name}.input_layernorm", "normed", "residual")
        attention(
            graph,
            f"{name}.self_attn",
            "residual",
            "normed",
            layer=layer,
            rope=rope if has_rope else None,
            window=window,
            accumulate=True,
        )
        rms_norm(graph, f"{name}.post_attention_layernorm", "normed", "residual")
        mlp(graph, f"{name}.mlp", "residual", "normed", accumulate=True)
    rms_norm(graph, "model.norm", "normed", "residual")
    return graph.finish("normed", lm_head(graph, table), rope.context)


def _has_rope(graph: GraphBuilder, layer: int) -> bool:
    listed = graph.layer_setting("no_rope_layers", layer)  # despite its name, 1 means that the layer has RoPE
    if listed is not None:
        return bool(listed)
    return (layer + 1) % graph.model.count("no_rope_layer_interval", 4) != 0


FAMILY = Family(
    ("smollm3",),
    build,
    defaults={"rope_theta": 2e6, "tie_word_embeddings": True},
    gguf=GgufNames(("smollm3",), interleaves_rope=True),
)
