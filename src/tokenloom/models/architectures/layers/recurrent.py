"""Layers that keep a state of fixed size in place of a KV cache."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tokenloom.errors import SetupError
from tokenloom.models.architectures.builder import GraphBuilder
from tokenloom.models.architectures.layers.basic import fused_linear, linear, rms_norm
from tokenloom.models.checkpoint import Checkpoint, Tensor, computed
from tokenloom.models.graph import IDENTITY, SILU, Activate, CausalConv, DeltaRule, RMSNorm, ScanHeads, SelectiveScan


class MambaSizes(NamedTuple):
    heads: int
    head_size: int
    state_size: int
    groups: int  # of heads that share B and C, and a norm
    taps: int

    @classmethod
    def of_gguf(cls, model: Checkpoint) -> "MambaSizes":
        """The keys are those of `MAMBA_GGUF_SETTINGS`."""
        heads = model.count("ssm.time_step_rank")
        head_size = model.count("ssm.inner_size") // heads
        return cls(heads, head_size, *map(model.count, ("ssm.state_size", "ssm.group_count", "ssm.conv_kernel")))


MAMBA_GGUF_SETTINGS = {
    f"ssm.{key}": f"ssm.{key}" for key in ("time_step_rank", "inner_size", "state_size", "group_count", "conv_kernel")
}


def gguf_ssm_tensors(module: str) -> dict[str, str]:
    """GGUF's names for the parts of a Mamba-2 or DeltaNet layer."""
    parts = {"ssm_in": "in_proj", "ssm_conv1d": "conv1d", "ssm_norm": "norm", "ssm_out": "out_proj"}
    parts |= {"ssm_a": "A", "ssm_d": "D", "ssm_dt.bias": "dt_bias"}
    return {theirs: f"{module}.{ours}" for theirs, ours in parts.items()}


def short_conv(graph: GraphBuilder, name: str, out: str, source: str, *, accumulate: bool) -> None:
    """LFM2's gated convolution: out_proj(C * conv(B * x))."""
    width = graph.hidden_size
    fused_linear(graph, f"{name}.in_proj", {"B": width, "C": width, "x": width}, source)
    graph.add(Activate("x", "B", IDENTITY, times="x"))
    _causal_conv(graph, f"{name}.conv", "x", width, graph.model.count("conv_L_cache"), silu=False)
    graph.add(Activate("convolved", "C", IDENTITY, times="convolved"))
    linear(graph, {out: (f"{name}.out_proj", width)}, "convolved", width, accumulate=accumulate)


def gated_delta_net(graph: GraphBuilder, name: str, out: str, source: str, *, accumulate: bool) -> None:
    model = graph.model
    model.require("hidden_act", "silu", "swish")
    model.require("output_gate_type", "silu", "swish")
    key_heads, key_size = model.count("linear_num_key_heads"), model.count("linear_key_head_dim")
    heads, value_size = model.count("linear_num_value_heads"), model.count("linear_value_head_dim")
    channels = 2 * key_heads * key_size + heads * value_size
    sizes = {"qkv": channels, "z": heads * value_size, "b": heads, "a": heads}
    linear(graph, {part: (f"{name}.in_proj_{part}", size) for part, size in sizes.items()}, source, graph.hidden_size)
    _causal_conv(graph, f"{name}.conv1d", "qkv", channels, model.count("linear_conv_kernel_dim"), silu=True)
    scan_heads = _scan_heads(graph, name, "a", heads, key_heads, key_size, value_size)
    if model.is_gguf:  # the converter has reordered the value heads, so that they take the key heads in turn
        scan_heads = replace(scan_heads, key_heads=tuple(head % key_heads for head in range(heads)))
    graph.add(DeltaRule("scanned", "convolved", scan_heads, betas="b"))
    rms_norm(graph, f"{name}.norm", "scanned", "scanned", size=value_size)
    graph.add(Activate("scanned", "z", SILU, times="scanned"))
    linear(graph, {out: (f"{name}.out_proj", graph.hidden_size)}, "scanned", heads * value_size, accumulate=accumulate)


def mamba2(graph: GraphBuilder, name: str, out: str, source: str, sizes: MambaSizes, *, accumulate: bool) -> None:
    inner = sizes.heads * sizes.head_size
    channels = inner + 2 * sizes.groups * sizes.state_size
    fused_linear(graph, f"{name}.in_proj", {"z": inner, "xBC": channels, "dt": sizes.heads}, source)
    _causal_conv(graph, f"{name}.conv1d", "xBC", channels, sizes.taps, silu=True)
    heads = _scan_heads(graph, name, "dt", sizes.heads, sizes.groups, sizes.state_size, sizes.head_size)
    skips = graph.vector(f"{name}.D", sizes.heads)
    graph.add(SelectiveScan("scanned", "convolved", heads, skips, _step_limits(graph.model)))
    graph.add(Activate("scanned", "z", SILU, times="scanned"))
    weight = graph.vector(f"{name}.norm.weight", inner)
    graph.add(RMSNorm("scanned", "scanned", weight, graph.norm_epsilon, group=inner // sizes.groups))
    linear(graph, {out: (f"{name}.out_proj", graph.hidden_size)}, "scanned", inner, accumulate=accumulate)


def _causal_conv(graph: GraphBuilder, name: str, source: str, channels: int, taps: int, *, silu: bool) -> None:
    weight = graph.vector(f"{name}.weight", channels, taps)
    graph.add(CausalConv("convolved", source, weight, graph.optional(f"{name}.bias", channels), silu))


def _scan_heads(
    graph: GraphBuilder, name: str, steps: str, heads: int, key_heads: int, key_size: int, value_size: int
) -> ScanHeads:
    if heads % key_heads:
        raise SetupError(f"{graph.model.name}: its {heads} recurrent heads do not divide into {key_heads} groups")
    step_bias = graph.vector(f"{name}.dt_bias", heads)
    grouped = tuple(head // (heads // key_heads) for head in range(heads))
    return ScanHeads(key_size, value_size, grouped, steps, step_bias, _decay_rates(graph, name, heads))


def _decay_rates(graph: GraphBuilder, name: str, heads: int) -> Tensor:
    if graph.model.is_gguf:
        return graph.vector(f"{name}.A", heads)
    logarithms = graph.vector(f"{name}.A_log", heads)
    # NumPy's float32 exp rounds differently from processor to processor.
    return computed(logarithms.name, (heads,), lambda: -np.exp(logarithms.floats(), dtype=np.float64))


def _step_limits(model: Checkpoint) -> tuple[float, float]:
    """JSON has no infinity, so transformers writes it as {"__float__": "Infinity"}."""
    limits = model.config.get("time_step_limit") or (0.0, math.inf)
    try:
        low, high = (float(limit["__float__"] if isinstance(limit, dict) else limit) for limit in limits)
    except (KeyError, TypeError, ValueError):
        raise SetupError(f"{model.name}: time_step_limit in the config must be two numbers, not {limits!r}") from None
    return low, high
