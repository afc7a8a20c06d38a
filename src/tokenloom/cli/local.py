"""One model in the command's own process."""

from collections.abc import Iterator
from contextlib import contextmanager

from tokenloom.progress import progress_bar
from tokenloom.serving.catalog import Catalog
from tokenloom.serving.registry import CLOSING_SECONDS, ModelRegistry
from tokenloom.serving.settings import EngineSettings


@contextmanager
def loaded_registry(settings: EngineSettings) -> Iterator[ModelRegistry]:
    """Any name in a request finds the model, as on a server that has only one."""
    registry = ModelRegistry(Catalog((settings,), settings), max_loaded=1)
    with progress_bar(f"Loading {settings.name}") as progress:
        registry.preload(progress, settings.name)
    try:
        yield registry
    finally:
        for model in registry.loaded:
            model.close(CLOSING_SECONDS)
