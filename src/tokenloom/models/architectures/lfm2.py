"""LFM2 and LFM2.5, dense or with experts: mostly short gated convolutions, and a few layers of attention."""

from tokenloom.models.architectures.builder import GraphBuilder
from tokenloom.models.architectures.family import Family, GgufNames
from tokenloom.models.architectures.layers import (
    LFM_PARTS,
    attend,
    embedding,
    expert_weights,
    gguf_expert_tensors,
    lm_head,
    mlp,
    moe,
    output_projection,
    project_qkv,
    qk_norm,
    rms_norm,
    rotate,
    router_scores,
    short_conv,
    sigmoid_router,
)
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.graph import Graph
from tokenloom.models.rope import read_rope


def build(graph: GraphBuilder) -> Graph:
    model = graph.model
    rope = read_rope(model, graph.head_size)
    table = embedding(graph, "residual")
    for layer in range(graph.num_layers):
        name = f"model.layers.{layer}"
        rms_norm(graph, f"{name}.operator_norm", "normed", "residual")
        default = "conv" if model.has(layer, "conv.in_proj.weight") else "full_attention"
        if graph.layer_type(layer, ("conv", "full_attention"), default) == "conv":
            short_conv(graph, f"{name}.conv", "residual", "normed", accumulate=True)
        else:
            project_qkv(graph, f"{name}.self_attn", "normed")
            qk_norm(graph, f"{name}.self_attn.q_layernorm", f"{name}.self_attn.k_layernorm")
            rotate(graph, rope)
            attend(graph, layer)
            output_projection(graph, f"{name}.self_attn.out_proj", "residual", accumulate=True)
        rms_norm(graph, f"{name}.ffn_norm", "normed", "residual")
        if model.has(layer, "feed_forward.gate.weight"):
            _experts(graph, f"{name}.feed_forward")
        else:
            mlp(graph, f"{name}.feed_forward", "residual", "normed", parts=LFM_PARTS, accumulate=True)
    rms_norm(graph, "model.embedding_norm", "normed", "residual")
    return graph.finish("normed", lm_head(graph, table), rope.context)


def _experts(graph: GraphBuilder, name: str) -> None:
    count = graph.model.count("num_experts")
    router_scores(graph, f"{name}.gate", "normed", count)
    router = sigmoid_router(graph, graph.optional(f"{name}.expert_bias", count))
    inner = graph.model.count("moe_intermediate_size")
    experts = expert_weights(graph, f"{name}.experts", count, inner, parts=LFM_PARTS)
    moe(graph, "residual", "normed", router, experts, accumulate=True)


def _normalize(model: Checkpoint) -> Checkpoint:
    config = model.config
    width = model.count("block_ff_dim" if "block_ff_dim" in config else "intermediate_size")
    if config["model_type"] == "lfm2" and config.get("block_auto_adjust_ff_dim", True):
        width = int(2 * width / 3)
        if config.get("block_ffn_dim_multiplier", 1.0) is not None:
            multiple = model.count("block_multiple_of", 256)
            width = -(-int(width * model.number("block_ffn_dim_multiplier", 1.0)) // multiple) * multiple
    return model.with_config({}, {"intermediate_size": width, "rms_norm_eps": model.number("norm_eps", 1e-5)})


def _complete_gguf(model: Checkpoint) -> Checkpoint:
    model.require("sliding_window", 0)
    return model.with_config({}, {"num_key_value_heads": model.common_count("num_key_value_heads")})


FAMILY = Family(
    ("lfm2", "lfm2_moe"),
    build,
    defaults={
        "rope_theta": 1e6,
        "max_position_embeddings": 128000,
        "tie_word_embeddings": True,
        "conv_L_cache": 3,
        "norm_topk_prob": True,
    },
    implements=("routed_scaling_factor",),
    normalize=_normalize,
    gguf=GgufNames(
        ("lfm2", "lfm2moe"),
        layer_tensors={
            "attn_norm": "operator_norm",
            "attn_output": "self_attn.out_proj",
            "attn_q_norm": "self_attn.q_layernorm",
            "attn_k_norm": "self_attn.k_layernorm",
            **{f"shortconv.{part}": f"conv.{part}" for part in ("in_proj", "conv", "out_proj")},
            "ffn_norm": "ffn_norm",
            "ffn_gate": "feed_forward.w1",
            "ffn_up": "feed_forward.w3",
            "ffn_down": "feed_forward.w2",
            "ffn_gate_inp": "feed_forward.gate",
            "exp_probs_b.bias": "feed_forward.expert_bias",
            **gguf_expert_tensors("feed_forward.experts"),
        },
        outer_tensors={"token_embd_norm": "model.embedding_norm", "output_norm": "model.embedding_norm"},
        settings={"shortconv.l_cache": "conv_L_cache"},
        complete=_complete_gguf,
    ),
)
