"""From what a user types to files on disk."""

import contextlib
import logging
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from tokenloom.errors import SetupError
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.folder import is_complete, read_folder
from tokenloom.models.split_files import PART, count_parts

log = logging.getLogger(__name__)

_HUB_ID = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?::([\w.-]+))?")
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer*.json",
    "special_tokens_map.json",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
]
_WEIGHTS = ["model*.safetensors", "model.safetensors.index.json"]
_USUAL_QUANTS = ("Q4_K_M", "Q8_0", "Q4_0")


def open_checkpoint(model: str) -> Checkpoint:
    """Finds a model and reads all but its weights, whose files it keeps open."""
    path = locate(model)
    if path.is_dir() and not any(path.glob("*.safetensors")) and (files := _gguf_files(_listing(path), None)):
        path /= files[0]
    if path.is_dir():
        return read_folder(model, path)
    if path.suffix == ".safetensors":
        return read_folder(model, path.parent)
    from tokenloom.models.gguf import read_gguf

    return read_gguf(model, path)


def locate(model: str) -> Path:
    """A local path, or the hub cache's copy of a repository or one of its GGUF files, downloaded if need be."""
    path = Path(os.path.expanduser(model))
    if os.path.exists(path):
        return path
    found = _HUB_ID.fullmatch(model)
    if found is None or (found[2] is None and model.lower().endswith(".gguf")):
        raise SetupError(f"{model}: no such file or folder")
    with _hub_errors(model):
        return _cached(found[1], found[2]) or _download(found[1], found[2])


def locate_lora(source: str) -> Path:
    if os.path.exists(path := Path(os.path.expanduser(source))):
        return path
    if not _HUB_ID.fullmatch(source):
        raise SetupError(f"{source}: no such folder")
    with _hub_errors(source):
        from huggingface_hub import snapshot_download

        return Path(snapshot_download(source, allow_patterns=["adapter_config.json", "adapter_model.safetensors"]))


def _listing(folder: Path) -> list[str]:
    return [file.relative_to(folder).as_posix() for pattern in ("*.gguf", "*/*.gguf") for file in folder.glob(pattern)]


def _gguf_files(names: Iterable[str], quant: str | None) -> list[str]:
    """All the parts of one model: the one in this quantization, or else in a usual one, or the only one."""
    models: dict[str, list[str]] = {}
    for name in sorted(names, key=lambda name: (len(name), name)):
        if name.endswith(".gguf") and "mmproj" not in name.lower():
            models.setdefault(PART.sub("", name), []).append(name)
    for wanted in [quant.removesuffix(".gguf")] if quant else _USUAL_QUANTS:
        for name, parts in models.items():
            if re.search(rf"(^|[-._/]){re.escape(wanted)}\.gguf$", name, re.IGNORECASE):
                return parts
    return next(iter(models.values())) if quant is None and len(models) == 1 else []


def _cached(repository: str, quant: str | None) -> Path | None:
    """The model in the hub's cache, if all of it is there."""
    from huggingface_hub import errors, snapshot_download

    try:
        # No pattern, since it is the files themselves that say which others are needed.
        folder = Path(snapshot_download(repository, allow_patterns=[], local_files_only=True))
    except errors.LocalEntryNotFoundError:
        return None
    if quant is None and is_complete(folder):
        return folder
    files = _gguf_files(_listing(folder), quant)
    if files and len(files) == count_parts(files[0]):
        return folder / files[0]
    return None


def _download(repository: str, quant: str | None) -> Path:
    from huggingface_hub import list_repo_files, snapshot_download

    log.info("Downloading %s", repository)
    names = list_repo_files(repository)
    if quant is None and not (
        any(n.endswith(".gguf") for n in names) and not any(n.endswith(".safetensors") for n in names)
    ):
        return Path(snapshot_download(repository, allow_patterns=_SMALL_FILES + _WEIGHTS))
    if not (files := _gguf_files(names, quant)):
        offered = ", ".join(sorted({PART.sub("", name) for name in names if name.endswith(".gguf")})) or "none"
        raise SetupError(
            f"{repository} has no GGUF file for {quant or 'a usual quantization'}; it has: {offered[:600]}"
        )
    return Path(snapshot_download(repository, allow_patterns=files)) / files[0]


@contextlib.contextmanager
def _hub_errors(name: str) -> Iterator[None]:
    try:
        yield
    except SetupError:
        raise
    except Exception as error:  # the hub's client lets through whatever its HTTP library raises
        from huggingface_hub import errors

        if isinstance(error, errors.GatedRepoError):
            raise SetupError(f"{name} is gated: accept its terms on the hub, then set HF_TOKEN") from None
        if isinstance(error, errors.RepositoryNotFoundError):
            raise SetupError(f"{name}: no such folder or hub model (set HF_TOKEN if it is private)") from None
        cause = str(error).strip().partition("\n")[0][:200] or type(error).__name__
        raise SetupError(f"{name}: no such folder, and it could not be downloaded: {cause}") from None
