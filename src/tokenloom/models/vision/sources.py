"""The two places where a vision tower is stored, each presented as a checkpoint of its own.

Its config is that of the tower, with the image processor's under "processor".
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tokenloom.errors import SetupError
from tokenloom.files import read_json
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.weight_file import WeightFile
from tokenloom.models.wrappers import is_in_encoder

_SETTINGS = {
    "block_count": "num_hidden_layers",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_epsilon": "layer_norm_eps",
    "projector.scale_factor": "scale_factor",
    **{key: key for key in ("image_size", "patch_size", "spatial_merge_size")},
}
_PROCESSOR = {"image_mean": "image_mean", "image_std": "image_std", "image_min_pixels": "min_pixels"}
_OF_WHOLE_MODEL = ("model_type", "scale_factor", "mm_tokens_per_image")


def tower_in_folder(model: Checkpoint, tensor_names: Sequence[tuple[str, str]]) -> Checkpoint:
    def rename(name: str) -> str:
        for pattern, replacement in tensor_names:
            name = re.sub(pattern, replacement, name)
        return name

    processor = read_json(model.path / "processor_config.json").get("image_processor")
    if not isinstance(processor, dict):
        processor = read_json(model.path / "preprocessor_config.json")
    own = model.config.get("vision_config")
    config: dict[str, Any] = dict(own) if isinstance(own, dict) else {}
    config |= {key: model.config[key] for key in _OF_WHOLE_MODEL if key in model.config}
    config["processor"] = {key: value for key, value in processor.items() if value is not None}
    tensors = {name: tensor for name, tensor in model.tensors.items() if is_in_encoder(name)}
    return replace(model, config=config, tensors=tensors).renamed(rename)


def read_mmproj(path: Path) -> Checkpoint:
    """Its model_type is the file's type of projector."""
    from tokenloom.models.gguf.container import read_parts

    file = WeightFile(path)
    metadata, tensors = read_parts([file])
    own = {key.removeprefix("clip.vision."): value for key, value in metadata.items() if key.startswith("clip.vision.")}
    if not own:
        raise SetupError(f"{path} is not an mmproj file with a vision tower")
    config = {ours: own[theirs] for theirs, ours in _SETTINGS.items() if theirs in own}
    config["model_type"] = str(own.get("projector_type", metadata.get("clip.projector_type")))
    config["processor"] = {ours: own[theirs] for theirs, ours in _PROCESSOR.items() if theirs in own}
    if "preproc_image_size" in own:
        config["processor"]["size"] = {"longest_edge": own["preproc_image_size"]}
    return Checkpoint(str(path), path, config, tensors, (file,), tokenizer_json="", is_gguf=True)
