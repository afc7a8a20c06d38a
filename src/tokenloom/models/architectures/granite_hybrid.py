"""Granite 4: Mamba-2 or attention in each layer, then a shared MLP and perhaps experts; and four multipliers.

The architectures granite and granitemoe are the same without Mamba, and with only an MLP or only experts.
"""

from tokenloom.models.architectures.builder import GraphBuilder
from tokenloom.models.architectures.family import Family, GgufNames
from tokenloom.models.architectures.layers import (
    MAMBA_GGUF_SETTINGS,
    MambaSizes,
    attention,
    embedding,
    expert_weights,
    fused_mlp,
    gguf_expert_tensors,
    gguf_ssm_tensors,
    lm_head,
    mamba2,
    mlp,
    moe,
    rms_norm,
    router_scores,
)
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.graph import Add, Graph, Router, Scale
from tokenloom.models.rope import read_rope

_MAMBA_TYPES = ("mamba", "linear_attention")
_ATTENTION_TYPES = ("attention", "full_attention")
_DEFAULTS: dict[str, dict[str, object]] = {  # by model_type
    "granite": {"position_embedding_type": "rope"},
    "granitemoe": {"position_embedding_type": "rope", "num_local_experts": 8},
    "granitemoehybrid": {"num_local_experts": 8, "shared_intermediate_size": 1024},
}
_PUBLISHED_NAMES = {
    "block_sparse_moe.input_linear.weight": "block_sparse_moe.experts.gate_up_proj",
    "block_sparse_moe.output_linear.weight": "block_sparse_moe.experts.down_proj",
    "block_sparse_moe.router.layer.weight": "block_sparse_moe.router.weight",
}


def build(graph: GraphBuilder) -> Graph:
    model = graph.model
    model.require("position_embedding_type", "rope", "nope")
    rope = read_rope(model, graph.head_size) if model.config.get("position_embedding_type") == "rope" else None
    scale = model.number("attention_multiplier", 1.0)
    residual_multiplier = model.number("residual_multiplier", 1.0)

    table = embedding(graph, "residual")
    graph.add(Scale("residual", model.number("embedding_multiplier", 1.0)))
    for layer in range(graph.num_layers):
        name = f"model.layers.{layer}"
        rms_norm(graph, f"{name}.input_layernorm", "normed", "residual")
        default = "mamba" if model.has(layer, "mamba.in_proj.weight") else "attention"
        if graph.layer_type(layer, _MAMBA_TYPES + _ATTENTION_TYPES, default) in _MAMBA_TYPES:
            mamba2(graph, f"{name}.mamba", "branch", "normed", _mamba_sizes(graph), accumulate=False)
        else:
            attention(
                graph, f"{name}.self_attn", "branch", "normed", layer=layer, rope=rope, scale=scale, accumulate=False
            )
        graph.add(Add("residual", "branch", residual_multiplier))
        rms_norm(graph, f"{name}.post_attention_layernorm", "normed", "residual")
        _feed_forward(graph, name)
        graph.add(Add("residual", "branch", residual_multiplier))
    rms_norm(graph, "model.norm", "normed", "residual")
    graph.add(Scale("normed", 1 / model.number("logits_scaling", 1.0)))
    context = rope.context if rope else model.count("max_position_embeddings", 2048)
    return graph.finish("normed", lm_head(graph, table), context)


def _mamba_sizes(graph: GraphBuilder) -> MambaSizes:
    model = graph.model
    if model.is_gguf:
        return MambaSizes.of_gguf(model)
    heads = model.count("mamba_n_heads", 128)
    return MambaSizes(
        heads,
        head_size=model.count("mamba_expand", 2) * graph.hidden_size // heads,
        state_size=model.count("mamba_d_state", 256),
        groups=model.count("mamba_n_groups", 1),
        taps=model.count("mamba_d_conv", 4),
    )


def _feed_forward(graph: GraphBuilder, name: str) -> None:
    model = graph.model
    count = model.count_or_zero("num_local_experts")
    if count:
        router_scores(graph, f"{name}.block_sparse_moe.router", "normed", count)
        experts = expert_weights(graph, f"{name}.block_sparse_moe.experts", count, model.count("intermediate_size"))
        router = Router(model.count("num_experts_per_tok"), normalize=True)
        moe(graph, "branch", "normed", router, experts, accumulate=False)
    shared = model.count_or_zero("shared_intermediate_size")
    if shared and model.is_gguf:
        mlp(graph, f"{name}.mlp", "branch", "normed", inner=shared, accumulate=count > 0)
    elif shared:
        gate_up, down = f"{name}.shared_mlp.input_linear", f"{name}.shared_mlp.output_linear"
        fused_mlp(graph, gate_up, down, "branch", "normed", inner=shared, accumulate=count > 0)
    elif not count:
        mlp(graph, f"{name}.mlp", "branch", "normed", accumulate=False)


def _normalize(model: Checkpoint) -> Checkpoint:
    def rename(name: str) -> str:
        ending = name.split(".", 3)[-1]
        return name.removesuffix(ending) + _PUBLISHED_NAMES.get(ending, ending)

    return model.renamed(rename).with_config(_DEFAULTS[model.config["model_type"]])


def _complete_gguf(model: Checkpoint) -> Checkpoint:
    head_size = model.count("head_dim")
    completed = {
        "num_key_value_heads": model.common_count("num_key_value_heads"),
        "num_local_experts": model.config.get("num_experts"),
        "position_embedding_type": "rope" if model.config.get("uses_rope", True) else "nope",
        "attention_multiplier": model.config.get("attention_multiplier") or head_size**-0.5,
    }
    return model.with_config({}, completed)


FAMILY = Family(
    tuple(_DEFAULTS),
    build,
    implements=("attention_multiplier", "embedding_multiplier", "logits_scaling", "residual_multiplier"),
    normalize=_normalize,
    gguf=GgufNames(
        ("granitehybrid", "granite", "granitemoe"),
        layer_tensors={
            **gguf_ssm_tensors("mamba"),
            "ffn_gate_inp": "block_sparse_moe.router",
            **gguf_expert_tensors("block_sparse_moe.experts", "mlp"),
        },
        settings={
            **MAMBA_GGUF_SETTINGS,
            "expert_shared_feed_forward_length": "shared_intermediate_size",
            "rope.scaling.finetuned": "uses_rope",
        },
        interleaves_rope=True,
        complete=_complete_gguf,
    ),
)
