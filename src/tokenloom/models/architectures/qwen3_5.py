"""Qwen 3.5, 3.6 and 3.8, dense or with experts: three layers of Gated DeltaNet to each one of gated attention."""

from dataclasses import replace
from typing import Any

from tokenloom.models.architectures.builder import GraphBuilder
from tokenloom.models.architectures.family import Family, GgufNames, MtpLayer
from tokenloom.models.architectures.layers import (
    attend,
    embedding,
    expert_weights,
    gated_delta_net,
    gguf_expert_tensors,
    gguf_ssm_tensors,
    linear,
    lm_head,
    mlp,
    moe,
    output_projection,
    qk_norm,
    rms_norm,
    rotate,
    router_scores,
    split_linear,
)
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.graph import SIGMOID, Activate, Add, GateHeads, Graph, Linear, Router
from tokenloom.models.rope import RopeParameters, read_rope

_MTP_PARTS = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head.norm",
}


def build(graph: GraphBuilder) -> Graph:
    model = graph.model
    model.require("attn_output_gate", True)
    rope = read_rope(model, graph.head_size)  # for text, M-RoPE's three positions are all the same
    table = embedding(graph, "residual")
    for layer in range(graph.num_layers):
        _layer(graph, layer, rope, is_recurrent=_is_recurrent(graph, layer))
    rms_norm(graph, "model.norm", "normed", "residual", offset=_norm_offset(model))
    return graph.finish("normed", lm_head(graph, table), rope.context)


def _layer(graph: GraphBuilder, layer: int, rope: RopeParameters, *, is_recurrent: bool) -> None:
    name = f"model.layers.{layer}"
    offset = _norm_offset(graph.model)
    rms_norm(graph, f"{name}.input_layernorm", "normed", "residual", offset=offset)
    if is_recurrent:
        gated_delta_net(graph, f"{name}.linear_attn", "residual", "normed", accumulate=True)
    else:
        _gated_attention(graph, f"{name}.self_attn", layer, rope, offset)
    rms_norm(graph, f"{name}.post_attention_layernorm", "normed", "residual", offset=offset)
    if graph.model.has(layer, "mlp.gate.weight"):
        _experts(graph, f"{name}.mlp")
    else:
        mlp(graph, f"{name}.mlp", "residual", "normed", accumulate=True)


def _norm_offset(model: Checkpoint) -> float:
    """A norm multiplies by 1 + weight, and llama.cpp's converter has added the 1."""
    return 0.0 if model.is_gguf else 1.0


def _mtp_layer(graph: GraphBuilder, layer: int) -> None:
    _layer(graph, layer, read_rope(graph.model, graph.head_size), is_recurrent=False)


def _rename_mtp(name: str, layer: int) -> str:
    match name.removeprefix("model.").split("."):
        case ["mtp", "layers", "0", *rest]:
            return ".".join([f"model.layers.{layer}", *rest])
        case ["mtp", part, suffix] if part in _MTP_PARTS:
            return f"model.layers.{layer}.{_MTP_PARTS[part]}.{suffix}"
    return name


def _is_recurrent(graph: GraphBuilder, layer: int) -> bool:
    is_full_by_default = (layer + 1) % graph.model.count("full_attention_interval", 4) == 0
    default = "full_attention" if is_full_by_default else "linear_attention"
    return graph.layer_type(layer, ("full_attention", "linear_attention"), default) == "linear_attention"


def _gated_attention(graph: GraphBuilder, name: str, layer: int, rope: RopeParameters, norm_offset: float) -> None:
    """`q_proj` gives each head its query, and then a gate for its output."""
    size = graph.head_size
    graph.tensor(f"{name}.q_proj.weight", 2 * graph.num_heads * size, graph.hidden_size)  # before we list its rows
    queries = [2 * head * size + row for head in range(graph.num_heads) for row in range(size)]
    rows = {"q": queries, "output gate": [row + size for row in queries]}
    split_linear(graph, f"{name}.q_proj", rows, "normed", graph.hidden_size)
    modules = {part: (f"{name}.{part}_proj", graph.num_kv_heads * size) for part in ("k", "v")}
    linear(graph, modules, "normed", graph.hidden_size)
    qk_norm(graph, f"{name}.q_norm", f"{name}.k_norm", norm_offset)
    rotate(graph, rope)
    attend(graph, layer)
    graph.add(Activate("attended", "output gate", SIGMOID, times="attended"))
    output_projection(graph, f"{name}.o_proj", "residual", accumulate=True)


def _experts(graph: GraphBuilder, name: str) -> None:
    """Routed experts, and one that every token goes through, behind a gate."""
    model = graph.model
    model.require("norm_topk_prob", True)
    count = model.count("num_experts")
    router_scores(graph, f"{name}.gate", "normed", count)
    experts = expert_weights(graph, f"{name}.experts", count, model.count("moe_intermediate_size"))
    router = Router(model.count("num_experts_per_tok"), normalize=True)
    moe(graph, "residual", "normed", router, experts, accumulate=True)
    inner = model.count("shared_expert_intermediate_size")
    mlp(graph, f"{name}.shared_expert", "branch", "normed", inner=inner, accumulate=False)
    gate = graph.vector(f"{name}.shared_expert_gate.weight", 1, graph.hidden_size)
    graph.add(Linear({"shared gate": gate}, "normed", exact=True))
    graph.add(GateHeads("branch", "shared gate"))
    graph.add(Add("residual", "branch"))


def _complete_gguf(model: Checkpoint) -> Checkpoint:
    heads = model.count("linear_num_value_heads")
    config: dict[str, Any] = {"linear_value_head_dim": model.count("ssm.inner_size") // heads}
    if isinstance(recurrent := model.config.get("recurrent_layers"), list):
        config["layer_types"] = ["linear_attention" if each else "full_attention" for each in recurrent]
    tensors = dict(model.tensors)
    if heads != model.count("linear_num_key_heads"):
        # The converter has reordered these matrices, so no adapter's names may match them.
        tensors |= {
            name: replace(t, name=f"reordered {name}") for name, t in tensors.items() if ".linear_attn." in name
        }
    return replace(model.with_config({}, config), tensors=tensors)


FAMILY = Family(
    ("qwen3_5_text", "qwen3_5_moe_text"),
    build,
    defaults={
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "max_position_embeddings": 32768,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
    },
    implements=("attn_output_gate",),
    mtp=MtpLayer(_mtp_layer, _rename_mtp, _norm_offset),
    gguf=GgufNames(
        ("qwen35", "qwen35moe"),
        layer_tensors={
            "post_attention_norm": "post_attention_layernorm",
            "attn_qkv": "linear_attn.in_proj_qkv",
            "attn_gate": "linear_attn.in_proj_z",
            "ssm_alpha": "linear_attn.in_proj_a",
            "ssm_beta": "linear_attn.in_proj_b",
            **gguf_ssm_tensors("linear_attn"),
            "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
            **gguf_expert_tensors("mlp.experts", "mlp.shared_expert"),
        },
        settings={
            "ssm.conv_kernel": "linear_conv_kernel_dim",
            "ssm.state_size": "linear_key_head_dim",
            "ssm.group_count": "linear_num_key_heads",
            "ssm.time_step_rank": "linear_num_value_heads",
            "ssm.inner_size": "ssm.inner_size",
            "attention.recurrent_layers": "recurrent_layers",
            "full_attention_interval": "full_attention_interval",
        },
        complete=_complete_gguf,
    ),
)
