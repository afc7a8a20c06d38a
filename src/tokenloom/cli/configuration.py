"""All that `tokenloom serve` is told, as it is read at the start and again on SIGHUP."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from tokenloom.api.keys import Keys, read_keys, reread_keys
from tokenloom.api.settings import ServerSettings
from tokenloom.cli.flags import Command, SettingSources
from tokenloom.errors import SetupError, TokenloomError, UsageError
from tokenloom.models.inventory import check_folder
from tokenloom.serving.catalog import Catalog
from tokenloom.serving.checks import check_extras, check_model
from tokenloom.serving.settings import EngineSettings

log = logging.getLogger(__name__)

SERVE = Command(
    "serve",
    "[MODEL] [flags]",
    [
        "Serves MODEL. With none, it serves every model in the Hugging Face cache, in Ollama's store and in"
        " --models-dir, and loads each when it is first asked for.",
        "  tokenloom serve HuggingFaceTB/SmolLM2-360M-Instruct\n  tokenloom serve --ollama --keep-alive 30m",
        "Most flags of llama-server and vLLM work too. Those that have no effect here are named in the log.",
    ],
    [EngineSettings, ServerSettings],
)
_RELOADED = {"api_key", "api_key_file", "admin_key", "admin_key_file"}
_RELOADED |= {"models_dir", "max_loaded_models", "embedding_model", "rerank_model"}


@dataclass(frozen=True)
class Configuration:
    arguments: Sequence[str]
    settings: ServerSettings
    catalog: Catalog
    keys: Keys
    idle_flags: Sequence[str]

    @classmethod
    def read(cls, arguments: Sequence[str], earlier: Keys | None = None) -> "Configuration":
        """Where keys cannot be read, the `earlier` ones stay, if there are any."""
        sources = SettingSources(SERVE, arguments)
        settings = sources.build(ServerSettings)
        catalog = Catalog(tuple(sources.models()), sources.shared(), tuple(settings.models_dir))
        keys = read_keys(settings) if earlier is None else reread_keys(settings, earlier)
        return cls(arguments, settings, catalog, keys, sources.idle_flags)

    def check_models(self, but_for: Collection[str] = ()) -> None:
        """Raises a UsageError with every model that is mistyped. It may ask the hub, and downloads nothing."""
        problems = []
        checks = [(check_model, each) for each in self.catalog.named if each.name not in but_for]
        for check, settings in checks + ([(check_extras, self.catalog.shared)] if self.catalog.is_open else []):
            try:
                check(settings)
            except SetupError as error:
                is_unclear = len(self.catalog.named) > 1 and not str(error).startswith(settings.model)
                problems.append(f"{settings.name}: {error}" if is_unclear else str(error))
        for folder in self.catalog.folders:
            check_folder(folder)
        if problems:
            raise UsageError(list(dict.fromkeys(problems)))

    def reloaded(self) -> "Configuration":
        """With the keys and the models as the files now have them. What is wrong is logged, and stays as it was.

        Keys and models go apart, so that a mistyped model does not keep a revoked key alive.
        """
        try:
            fresh = Configuration.read(self.arguments, self.keys)
        except TokenloomError as error:
            log.error("The settings stay as they were: %s", error)
            return replace(self, keys=reread_keys(self.settings, self.keys))
        changed = [name for name, value in fresh.settings if value != getattr(self.settings, name)]
        if fixed := [name for name in changed if name not in _RELOADED]:
            log.warning("These change only with a restart: %s", " ".join(fixed))
        try:
            if self.catalog.named and not fresh.catalog.named:  # as when the file is only half written
                raise SetupError("none is named now, and only a restart serves all that are on disk")
            fresh.check_models(but_for=[each.name for each in fresh.catalog.named if each in self.catalog.named])
        except TokenloomError as error:
            log.error("The models stay as they were: %s", error)
            fresh = replace(fresh, catalog=self.catalog)
        settings = self.settings.model_copy(update={name: getattr(fresh.settings, name) for name in _RELOADED})
        return replace(fresh, settings=settings)
