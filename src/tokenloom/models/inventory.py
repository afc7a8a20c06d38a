"""The models that are on this machine: in the hub's cache, in Ollama's store, and in the operator's folders."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tokenloom.errors import SetupError
from tokenloom.models import ollama
from tokenloom.models.description import Description, describe
from tokenloom.models.file_names import PART, gguf_models, projectors_for
from tokenloom.models.hub import cache
from tokenloom.models.locate import Wanted, find_on_disk

Source = Literal["hub", "ollama", "folder"]

_DEEPEST = 3  # subfolders, as in LM Studio's OWNER/NAME and then one for each quantization


@dataclass(frozen=True)
class StoredModel:
    """A model whose weights are all there."""

    name: str
    source: Source
    path: Path  # `open_checkpoint` takes it, and then never goes to the network
    description: Description
    sees: bool  # as far as that shows without loading it
    aliases: tuple[str, ...] = ()


def in_caches() -> list[StoredModel]:
    """Those of the hub's cache, and then Ollama's."""
    of_hub = (_stored(each.name, "hub", each.path, each.has_projector, each.aliases) for each in cache.candidates())
    return _servable([*of_hub, *map(_from_ollama, ollama.manifests())])


def in_folder(folder: str) -> list[StoredModel]:
    """Each is named by its path from there. A GGUF file that is alone in a subfolder goes by that subfolder."""
    check_folder(folder)
    root = Path(folder).expanduser().resolve()
    return _servable(_below(root, root))


def check_folder(folder: str) -> None:
    if not os.path.isdir(os.path.expanduser(folder)):
        raise SetupError(f"--models-dir: {folder} is not a folder")


def find_stored(model: str, wanted: Wanted) -> StoredModel | None:
    """What `open_checkpoint` would open with no download."""
    try:
        path = find_on_disk(model, wanted)
    except (SetupError, OSError):
        return None
    if path is None or ollama.is_manifest(path):
        return _from_ollama(path) if path else None
    has_projector = path.is_file() and bool(projectors_for(path.name, os.listdir(path.parent)))
    return _stored(model, "folder" if os.path.exists(os.path.expanduser(model)) else "hub", path, has_projector)


def _stored(
    name: str, source: Source, path: Path, has_projector: bool = False, aliases: tuple[str, ...] = ()
) -> StoredModel | None:
    description = describe(path)
    sees = has_projector or bool(description and description.has_vision_tower)
    return StoredModel(name, source, path, description, sees, aliases) if description else None


def _from_ollama(manifest: Path) -> StoredModel | None:
    try:
        blobs = ollama.read_blobs(manifest)
    except SetupError:
        return None
    description = describe(blobs["model"]) if "model" in blobs else None
    if description is None:
        return None
    return StoredModel(ollama.name_of(manifest), "ollama", manifest, description, "projector" in blobs)


def _below(folder: Path, root: Path) -> Iterator[StoredModel | None]:
    try:
        names = sorted(name for name in os.listdir(folder) if not name.startswith(".") and name.isprintable())
    except OSError:
        return
    prefix = folder.relative_to(root)
    whole = _stored(prefix.as_posix() if prefix.parts else root.name, "folder", folder)
    yield whole
    firsts = gguf_models(names)
    for first in firsts:
        own = (prefix / PART.sub("", first).removesuffix(".gguf")).as_posix()
        is_alone = bool(prefix.parts) and len(firsts) == 1 and whole is None
        name = prefix.as_posix() if is_alone else own
        yield _stored(name, "folder", folder / first, bool(projectors_for(first, names)), (own, f"{own}.gguf"))
    if whole is None and len(prefix.parts) < _DEEPEST:
        for name in names:
            if os.path.isdir(folder / name):
                yield from _below(folder / name, root)


def _servable(found: Iterable[StoredModel | None]) -> list[StoredModel]:
    """The first of each name. Caches also hold models of speech and pictures, which are left out."""
    by_name: dict[str, StoredModel] = {}
    for model in found:
        if model is not None and model.description.is_of_language:
            by_name.setdefault(model.name, model)
    return list(by_name.values())
