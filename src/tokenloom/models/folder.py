"""Reads a folder in the layout of transformers, with safetensors weights."""

import json
from collections.abc import Collection, Mapping
from itertools import product
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from tokenloom.errors import SetupError
from tokenloom.files import read_json, read_text
from tokenloom.models.checkpoint import Checkpoint, Tensor
from tokenloom.models.file_names import all_parts
from tokenloom.models.quantized import join_quantized
from tokenloom.models.weight_file import WeightFile

INDEX = "model.safetensors.index.json"
_LONGEST_HEADER = 100_000_000  # the format's own limit
# All that is read beside the weights.
SMALL_FILES = (
    *("config.json", "generation_config.json", "quantize_config.json", "quant_config.json", INDEX),
    *("tokenizer*.json", "special_tokens_map.json", "chat_template.*", "additional_chat_templates/*.jinja"),
    *("preprocessor_config.json", "processor_config.json"),
    *("modules.json", "sentence_*_config.json", "config_sentence_transformers.json"),
    *("[0-9]_*/config.json", "[0-9]_Dense/model.safetensors"),
)
Weights = Mapping[WeightFile, Mapping[str, Tensor]]  # each file's tensors


def read_folder(name: str, folder: Path, weights: Weights | None = None) -> Checkpoint:
    """`weights` takes the place of those that the folder has."""
    if not (folder / "config.json").exists():
        raise SetupError(f"{name} is not a model: it has no config.json")
    config = read_json(folder / "config.json")
    if weights is None:
        weights = open_weights(folder, [file.name for file in folder.glob("*.safetensors")])
    if not weights:
        raise SetupError(f"{name} has no safetensors weights (pickled .bin files are never opened)")
    tensors = {key: tensor for listed in weights.values() for key, tensor in listed.items()}
    if len(tensors) < sum(map(len, weights.values())) and not (folder / INDEX).exists():
        files = ", ".join(file.path.name for file in weights)[:300]
        raise SetupError(f"{name} has more than one model, in {files}; give the path of one")
    if quantization := _quantization_config(folder, config):
        config["quantization_config"] = quantization  # so that fingerprints and caches cover it, wherever it is kept
    tensors = join_quantized(name, quantization, tensors)
    if not (folder / "tokenizer.json").exists():
        raise SetupError(f"{name} has no tokenizer.json")
    tokenizer = read_json(folder / "special_tokens_map.json") | read_json(folder / "tokenizer_config.json")
    generation = read_json(folder / "generation_config.json")
    named = {key: value.get("content") if isinstance(value, dict) else value for key, value in tokenizer.items()}
    ends = [
        source.get("eos_token_id")
        for source in (generation, config, config.get("text_config"))
        if isinstance(source, dict)
    ]
    return Checkpoint(
        name=name,
        path=folder,
        config=config,
        tensors=tensors,
        files=tuple(weights),
        tokenizer_json=read_text(folder / "tokenizer.json"),
        chat_templates=read_templates(folder),
        named_tokens={key: text for key, text in named.items() if key.endswith("_token") and isinstance(text, str)},
        end_tokens=tuple(t for end in ends for t in (end if isinstance(end, list) else [end]) if type(t) is int),
        generation=generation,
    )


def read_safetensors(file: WeightFile) -> dict[str, Tensor]:
    """The tensors that a file lists. Only its header is read."""
    if file.read(0, min(file.size, 8)).tobytes() == b"version ":
        raise SetupError(f"{file.path} is only a pointer of Git LFS; `git lfs pull` gets the weights")
    try:
        # The library checks the header against the file, but cannot give bf16 data without torch.
        with safe_open(file.path, framework="numpy", backend="pread"):
            file.check_path()
    except (SafetensorError, OSError) as error:
        raise SetupError(f"{file.path} is truncated or corrupt: {error}") from None
    return list_tensors(file)


def list_tensors(file: WeightFile) -> dict[str, Tensor]:
    """As `read_safetensors`, with no check but that the tensors lie inside the file."""
    length = min(int.from_bytes(file.read(0, 8).tobytes(), "little"), _LONGEST_HEADER)
    header = json.loads(file.read(8, length).tobytes())
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        begin, end = entry["data_offsets"]
        file.check_reaches(8 + length + end)
        tensors[name] = Tensor(name, entry["dtype"], tuple(entry["shape"]), file.read, 8 + length + begin, end - begin)
    return tensors


def _quantization_config(folder: Path, config: dict[str, Any]) -> Any:
    """It once had another key in compressed-tensors, and files of its own in AutoGPTQ and AutoAWQ."""
    if isinstance(config.get("quantization"), dict):
        return {"quant_method": "mlx"}
    for holder, key in product((config, config.get("text_config")), ("quantization_config", "compression_config")):
        if isinstance(holder, dict) and holder.get(key):
            return holder[key]
    for method, name in (("gptq", "quantize_config.json"), ("awq", "quant_config.json")):
        if settings := read_json(folder / name):
            return {"quant_method": method, **settings}
    return None


def open_weights(folder: Path, names: Collection[str]) -> Weights:
    """The model that these files hold, or are shards of."""
    files = [WeightFile(folder / name) for name in weight_names(names, read_json(folder / INDEX))]
    return {file: read_safetensors(file) for file in files}


def weight_names(present: Collection[str], index: Mapping[str, Any]) -> list[str]:
    """Which of a folder's files hold the model, from their names and its index."""
    if "model.safetensors" in present:
        return ["model.safetensors"]
    listed = index.get("weight_map")
    shards = {Path(str(shard)).name for shard in listed.values()} if isinstance(listed, dict) else set()
    found = {name for name in present if name.endswith(".safetensors") and "/" not in name}
    # Quantizers often copy the index of the original model, which lists none of their files.
    return sorted(shards if shards & found or not found else found.union(*map(all_parts, found)))


def read_templates(folder: Path) -> dict[str, str]:
    if (folder / "chat_template.jinja").exists():
        files = {file.stem: file for file in folder.glob("additional_chat_templates/*.jinja")}
        return {name: read_text(file) for name, file in {**files, "default": folder / "chat_template.jinja"}.items()}
    holders = (
        read_json(folder / name).get("chat_template") for name in ("tokenizer_config.json", "chat_template.json")
    )
    inline = next(filter(None, holders), None)
    if isinstance(inline, list):
        return {str(entry.get("name")): str(entry.get("template")) for entry in inline if isinstance(entry, dict)}
    return {"default": inline} if isinstance(inline, str) else {}
