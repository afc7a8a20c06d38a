"""Qwen 3 MoE: as Qwen 3, with a mixture of experts in some or all layers."""

from tokenloom.models.architectures.builder import GraphBuilder
from tokenloom.models.architectures.family import Family, GgufNames
from tokenloom.models.architectures.layers import (
    attention,
    embedding,
    expert_weights,
    late_window,
    lm_head,
    mlp,
    moe,
    num_experts,
    rms_norm,
    router_scores,
)
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.graph import Graph, Router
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
        if _has_experts(graph.model, layer):
            _experts(graph, f"{name}.mlp")
        else:
            mlp(graph, f"{name}.mlp", "residual", "normed", accumulate=True)
    rms_norm(graph, "model.norm", "normed", "residual")
    return graph.finish("normed", lm_head(graph, table), rope.context)


def _experts(graph: GraphBuilder, name: str) -> None:
    model = graph.model
    count = num_experts(graph)
    router_scores(graph, f"{name}.gate", "normed", count)
    router = Router(model.count("num_experts_per_tok"), normalize=bool(model.config.get("norm_topk_prob")))
    experts = expert_weights(graph, f"{name}.experts", count, model.count("moe_intermediate_size"))
    moe(graph, "residual", "normed", router, experts, accumulate=True)


def _has_experts(model: Checkpoint, layer: int) -> bool:
    if layer in (model.config.get("mlp_only_layers") or ()):
        return False
    return (layer + 1) % model.count("decoder_sparse_step", 1) == 0


FAMILY = Family(
    ("qwen3_moe",),
    build,
    defaults={"sliding_window": 4096, "max_window_layers": 0},
    gguf=GgufNames(("qwen3moe",), complete=lambda model: model.with_config({"norm_topk_prob": True})),
)
