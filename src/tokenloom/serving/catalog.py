"""Which models a server offers: those that the operator has named, and those that are found on disk."""

import math
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from tokenloom.errors import SetupError
from tokenloom.models import inventory
from tokenloom.models.inventory import StoredModel
from tokenloom.models.locate import Wanted
from tokenloom.models.retrieval.pipeline import Task
from tokenloom.serving.settings import MACHINE_SETTINGS, EngineSettings

_USUAL_KEEP_ALIVE = 300.0  # seconds, as in Ollama
_IMPLIED = re.compile(r"^(hf\.co/|huggingface\.co/|registry\.ollama\.ai/)?(library/)?|:latest$")


@dataclass(frozen=True)
class Listing:
    """One model that clients may ask for."""

    settings: EngineSettings
    stored: StoredModel | None  # None while a named one has yet to be downloaded
    is_named: bool

    @property
    def task(self) -> Task | None:
        """None if only loading it can tell."""
        if self.settings.task != "auto":
            return self.settings.task
        return self.stored.description.task if self.stored else None

    @property
    def keep_alive(self) -> float:
        """How long it stays in memory after its last use, unless a request says otherwise."""
        if self.settings.keep_alive is not None:
            return self.settings.keep_alive
        return math.inf if self.is_named else _USUAL_KEEP_ALIVE


@dataclass(frozen=True)
class Catalog:
    """What the flags and the config file say of models. It never changes; a reload makes another."""

    named: tuple[EngineSettings, ...]
    shared: EngineSettings  # what a model that is found gets, but for its `model`
    folders: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        names = [name for each in self.named for name in each.served_names]
        if twice := [name for name in names if names.count(name) > 1]:
            raise SetupError(f"two models or adapters are named {twice[0]}")

    @property
    def is_open(self) -> bool:
        """Whether its models may come and go with the files."""
        return bool(self.folders) or not self.named

    def scan(self, admitted: Collection[str] = ()) -> list[Listing]:
        """The named ones first. It reads the disk, and never the network.

        The caches' models are offered if none is named, and otherwise only those whose names are `admitted`.
        """
        listings = [listing_for(each) for each in self.named]
        taken = {name for each in self.named for name in each.served_names}
        for stored in self._found(admitted):
            if stored.name not in taken:
                taken.add(stored.name)
                listings.append(Listing(self._settings_for(stored), stored, is_named=False))
        return listings

    def settings_to_pull(self, name: str) -> EngineSettings:
        """Whether a model can run here depends on them, as on --quantization."""
        return self.shared.model_copy(update={"model": name})

    def _found(self, admitted: Collection[str]) -> Iterator[StoredModel]:
        for folder in self.folders:
            yield from inventory.in_folder(folder)
        if admitted or not self.named:
            yield from (each for each in inventory.in_caches() if not self.named or each.name in admitted)

    def _settings_for(self, stored: StoredModel) -> EngineSettings:
        shared = self.shared.model_dump(exclude_unset=True)
        if stored.description.task != "generate":  # a chat model's context or quantization would not suit it
            shared = {name: value for name, value in shared.items() if name in (*MACHINE_SETTINGS, "keep_alive")}
        return EngineSettings.model_validate(shared | {"model": str(stored.path), "served_model_name": stored.name})


def listing_for(settings: EngineSettings) -> Listing:
    """Of a model that the operator has named."""
    return Listing(settings, inventory.find_stored(settings.model, Wanted(settings.revision, settings.hf_file)), True)


def plain_name(name: str) -> str:
    """Names that are equal in this form mean one model, as they do to Ollama."""
    return _IMPLIED.sub("", name.lower())
