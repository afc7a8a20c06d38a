"""The parts that architectures are built from. `name` is always a module's name in transformers.

A whole layer, such as `attention` or `mlp`, reads the buffer `source` and writes to `out`. With `accumulate` it adds to
`out`, which is how a residual connection costs no pass of its own.
"""

from tokenloom.models.architectures.layers.basic import (
    add_normed_branch,
    embedding,
    linear,
    lm_head,
    rms_norm,
    split_linear,
)
from tokenloom.models.architectures.layers.encoder import attend_both_ways, layer_norm, named_activation, two_layer_mlp
from tokenloom.models.architectures.layers.feed_forward import (
    LFM_PARTS,
    expert_weights,
    fused_mlp,
    gguf_expert_tensors,
    mlp,
    moe,
    num_experts,
    plain_mlp,
    router_scores,
    sigmoid_router,
)
from tokenloom.models.architectures.layers.recurrent import (
    MAMBA_GGUF_SETTINGS,
    MambaSizes,
    gated_delta_net,
    gguf_ssm_tensors,
    mamba2,
    short_conv,
)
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
    "LFM_PARTS",
    "MAMBA_GGUF_SETTINGS",
    "MambaSizes",
    "add_normed_branch",
    "attend",
    "attend_both_ways",
    "attention",
    "embedding",
    "expert_weights",
    "fused_mlp",
    "gated_delta_net",
    "gguf_expert_tensors",
    "gguf_ssm_tensors",
    "late_window",
    "layer_norm",
    "linear",
    "lm_head",
    "mamba2",
    "mlp",
    "moe",
    "named_activation",
    "num_experts",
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
    "split_linear",
    "two_layer_mlp",
]
