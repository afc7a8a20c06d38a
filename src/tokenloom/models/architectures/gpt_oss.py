"""gpt-oss: experts with biases and a clamped SwiGLU, a short window in every other layer, and attention sinks."""

from tokenloom.models.architectures.builder import GraphBuilder
from tokenloom.models.architectures.family import Family, GgufNames
from tokenloom.models.architectures.layers import (
    attention,
    embedding,
    expert_weights,
    lm_head,
    moe,
    num_experts,
    rms_norm,
    router_scores,
    sliding_window,
)
from tokenloom.models.checkpoint import Checkpoint, computed
from tokenloom.models.graph import Activation, ActivationKind, ExpertProjection, Experts, Graph, Router
from tokenloom.models.rope import read_rope, rope_settings, with_default_rope

_DEFAULT_ROPE = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False}


def build(graph: GraphBuilder) -> Graph:
    model = graph.model
    rope = read_rope(model, graph.head_size)
    count = num_experts(graph)
    router = Router(model.count("num_experts_per_tok"), normalize=True)
    pattern = model.count("sliding_window_pattern", 2)
    table = embedding(graph, "residual")
    for layer in range(graph.num_layers):
        name = f"model.layers.{layer}"
        window = sliding_window(graph, layer, slides_by_default=(layer + 1) % pattern != 0)
        sinks = graph.tensor(f"{name}.self_attn.sinks", graph.num_heads)
        rms_norm(graph, f"{name}.input_layernorm", "normed", "residual")
        attention(
            graph,
            f"{name}.self_attn",
            "residual",
            "normed",
            layer=layer,
            rope=rope,
            window=window,
            sinks=sinks,
            accumulate=True,
        )
        rms_norm(graph, f"{name}.post_attention_layernorm", "normed", "residual")
        router_scores(graph, f"{name}.mlp.router", "normed", count)
        moe(graph, "residual", "normed", router, _experts(graph, f"{name}.mlp.experts", count), accumulate=True)
    rms_norm(graph, "model.norm", "normed", "residual")
    return graph.finish("normed", lm_head(graph, table), rope.context)


def _experts(graph: GraphBuilder, name: str, count: int) -> Experts:
    model = graph.model
    inner = model.count("intermediate_size")
    activation = Activation(
        ActivationKind.CLAMPED_SWIGLU, model.number("swiglu_alpha", 1.702), model.number("swiglu_limit", 7)
    )
    if model.is_gguf:
        return expert_weights(graph, name, count, inner, activation=activation)
    fused = _projection(graph, f"{name}.gate_up_proj", count, 2 * inner, graph.hidden_size)
    down = _projection(graph, f"{name}.down_proj", count, graph.hidden_size, inner)
    return Experts(_every_other_row(fused, 0), _every_other_row(fused, 1), down, activation)


def _projection(graph: GraphBuilder, name: str, count: int, outputs: int, inputs: int) -> ExpertProjection:
    """In floats, the matrices are stored transposed."""
    biases = graph.tensor(f"{name}_bias", count, outputs)
    if name in graph.model.tensors and graph.model.tensors[name].dtype == "MXFP4":
        return ExpertProjection(graph.tensor(name, count, outputs, inputs).unstack(), biases)
    return ExpertProjection(
        [each.transposed() for each in graph.tensor(name, count, inputs, outputs).unstack()], biases
    )


def _every_other_row(fused: ExpertProjection, first: int) -> ExpertProjection:
    """The rows of gate and up take turns."""
    biases = fused.biases
    assert biases is not None, "these experts have biases"
    count, outputs = biases.shape
    matrices = [matrix.take_rows(range(first, outputs, 2)) for matrix in fused.matrices]
    return ExpertProjection(
        matrices, computed(biases.name, (count, outputs // 2), lambda: biases.floats()[:, first::2])
    )


def _complete_gguf(model: Checkpoint) -> Checkpoint:
    """The file has no key for the exact ends of YaRN's ramp, with which every gpt-oss was trained."""
    return model.with_config({}, {"rope_scaling": rope_settings(model) | {"truncate": False}})


FAMILY = Family(
    ("gpt_oss",),
    build,
    defaults={"rope_theta": 150000.0, "rms_norm_eps": 1e-5, "head_dim": 64, "sliding_window": 128},
    implements=("swiglu_limit",),
    normalize=lambda model: with_default_rope(model, _DEFAULT_ROPE),
    gguf=GgufNames(
        ("gpt-oss",),
        layer_tensors={
            "post_attention_norm": "post_attention_layernorm",
            "attn_sinks.weight": "self_attn.sinks",
            "ffn_gate_inp": "mlp.router",
        },
        complete=_complete_gguf,
    ),
)
