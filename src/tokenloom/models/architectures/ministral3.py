"""Ministral 3: as Mistral, with YaRN, and queries that grow with the position.

GGUF files of Mistral Small 3 may call themselves mistral3 too, and have neither of those.
"""

from tokenloom.models.architectures.builder import GraphBuilder
from tokenloom.models.architectures.family import Family, GgufNames
from tokenloom.models.architectures.layers import (
    attend,
    embedding,
    lm_head,
    mlp,
    output_projection,
    project_qkv,
    rms_norm,
    rotate,
    sliding_window,
)
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.graph import Graph, ScaleByPosition
from tokenloom.models.rope import read_rope, rope_settings, with_default_rope

_BETA = "llama_4_scaling_beta"
_DEFAULT_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    _BETA: 0.1,
}


def build(graph: GraphBuilder) -> Graph:
    stated = rope_settings(graph.model)
    scaling = graph.model.with_config({}, stated)
    rope = read_rope(graph.model, graph.head_size, stated | {_BETA: None})
    table = embedding(graph, "residual")
    for layer in range(graph.num_layers):
        name = f"model.layers.{layer}"
        rms_norm(graph, f"{name}.input_layernorm", "normed", "residual")
        project_qkv(graph, f"{name}.self_attn", "normed")
        rotate(graph, rope)
        if stated.get(_BETA):
            graph.add(ScaleByPosition("q", scaling.number(_BETA, 0), scaling.count("original_max_position_embeddings")))
        attend(graph, layer, window=sliding_window(graph, layer, slides_by_default=True))
        output_projection(graph, f"{name}.self_attn.o_proj", "residual", accumulate=True)
        rms_norm(graph, f"{name}.post_attention_layernorm", "normed", "residual")
        mlp(graph, f"{name}.mlp", "residual", "normed", accumulate=True)
    rms_norm(graph, "model.norm", "normed", "residual")
    return graph.finish("normed", lm_head(graph, table), rope.context)


def _complete_gguf(model: Checkpoint) -> Checkpoint:
    """The file has mscale_all_dim but not mscale, which libllama too takes to be 1."""
    config = model.config
    more = {"mscale": 1.0, "mscale_all_dim": config.get("mscale_all_dim"), _BETA: config.get(_BETA)}
    return model.with_config({}, {"rope_scaling": rope_settings(model) | more})


FAMILY = Family(
    ("ministral3",),
    build,
    defaults={"head_dim": 128, "rms_norm_eps": 1e-5, "max_position_embeddings": 262144},
    normalize=lambda model: with_default_rope(model, _DEFAULT_ROPE),
    gguf=GgufNames(
        ("mistral3",),
        settings={"attention.temperature_scale": _BETA, "rope.scaling.yarn_log_multiplier": "mscale_all_dim"},
        interleaves_rope=True,
        complete=_complete_gguf,
    ),
)
