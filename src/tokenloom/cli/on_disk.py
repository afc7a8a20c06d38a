"""`tokenloom pull`, `list` and `rm`."""

import json
import os
import sys
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

from pydantic import Field

from tokenloom.cli import help as help_text
from tokenloom.cli.flags import Command, SettingSources
from tokenloom.cli.tables import ago, print_table
from tokenloom.errors import NotFoundError, SetupError
from tokenloom.logs import set_up_logging
from tokenloom.models import inventory, ollama
from tokenloom.models.hub import cache
from tokenloom.models.hub.names import parse_hub_name
from tokenloom.progress import download_bars
from tokenloom.serving import pulling
from tokenloom.serving.settings import Also, EngineSettings, OnlyAsFlag, Settings
from tokenloom.sizes import byte_size, parameter_size
from tokenloom.suggestions import did_you_mean


class _ListSettings(Settings):
    models_dir: list[str] = Field(default_factory=list)
    """A folder whose models are listed too. Repeatable."""
    as_json: Annotated[bool, Also("--json")] = False
    """Print JSON in place of a table."""


class _RemoveSettings(Settings):
    model: Annotated[str, OnlyAsFlag()] = Field(min_length=1)
    """OWNER/NAME for a whole repository, or OWNER/NAME:QUANT for one of its GGUF files."""
    yes: Annotated[bool, Also("-y"), OnlyAsFlag()] = False
    """Do not ask first."""


_PULL = Command(
    "pull",
    "MODEL [flags]",
    [
        "Downloads a model into the Hugging Face cache, or brings it up to date. One that could not run on this"
        " machine, with these flags, is refused before its weights are fetched.",
        "  tokenloom pull HuggingFaceTB/SmolLM2-360M-Instruct\n  tokenloom pull OWNER/NAME-GGUF:Q4_K_M",
    ],
    [EngineSettings],
    hidden_groups={*help_text.GROUPS, help_text.DEFAULTS_GROUP} - {"The model"},
)
_LIST = Command("list", "[flags]", ["Shows the models that `tokenloom serve` finds on this machine."], [_ListSettings])
_REMOVE = Command(
    "rm",
    "MODEL [--yes]",
    ["Deletes a model from the Hugging Face cache, after saying what will go. It never touches Ollama's files."],
    [_RemoveSettings],
)


def pull(arguments: Sequence[str]) -> int:
    settings = SettingSources(_PULL, arguments).first_model()
    set_up_logging("warning" if sys.stderr.isatty() else "info", as_json=False)
    with download_bars() as progress:
        stored = pulling.pull(settings, progress)
    if stored is None:
        print(f"{settings.model} is downloaded. Its files do not say what it is for, so serve it by name.")
    else:
        where = "in Ollama's store" if stored.source == "ollama" else "up to date"
        print(f"{stored.name} is {where}: {byte_size(stored.description.size)}")
    return 0


def list_models(arguments: Sequence[str]) -> int:
    settings = SettingSources(_LIST, arguments).build(_ListSettings)
    models = [model for folder in settings.models_dir for model in inventory.in_folder(folder)] + inventory.in_caches()
    if settings.as_json:
        print(json.dumps([_as_json(model) for model in models], indent=2))
        return 0
    rows = [
        (
            model.name,
            byte_size(model.description.size),
            parameter_size(model.description.parameters),
            model.description.quantization,
            f"{model.description.task}{', sees' if model.sees else ''}",
            model.source,
            ago(model.description.modified),
        )
        for model in models
    ]
    print_table(("NAME", "SIZE", "PARAMS", "FORMAT", "TASK", "FROM", "MODIFIED"), rows)
    if not models:
        print("There is none yet. Try: tokenloom pull HuggingFaceTB/SmolLM2-360M-Instruct", file=sys.stderr)
    return 0


def remove(arguments: Sequence[str]) -> int:
    settings = SettingSources(_REMOVE, arguments).build(_RemoveSettings)
    removal = _plan_removal(settings.model)
    size = byte_size(removal.strategy.expected_freed_size)
    print(f"This deletes {size}, which other programs that use the Hugging Face cache lose too:")
    print(*(f"  {path}" for path in removal.paths), sep="\n")
    if not settings.yes and not _is_confirmed():
        raise SetupError("nothing was deleted" + ("" if sys.stdin.isatty() else "; --yes deletes without asking"))
    try:
        removal.strategy.execute()
    except OSError as error:
        raise SetupError(f"cannot delete {error.filename}: {error.strerror}") from None
    if left := [path for path in removal.paths if os.path.lexists(path)]:
        raise SetupError(f"{left[0]} could not be deleted")
    print(f"Deleted {settings.model}.")
    return 0


def _plan_removal(model: str) -> cache.Removal:
    name = parse_hub_name(model)
    if name and not name.folder and (removal := cache.plan_removal(name)):
        return removal
    if manifest := ollama.find_manifest(model):
        raise SetupError(
            f"{model} is Ollama's, and its files are left alone; `ollama rm {ollama.name_of(manifest)}` deletes it"
        )
    if Path(model).expanduser().exists():
        raise SetupError(f"{model} is a file or folder of your own; only downloaded models are deleted")
    names = [*(each.name for each in inventory.in_caches()), *cache.repository_names()]
    raise NotFoundError(f"{model} is not in the Hugging Face cache{did_you_mean(model, names)}")


def _is_confirmed() -> bool:
    try:
        return input("Delete? [y/N] ").strip().lower() in ("y", "yes")
    except EOFError:
        print()
        return False


def _as_json(model: inventory.StoredModel) -> dict[str, object]:
    described = model.description
    return {
        "name": model.name,
        "source": model.source,
        "path": str(model.path),
        "modified": datetime.fromtimestamp(described.modified, UTC).isoformat(timespec="seconds"),
        "sees": model.sees,
        **{key: getattr(described, key) for key in ("size", "parameters", "format", "quantization", "task", "context")},
    }
