"""Reads a folder in the layout of transformers, with safetensors weights."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from tokenloom.errors import SetupError
from tokenloom.files import read_json, read_text
from tokenloom.models.checkpoint import Checkpoint, Tensor
from tokenloom.models.mxfp4 import join_mxfp4
from tokenloom.models.weight_file import WeightFile

_INSTEAD = "use the original safetensors model, or a GGUF file of it"


def is_complete(folder: Path) -> bool:
    files = [folder / "tokenizer.json", folder / "tokenizer_config.json", *_weight_files(folder)]
    return len(files) > 2 and all(file.exists() for file in files)


def read_folder(name: str, folder: Path) -> Checkpoint:
    if not (folder / "config.json").exists():
        raise SetupError(f"{name} is not a model: it has no config.json")
    config = read_json(folder / "config.json")
    stated = config.get("quantization_config") or {}
    method = str(stated.get("quant_method", "an unknown method") if isinstance(stated, dict) else stated)
    if method.startswith("exl"):
        raise SetupError(f"{name} is an {method.upper()} model for ExLlama, which is not supported; {_INSTEAD}")
    if stated and method != "mxfp4":
        raise SetupError(f"{name} is quantized with {method}, which is not supported; {_INSTEAD}")
    files = tuple(WeightFile(path) for path in _weight_files(folder))
    if not files:
        raise SetupError(f"{name} has no safetensors weights (pickled .bin files are never opened)")
    tensors = {key: tensor for file in files for key, tensor in read_safetensors(file).items()}
    if method == "mxfp4":
        tensors = join_mxfp4(name, tensors)
    for method, ending in (("EXL2", ".q_weight"), ("EXL3", ".trellis")):
        if any(key.endswith(ending) for key in tensors):
            raise SetupError(f"{name} is an {method} model for ExLlama, which is not supported; {_INSTEAD}")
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
        files=files,
        tokenizer_json=read_text(folder / "tokenizer.json"),
        chat_templates=_templates(folder, tokenizer.get("chat_template")),
        named_tokens={key: text for key, text in named.items() if key.endswith("_token") and isinstance(text, str)},
        end_tokens=tuple(t for end in ends for t in (end if isinstance(end, list) else [end]) if type(t) is int),
        generation=generation,
    )


def read_safetensors(file: WeightFile) -> dict[str, Tensor]:
    """The tensors that a file lists. Only its header is read."""
    try:
        # The library checks the header against the file, but cannot give bf16 data without torch.
        with safe_open(file.path, framework="numpy", backend="pread"):
            file.check_path()
    except (SafetensorError, OSError) as error:
        raise SetupError(f"{file.path} is truncated or corrupt: {error}") from None
    length = int.from_bytes(file.read(0, 8).tobytes(), "little")
    header = json.loads(file.read(8, length).tobytes())
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        begin, end = entry["data_offsets"]
        tensors[name] = Tensor(name, entry["dtype"], tuple(entry["shape"]), file.read, 8 + length + begin, end - begin)
    return tensors


def _weight_files(folder: Path) -> list[Path]:
    if (folder / "model.safetensors").exists():
        return [folder / "model.safetensors"]
    shards = read_json(folder / "model.safetensors.index.json").get("weight_map")
    if isinstance(shards, dict):
        return [folder / name for name in sorted({Path(str(shard)).name for shard in shards.values()})]
    return sorted(folder.glob("*.safetensors"))


def _templates(folder: Path, inline: Any) -> dict[str, str]:
    if (folder / "chat_template.jinja").exists():
        files = {file.stem: file for file in folder.glob("additional_chat_templates/*.jinja")}
        return {name: read_text(file) for name, file in {**files, "default": folder / "chat_template.jinja"}.items()}
    inline = inline or read_json(folder / "chat_template.json").get("chat_template")
    if isinstance(inline, list):
        return {str(entry.get("name")): str(entry.get("template")) for entry in inline if isinstance(entry, dict)}
    return {"default": inline} if isinstance(inline, str) else {}
