"""What a model's small files and headers say of it. That is enough to list it, and reads no weights."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

from tokenloom.errors import SetupError
from tokenloom.files import read_json
from tokenloom.models.architectures import FAMILIES
from tokenloom.models.checkpoint import Checkpoint, Tensor
from tokenloom.models.file_names import all_parts, quant_in
from tokenloom.models.folder import open_weights, read_templates
from tokenloom.models.gguf.container import read_parts
from tokenloom.models.retrieval import task_of
from tokenloom.models.retrieval.pipeline import Task, stated_task
from tokenloom.models.weight_file import WeightFile, version_of
from tokenloom.models.wrappers import text_model

_CAUSAL = re.compile("ForCausalLM|LMHeadModel")


@dataclass(frozen=True)
class Description:
    """What is not known is 0 or empty."""

    format: Literal["safetensors", "gguf"]
    family: str = ""  # config.json's model_type, or a GGUF file's architecture
    task: Task | None = None
    is_of_language: bool = False  # and not, say, a classifier of images, which a cache may hold too
    parameters: int = 0
    quantization: str = ""
    context: int = 0
    width: int = 0
    layers: int = 0
    chat_template: str = ""
    has_vision_tower: bool = False  # among its own weights, and so not in an mmproj file
    size: int = 0  # of the weights' files, in bytes
    modified: float = 0.0


def describe(path: Path) -> Description | None:
    """Of a folder, or of a GGUF file. None if it is no model, or not all there. It is read again only if it changes."""
    try:
        files = sorted(path.iterdir()) if path.is_dir() else [path.with_name(name) for name in all_parts(path.name)]
        versions = tuple(version_of(file.stat()) for file in files if file.exists())
    except OSError:
        return None
    return _remembered(path, versions)


@lru_cache(4096)
def _remembered(path: Path, versions: object) -> Description | None:
    try:
        return _of_folder(path) if path.is_dir() else _of_gguf(path)
    except (SetupError, OSError):  # loading it would say what is wrong
        return None


def _of_folder(folder: Path) -> Description | None:
    config = read_json(folder / "config.json")
    if not config or not (folder / "tokenizer.json").exists():
        return None
    weights = open_weights(folder, [file.name for file in folder.glob("*.safetensors")])
    if not weights:
        return None
    whole = Checkpoint(folder.name, folder, config, {}, (), "")
    text = text_model(whole).config
    is_native = any(text.get("model_type") in family.model_types for family in FAMILIES)
    generates = is_native or _CAUSAL.search(str(config.get("architectures")))
    tensors = [tensor for listed in weights.values() for tensor in listed.values()]
    quantization = config.get("quantization_config")
    method = str(quantization.get("quant_method", "")) if isinstance(quantization, dict) else ""
    return Description(
        format="safetensors",
        family=str(config.get("model_type", "")),
        task=task_of(whole),
        is_of_language=bool(generates or stated_task(whole)),
        parameters=0 if method else sum(tensor.size for tensor in tensors),  # a quantized tensor packs several
        quantization=method.upper() or _commonest_type(tensors),
        context=_count(text, "max_position_embeddings", "n_positions"),
        width=_count(text, "hidden_size", "n_embd"),
        layers=_count(text, "num_hidden_layers", "n_layer"),
        chat_template=read_templates(folder).get("default", ""),
        has_vision_tower=isinstance(config.get("vision_config"), dict),
        size=sum(file.size for file in weights),
        modified=max(file.path.stat().st_mtime for file in weights),
    )


def _of_gguf(path: Path) -> Description | None:
    files = [WeightFile(path.with_name(name)) for name in all_parts(path.name)]
    metadata, tensors = read_parts(files)
    family = str(metadata.get("general.architecture", ""))
    if "tokenizer.ggml.tokens" not in metadata:  # a projector, or a model that draws pictures
        return None
    config = {"pooling_type": metadata.get(f"{family}.pooling_type")}
    return Description(
        format="gguf",
        family=family,
        task=stated_task(Checkpoint(path.name, path, config, {}, (), "", is_gguf=True)) or "generate",
        is_of_language=True,
        parameters=sum(tensor.size for tensor in tensors.values()),
        quantization=quant_in(path.name) or _file_type(metadata) or _commonest_type(tensors.values()),
        context=_count(metadata, f"{family}.context_length"),
        width=_count(metadata, f"{family}.embedding_length"),
        layers=_count(metadata, f"{family}.block_count"),
        chat_template=str(metadata.get("tokenizer.chat_template", "")),
        has_vision_tower=False,
        size=sum(file.size for file in files),
        modified=path.stat().st_mtime,
    )


def _file_type(metadata: Mapping[str, Any]) -> str:
    """Such as Q4_K_M, which is a mixture of types."""
    from gguf import LlamaFileType

    names = (kind.name for kind in LlamaFileType if kind == metadata.get("general.file_type"))
    return next(names, "").removeprefix("MOSTLY_").removeprefix("ALL_")


def _commonest_type(tensors: Iterable[Tensor]) -> str:
    sizes: Counter[str] = Counter()
    for tensor in tensors:
        sizes[tensor.dtype] += tensor.size
    return max(sizes, key=sizes.__getitem__, default="")


def _count(settings: Mapping[str, Any], *keys: str) -> int:
    return next((value for key in keys if type(value := settings.get(key)) is int), 0)
