"""GLM-4.7-Flash: DeepSeek V3's latent attention (MLA) and its mixture of experts.

The cache holds only a token's latent, and one rotated key that all heads share. No key or value is ever expanded
from those: the queries go through the keys' matrix instead, and the outputs through the values'.
"""

from collections.abc import Sequence

from tokenloom.models.architectures.builder import GraphBuilder
from tokenloom.models.architectures.family import Family, GgufNames, MtpLayer
from tokenloom.models.architectures.layers import (
    embedding,
    expert_weights,
    gguf_expert_tensors,
    linear,
    lm_head,
    mlp,
    moe,
    rms_norm,
    router_scores,
    sigmoid_router,
    split_linear,
)
from tokenloom.models.checkpoint import Checkpoint, Tensor
from tokenloom.models.graph import Attention, Concatenate, Graph, HeadLinear, KVCache, Piece, RMSNorm, RoPE, StoreKV
from tokenloom.models.rope import RopeParameters, read_rope, rope_settings, yarn_scale

_LATENT_NORM_EPSILON = 1e-6  # in transformers, whatever the config says


def build(graph: GraphBuilder) -> Graph:
    model = graph.model
    model.require("topk_method", "noaux_tc")
    rope = read_rope(model, model.count("qk_rope_head_dim"))
    table = embedding(graph, "residual")
    for layer in range(graph.num_layers):
        _layer(graph, layer, rope)
    rms_norm(graph, "model.norm", "normed", "residual")
    return graph.finish("normed", lm_head(graph, table), rope.context)


def _layer(graph: GraphBuilder, layer: int, rope: RopeParameters) -> None:
    name = f"model.layers.{layer}"
    rms_norm(graph, f"{name}.input_layernorm", "normed", "residual")
    _latent_attention(graph, f"{name}.self_attn", layer, rope)
    rms_norm(graph, f"{name}.post_attention_layernorm", "normed", "residual")
    if graph.model.has(layer, "mlp.gate.weight"):
        _experts(graph, f"{name}.mlp")
    else:
        mlp(graph, f"{name}.mlp", "residual", "normed", accumulate=True)


def _mtp_layer(graph: GraphBuilder, layer: int) -> None:
    _layer(graph, layer, read_rope(graph.model, graph.model.count("qk_rope_head_dim")))


def _latent_attention(graph: GraphBuilder, name: str, layer: int, rope: RopeParameters) -> None:
    model = graph.model
    heads = graph.num_heads
    latent, rotated = model.count("kv_lora_rank"), model.count("qk_rope_head_dim")
    key_matrices, value_matrices = _head_matrices(graph, name)
    cache = KVCache(layer, kv_heads=1, head_size=latent + rotated, latent_size=latent)

    rows = {"latent": range(latent), "k rotated": _rotated_rows(model, latent)}
    split_linear(graph, f"{name}.kv_a_proj_with_mqa", rows, "normed", graph.hidden_size)
    _latent_norm(graph, f"{name}.kv_a_layernorm", "latent", latent)
    graph.add(RoPE("k rotated", rope.frequencies, rope.magnitude, rotated))
    graph.add(Concatenate("k", (Piece("latent", 0, latent), Piece("k rotated", 0, rotated))))
    graph.add(StoreKV(cache, "k", "k"))

    _queries(graph, name)
    graph.add(RoPE("q rotated", rope.frequencies, rope.magnitude, rotated))
    graph.add(HeadLinear("q latent", "q plain", key_matrices))
    graph.add(Concatenate("q", (Piece("q latent", 0, latent), Piece("q rotated", 0, rotated)), heads))
    graph.add(Attention("attended", "q", cache, _attention_scale(model)))
    graph.add(HeadLinear("values", "attended", value_matrices))
    inputs = heads * model.count("v_head_dim")
    linear(graph, {"residual": (f"{name}.o_proj", graph.hidden_size)}, "values", inputs, accumulate=True)


def _queries(graph: GraphBuilder, name: str) -> None:
    """Each head's query has a plain part, and then a part that rotates."""
    model = graph.model
    module, source, inputs = f"{name}.q_proj", "normed", graph.hidden_size
    if rank := model.count_or_zero("q_lora_rank"):
        linear(graph, {"q narrow": (f"{name}.q_a_proj", rank)}, "normed", graph.hidden_size)
        _latent_norm(graph, f"{name}.q_a_layernorm", "q narrow", rank)
        module, source, inputs = f"{name}.q_b_proj", "q narrow", rank
    plain = model.count("qk_nope_head_dim")
    size = plain + model.count("qk_rope_head_dim")
    starts = range(0, graph.num_heads * size, size)
    rows = {
        "q plain": [row for start in starts for row in range(start, start + plain)],
        "q rotated": [row for start in starts for row in _rotated_rows(model, start + plain)],
    }
    split_linear(graph, module, rows, source, inputs)


def _rotated_rows(model: Checkpoint, first: int) -> Sequence[int]:
    """In the order that RoPE wants. As stored, the two dimensions that turn together are side by side."""
    rows = range(first, first + model.count("qk_rope_head_dim"))
    return [*rows[::2], *rows[1::2]] if model.config.get("rope_interleave", True) else rows


def _latent_norm(graph: GraphBuilder, name: str, buffer: str, size: int) -> None:
    graph.add(RMSNorm(buffer, buffer, graph.tensor(f"{name}.weight", size), _LATENT_NORM_EPSILON))


def _head_matrices(graph: GraphBuilder, name: str) -> tuple[list[Tensor], list[Tensor]]:
    """For each head: from its plain query to the latent, and from the latent to its value."""
    latent, plain, value = map(graph.model.count, ("kv_lora_rank", "qk_nope_head_dim", "v_head_dim"))
    heads = graph.num_heads
    if keys := graph.optional(f"{name}.k_b_proj.weight", heads, latent, plain):
        return keys.unstack(), graph.tensor(f"{name}.v_b_proj.weight", heads, value, latent).unstack()
    both = graph.tensor(f"{name}.kv_b_proj.weight", heads * (plain + value), latent)
    starts = range(0, both.shape[0], plain + value)
    to_latent = [both.rows(start, plain).transposed() for start in starts]
    to_value = [both.rows(start + plain, value) for start in starts]
    return to_latent, to_value


def _attention_scale(model: Checkpoint) -> float:
    scale = (model.count("qk_nope_head_dim") + model.count("qk_rope_head_dim")) ** -0.5
    stated = rope_settings(model)
    if stated.get("mscale_all_dim"):
        rope = model.with_config({}, stated)
        scale *= yarn_scale(rope.number("factor", 1.0), rope.number("mscale_all_dim", 1.0)) ** 2
    return float(scale)


def _experts(graph: GraphBuilder, name: str) -> None:
    model = graph.model
    count = model.count("n_routed_experts")
    inner = model.count("moe_intermediate_size")
    router_scores(graph, f"{name}.gate", "normed", count)
    router = sigmoid_router(graph, graph.optional(f"{name}.gate.e_score_correction_bias", count))
    moe(graph, "residual", "normed", router, expert_weights(graph, f"{name}.experts", count, inner), accumulate=True)
    if shared := model.count_or_zero("n_shared_experts"):
        mlp(graph, f"{name}.shared_experts", "residual", "normed", inner=shared * inner, accumulate=True)
    else:
        graph.ignore(f"{name}.shared_experts.")  # they have no rows


def _complete_gguf(model: Checkpoint) -> Checkpoint:
    """DeepSeek V2's files have this architecture too. They route by a softmax, and so have no bias to choose by."""
    config = model.config
    rotated = model.count("qk_rope_head_dim")
    has_bias = any(name.endswith("e_score_correction_bias") for name in model.tensors)
    implied = {
        "scoring_func": "sigmoid" if has_bias else "softmax",
        "norm_topk_prob": False,
        "routed_scaling_factor": 1.0,
        "q_lora_rank": 0,
        "qk_head_dim": config.get("head_dim"),  # in files from before the latent cache
        "v_head_dim": config.get("value_length"),
    }
    model = model.with_config(implied)
    completed = {"qk_nope_head_dim": model.count("qk_head_dim") - rotated, "partial_rotary_factor": 1.0}
    if config.get("yarn_log_multiplier"):
        multiplier = 10 * model.number("yarn_log_multiplier", 0.1)
        scaling = rope_settings(model) | {"mscale": multiplier, "mscale_all_dim": multiplier}
        model = model.with_config({}, {"rope_scaling": scaling})
    return model.with_config({}, completed)


FAMILY = Family(
    ("glm4_moe_lite",),
    build,
    defaults={
        "rms_norm_eps": 1e-5,
        "kv_lora_rank": 512,
        "q_lora_rank": 768,
        "qk_nope_head_dim": 192,
        "qk_rope_head_dim": 64,
        "v_head_dim": 256,
        "n_shared_experts": 1,
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.8,
    },
    implements=("kv_lora_rank", "n_group", "routed_scaling_factor"),
    mtp=MtpLayer(_mtp_layer),
    gguf=GgufNames(
        ("deepseek2",),
        layer_tensors={
            **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q_a", "q_b", "kv_b", "k_b", "v_b")},
            "attn_q_a_norm": "self_attn.q_a_layernorm",
            "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
            "attn_kv_a_norm": "self_attn.kv_a_layernorm",
            "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
            **gguf_expert_tensors("mlp.experts", "mlp.shared_experts"),
        },
        settings={
            "attention.q_lora_rank": "q_lora_rank",
            "attention.kv_lora_rank": "kv_lora_rank",
            "attention.key_length_mla": "qk_head_dim",
            "attention.value_length_mla": "v_head_dim",
            "attention.value_length": "value_length",
            "rope.dimension_count": "qk_rope_head_dim",
            "rope.scaling.yarn_log_multiplier": "yarn_log_multiplier",
            "expert_count": "n_routed_experts",
        },
        complete=_complete_gguf,
    ),
)
