"""From what a user types to files on disk: a path, then the hub's cache, then Ollama's store, and last the hub."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from tokenloom.errors import NotFoundError, SetupError
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.file_names import all_parts, choose_gguf, projectors_for
from tokenloom.models.folder import open_weights, read_folder, read_templates
from tokenloom.models.hub.names import parse_hub_name
from tokenloom.models.ollama import describe_store, find_manifest, is_manifest, name_of, read_ollama
from tokenloom.models.weight_file import WeightFile

if TYPE_CHECKING:
    from tokenloom.models.hub.repository import HubModel

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Wanted:
    """What there is to say of a model beside its name."""

    revision: str | None = None
    file: str | None = None
    is_draft: bool = False  # so an MTP head will do
    needs_template: bool = False  # if it is a model for chats
    check: Callable[[Checkpoint], None] = lambda checkpoint: None  # raises to refuse it before its download
    progress: Callable[[str, int, int], None] | None = None  # a `DownloadProgress`
    is_pull: bool = False  # so the hub's newest commit is wanted, whatever the cache has


_ANY = Wanted()


def open_checkpoint(model: str, wanted: Wanted = _ANY) -> Checkpoint:
    """Finds a model and reads all but its weights, whose files it keeps open."""
    if wanted.revision and os.path.exists(os.path.expanduser(model)):
        log.info("--revision has no effect on a model that is given by its path")
    path = find_on_disk(model, wanted) or download(model, wanted)
    if is_manifest(path):
        return read_ollama(name_of(path) if model == str(path) else model, path, wanted.needs_template)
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
    return _on_disk(model, wanted) or download(model, wanted)


def find_on_disk(model: str, wanted: Wanted = _ANY) -> Path | None:
    """The model's folder, its file or its manifest in Ollama's store. It never goes to the network."""
    path = _on_disk(model, wanted)
    if path is None:
        return None if wanted.revision or wanted.file else find_manifest(model)
    if path.is_dir() and not any(path.glob("*.safetensors")):
        names = [file.relative_to(path).as_posix() for each in ("*.gguf", "*/*.gguf") for file in path.glob(each)]
        path /= next(iter(choose_gguf(names, None, wanted.is_draft)), "")
    return path


def check_exists(model: str, wanted: Wanted = _ANY) -> None:
    """Raises if the model is neither here nor on the hub. If the hub cannot be asked, that is only logged."""
    path = find_on_disk(model, wanted)
    if path is None:
        _ask_the_hub(model, wanted)
    elif not path.exists():
        raise NotFoundError(f"{path} is missing")
    elif path.is_dir() and not (path / "config.json").exists() and not (path / "modules.json").exists():
        raise SetupError(f"{model} is not a model: it has no config.json")


def download(model: str, wanted: Wanted = _ANY) -> Path:
    """The folder or the GGUF file in the hub's cache."""
    with _hub_model(model, wanted) as source:
        return source.update(wanted.check) if wanted.is_pull else source.download(wanted.check)


def locate_lora(source: str) -> Path:
    if os.path.exists(path := Path(os.path.expanduser(source))):
        return path
    name = parse_hub_name(source)
    if name is None:
        raise SetupError(f"{source}: no such folder")
    from tokenloom.models.hub.repository import HubModel

    return HubModel(source, name).some_files(["adapter_config.json", "adapter_model.safetensors"])


def check_lora_exists(source: str) -> None:
    """As `check_exists`, for an adapter."""
    if not os.path.exists(os.path.expanduser(source)):
        if parse_hub_name(source) is None:
            raise NotFoundError(f"{source}: no such folder")
        _ask_the_hub(source, _ANY)


def is_hub_address(source: str) -> bool:
    return source.lower().startswith(("hf.co/", "huggingface.co/", "http"))


def hub_templates(source: str) -> dict[str, str] | None:
    """The chat templates of the repository at this address. None if it is not one."""
    name = parse_hub_name(source) if is_hub_address(source) else None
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
        return path / wanted.file if wanted.file else path
    name = parse_hub_name(model, wanted.revision, wanted.file)
    if name is None:
        return None
    from tokenloom.models.hub.repository import HubModel

    return HubModel(model, name, wanted.is_draft).cached()


def _ask_the_hub(model: str, wanted: Wanted) -> None:
    from tokenloom.models.hub.errors import HubUnreachableError

    with _hub_model(model, wanted) as source:
        try:
            source.check_exists()
        except HubUnreachableError as error:
            log.warning("%s", error)


@contextmanager
def _hub_model(model: str, wanted: Wanted) -> Iterator["HubModel"]:
    name = parse_hub_name(model, wanted.revision, wanted.file)
    if name is None:
        raise NotFoundError(
            f"{model}: no such file or folder" + (f". {describe_store()}" if "ollama." in model else "")
        )
    from tokenloom.models.hub.repository import HubModel

    try:
        yield HubModel(model, name, wanted.is_draft, wanted.progress)
    except NotFoundError as error:
        if "/" in model:
            raise
        # Nearly every name on the hub has an owner, so this one was probably meant for Ollama.
        raise type(error)(f"{error}. {describe_store()}") from None
