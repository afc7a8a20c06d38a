"""From what a user types to files on disk: a path, then the hub's cache, then Ollama's store, and last the hub."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from tokenloom.errors import SetupError
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.file_names import all_parts, choose_gguf, projectors_for
from tokenloom.models.folder import open_weights, read_folder, read_templates
from tokenloom.models.hub.names import parse_hub_name
from tokenloom.models.ollama import describe_store, find_manifest, read_ollama
from tokenloom.models.weight_file import WeightFile

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Wanted:
    """What there is to say of a model beside its name."""

    revision: str | None = None
    file: str | None = None
    is_draft: bool = False  # so an MTP head will do
    needs_template: bool = False  # if it is a model for chats
    check: Callable[[Checkpoint], None] = lambda checkpoint: None  # raises to refuse it before its download


_ANY = Wanted()


def open_checkpoint(model: str, wanted: Wanted = _ANY) -> Checkpoint:
    """Finds a model and reads all but its weights, whose files it keeps open."""
    path = _on_disk(model, wanted)
    if path is None and not (wanted.revision or wanted.file) and (manifest := find_manifest(model)):
        return read_ollama(model, manifest, wanted.needs_template)
    path = path or _download(model, wanted)
    if path.is_dir() and not any(path.glob("*.safetensors")):
        names = [file.relative_to(path).as_posix() for each in ("*.gguf", "*/*.gguf") for file in path.glob(each)]
        path /= next(iter(choose_gguf(names, None, wanted.is_draft)), "")
    if path.is_dir():
        return read_folder(model, path)
    if path.suffix == ".safetensors":
        return read_folder(model, path.parent, open_weights(path.parent, [path.name]))
    from tokenloom.models.gguf import read_gguf

    if not model.endswith(path.name):
        log.info("%s is the file %s", model, path.name)
    checkpoint = read_gguf(model, [WeightFile(path.with_name(name)) for name in all_parts(path.name)])
    return replace(checkpoint, projectors=partial(_projectors, model, path))


def locate(model: str, wanted: Wanted = _ANY) -> Path:
    """A local path, or the hub cache's copy of a repository or one of its GGUF files, downloaded if need be."""
    return _on_disk(model, wanted) or _download(model, wanted)


def folder_on_disk(model: str, wanted: Wanted = _ANY) -> Path | None:
    """The model's folder, if it is one with a config and is here already."""
    path = _on_disk(model, wanted)
    return path if path and (path / "config.json").exists() else None


def locate_lora(source: str) -> Path:
    if os.path.exists(path := Path(os.path.expanduser(source))):
        return path
    name = parse_hub_name(source)
    if name is None:
        raise SetupError(f"{source}: no such folder")
    from tokenloom.models.hub.repository import HubModel

    return HubModel(source, name).some_files(["adapter_config.json", "adapter_model.safetensors"])


def hub_templates(source: str) -> dict[str, str] | None:
    """The chat templates of the repository at this address. None if it is not one."""
    name = parse_hub_name(source) if source.lower().startswith(("hf.co/", "huggingface.co/", "http")) else None
    if name is None:
        return None
    from tokenloom.models.hub.repository import HubModel

    patterns = ["chat_template.*", "additional_chat_templates/*.jinja", "tokenizer_config.json"]
    templates = read_templates(HubModel(source, name).some_files(patterns))
    if "default" not in templates:
        raise SetupError(f"--chat-template: {source} has none")
    return templates


def _projectors(model: str, path: Path) -> list[Path]:
    """Those beside a GGUF file. Where each quantization has a subfolder, they are one folder up."""
    is_local = os.path.exists(os.path.expanduser(model))
    if not is_local and (name := parse_hub_name(model)):
        from tokenloom.models.hub.repository import HubModel

        return HubModel(model, name).projectors(path)
    folders = [path.parent, path.absolute().parent.parent]
    beside = (
        [folder / name for name in projectors_for(path.name, (file.name for file in folder.glob("*.gguf")))]
        for folder in folders
    )
    return next(filter(None, beside), [])


def _on_disk(model: str, wanted: Wanted) -> Path | None:
    path = Path(os.path.expanduser(model))
    if os.path.exists(path):
        if wanted.revision:
            log.info("--revision has no effect on a model that is given by its path")
        return path / wanted.file if wanted.file else path
    name = parse_hub_name(model, wanted.revision, wanted.file)
    if name is None:
        return None
    from tokenloom.models.hub.repository import HubModel

    return HubModel(model, name, wanted.is_draft).cached()


def _download(model: str, wanted: Wanted) -> Path:
    name = parse_hub_name(model, wanted.revision, wanted.file)
    if name is None:
        raise SetupError(f"{model}: no such file or folder" + (f". {describe_store()}" if "ollama." in model else ""))
    from tokenloom.models.hub.errors import NotOnHubError
    from tokenloom.models.hub.repository import HubModel

    try:
        return HubModel(model, name, wanted.is_draft).download(wanted.check)
    except NotOnHubError as error:
        if "/" in model:
            raise
        # Nearly every name on the hub has an owner, so this one was probably meant for Ollama.
        raise SetupError(f"{error}. {describe_store()}") from None
