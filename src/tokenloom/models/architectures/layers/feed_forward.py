"""Feed-forward layers, dense and as mixtures of experts."""

from tokenloom.errors import SetupError
from tokenloom.models.architectures.builder import GraphBuilder
from tokenloom.models.architectures.layers.basic import fused_linear, linear
from tokenloom.models.checkpoint import Tensor
from tokenloom.models.graph import (
    GELU,
    RELU_SQUARED,
    SILU,
    Activate,
    Activation,
    AddBias,
    ExpertProjection,
    Experts,
    Linear,
    MoE,
    Router,
)

_USUAL_PARTS = ("gate_proj", "up_proj", "down_proj")
LFM_PARTS = ("w1", "w3", "w2")


def gguf_expert_tensors(routed: str, shared: str | None = None) -> dict[str, str]:
    """GGUF's names for the matrices of these modules: the routed experts, and perhaps a shared one."""
    names = {f"ffn_{part}_exps": f"{routed}.{part}_proj" for part in ("gate", "up", "down", "gate_up")}
    return names | {f"ffn_{part}_shexp": f"{shared}.{part}_proj" for part in ("gate", "up", "down") if shared}


def num_experts(graph: GraphBuilder) -> int:
    """transformers takes either spelling."""
    return graph.model.count("num_local_experts" if "num_local_experts" in graph.model.config else "num_experts")


def mlp(
    graph: GraphBuilder,
    name: str,
    out: str,
    source: str,
    *,
    accumulate: bool,
    activation: Activation = SILU,
    inner: int | None = None,
    parts: tuple[str, str, str] = _USUAL_PARTS,
) -> None:
    """A gated feed-forward layer: SwiGLU, or GeGLU. `inner` is by default the config's intermediate_size."""
    _require_activation(graph, activation)
    inner = inner or graph.model.count("intermediate_size")
    gate, up, down = (f"{name}.{part}" for part in parts)
    linear(graph, {"gate": (gate, inner), "up": (up, inner)}, source, graph.hidden_size)
    graph.add(Activate("gate", "gate", activation, times="up"))
    linear(graph, {out: (down, graph.hidden_size)}, "gate", inner, accumulate=accumulate)


def fused_mlp(
    graph: GraphBuilder, gate_up: str, down: str, out: str, source: str, *, inner: int, accumulate: bool
) -> None:
    """SwiGLU, with the gate and up matrices stored as one."""
    _require_activation(graph, SILU)
    fused_linear(graph, gate_up, {"gate": inner, "up": inner}, source)
    graph.add(Activate("gate", "gate", SILU, times="up"))
    linear(graph, {out: (down, graph.hidden_size)}, "gate", inner, accumulate=accumulate)


def plain_mlp(graph: GraphBuilder, name: str, out: str, source: str, *, inner: int, accumulate: bool) -> None:
    """A feed-forward layer with a squared ReLU and no gate."""
    _require_activation(graph, RELU_SQUARED)
    linear(graph, {"up": (f"{name}.up_proj", inner)}, source, graph.hidden_size)
    graph.add(Activate("up", "up", RELU_SQUARED))
    linear(graph, {out: (f"{name}.down_proj", graph.hidden_size)}, "up", inner, accumulate=accumulate)


def router_scores(graph: GraphBuilder, name: str, source: str, count: int) -> None:
    """Leaves each expert's score in the buffer "scores"."""
    graph.add(Linear({"scores": graph.tensor(f"{name}.weight", count, graph.hidden_size)}, source, exact=True))
    if bias := graph.optional(f"{name}.bias", count):
        graph.add(AddBias("scores", bias))


def sigmoid_router(graph: GraphBuilder, choice_bias: Tensor | None) -> Router:
    """DeepSeek V3's, which several families have taken over."""
    model = graph.model
    return Router(
        active=model.count("num_experts_per_tok"),
        normalize=bool(model.config.get("norm_topk_prob")),
        sigmoid=True,
        choice_bias=choice_bias,
        scale=model.number("routed_scaling_factor", 1.0),
        groups=model.count_or_zero("n_group") or 1,
        active_groups=model.count_or_zero("topk_group") or 1,
    )


def moe(graph: GraphBuilder, out: str, source: str, router: Router, experts: Experts, *, accumulate: bool) -> None:
    """It follows `router_scores`."""
    model = graph.model
    model.require("scoring_func", "sigmoid" if router.sigmoid else "softmax")
    count = len(experts.up.matrices)
    if count % router.groups or router.active > count // router.groups * min(router.active_groups, router.groups):
        raise SetupError(f"{model.name}: the config has each token use more experts than it can choose from")
    graph.add(MoE(out, source, "scores", router, experts, accumulate))


def expert_weights(
    graph: GraphBuilder,
    name: str,
    count: int,
    inner: int,
    *,
    activation: Activation = SILU,
    width: int | None = None,
    parts: tuple[str, str, str] = _USUAL_PARTS,
) -> Experts:
    """Files hold experts one by one, under the names in `parts`; or stacked; or stacked with gate and up fused."""
    _require_activation(graph, activation)
    width = width or graph.hidden_size

    def matrices(part: str, *shape: int) -> list[Tensor]:
        if stack := graph.optional(f"{name}.{part}", count, *shape):
            return stack.unstack()
        own_name = parts[_USUAL_PARTS.index(part)]
        return [graph.tensor(f"{name}.{index}.{own_name}.weight", *shape) for index in range(count)]

    def projection(part: str, outputs: int, inputs: int) -> ExpertProjection:
        return ExpertProjection(matrices(part, outputs, inputs), graph.optional(f"{name}.{part}.bias", count, outputs))

    down = projection("down_proj", width, inner)
    if fused := graph.optional(f"{name}.gate_up_proj", count, 2 * inner, width):
        gate, up = (ExpertProjection([each.rows(first, inner) for each in fused.unstack()]) for first in (0, inner))
        return Experts(gate, up, down, activation)
    own_gate = None if activation == RELU_SQUARED else projection("gate_proj", inner, width)
    return Experts(own_gate, projection("up_proj", inner, width), down, activation)


def _require_activation(graph: GraphBuilder, activation: Activation) -> None:
    if activation == GELU:
        graph.model.require("hidden_activation", "gelu_pytorch_tanh")
    elif activation == RELU_SQUARED:
        graph.model.require("mlp_hidden_act", "relu2")
    else:
        graph.model.require("hidden_act", "silu", "swish")
