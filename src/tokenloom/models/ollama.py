"""Models that Ollama has downloaded. Its store is only ever read."""

import json
import logging
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from tokenloom.errors import SetupError
from tokenloom.files import read_json, read_text
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.weight_file import WeightFile

log = logging.getLogger(__name__)

_REGISTRY = "registry.ollama.ai"
_HOSTS = {"ollama.com": _REGISTRY, "huggingface.co": "hf.co"}
_SERVICE_HOME = "/usr/share/ollama"  # of the account that its installer for Linux makes
_NAME = re.compile(r"(?:https?://|ollama://)?(?:(?:(\w[\w.:-]*)/)?(\w[\w.-]*)/)?(\w[\w.-]*)(?::(\w[\w.-]*))?")
_LAYER = "application/vnd.ollama.image."
_OPTIONS = (
    *("temperature", "top_k", "top_p", "min_p", "typical_p", "seed", "stop", "num_predict"),
    *("repeat_penalty", "repeat_last_n", "presence_penalty", "frequency_penalty"),
)


def manifests() -> list[Path]:
    """There is one for each model."""
    own = os.environ.get("OLLAMA_MODELS")
    stores = [own] if own else ["~/.ollama/models", f"{_SERVICE_HOME}/.ollama/models"]
    folders = [Path(os.path.expanduser(store), "manifests") for store in stores]
    return [path for folder in folders if os.path.isdir(folder) for path in sorted(folder.glob("*/*/*/*"))]


def is_manifest(path: Path) -> bool:
    return path.parts[-5:-4] == ("manifests",) and path.is_file() and (path.parents[4] / "blobs").is_dir()


def name_of(manifest_path: Path) -> str:
    """As `ollama list` shows it."""
    return "{}/{}/{}:{}".format(*manifest_path.parts[-4:]).removeprefix(f"{_REGISTRY}/").removeprefix("library/")


def read_blobs(manifest_path: Path) -> dict[str, Path]:
    """A model's files, by their kind, such as `model` or `projector`."""
    listed = read_json(manifest_path, required=True).get("layers") or []
    if not isinstance(listed, list):
        raise SetupError(f"{manifest_path} is not a manifest of Ollama's")
    return {_kind(layer).removeprefix(_LAYER): _blob(manifest_path, layer) for layer in listed}


def find_manifest(model: str) -> Path | None:
    """By Ollama's rules: [host/][namespace/]name[:tag], in any case."""
    found = _NAME.fullmatch(model.lower())
    if found is None:
        return None
    host, namespace, name, tag = found.groups()
    if host is None and namespace in _HOSTS:  # as in ollama.com/qwen3
        host, namespace = namespace, None
    wanted = (_HOSTS.get(host, host or _REGISTRY), namespace or "library", name, tag or "latest")
    return next((path for path in manifests() if _identity(path) == wanted), None)


def describe_store() -> str:
    """For the error of a name that is not in it."""
    if listed := sorted(set(map(name_of, manifests()))):
        return f"Ollama's store does not have it either, only {', '.join(listed)[:400]}"
    if os.path.exists(_SERVICE_HOME) and not os.access(_SERVICE_HOME, os.X_OK):
        return f"Ollama's store in {_SERVICE_HOME} may have it, but can be read only by the group ollama"
    return "Ollama's store does not have it either. Only Ollama downloads from its library; the hub has OWNER/NAME"


def read_ollama(name: str, manifest_path: Path, needs_template: bool) -> Checkpoint:
    """The model, with its Modelfile's parameters, system prompt and messages."""
    from tokenloom.models.gguf import read_gguf

    blobs = read_blobs(manifest_path)
    for kind, what in (("tensor", "is stored as separate tensors"), ("adapter", "has a LoRA adapter in GGUF")):
        if kind in blobs:
            raise SetupError(f"Ollama's {name} {what}, which is not supported")
    if "model" not in blobs:
        raise SetupError(f"Ollama's {name} has no weights on this machine; it may be a cloud model")
    for kind in ("model", "params", "system", "messages", "template"):
        if kind in blobs and not os.path.exists(blobs[kind]):
            raise SetupError(f"Ollama's {name} lacks {blobs[kind]}; `ollama pull {name}` completes it")
    log.info("Reading %s from Ollama's store, %s", name, manifest_path.parents[4])
    checkpoint = read_gguf(name, [WeightFile(blobs["model"])])
    if needs_template and not checkpoint.chat_templates and _is_for_chat(manifest_path, blobs):
        raise SetupError(
            f"Ollama's {name} has no Jinja chat template, only Ollama's own; give --chat-template a file,"
            " or the model's original repository, as in --chat-template hf.co/OWNER/NAME"
        )
    if needs_template and checkpoint.chat_templates and "template" in blobs:
        log.info("Chats use a Jinja template, and not the one in Ollama's Modelfile")
    parameters = read_json(blobs["params"]) if "params" in blobs else {}
    if unused := sorted(parameters.keys() - set(_OPTIONS)):
        log.info("These parameters of the Modelfile have no effect here: %s", " ".join(unused))
    options = {key: value for key, value in parameters.items() if key in _OPTIONS}
    projectors = [blobs["projector"]] if "projector" in blobs else []
    return replace(checkpoint, options=options, projectors=lambda: projectors, template_prelude=_prelude(name, blobs))


def _identity(manifest_path: Path) -> tuple[str, ...]:
    host, *rest = (part.lower() for part in manifest_path.parts[-4:])
    return (_HOSTS.get(host, host), *rest)


def _kind(layer: Any) -> str:
    return str(layer.get("mediaType")) if isinstance(layer, dict) else ""


def _blob(manifest_path: Path, layer: Any) -> Path:
    digest = layer.get("digest") if isinstance(layer, dict) else None
    if not isinstance(digest, str) or not re.fullmatch(r"sha256[:-][0-9a-f]{64}", digest):
        raise SetupError(f"{manifest_path} is not a manifest of Ollama's")
    return manifest_path.parents[4] / "blobs" / digest.replace(":", "-")


def _is_for_chat(manifest_path: Path, blobs: dict[str, Path]) -> bool:
    """Whether Ollama would put a prompt into turns: by a template in Go's syntax, or by code that its config names."""
    manifest = read_json(manifest_path, required=True)
    config = read_json(_blob(manifest_path, manifest["config"])) if manifest.get("config") else {}
    template = read_text(blobs["template"]) if "template" in blobs else ""
    return bool(config.get("renderer") or re.sub(r"{{-?\s*\.Prompt\s*-?}}", "", template).strip())


def _prelude(name: str, blobs: dict[str, Path]) -> str:
    """Jinja that adds the Modelfile's messages to each chat, and its system prompt to one that has none."""
    system = [{"role": "system", "content": read_text(blobs["system"])}] if "system" in blobs else []
    try:
        listed = json.loads(read_text(blobs["messages"])) if "messages" in blobs else []
        examples = [{"role": str(message["role"]), "content": str(message["content"])} for message in listed]
    except (ValueError, TypeError, KeyError, RecursionError):
        raise SetupError(f"Ollama's {name} has messages that cannot be read, in {blobs['messages']}") from None
    if not system and not examples:
        return ""
    default, between = (json.dumps(messages, ensure_ascii=False) for messages in (system, examples))
    has_own = "messages and messages[0].role in ('system', 'developer')"
    joined = f"messages[:1] + {between} + messages[1:] if {has_own} else {default} + {between} + messages"
    return "{%- set messages = " + joined + " %}"
