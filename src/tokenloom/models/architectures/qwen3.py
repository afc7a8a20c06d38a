"""Qwen 3: as Llama, with a norm on each query and key head, and perhaps a window in the later layers."""

from tokenloom.models.architectures.builder import GraphBuilder
from tokenloom.models.architectures.family import Family, GgufNames
from tokenloom.models.architectures.layers import attention, embedding, late_window, lm_head, mlp, rms_norm
from tokenloom.models.graph import Graph
from tokenloom.models.rope import read_rope


def build(graph: GraphBuilder) -> Graph:
    rope = read_rope(graph.model, graph.head_size)
    table = embedding(graph, "residual")
    for layer in range(graph.num_layers):
        name = f"model.layers.{layer}"
        window = late_window(graph, layer)
        rms_norm(graph, f"{name}.input_layernorm", "normed", "residual")
        attention(
            graph,
            f"{name}.self_attn",
            "residual",
            "normed",
            layer=layer,
            rope=rope,
            window=window,
            norms_qk=True,
            accumulate=True,
        )
        rms_norm(graph, f"{name}.post_attention_layernorm", "normed", "residual")
        mlp(graph, f"{name}.mlp", "residual", "normed", accumulate=True)
    rms_norm(graph, "model.norm", "normed", "residual")
    return graph.finish("normed", lm_head(graph, table), rope.context)


FAMILY = Family(
    ("qwen3",),
    build,
    defaults={"sliding_window": 4096, "max_window_layers": 28, "head_dim": 128},
    gguf=GgufNames(("qwen3",)),
)
