"""Nemotron-H and Nemotron 3: each layer is just one of Mamba-2, attention without RoPE, an MLP, or experts."""

from tokenloom.errors import SetupError
from tokenloom.models.architectures.builder import GraphBuilder
from tokenloom.models.architectures.family import Family, GgufNames, MtpLayer
from tokenloom.models.architectures.layers import (
    MAMBA_GGUF_SETTINGS,
    MambaSizes,
    attention,
    embedding,
    expert_weights,
    gguf_expert_tensors,
    gguf_ssm_tensors,
    linear,
    lm_head,
    mamba2,
    moe,
    plain_mlp,
    rms_norm,
    router_scores,
    sigmoid_router,
)
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.graph import RELU_SQUARED, Graph

_BY_LETTER = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}
_TYPES = (*_BY_LETTER.values(), "linear_attention", "full_attention")
_TELLTALE_TENSORS = {"in_proj": "mamba", "q_proj": "attention", "gate": "moe"}


def build(graph: GraphBuilder) -> Graph:
    model = graph.model
    model.require("sliding_window", 0)
    model.require("mamba_hidden_act", "silu", "swish")
    table = embedding(graph, "residual")
    for layer in range(graph.num_layers):
        name = f"model.layers.{layer}"
        rms_norm(graph, f"{name}.norm", "normed", "residual")
        match graph.layer_type(layer, _TYPES, _type_by_tensors(model, layer)):
            case "mamba" | "linear_attention":
                mamba2(graph, f"{name}.mixer", "residual", "normed", _mamba_sizes(model), accumulate=True)
            case "attention" | "full_attention":
                attention(graph, f"{name}.mixer", "residual", "normed", layer=layer, rope=None, accumulate=True)
            case "mlp":
                inner = _mlp_width(model, layer)
                plain_mlp(graph, f"{name}.mixer", "residual", "normed", inner=inner, accumulate=True)
            case "moe":
                _experts(graph, f"{name}.mixer", layer)
    rms_norm(graph, "model.norm", "normed", "residual")
    return graph.finish("normed", lm_head(graph, table), model.count("max_position_embeddings", 4096))


def _mtp_layer(graph: GraphBuilder, layer: int) -> None:
    """Attention and then experts. They are two layers in the checkpoint, and one here, as in a GGUF file."""
    name = f"model.layers.{layer}"
    rms_norm(graph, f"{name}.norm", "normed", "residual")
    attention(graph, f"{name}.mixer", "residual", "normed", layer=layer, rope=None, accumulate=True)
    rms_norm(graph, f"{name}.post_attention_layernorm", "normed", "residual")
    _experts(graph, f"{name}.mixer", layer)


def _rename_mtp(name: str, layer: int) -> str:
    match name.split("."):
        case ["mtp", "layers", "1", "norm", suffix]:
            return f"model.layers.{layer}.post_attention_layernorm.{suffix}"
        case ["mtp", "layers", "1", "final_layernorm", suffix]:
            return f"model.layers.{layer}.shared_head.norm.{suffix}"
        case ["mtp", "layers", "0" | "1", *rest]:
            return ".".join([f"model.layers.{layer}", *rest])
    return name


def _type_by_tensors(model: Checkpoint, layer: int) -> str:
    return next((kind for part, kind in _TELLTALE_TENSORS.items() if model.has(layer, f"mixer.{part}.weight")), "mlp")


def _mlp_width(model: Checkpoint, layer: int) -> int:
    """A GGUF file of a model that also has experts does not say."""
    up = model.tensors.get(f"model.layers.{layer}.mixer.up_proj.weight")
    return up.shape[0] if up is not None and model.is_gguf else model.count("intermediate_size")


def _mamba_sizes(model: Checkpoint) -> MambaSizes:
    if model.is_gguf:
        return MambaSizes.of_gguf(model)
    return MambaSizes(
        heads=model.count("mamba_num_heads", 128),
        head_size=model.count("mamba_head_dim", 64),
        state_size=model.count("ssm_state_size", 128),
        groups=model.count("mamba_n_groups", model.count("n_groups", 8)),
        taps=model.count("mamba_d_conv", model.count("conv_kernel", 4)),
    )


def _experts(graph: GraphBuilder, name: str, layer: int) -> None:
    """In the larger models, the routed experts work in a narrower, latent space."""
    model = graph.model
    count = model.count("n_routed_experts")
    latent = model.count_or_zero("moe_latent_size")
    router_scores(graph, f"{name}.gate", "normed", count)
    router = sigmoid_router(graph, graph.tensor(f"{name}.gate.e_score_correction_bias", count))
    inner = model.layer_count("moe_intermediate_size", layer)
    experts = expert_weights(graph, f"{name}.experts", count, inner, activation=RELU_SQUARED, width=latent)
    if latent:
        linear(graph, {"latent": (f"{name}.fc1_latent_proj", latent)}, "normed", graph.hidden_size)
        moe(graph, "mixture", "latent", router, experts, accumulate=False)
        linear(graph, {"residual": (f"{name}.fc2_latent_proj", graph.hidden_size)}, "mixture", latent, accumulate=True)
    else:
        moe(graph, "residual", "normed", router, experts, accumulate=True)
    shared_inner = model.count("moe_shared_expert_intermediate_size")
    plain_mlp(graph, f"{name}.shared_experts", "residual", "normed", inner=shared_inner, accumulate=True)


def _normalize(model: Checkpoint) -> Checkpoint:
    config = model.config
    layer_types = config.get("layers_block_type") or config.get("layer_types")
    if layer_types is None and isinstance(pattern := config.get("hybrid_override_pattern"), str):
        layer_types = [_BY_LETTER.get(letter, letter) for letter in pattern]
    if not isinstance(layer_types, list):
        raise SetupError(f"{model.name}: the config has neither layers_block_type nor hybrid_override_pattern")
    normalized = {
        "layer_types": layer_types,
        "num_hidden_layers": len(layer_types),
        "rms_norm_eps": model.number("layer_norm_epsilon", 1e-5),
        "head_dim": config.get("head_dim") or config.get("attention_head_dim") or 128,
        "time_step_limit": config.get("mamba_dt_limit") or config.get("time_step_limit"),
    }
    names = {"model.embeddings.weight": "model.embed_tokens.weight", "model.norm_f.weight": "model.norm.weight"}
    return model.renamed(lambda name: names.get(name, name)).with_config({}, normalized)


def _complete_gguf(model: Checkpoint) -> Checkpoint:
    model = model.with_config({"rms_norm_eps": model.config.get("layer_norm_epsilon"), "norm_topk_prob": False})
    return model.with_config({}, {"num_key_value_heads": model.common_count("num_key_value_heads")})


FAMILY = Family(
    ("nemotron_h",),
    build,
    defaults={"norm_topk_prob": True},
    implements=("moe_latent_size", "n_group", "routed_scaling_factor"),
    normalize=_normalize,
    mtp=MtpLayer(_mtp_layer, _rename_mtp),
    gguf=GgufNames(
        ("nemotron_h", "nemotron_h_moe"),
        layer_tensors={
            "attn_norm": "norm",
            "post_attention_norm": "post_attention_layernorm",  # only the MTP head has one
            "attn_output": "mixer.o_proj",
            **{f"attn_{part}": f"mixer.{part}_proj" for part in ("q", "k", "v")},
            **gguf_ssm_tensors("mixer"),
            **{f"ffn_{part}": f"mixer.{part}_proj" for part in ("up", "down")},
            **gguf_expert_tensors("mixer.experts", "mixer.shared_experts"),
            "ffn_gate_inp": "mixer.gate",
            "exp_probs_b.bias": "mixer.gate.e_score_correction_bias",
            "ffn_latent_down": "mixer.fc1_latent_proj",
            "ffn_latent_up": "mixer.fc2_latent_proj",
        },
        settings={
            **MAMBA_GGUF_SETTINGS,
            "expert_count": "n_routed_experts",
            "expert_shared_feed_forward_length": "moe_shared_expert_intermediate_size",
            "moe_latent_size": "moe_latent_size",
        },
        interleaves_rope=True,  # though nothing rotates
        complete=_complete_gguf,
    ),
)
