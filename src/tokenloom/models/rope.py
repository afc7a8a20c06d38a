"""The frequencies of rotary position embeddings."""

import math
from dataclasses import replace

import numpy as np

from tokenloom.events import SetupError
from tokenloom.models.checkpoint import Checkpoint


def frequencies(model: Checkpoint, head_size: int) -> tuple[float, ...]:
    stated = model.config.get("rope_scaling") or model.config.get("rope_parameters") or {}
    if not isinstance(stated, dict):
        raise SetupError(f"{model.name}: the config's rope settings must be an object")
    rope = replace(model, config={**model.config, **stated})
    size = int(head_size * rope.number("partial_rotary_factor", 1.0)) // 2 * 2
    # In float32, as transformers does: at far positions the rounding of a frequency shows in the angle.
    exponents = np.arange(0, size, 2, dtype=np.float32) / np.float32(size)
    plain = 1 / np.float32(rope.number("rope_theta", 10000.0)) ** exponents
    kind = stated.get("rope_type") or stated.get("type") or "default"
    factor = rope.number("factor", 1.0)
    if kind == "linear":
        plain = plain / factor
    elif kind == "llama3":
        # Slow dimensions are stretched and fast ones kept, with a ramp between them.
        low, high = rope.number("low_freq_factor", 1.0), rope.number("high_freq_factor", 4.0)
        turns = rope.count("original_max_position_embeddings") * plain / (2 * math.pi)
        kept = np.clip((turns - low) / (high - low), 0, 1) if high > low else turns > high
        plain = plain * (kept + (1 - kept) / factor)
    elif kind != "default":
        raise SetupError(f"{model.name}: the config's rope_type={kind!r} is not supported")
    return tuple(plain.astype(np.float32).tolist())
