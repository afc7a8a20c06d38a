"""Where the caches on disk are. Each has a subfolder of its own, so nothing else is ever removed to make room."""

import logging
from pathlib import Path

import platformdirs

from tokenloom.cache_folder import CacheFolder
from tokenloom.errors import SetupError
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


def _folder(parent: str, name: str, gigabytes: float) -> CacheFolder:
    return CacheFolder(Path(parent).expanduser().absolute() / name, int(gigabytes * 1e9))
