"""Where the caches on disk are. Each has a subfolder of its own, so nothing else is ever removed to make room."""

import logging
from collections.abc import Sequence
from pathlib import Path

import platformdirs

from tokenloom.backends.weight_cache import LEAST_CACHED_BYTES, PackedFile, remembered_digest
from tokenloom.cache_folder import CacheFolder
from tokenloom.errors import SetupError
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.serving.fingerprint import software
from tokenloom.serving.settings import EngineSettings

log = logging.getLogger(__name__)


def prefix_folder(settings: EngineSettings) -> CacheFolder | None:
    if settings.prefix_cache_dir is None:
        if "prefix_cache_gb" in settings.model_fields_set:
            log.info("--prefix-cache-gb has no effect without --prefix-cache-dir")
        return None
    return _folder(settings.prefix_cache_dir, "tokenloom-prefixes", settings.prefix_cache_gb)


def weight_folder(settings: EngineSettings) -> CacheFolder | None:
    """A folder that was asked for has to work. The usual one need not, since a container may have no home."""
    if not settings.weight_cache:
        return None
    try:
        parent = settings.weight_cache_dir or platformdirs.user_cache_dir()
        return _folder(parent, "tokenloom-weights", settings.weight_cache_gb)
    except SetupError as error:
        if settings.weight_cache_dir is not None:
            raise
        log.info("The packed weights are not kept: %s", error)
        return None


def packed_file(folder: CacheFolder | None, sources: Sequence[Checkpoint], size: int) -> PackedFile | None:
    """Where to keep packed weights of this size, if that is worth it. It may have to read all of the sources."""
    if folder is None or size < LEAST_CACHED_BYTES:
        return None
    source = [[each.config, [remembered_digest(file, folder) for file in each.files]] for each in sources]
    return PackedFile(folder, source, software())


def _folder(parent: str, name: str, gigabytes: float) -> CacheFolder:
    return CacheFolder(Path(parent).expanduser().absolute() / name, int(gigabytes * 1e9))
