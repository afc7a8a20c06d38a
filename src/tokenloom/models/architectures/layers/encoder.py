"""The parts that text encoders and vision towers have in common."""

from tokenloom.errors import UnsupportedError
from tokenloom.models.architectures.builder import GraphBuilder
from tokenloom.models.architectures.layers.basic import linear
from tokenloom.models.checkpoint import Checkpoint, Tensor
from tokenloom.models.graph import GELU, GELU_ERF, SILU, Activate, Activation, Attention, KVCache, LayerNorm, StoreKV

_ACTIVATIONS = {"gelu": GELU_ERF, "gelu_new": GELU, "gelu_pytorch_tanh": GELU, "silu": SILU, "swish": SILU}


def layer_norm(graph: GraphBuilder, name: str, out: str, source: str, epsilon: float, size: int | None = None) -> None:
    size = size or graph.hidden_size
    graph.add(LayerNorm(out, source, graph.tensor(f"{name}.weight", size), graph.tensor(f"{name}.bias", size), epsilon))


def attend_both_ways(graph: GraphBuilder, *, scale: float | None = None, distance_biases: Tensor | None = None) -> None:
    """From "q", "k" and "v" to "attended". Every row sees all of its input."""
    cache = KVCache(0, graph.num_kv_heads, graph.head_size, is_bidirectional=True)
    graph.add(StoreKV(cache, "k", "v"))
    graph.add(Attention("attended", "q", cache, scale or graph.head_size**-0.5, distance_biases=distance_biases))


def two_layer_mlp(graph: GraphBuilder, up: str, down: str, source: str, activation: Activation) -> None:
    """Its result is added to "residual"."""
    inner = graph.model.count("intermediate_size")
    linear(graph, {"inner": (up, inner)}, source, graph.hidden_size)
    graph.add(Activate("inner", "inner", activation))
    linear(graph, {"residual": (down, graph.hidden_size)}, "inner", inner, accumulate=True)


def named_activation(model: Checkpoint, key: str, default: str) -> Activation:
    name = str(model.config.get(key) or default)
    if name not in _ACTIVATIONS:
        raise UnsupportedError(f"{model.name}: the config's {key}={name!r} is not supported")
    return _ACTIVATIONS[name]
