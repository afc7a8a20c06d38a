"""From what a user types to files on disk."""

import logging
import os
import re
from pathlib import Path

from tokenloom.events import SetupError
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.folder import is_complete, read_folder

log = logging.getLogger(__name__)

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer*.json",
    "special_tokens_map.json",
    "chat_template.*",
]
_WEIGHTS = ["model*.safetensors", "model.safetensors.index.json"]


def open_checkpoint(model: str) -> Checkpoint:
    return read_folder(model, locate(model))


def locate(model: str) -> Path:
    """A local path, or the hub cache's copy of a repository, downloaded if it is not there in full."""
    path = Path(model).expanduser()
    if os.path.exists(path):
        return path
    if not _HUB_ID.fullmatch(model):
        raise SetupError(f"{model}: no such file or folder")
    return _cached(model) or _download(model)


def _cached(repository: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(repository, "config.json")
    except ValueError:
        raise SetupError(f"{repository}: no such file or folder, and not a valid hub id") from None
    return Path(config).parent if isinstance(config, str) and is_complete(Path(config).parent) else None


def _download(repository: str) -> Path:
    from huggingface_hub import errors, snapshot_download

    log.info("Downloading %s", repository)
    try:
        snapshot_download(repository, allow_patterns=_SMALL_FILES)
        return Path(snapshot_download(repository, allow_patterns=_SMALL_FILES + _WEIGHTS))
    except errors.GatedRepoError:
        raise SetupError(f"{repository} is gated: accept its terms on the hub, then set HF_TOKEN") from None
    except errors.RepositoryNotFoundError:
        raise SetupError(
            f"{repository}: no such folder, and no such model on the hub (set HF_TOKEN if it is private)"
        ) from None
    except Exception as error:  # the hub's client lets through whatever its HTTP library raises
        cause = str(error).strip().partition("\n")[0][:200] or type(error).__name__
        raise SetupError(f"{repository}: no such folder, and it could not be downloaded: {cause}") from None
