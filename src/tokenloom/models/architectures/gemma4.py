"""Gemma 4's text model: as Gemma 3, with wider heads in its full layers.

E2B and E4B have an embedding for each layer, and their last layers read the KV of earlier ones. 26B-A4B has experts
beside each MLP.
"""

from dataclasses import replace
from typing import Any

from tokenloom.errors import SetupError, UnsupportedError
from tokenloom.models.architectures.builder import GraphBuilder
from tokenloom.models.architectures.family import Family, GgufNames
from tokenloom.models.architectures.layers import (
    add_normed_branch,
    embedding,
    expert_weights,
    gguf_expert_tensors,
    linear,
    lm_head,
    mlp,
    moe,
    rms_norm,
    router_scores,
    sliding_window,
)
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.graph import (
    GELU,
    Activate,
    Add,
    Attention,
    Concatenate,
    Embedding,
    Graph,
    KVCache,
    Piece,
    RMSNorm,
    RoPE,
    Router,
    Scale,
    StoreKV,
)
from tokenloom.models.rope import read_rope, rope_settings

_ROPE_DEFAULTS: dict[str, dict[str, Any]] = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


def build(graph: GraphBuilder) -> Graph:
    model = graph.model
    model.require("use_bidirectional_attention", False, "vision")  # which concerns only an image's own tokens
    first_shared = graph.num_layers - model.count_or_zero("num_kv_shared_layers")
    has_layer_inputs = bool(model.count_or_zero("hidden_size_per_layer_input"))
    latest_caches: dict[int, KVCache] = {}  # by window

    table = embedding(graph, "residual")
    graph.add(Scale("residual", graph.hidden_size**0.5))
    if has_layer_inputs:
        _layer_inputs(graph)
    for layer in range(graph.num_layers):
        name = f"model.layers.{layer}"
        cache = _cache_of(graph, layer)
        if layer < first_shared:
            latest_caches[cache.window] = cache
        elif cache.window not in latest_caches:
            raise SetupError(f"{model.name}: layer {layer} has no earlier layer of its kind whose KV it could share")
        rms_norm(graph, f"{name}.input_layernorm", "normed", "residual")
        _attention(graph, f"{name}.self_attn", latest_caches[cache.window], writes_cache=layer < first_shared)
        add_normed_branch(graph, f"{name}.post_attention_layernorm")

        rms_norm(graph, f"{name}.pre_feedforward_layernorm", "normed", "residual")
        inner = _mlp_width(graph, layer, is_shared=layer >= first_shared)
        mlp(graph, f"{name}.mlp", "branch", "normed", activation=GELU, inner=inner, accumulate=False)
        if model.config.get("enable_moe_block"):
            _add_experts(graph, name)
        add_normed_branch(graph, f"{name}.post_feedforward_layernorm")

        if has_layer_inputs:
            _mix_layer_input(graph, name, layer)
        if f"{name}.layer_scalar" in model.tensors:
            graph.add(Scale("residual", graph.vector(f"{name}.layer_scalar", 1)))
    rms_norm(graph, "model.norm", "normed", "residual")
    cap = model.number("final_logit_softcapping", 0.0) if model.config.get("final_logit_softcapping") else 0.0
    return graph.finish("normed", lm_head(graph, table), model.count("max_position_embeddings"), cap)


def _cache_of(graph: GraphBuilder, layer: int) -> KVCache:
    model = graph.model
    is_last = layer == graph.num_layers - 1  # transformers makes it a full layer, whatever the config says
    window = 0 if is_last else sliding_window(graph, layer, slides_by_default=(layer + 1) % 6 != 0)
    sizes = {"head_dim": graph.head_size, "num_key_value_heads": graph.num_kv_heads}
    if "per_layer_config" in model.config:
        own = _own_settings(model, layer)
    elif window:
        own = {}
    else:
        own = {"head_dim": model.config.get("global_head_dim", 512)}
        if model.config.get("attention_k_eq_v") and model.config.get("num_global_key_value_heads"):
            own["num_key_value_heads"] = model.config["num_global_key_value_heads"]
    if others := own.keys() - sizes.keys():
        raise UnsupportedError(f"{model.name}: {min(others)} in the config's per_layer_config is not supported")
    sized = replace(model, config=sizes | own)
    if graph.num_heads % sized.count("num_key_value_heads"):
        raise SetupError(f"{model.name}: num_attention_heads must be a multiple of each layer's num_key_value_heads")
    return KVCache(layer, sized.count("num_key_value_heads"), sized.count("head_dim"), window)


def _own_settings(model: Checkpoint, layer: int) -> dict[str, Any]:
    """The keys are layers' numbers, which may be padded with zeros."""
    listed = model.config["per_layer_config"] or {}
    if not isinstance(listed, dict) or not all(
        key.isdecimal() and isinstance(own, dict) for key, own in listed.items()
    ):
        raise SetupError(f"{model.name}: per_layer_config in the config must have an object for each layer's number")
    return next((own for key, own in listed.items() if int(key) == layer), {})


def _attention(graph: GraphBuilder, name: str, cache: KVCache, *, writes_cache: bool) -> None:
    model = graph.model
    size = cache.head_size
    layer_type = "sliding_attention" if cache.window else "full_attention"
    # A GGUF file's rope_freqs are those of the full layers alone.
    rope_source = replace(model, tensors={}) if cache.window else model
    rope = read_rope(rope_source, size, rope_settings(model, layer_type) or _ROPE_DEFAULTS[layer_type])

    modules = {"q": (f"{name}.q_proj", graph.num_heads * size)}
    has_values = bool(cache.window) or not model.config.get("attention_k_eq_v")
    for part in ("k", "v") if has_values else ("k",):
        if writes_cache:
            modules[part] = (f"{name}.{part}_proj", cache.kv_heads * size)
        else:
            graph.ignore(f"{name}.{part}_")
    linear(graph, modules, "normed", graph.hidden_size)
    rms_norm(graph, f"{name}.q_norm", "q", "q", size=size)
    graph.add(RoPE("q", rope.frequencies, rope.magnitude, size))
    if writes_cache:
        graph.add(RMSNorm("v", "v" if has_values else "k", None, graph.norm_epsilon, group=size))
        rms_norm(graph, f"{name}.k_norm", "k", "k", size=size)
        graph.add(RoPE("k", rope.frequencies, rope.magnitude, size))
        graph.add(StoreKV(cache, "k", "v"))
    graph.add(Attention("attended", "q", cache, scale=1.0))
    linear(graph, {"branch": (f"{name}.o_proj", graph.hidden_size)}, "attended", graph.num_heads * size)


def _mlp_width(graph: GraphBuilder, layer: int, is_shared: bool) -> int:
    width = graph.model.layer_count("intermediate_size", layer)
    return 2 * width if is_shared and graph.model.config.get("use_double_wide_mlp") else width


def _add_experts(graph: GraphBuilder, name: str) -> None:
    """The MLP's output is in "branch". The experts read the same stream as it did, through norms of their own."""
    model = graph.model
    count = model.count("num_experts")
    rms_norm(graph, f"{name}.post_feedforward_layernorm_1", "branch", "branch")
    weight = graph.tensor(f"{name}.router.scale", graph.hidden_size)
    graph.add(RMSNorm("normed", "residual", weight, graph.norm_epsilon, scale=graph.hidden_size**-0.5))
    router_scores(graph, f"{name}.router.proj", "normed", count)
    scales = graph.tensor(f"{name}.router.per_expert_scale", count)
    router = Router(model.count("top_k_experts"), normalize=True, expert_scales=scales)
    experts = expert_weights(graph, f"{name}.experts", count, model.count("moe_intermediate_size"), activation=GELU)
    rms_norm(graph, f"{name}.pre_feedforward_layernorm_2", "normed", "residual")
    moe(graph, "mixture", "normed", router, experts, accumulate=False)
    rms_norm(graph, f"{name}.post_feedforward_layernorm_2", "mixture", "mixture")
    graph.add(Add("branch", "mixture"))


def _layer_inputs(graph: GraphBuilder) -> None:
    """Some values for each layer, side by side: from a second table, and projected from the embedding."""
    model = graph.model
    size = model.count("hidden_size_per_layer_input")
    width = graph.num_layers * size
    rows = max(model.count("vocab_size"), model.count_or_zero("vocab_size_per_layer_input"))
    graph.add(Embedding("layer embeddings", graph.tensor("model.embed_tokens_per_layer.weight", rows, width)))
    linear(graph, {"layer inputs": ("model.per_layer_model_projection", width)}, "residual", graph.hidden_size)
    graph.add(Scale("layer inputs", graph.hidden_size**-0.5))
    rms_norm(graph, "model.per_layer_projection_norm", "layer inputs", "layer inputs", size=size)
    graph.add(Add("layer inputs", "layer embeddings", size**0.5))
    graph.add(Scale("layer inputs", 2**-0.5))


def _mix_layer_input(graph: GraphBuilder, name: str, layer: int) -> None:
    size = graph.model.count("hidden_size_per_layer_input")
    graph.add(Concatenate("own input", (Piece("layer inputs", layer * size, size),)))
    linear(graph, {"gate": (f"{name}.per_layer_input_gate", size)}, "residual", graph.hidden_size)
    graph.add(Activate("gate", "gate", GELU, times="own input"))
    linear(graph, {"branch": (f"{name}.per_layer_projection", graph.hidden_size)}, "gate", size)
    add_normed_branch(graph, f"{name}.post_per_layer_input_norm")


def _complete_gguf(model: Checkpoint) -> Checkpoint:
    """There, the plain keys describe the full layers, and those with `swa` the sliding ones."""
    config = model.config
    last = model.count("num_hidden_layers") - 1
    full_layers = [layer for layer, kind in enumerate(config.get("layer_types", ())) if kind == "full_attention"]
    first_sliding = min(set(range(last)).difference(full_layers), default=last)
    sliding_size = model.count("sliding_head_dim")
    sliding_share = model.count("sliding_rotary_dim", sliding_size) / sliding_size
    full = {"head_dim": model.count("head_dim"), "num_key_value_heads": model.layer_count("num_key_value_heads", last)}
    completed = {
        "head_dim": sliding_size,
        "num_key_value_heads": model.layer_count("num_key_value_heads", first_sliding),
        "per_layer_config": {str(layer): full for layer in full_layers},
        "rope_parameters": {
            "full_attention": {"rope_theta": model.number("rope_theta", 1e6), **(config["rope_scaling"] or {})},
            "sliding_attention": {
                "rope_theta": model.number("rope_local_base_freq", 1e4),
                "partial_rotary_factor": sliding_share,
            },
        },
        "attention_k_eq_v": not any(model.has(layer, "self_attn.v_proj.weight") for layer in full_layers),
        "enable_moe_block": model.has(0, "router.proj.weight"),
    }
    return model.with_config({}, completed)


def _normalize(model: Checkpoint) -> Checkpoint:
    """Only E2B and E4B have layer inputs, which 12B's config does not even mention."""
    has_layer_inputs = "model.embed_tokens_per_layer.weight" in model.tensors
    expert_width = model.config.get("moe_intermediate_size") or model.config.get("expert_intermediate_size")
    return model.with_config(
        {"hidden_size_per_layer_input": 256 if has_layer_inputs else 0}, {"moe_intermediate_size": expert_width}
    )


FAMILY = Family(
    ("gemma4_text", "gemma4_unified_text"),
    build,
    defaults={
        "vocab_size": 262144,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131072,
        "sliding_window": 512,
        "tie_word_embeddings": True,
    },
    implements=(
        "attention_k_eq_v",
        "final_logit_softcapping",
        "num_kv_shared_layers",
        "per_layer_config",
        "use_bidirectional_attention",
    ),
    normalize=_normalize,
    gguf=GgufNames(
        ("gemma4",),
        layer_tensors={
            "post_attention_norm": "post_attention_layernorm",
            "ffn_norm": "pre_feedforward_layernorm",
            "post_ffw_norm": "post_feedforward_layernorm",
            "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
            "post_ffw_norm_1": "post_feedforward_layernorm_1",
            "post_ffw_norm_2": "post_feedforward_layernorm_2",
            "ffn_gate_inp": "router.proj",
            "ffn_gate_inp.scale": "router.scale",
            "ffn_down_exps.scale": "router.per_expert_scale",
            **gguf_expert_tensors("experts"),
            "inp_gate": "per_layer_input_gate",
            "proj": "per_layer_projection",
            "post_norm": "post_per_layer_input_norm",
            "layer_output_scale.weight": "layer_scalar",
        },
        outer_tensors={
            "per_layer_token_embd": "model.embed_tokens_per_layer",
            "per_layer_model_proj": "model.per_layer_model_projection",
            "per_layer_proj_norm": "model.per_layer_projection_norm",
        },
        settings={
            "attention.shared_kv_layers": "num_kv_shared_layers",
            "attention.key_length_swa": "sliding_head_dim",
            "rope.dimension_count_swa": "sliding_rotary_dim",
            "embedding_length_per_layer_input": "hidden_size_per_layer_input",
            "expert_used_count": "top_k_experts",
        },
        complete=_complete_gguf,
    ),
)
