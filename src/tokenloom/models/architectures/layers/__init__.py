"""The parts that architectures are built from. `name` is always a module's name in transformers.

A whole layer, such as `attention` or `mlp`, reads the buffer `source` and writes to `out`. With `accumulate` it adds to
`out`, which is how a residual connection costs no pass of its own.
"""

from tokenloom.models.architectures.layers.basic import embedding, fused_linear, linear, lm_head, rms_norm
from tokenloom.models.architectures.layers.feed_forward import (
    expert_weights,
    fused_mlp,
    mlp,
    moe,
    plain_mlp,
    router_scores,
    sigmoid_router,
)
from tokenloom.models.architectures.layers.recurrent import MambaSizes, gated_delta_net, mamba2, short_conv
from tokenloom.models.architectures.layers.self_attention import (
    attend,
    attention,
    late_window,
    output_projection,
    project_qkv,
    qk_norm,
    rotate,
    sliding_window,
)

__all__ = [
    "MambaSizes",
    "attend",
    "attention",
    "embedding",
    "expert_weights",
    "fused_linear",
    "fused_mlp",
    "gated_delta_net",
    "late_window",
    "linear",
    "lm_head",
    "mamba2",
    "mlp",
    "moe",
    "output_projection",
    "plain_mlp",
    "project_qkv",
    "qk_norm",
    "rms_norm",
    "rotate",
    "router_scores",
    "short_conv",
    "sigmoid_router",
    "sliding_window",
]
