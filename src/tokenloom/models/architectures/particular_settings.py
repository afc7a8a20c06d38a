"""Settings that change a model's arithmetic, and that only some families implement."""

from collections.abc import Collection

from tokenloom.errors import UnsupportedError
from tokenloom.models.checkpoint import Checkpoint

# Each with the values at which it changes nothing. Being absent or null is always such a value.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "alibi": (False,),
    "attention_chunk_size": (),
    "attention_k_eq_v": (False,),
    "attention_multiplier": (0,),
    "attn_logit_softcapping": (0,),
    "attn_output_gate": (False,),
    "clip_qkv": (0,),
    "embedding_multiplier": (0, 1),
    "final_logit_softcapping": (0,),
    "is_causal": (True,),
    "kv_lora_rank": (0,),
    "logit_scale": (0, 1),
    "logits_scaling": (0, 1),
    "moe_latent_size": (0,),
    "n_group": (0, 1),
    "num_kv_shared_layers": (0,),
    "per_layer_config": ({},),
    "query_pre_attn_scalar": (),
    "residual_multiplier": (0, 1),
    "routed_scaling_factor": (0, 1),
    "swiglu_limit": (0,),
    "use_bidirectional_attention": (False,),
}


def refuse_unimplemented(model: Checkpoint, implemented: Collection[str]) -> None:
    if model.unknown_gguf_keys:
        raise UnsupportedError(f"{model.name}: its GGUF key {model.unknown_gguf_keys[0][:200]} is not supported")
    for key, neutral in _NEUTRAL.items():
        if key not in implemented:
            model.require(key, *neutral)
