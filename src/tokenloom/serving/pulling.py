"""Downloads a model without loading it."""

from functools import partial
from pathlib import Path

from tokenloom.errors import NotFoundError
from tokenloom.models import inventory, ollama
from tokenloom.models.hub.names import parse_hub_name
from tokenloom.models.hub.progress import DownloadProgress
from tokenloom.models.inventory import StoredModel
from tokenloom.models.locate import Wanted, download
from tokenloom.serving.checks import suggesting_models
from tokenloom.serving.loading import check_runnable
from tokenloom.serving.settings import EngineSettings


def pull(settings: EngineSettings, progress: DownloadProgress) -> StoredModel | None:
    """Gets a model from the hub, or brings the cache's copy up to date. One that could not run here is refused first.

    Returns the model as it is now listed, or None if its files do not say what it is for.
    """
    model = settings.model
    name = parse_hub_name(model, settings.revision, settings.hf_file)
    if (manifest := ollama.find_manifest(model)) is not None:
        return _listed_at(manifest)
    if name is None:
        raise NotFoundError(f"{model} is not the name of a model on the hub, such as OWNER/NAME or OWNER/NAME:QUANT")
    check = partial(check_runnable, settings)
    with suggesting_models(model):
        path = download(
            model, Wanted(settings.revision, settings.hf_file, check=check, progress=progress, is_pull=True)
        )
    return _listed_at(path)


def _listed_at(path: Path) -> StoredModel | None:
    return next((each for each in inventory.in_caches() if each.path == path), None)
