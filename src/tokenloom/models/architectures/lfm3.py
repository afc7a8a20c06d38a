"""LFM3: short gated convolutions, and attention that slides in some layers and has a gate for each head."""

from typing import Any

from tokenloom.models.architectures.builder import GraphBuilder
from tokenloom.models.architectures.family import Family
from tokenloom.models.architectures.layers import (
    LFM_PARTS,
    add_normed_branch,
    attend,
    embedding,
    linear,
    lm_head,
    mlp,
    output_projection,
    project_qkv,
    qk_norm,
    rms_norm,
    rotate,
    short_conv,
)
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.graph import Add, GateHeads, Graph
from tokenloom.models.rope import read_rope, rope_settings

_ROPE_DEFAULTS: dict[str, dict[str, Any]] = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.5, "rope_theta": 1e6},
}


def build(graph: GraphBuilder) -> Graph:
    table = embedding(graph, "residual")
    for layer in range(graph.num_layers):
        name = f"model.layers.{layer}"
        layer_type = graph.layer_type(layer, ("conv", *_ROPE_DEFAULTS), _default_type(layer))
        rms_norm(graph, f"{name}.operator_norm", "normed", "residual")
        if layer_type == "conv":
            short_conv(graph, f"{name}.conv", "branch", "normed", accumulate=False)
        else:
            _attention(graph, f"{name}.self_attn", layer, layer_type)
        _add_branch(graph, f"{name}.post_operator_norm")
        rms_norm(graph, f"{name}.ffn_norm", "normed", "residual")
        mlp(graph, f"{name}.feed_forward", "branch", "normed", parts=LFM_PARTS, accumulate=False)
        _add_branch(graph, f"{name}.post_ffn_norm")
    rms_norm(graph, "model.embedding_norm", "normed", "residual")
    return graph.finish("normed", lm_head(graph, table), graph.model.count("max_position_embeddings"))


def _default_type(layer: int) -> str:
    if layer % 4 == 2:
        return "full_attention"
    return "sliding_attention" if layer > 0 and layer % 4 == 0 else "conv"


def _attention(graph: GraphBuilder, name: str, layer: int, layer_type: str) -> None:
    model = graph.model
    project_qkv(graph, name, "normed")
    qk_norm(graph, f"{name}.q_norm", f"{name}.k_norm")
    rotate(graph, read_rope(model, graph.head_size, rope_settings(model, layer_type) or _ROPE_DEFAULTS[layer_type]))
    attend(graph, layer, window=model.count_or_zero("sliding_window") if layer_type == "sliding_attention" else 0)
    if model.config["use_attention_gate"]:
        linear(graph, {"head gates": (f"{name}.g_proj", graph.num_heads)}, "normed", graph.hidden_size)
        graph.add(GateHeads("attended", "head gates"))
    output_projection(graph, f"{name}.o_proj", "branch", accumulate=False)


def _add_branch(graph: GraphBuilder, norm: str) -> None:
    if graph.model.config["use_sandwich_norm"]:
        add_normed_branch(graph, norm)
    else:
        graph.add(Add("residual", "branch"))


def _normalize(model: Checkpoint) -> Checkpoint:
    model = model.renamed(lambda name: name.replace(".self_attn.gate_proj.", ".self_attn.g_proj."))
    return model.with_config({"rms_norm_eps": model.number("norm_eps", 1e-5)})


FAMILY = Family(
    ("lfm3",),
    build,
    defaults={
        "rope_theta": 1e6,
        "max_position_embeddings": 128000,
        "tie_word_embeddings": True,
        "head_dim": 128,
        "conv_L_cache": 7,
        "sliding_window": 256,
        "use_attention_gate": True,
        "use_sandwich_norm": True,
    },
    normalize=_normalize,
)
