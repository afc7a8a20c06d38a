"""The frequencies of rotary position embeddings."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenloom.errors import SetupError, UnsupportedError
from tokenloom.models.checkpoint import Checkpoint

Floats = NDArray[np.floating[Any]]

# For these, transformers picks the frequencies by the longest sequence in the batch.
BATCH_DEPENDENT_TYPES = frozenset(["dynamic", "longrope"])
# Settings that change the angles or their scale, each with the value at which it does not.
_NOT_IMPLEMENTED = {
    "alpha": 1,
    "extrapolation_factor": 1,
    "llama_4_scaling_beta": 0,
    "long_mscale": 1,
    "short_mscale": 1,
}
_NEVER_TURNS = 1e20
_MAX_HEAD_SIZE = 1 << 16  # the frequencies are made before any tensor's shape has borne out the config


class RopeParameters(NamedTuple):
    """What a RoPE operation needs. `magnitude` scales the result, as YaRN and LongRoPE do."""

    frequencies: tuple[float, ...]
    magnitude: float
    context: int  # as far as these frequencies are meant to reach


def rope_types(config: Mapping[str, Any]) -> set[str]:
    """Every rope_type that a config names: for the whole model, or for one type of layer."""
    found = set()
    for key in ("rope_scaling", "rope_parameters"):
        stated = config.get(key)
        if isinstance(stated, dict):
            for settings in (stated, *stated.values()):
                if isinstance(settings, dict):
                    found.add(_rope_type(settings))
    return found


def _rope_type(settings: Mapping[str, Any]) -> str:
    kind = str(settings.get("rope_type") or settings.get("type") or "default")
    return "longrope" if kind == "su" else kind  # its name in the first Phi-3 configs


def rope_settings(model: Checkpoint, layer_type: str | None = None) -> dict[str, Any]:
    """The config's own, for the whole model or for one type of layer."""
    if layer_type is None:
        stated = model.config.get("rope_scaling") or model.config.get("rope_parameters") or {}
    elif isinstance(stated := model.config.get("rope_parameters") or {}, dict):
        stated = stated.get(layer_type) or {}
    if not isinstance(stated, dict):
        raise SetupError(f"{model.name}: the config's rope settings must be an object")
    return stated


def with_default_rope(model: Checkpoint, settings: Mapping[str, Any]) -> Checkpoint:
    """As in transformers, the default is all or nothing: a config that has any rope settings gets none of it."""
    return model if rope_settings(model) else model.with_config({}, {"rope_scaling": dict(settings)})


def read_rope(model: Checkpoint, head_size: int, stated: Mapping[str, Any] | None = None) -> RopeParameters:
    """`stated` replaces the config's own rope settings."""
    if head_size > _MAX_HEAD_SIZE:
        raise SetupError(f"{model.name}: the config's head_dim or hidden_size gives heads of {head_size} dimensions")
    stated = rope_settings(model) if stated is None else stated
    for key, neutral in _NOT_IMPLEMENTED.items():
        replace(model, config=stated).require(key, neutral)
    kind = _rope_type(stated)
    if kind not in _KINDS:
        raise UnsupportedError(f"{model.name}: the config's rope_type={kind!r} is not supported")
    rope = model.with_config({}, stated)
    share = 1.0 if kind == "proportional" else _rotated_share(rope)
    size = int(head_size * share) // 2 * 2
    # In float32, as transformers does: at far positions the rounding of a frequency shows in the angle.
    # The power alone is in float64, since NumPy's float32 one rounds differently from processor to processor.
    exponents = np.arange(0, size, 2, dtype=np.float32) / size
    powers = np.power(np.float32(rope.number("rope_theta", 10000.0)), exponents, dtype=np.float64)
    plain = 1 / powers.astype(np.float32)
    if "rope_freqs.weight" in model.tensors:  # how GGUF files hold Llama 3's scaling, and pairs that never turn
        divisors = model.tensor("rope_freqs.weight", size // 2).floats()
        plain = np.where(divisors < _NEVER_TURNS, plain / divisors, 0)
    frequencies, magnitude, context = _KINDS[kind](rope, plain, model.count("max_position_embeddings", 2048))
    return RopeParameters(tuple(frequencies.astype(np.float32).tolist()), magnitude, context)


def yarn_scale(factor: float, multiplier: float = 1.0) -> float:
    """How much YaRN sharpens attention, where positions are stretched by this factor."""
    return 1 + 0.1 * multiplier * math.log(max(factor, 1))


def _rotated_share(rope: Checkpoint) -> float:
    return min(rope.number("partial_rotary_factor", 1.0), 1.0)


def _proportional(rope: Checkpoint, plain: Floats, context: int) -> tuple[Floats, float, int]:
    """The frequencies are those of the whole head, and all but the first few are zero."""
    turning = np.arange(len(plain)) < int(len(plain) * _rotated_share(rope))
    return np.where(turning, plain / rope.number("factor", 1.0), 0), 1.0, context


def _llama3(rope: Checkpoint, plain: Floats, context: int) -> tuple[Floats, float, int]:
    """Slow dimensions are stretched and fast ones kept, with a ramp between them."""
    low = rope.number("low_freq_factor", 1.0)
    high = rope.number("high_freq_factor", 4.0)
    turns = rope.count("original_max_position_embeddings") * plain / (2 * math.pi)
    kept = np.clip((turns - low) / (high - low), 0, 1) if high > low else turns > high
    return plain * (kept + (1 - kept) / rope.number("factor", 1.0)), 1.0, context


def _yarn(rope: Checkpoint, plain: Floats, context: int) -> tuple[Floats, float, int]:
    """The same idea, with the ramp laid over the dimensions' indices."""
    original = rope.count("original_max_position_embeddings", context)
    factor = rope.number("factor", context / original)
    theta = rope.number("rope_theta", 10000.0)
    if theta <= 1:
        raise SetupError(f"{rope.name}: YaRN needs a rope_theta above 1, not {theta}")
    fast, slow = (
        len(plain) * math.log(original / (2 * math.pi * rope.number(key, turns))) / math.log(theta)
        for key, turns in (("beta_fast", 32), ("beta_slow", 1))
    )
    if rope.config.get("truncate", True):
        fast, slow = math.floor(fast), math.ceil(slow)
    first = max(fast, 0)
    last = min(slow, 2 * len(plain) - 1)
    stretched = np.clip((np.arange(len(plain), dtype=np.float32) - first) / max(last - first, 1e-3), 0, 1)
    magnitude = yarn_scale(factor)
    if rope.config.get("mscale") and rope.config.get("mscale_all_dim"):
        magnitude = yarn_scale(factor, rope.number("mscale", 1)) / yarn_scale(factor, rope.number("mscale_all_dim", 1))
    magnitude = rope.number("attention_factor", magnitude)
    return (
        (plain * (1 - stretched + stretched / factor)).astype(np.float32),
        magnitude,
        max(context, int(original * factor)),
    )


def _longrope(rope: Checkpoint, plain: Floats, context: int) -> tuple[Floats, float, int]:
    """transformers switches factors as a sequence grows, which would spoil a cache. We choose once."""
    original = rope.count("original_max_position_embeddings", context)
    is_long = (rope.wanted_context or 0) > original
    factors = rope.config.get("long_factor" if is_long else "short_factor")
    if not isinstance(factors, list) or len(factors) != len(plain):
        raise SetupError(f"{rope.name}: longrope needs {len(plain)} short and long factors")
    stretch = max(rope.number("factor", context / original), 1)
    magnitude = rope.number("attention_factor", math.sqrt(1 + math.log(stretch) / math.log(original)))
    return (plain / np.array(factors, np.float32)).astype(np.float32), magnitude, context if is_long else original


_KINDS: dict[str, Callable[[Checkpoint, Floats, int], tuple[Floats, float, int]]] = {
    "default": lambda rope, plain, context: (plain, 1.0, context),
    "linear": lambda rope, plain, context: (plain / rope.number("factor", 1.0), 1.0, context),
    "llama3": _llama3,
    "proportional": _proportional,
    "yarn": _yarn,
    "longrope": _longrope,
}
