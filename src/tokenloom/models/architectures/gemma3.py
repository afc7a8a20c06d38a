"""Gemma 3's text model: a norm on each side of each branch, GeGLU, and mostly local attention."""

from typing import Any

from tokenloom.models.architectures.builder import GraphBuilder
from tokenloom.models.architectures.family import Family, GgufNames
from tokenloom.models.architectures.layers import (
    add_normed_branch,
    attention,
    embedding,
    lm_head,
    mlp,
    rms_norm,
    sliding_window,
)
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.graph import GELU, Graph, Scale
from tokenloom.models.rope import RopeParameters, read_rope, rope_settings

_LAYERS_OF_27B = 62
_LAYERS_OF_LONG_MODELS = (34, 48, _LAYERS_OF_27B)  # 4B, 12B and 27B


def build(graph: GraphBuilder) -> Graph:
    model = graph.model
    offset = 0.0 if model.is_gguf else 1.0  # a norm multiplies by 1 + weight, and the converter has added the 1
    scale = model.number("query_pre_attn_scalar", 256) ** -0.5
    pattern = model.count("sliding_window_pattern", 6)
    local_rope = _rope(graph, "sliding_attention", {"rope_theta": model.number("rope_local_base_freq", 1e4)})
    scaling = model.config.get("rope_scaling") or {}
    global_rope = _rope(graph, "full_attention", {"rope_theta": model.number("rope_theta", 1e6), **scaling})

    table = embedding(graph, "residual")
    graph.add(Scale("residual", graph.hidden_size**0.5))
    for layer in range(graph.num_layers):
        name = f"model.layers.{layer}"
        window = sliding_window(graph, layer, slides_by_default=(layer + 1) % pattern != 0)
        rms_norm(graph, f"{name}.input_layernorm", "normed", "residual", offset=offset)
        attention(
            graph,
            f"{name}.self_attn",
            "branch",
            "normed",
            layer=layer,
            rope=local_rope if window else global_rope,
            window=window,
            scale=scale,
            norms_qk=True,
            norm_offset=offset,
            accumulate=False,
        )
        add_normed_branch(graph, f"{name}.post_attention_layernorm", offset=offset)
        rms_norm(graph, f"{name}.pre_feedforward_layernorm", "normed", "residual", offset=offset)
        mlp(graph, f"{name}.mlp", "branch", "normed", activation=GELU, accumulate=False)
        add_normed_branch(graph, f"{name}.post_feedforward_layernorm", offset=offset)
    rms_norm(graph, "model.norm", "normed", "residual", offset=offset)
    return graph.finish("normed", lm_head(graph, table), global_rope.context)


def _rope(graph: GraphBuilder, layer_type: str, older_settings: dict[str, Any]) -> RopeParameters:
    """Newer configs have rope settings for each type of layer; older ones have separate keys."""
    return read_rope(graph.model, graph.head_size, older_settings | rope_settings(graph.model, layer_type))


def _complete_gguf(model: Checkpoint) -> Checkpoint:
    """The file lacks the scale of the scores. One model has its own, and libllama too tells that one by its depth.

    Ollama's files may also lack the base and the stretch of the global layers' positions.
    """
    config = model.config
    is_27b = config.get("num_hidden_layers") == _LAYERS_OF_27B
    scalar = model.count("hidden_size") // model.count("num_attention_heads") if is_27b else model.count("head_dim")
    implied: dict[str, Any] = {"query_pre_attn_scalar": scalar, "rope_theta": config.get("rope_theta", 1e6)}
    if config.get("num_hidden_layers") in _LAYERS_OF_LONG_MODELS and not config["rope_scaling"]:
        implied["rope_scaling"] = {"rope_type": "linear", "factor": 8.0}
    return model.with_config({}, implied)


FAMILY = Family(
    ("gemma3_text",),
    build,
    defaults={
        "vocab_size": 262208,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
        "tie_word_embeddings": True,
    },
    gguf=GgufNames(
        ("gemma3",),
        layer_tensors={
            "post_attention_norm": "post_attention_layernorm",
            "ffn_norm": "pre_feedforward_layernorm",
            "post_ffw_norm": "post_feedforward_layernorm",
        },
        complete=_complete_gguf,
    ),
    implements=("query_pre_attn_scalar",),
)
