"""Phi-3 and Phi-4: as Llama, with a sliding window, and neighbouring matrices stored as one."""

from tokenloom.models.architectures.builder import GraphBuilder
from tokenloom.models.architectures.family import Family, GgufNames
from tokenloom.models.architectures.layers import attention, embedding, fused_mlp, lm_head, rms_norm, sliding_window
from tokenloom.models.graph import Graph
from tokenloom.models.rope import read_rope


def build(graph: GraphBuilder) -> Graph:
    rope = read_rope(graph.model, graph.head_size)
    inner = graph.model.count("intermediate_size")
    table = embedding(graph, "residual")
    for layer in range(graph.num_layers):
        name = f"model.layers.{layer}"
        window = sliding_window(graph, layer, slides_by_default=True)
        rms_norm(graph, f"{name}.input_layernorm", "normed", "residual")
        attention(
            graph,
            f"{name}.self_attn",
            "residual",
            "normed",
            layer=layer,
            rope=rope,
            window=window,
            fused_qkv=True,
            accumulate=True,
        )
        rms_norm(graph, f"{name}.post_attention_layernorm", "normed", "residual")
        fused_mlp(
            graph,
            f"{name}.mlp.gate_up_proj",
            f"{name}.mlp.down_proj",
            "residual",
            "normed",
            inner=inner,
            accumulate=True,
        )
    rms_norm(graph, "model.norm", "normed", "residual")
    return graph.finish("normed", lm_head(graph, table), rope.context)


FAMILY = Family(
    ("phi3",),
    build,
    defaults={"rms_norm_eps": 1e-5},
    gguf=GgufNames(("phi3",), layer_tensors={"ffn_up": "mlp.gate_up_proj"}),
)
